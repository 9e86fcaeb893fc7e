"""Memory whose release tccl is not told of is never shared, and works all the same."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tccl
from harness import MIB, Call, Case, check, counting, cuda_only, on_ranks, with_env
from harness.forms import every_variant
from harness.scripts import build_library

pytestmark = cuda_only


def check_stays_staged(me):
    call = Call(me, Case("all_reduce", 4 * MIB))
    with counting(me) as taken:
        for seed in range(10):
            call.check(seed)
    assert (taken.calls, taken.staged_because) == ({"staged": 10}, {"unregistered": 10})
    assert tccl.stats()["memory"]["shared_bytes"] == 0
    for case in every_variant(100_001, async_op=True):
        check(me, case)


@with_env(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
@on_ranks(2)
def test_cuda_malloc_async(me):
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    check_stays_staged(me)


@pytest.fixture
def library(tmp_path):
    return build_library(Path(__file__).with_name("cuda_malloc.cu"), tmp_path)


@on_ranks(2, init=False, reuse=False)
def test_a_pluggable_allocator(me, library):
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "allocate", "release")
    torch.cuda.memory.change_current_allocator(allocator)
    me.init()
    check_stays_staged(me)


@pytest.fixture
def slab(tmp_path):
    return build_library(Path(__file__).with_name("slab.cu"), tmp_path)


@on_ranks(2, reuse=False)
def test_a_pool_whose_segments_are_parts_of_one_allocation(me, slab):
    allocator = torch.cuda.memory.CUDAPluggableAllocator(slab, "allocate", "release")
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        first, second = me.full(8 * MIB, 7), me.full(8 * MIB, 0)
    with counting(me) as taken:
        for value in range(10):
            dist.all_reduce(second.fill_(value + me.rank))
            assert second.min() == second.max() == 2 * value + 1
            time.sleep(0.02)
    assert first.min() == first.max() == 7
    assert taken.calls == {"staged": 10}
    assert "refused" in taken.staged_because
    del first, second, pool
