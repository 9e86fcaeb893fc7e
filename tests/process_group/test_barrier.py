"""In a GPU job, a barrier has an order apart from the CPU collectives."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint

import tccl
from failure.helpers import fails
from harness import cpu_only, cuda_only, on_ranks, within
from harness.steps import occupy_stream

either_host = pytest.mark.parametrize("handed_on", [False, True])


def gpu_job_group(me, handed_on=False, **settings):
    """Where there is no GPU, the last rank alone says that it sees one."""
    gpus = torch.cuda.device_count() or me.rank == me.size - 1
    with mock.patch("torch.cuda.device_count", return_value=int(gpus)):
        return me.group(host_id=me.rank * handed_on, **settings)


@either_host
@on_ranks(2, 3)
def test_cpu_collectives_of_another_thread_do_not_disturb_it(me, handed_on):
    group, tensor = gpu_job_group(me, handed_on), torch.ones(5)
    if me.rank:
        dist.barrier(group)
    summing = ThreadPoolExecutor(1).submit(dist.all_reduce, tensor, group=group)
    if me.rank == 0:
        time.sleep(0.1)
        dist.barrier(group)
    summing.result()
    assert tensor.tolist() == [me.size] * 5


@on_ranks(2, 3)
def test_it_goes_on_beside_an_async_save(me, tmp_path):
    group = gpu_job_group(me)
    state = {f"weight {index}": me.full(5000, index) for index in range(6)}
    saving = checkpoint.async_save(state, checkpoint_id=tmp_path, process_group=group)
    for step in range(60):
        time.sleep(0.005 * (step % me.size == me.rank))
        dist.barrier(group)
    saving.result()
    loaded = {name: torch.zeros_like(weight) for name, weight in state.items()}
    checkpoint.load(loaded, checkpoint_id=tmp_path, process_group=group)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


@cpu_only
@either_host
@on_ranks(3)
def test_it_still_follows_the_cpu_calls_that_all_ranks_have_made(me, handed_on):
    group, tensors = gpu_job_group(me, handed_on), [me.full(8_000_000, 1) for _ in range(3)]
    dist.barrier(group)
    for tensor in tensors:
        dist.all_reduce(tensor, group=group, async_op=True)
    dist.barrier(group)
    assert [tensor[-1].item() for tensor in tensors[::-1]] == [3] * 3


@either_host
@on_ranks(2)
def test_even_the_first_asynchronous_one_returns_before_the_others_come(me, handed_on):
    group = gpu_job_group(me, handed_on)
    if me.rank:
        me.meet()
    barrier = dist.barrier(group, async_op=True)
    if me.rank == 0:
        assert not barrier.is_completed()
        me.meet()
    barrier.wait()
    me.meet()


@on_ranks(3)
def test_it_names_a_rank_that_never_comes(me):
    group = gpu_job_group(me)
    me.meet()
    group.set_timeout(timedelta(seconds=0.5))
    if me.rank != 1:
        with within(1.5, least_s=0.3), fails("timed out after 0.5 s waiting for rank 1$"):
            dist.barrier(group)


@on_ranks(2)
def test_it_names_a_rank_that_destroys_the_group(me):
    group = gpu_job_group(me)
    if me.rank == 0:
        dist.irecv(torch.ones(1), 1, group)
        dist.destroy_process_group(group)
    else:
        with within(3), fails("rank 0 is destroying the group", "a collective of rank 1"):
            dist.barrier(group)


@cuda_only
@on_ranks(3, init=False, reuse=False)
def test_it_works_when_some_ranks_have_used_cuda_and_while_suspended(me):
    if me.rank:
        me.select_device()
        message = me.full(4, 1)
    me.meet()  # On a busy GPU, CUDA can take longer to start than the group waits.
    dist.init_process_group("tccl", timeout=timedelta(seconds=30))
    if me.rank:
        (dist.send if me.rank == 1 else dist.recv)(message, 3 - me.rank)
    dist.barrier()
    assert torch.cuda.is_initialized() == (me.rank > 0)
    me.warm_up()
    tccl.suspend()
    dist.barrier()
    tccl.resume()


@cuda_only
@on_ranks(2)
def test_it_waits_for_the_current_stream_before_the_first_cuda_call(me):
    occupy_stream(0.2)
    dist.barrier()
    assert torch.cuda.current_stream().query()


@cuda_only
@on_ranks(2)
def test_an_asynchronous_one_leaves_the_host_free(me):
    me.warm_up()
    if me.rank:
        me.meet()
    summing = dist.all_reduce(me.full(9, 1), async_op=True)
    barrier = dist.barrier(async_op=True)
    if me.rank == 0:
        assert not barrier.is_completed()
        me.meet()
    barrier.wait()
    assert summing.is_completed()
