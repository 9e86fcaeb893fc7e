"""PyTorch's own distributed_test, run against tccl on CPU. It is a unittest program."""

import inspect
import multiprocessing
import os
import re
import unittest

os.environ.update(BACKEND="tccl", WORLD_SIZE="3")

import torch
from torch.testing._internal.common_distributed import DistTestCases

# The suite reads these tables as it is imported.
for backends in DistTestCases.backend_feature.values():
    backends.add("tccl")

from torch.testing._internal.distributed import distributed_test  # noqa: E402

EXCLUDED = {
    "test_ddp_logging_data_cpu": "it knows only the names of built-in backends",
}
# The suite keeps these for built-in backends or for eight ranks, though they run here too.
ADDED = re.compile(
    r"test_(all_to_all.*|batch_isend_irecv_gloo.*|get_future"
    r"|(all_gather|all_reduce|barrier|broadcast|gather|reduce|scatter)(_coalesced)?_group.*)"
)


class Tccl(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


def needs_gpus(test):
    """Such a test would start its ranks, only for them to skip it."""
    if not hasattr(test, "__wrapped__"):
        return False
    if "device_count" in test.__code__.co_names:
        # Some ask for GPUs only under NCCL.
        return "backend" not in inspect.getclosurevars(test).nonlocals
    return needs_gpus(test.__wrapped__)


def adapt():
    for name in unittest.defaultTestLoader.getTestCaseNames(Tccl):
        test = getattr(Tccl, name)
        if name in EXCLUDED:
            setattr(Tccl, name, unittest.skip(EXCLUDED[name])(test))
        elif ADDED.fullmatch(name) and "cuda" not in name:
            bare = inspect.unwrap(test)
            bare.__unittest_skip__ = False
            setattr(Tccl, name, bare)
        elif needs_gpus(test):
            setattr(Tccl, name, unittest.skip("it needs GPUs")(test))


if __name__ == "__main__":
    torch.set_num_threads(1)
    adapt()
    unittest.main(verbosity=2)
