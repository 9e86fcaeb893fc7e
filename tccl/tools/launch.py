"""Start the ranks of a job on this machine, and leave nothing behind."""

import contextlib
import faulthandler
import functools
import itertools
import json
import math
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

MPS_CONTROL = "nvidia-cuda-mps-control"
_SM_PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
# NCCL accepts several ranks on one GPU only with these.
NCCL_ON_SHARED_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
}

_launch_numbers = itertools.count()


class LaunchError(RuntimeError):
    """The ranks could not start, one of them failed, or they passed their deadline."""


@dataclass(frozen=True)
class Rank:
    """What a launched function is told. `send` passes a message to the launcher's `receive`."""

    index: int
    count: int
    device: torch.device
    store: Store
    send: Callable[[Any], None]

    def report(self, message: object) -> None:
        """Sends what all ranks know just once."""
        if self.index == 0:
            self.send(message)

    def init_process_group(self, backend: str, timeout_s: float = 60, **options: Any) -> None:
        dist.init_process_group(
            backend,
            store=self.store,
            rank=self.index,
            world_size=self.count,
            timeout=timedelta(seconds=timeout_s),
            **options,
        )


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def under_mps() -> bool:
    return "CUDA_MPS_PIPE_DIRECTORY" in os.environ or Path("/tmp/nvidia-mps/control").exists()


def torchrun_ranks() -> int | None:
    """The job's number of ranks if torchrun started this process."""
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else None


def is_leader() -> bool:
    """Whether this process receives rank 0's messages, and so speaks for the job."""
    return torchrun_ranks() is None or os.environ["RANK"] == "0"


def ranks_per_gpu(ranks: int, device: str = "cuda") -> int:
    return math.ceil(ranks / max(torch.cuda.device_count(), 1)) if device == "cuda" else 1


def shares_gpu(ranks: int, device: str) -> bool:
    return ranks_per_gpu(ranks, device) > 1


def own_sms_variables(ranks: int, device: str) -> dict[str, str]:
    """Has MPS split a shared GPU's SMs among its ranks, unless the user has set their share."""
    if not shares_gpu(ranks, device):
        return {}
    share = 1000 // ranks_per_gpu(ranks) / 10
    return {_SM_PERCENTAGE: os.environ.get(_SM_PERCENTAGE, f"{share:g}")}


def has_own_sms(ranks: int, device: str) -> bool:
    """In a rank: whether it shares its GPU, but no SMs."""
    share = os.environ.get(_SM_PERCENTAGE) or 100
    return shares_gpu(ranks, device) and float(share) * ranks_per_gpu(ranks) <= 100


@contextlib.contextmanager
def private_mps() -> Iterator[dict[str, str]]:
    """Run an MPS daemon, so that ranks on one GPU run at once instead of taking turns.

    Yields the variables that a rank must have before it first uses CUDA: none where there is
    no GPU or a daemon already runs. No setting of the GPU changes.
    """
    gpus = torch.cuda.device_count()
    if not gpus or under_mps():
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="tccl-mps-", ignore_cleanup_errors=True) as home:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": home, "CUDA_MPS_LOG_DIRECTORY": home}
        control = functools.partial(
            subprocess.run, env=os.environ | variables, timeout=20, start_new_session=True
        )
        try:
            control([MPS_CONTROL, "-d"], check=True)
        except (OSError, subprocess.SubprocessError) as error:
            raise LaunchError(f"ranks that share a GPU need {MPS_CONTROL}: {error}") from error
        if "CUDA_VISIBLE_DEVICES" in os.environ:  # The daemon renumbers the GPUs that it sees.
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
        try:
            yield variables
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                control([MPS_CONTROL], input=b"quit -t 10\n")


@dataclass(frozen=True)
class _Spec:
    function: Callable[..., None]
    arguments: tuple[Any, ...]
    ranks: int
    device: str
    store_address: tuple[str, int]
    store_prefix: str


@dataclass(frozen=True)
class _Failure:
    text: str


def launch(
    function: Callable[..., None],
    *arguments: Any,
    ranks: int,
    device: str,
    deadline_s: float | None,
    silence_s: float | None = None,
    environment: Mapping[str, str] | None = None,
    receive: Callable[[Any], None] = lambda message: None,
) -> None:
    """Call `function(Rank, *arguments)` in `ranks` new processes, on "cuda" or "cpu".

    GPUs are dealt round robin, under MPS if ranks share one. Messages reach `receive` as they
    are sent, so a failure loses none; after the first, a pause of `silence_s` counts as a hang.
    Under torchrun each process starts just its own rank, and receives just that rank's messages.
    """
    if device == "cuda" and not torch.cuda.device_count():
        raise LaunchError("there is no GPU")
    if torchrun_ranks() not in (None, ranks):
        raise LaunchError(f"{ranks} ranks were asked for, but torchrun started {torchrun_ranks()}")
    store = _store()
    prefix = f"tccl/launch/{next(_launch_numbers)}"
    spec = _Spec(function, arguments, ranks, device, (store.host, store.port), prefix)
    variables = dict(environment or {})
    with contextlib.ExitStack() as stack:
        if shares_gpu(ranks, device):
            if is_leader():
                store.set(f"{prefix}/mps", json.dumps(stack.enter_context(private_mps())))
            variables = NCCL_ON_SHARED_GPU | json.loads(store.get(f"{prefix}/mps")) | variables
        indices = [int(os.environ["RANK"])] if torchrun_ranks() else range(ranks)
        running = dict(stack.enter_context(_started(spec, index, variables)) for index in indices)
        _supervise(running, deadline_s or math.inf, silence_s or math.inf, receive)


@functools.cache
def _store() -> TCPStore:
    if torchrun_ranks():
        if os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
            raise LaunchError("all ranks must be on one machine")
        return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


@contextlib.contextmanager
def environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _started(
    spec: _Spec, index: int, variables: Mapping[str, str]
) -> Iterator[tuple[Connection, BaseProcess]]:
    # A fork skips importing torch again, but the loader and torch read some variables only once.
    fresh = spec.device == "cuda" or variables
    context: Any = multiprocessing.get_context("spawn" if fresh else "forkserver")
    context.set_forkserver_preload([__name__])
    reader, writer = context.Pipe(duplex=False)
    with environment_with(variables):
        process = context.Process(
            target=_rank_main, args=(spec, index, dict(os.environ), writer), name=f"rank {index}"
        )
        process.start()
    writer.close()
    try:
        yield reader, process
    finally:
        process.kill()
        process.join(10)
        reader.close()


def _supervise(
    running: dict[Connection, BaseProcess],
    deadline_s: float,
    silence_s: float,
    receive: Callable[[Any], None],
) -> None:
    end, complaint = time.monotonic() + deadline_s, f"did not finish within {deadline_s:.3g} s"
    next_word_by = math.inf
    while running:
        ready = wait(list(running), timeout=0.1)
        if time.monotonic() > (end if ready else min(end, next_word_by)):
            _show_stacks(list(running.values()))
            if next_word_by < end:
                complaint = f"made no progress for {silence_s:g} s"
            raise LaunchError(f"the ranks {complaint}")
        for reader in [reader for reader in running if reader in ready]:
            _read(reader, running, receive)
            next_word_by = time.monotonic() + silence_s


def _read(
    reader: Connection, running: dict[Connection, BaseProcess], receive: Callable[[Any], None]
) -> None:
    process = running[reader]
    try:
        message = reader.recv()
    except EOFError:
        process.join(10)
        del running[reader]
        if not process.exitcode:
            return
        complaint = f"ended with status {process.exitcode}"
    else:
        if not isinstance(message, _Failure):
            receive(message)
            return
        complaint = f"failed: {message.text}"
    _drain(running, receive)
    raise LaunchError(f"{process.name} {complaint}")


def _drain(readers: Mapping[Connection, BaseProcess], receive: Callable[[Any], None]) -> None:
    for reader in readers:
        with contextlib.suppress(EOFError):
            while reader.poll() and not isinstance(message := reader.recv(), _Failure):
                receive(message)


def _show_stacks(processes: list[BaseProcess]) -> None:
    for process in processes:
        if process.pid and process.is_alive():
            print(f"{process.name} is at:", file=sys.stderr, flush=True)
            os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.05)


def _exit_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)


def _rank_main(spec: _Spec, index: int, variables: dict[str, str], writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher answers Ctrl-C for all.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    os.environ.clear()
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo"} | variables)
    try:
        _run_rank(spec, index, writer)
    except Exception as error:
        bad_input = isinstance(error, ValueError | OSError)
        trace = f"{first_line(error)}\n{traceback.format_exc()}"
        writer.send(_Failure(str(error) if bad_input else trace))
        signal.pause()  # Leaving would make the peers fail too, and hide the cause.
    sys.stdout.flush()
    os._exit(0)


def _run_rank(spec: _Spec, index: int, writer: Connection) -> None:
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if spec.device == "cuda":
        device = torch.device("cuda", index % torch.cuda.device_count())
        torch.cuda.set_device(device)
    store = PrefixStore(spec.store_prefix, TCPStore(*spec.store_address))
    spec.function(Rank(index, spec.ranks, device, store, writer.send), *spec.arguments)
    # A rank that left early would look dead to peers that are still at work.
    store.set(f"done/{index}", "")
    store.wait([f"done/{peer}" for peer in range(spec.ranks)])
