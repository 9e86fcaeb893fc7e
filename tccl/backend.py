"""Makes tccl backends, and the NCCL and gloo backends that they hand work on to."""

import copy
import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tccl import tuning
from tccl.api import backend_of, group_named
from tccl.extension import _C

# A later default group may have other processes under the same ranks, so each is a job of its own.
_jobs = 0


def create(group: c10d._DistributedBackendOptions, pg_options: object) -> _C.Backend:
    """Join a new group, as `init_process_group` and `new_group` ask."""
    options = translate(pg_options)
    options._timeout = group.timeout
    options.group_name = group.group_id
    options._job = _job_of(group)
    options.global_ranks_in_group = group.global_ranks_in_group or list(range(group.group_size))
    return _C.Backend(group.store, group.group_rank, group.group_size, options)


def _job_of(group: c10d._DistributedBackendOptions) -> int:
    """torch lists no ranks for the default group, nor for one with processes from outside it."""
    global _jobs
    if not dist.is_initialized():
        _jobs += 1
        return _jobs
    world = dist.distributed_c10d._get_default_group()
    if not group.global_ranks_in_group:
        return 0
    try:
        return backend_of(world).options._job
    except ValueError:  # The default group has another backend.
        return 0


def named(group_name: str) -> _C.Backend:
    """Find the backend for an operator, which knows its group by name."""
    return backend_of(group_named(group_name))


def translate(pg_options: object) -> _C.Options:
    """Return new tccl options that say what the user's `pg_options` and tuning files say."""
    options = _copy_settings(pg_options)
    options._tunings = tuning.find()
    options._host_only = torch.cuda.device_count() == 0
    return options


def _copy_settings(pg_options: object) -> _C.Options:
    if pg_options is None:
        return _C.Options()
    if isinstance(pg_options, _C.Options):
        return copy.copy(pg_options)
    if dist.is_nccl_available() and isinstance(pg_options, c10d.ProcessGroupNCCL.Options):
        return _translate_nccl(pg_options)
    raise TypeError(
        f"tccl: pg_options is a {type(pg_options).__qualname__}, "
        "expected tccl.Options, ProcessGroupNCCL.Options or None"
    )


def _translate_nccl(nccl: "c10d.ProcessGroupNCCL.Options") -> _C.Options:
    settings: dict[str, int] = {}
    if nccl.config.max_ctas > 0:  # negative while unset
        most = next(info.most for info in _C.option_table() if info.name == "max_ctas")
        settings["max_ctas"] = min(nccl.config.max_ctas, most)
    if nccl.is_high_priority_stream:
        settings["high_priority"] = 1
    options = _C.Options(**settings)
    options._nccl = copy.copy(nccl)
    return options


def make_nccl(store: c10d.Store, rank: int, size: int, options: _C.Options) -> c10d.Backend:
    """Make the delegate for CUDA tensors. It connects at its first call."""
    if not dist.is_nccl_available():
        raise dist.DistBackendError("tccl must hand this group on to NCCL, which this torch lacks")
    nccl = copy.copy(options._nccl) or c10d.ProcessGroupNCCL.Options()
    if options.settings.get("high_priority") == "1":
        nccl.is_high_priority_stream = True
    nccl._timeout = options._timeout
    _copy_identity(options, nccl)
    return c10d.ProcessGroupNCCL(store, rank, size, nccl)


def make_gloo(store: c10d.Store, rank: int, size: int, options: _C.Options) -> c10d.Backend:
    """Make the delegate for CPU tensors, with all ranks."""
    gloo = c10d.ProcessGroupGloo(store, rank, size, timeout=options._timeout)
    _copy_identity(options, gloo.options)
    return gloo


def make_barrier_gloo(store: c10d.Store, rank: int, size: int, options: _C.Options) -> c10d.Backend:
    """Make the delegate for barriers. It waits for no rank, and connects only the pairs it uses."""
    gloo: Any = c10d.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    create = partial(gloo.create_device, interface=interface)
    lazy = gloo._Options()
    lazy._devices = [(create if interface else gloo.create_default_device)(lazy_init=True)]
    lazy._timeout = options._timeout
    _copy_identity(options, lazy)
    return c10d.ProcessGroupGloo(store, rank, size, lazy)


def _copy_identity(source: _C.Options, target: Any) -> None:
    target.group_name = source.group_name
    target.global_ranks_in_group = source.global_ranks_in_group
