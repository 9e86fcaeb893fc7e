"""No byte that a call may still read or write is reused, whatever becomes of its tensor."""

import pytest
import torch
import torch.distributed as dist

from harness import MIB, cuda_only, on_ranks, with_env

COUNT = 8 * MIB  # More than a channel holds.

DETACHINGS = {
    "data": lambda x: setattr(x, "data", x.new_empty(1)),
    "set_": lambda x: x.set_(),
}


def take_freed_memory(me):
    return [me.full(COUNT, -1) for _ in range(3)]


def first_rank_ahead(me, step):
    """Rank 0 makes `step` before the others do. A first round loads the kernels."""
    me.warm_up()
    for ahead in (False, True):
        if ahead and me.rank:
            me.meet()
        finish = step()
        if ahead and not me.rank:
            me.meet()
        finish()
        me.sync()


def send_and_let_go(me, let_go, batched=False):
    def step():
        tensor = me.full(COUNT, 0 if me.rank else 5)
        if me.rank > 1:
            return lambda: None
        operation = dist.P2POp(dist.irecv if me.rank else dist.isend, tensor, 1 - me.rank)
        if batched:
            (work,) = dist.batch_isend_irecv([operation])
        else:
            work = operation.op(tensor, operation.peer)
        if me.rank == 0:
            let_go(tensor)
        successors = take_freed_memory(me)

        def finish():
            work.wait()
            assert me.rank == 0 or tensor.min() == tensor.max() == 5
            assert all(successor.max() == -1 for successor in successors)

        return finish

    first_rank_ahead(me, step)


@pytest.mark.parametrize("how", DETACHINGS)
@on_ranks(2, 3)
def test_a_sent_tensor_gets_other_data(me, how):
    send_and_let_go(me, DETACHINGS[how])


@cuda_only
@pytest.mark.parametrize("batched", [False, True])
@on_ranks(2, 3)
def test_a_sent_tensor_loses_its_storage(me, batched):
    send_and_let_go(me, lambda x: x.untyped_storage().resize_(0), batched)


@on_ranks(2)
def test_a_message_gets_other_data_inside_its_batch(me):
    tensor = me.full(1000, 0 if me.rank else 5)
    with dist._coalescing_manager(device=me.device):
        (dist.irecv if me.rank else dist.isend)(tensor, 1 - me.rank)
        if me.rank == 0:
            tensor.data = me.full(1000, 6)
    assert tensor.unique().tolist() == [5 if me.rank else 6]


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("how", DETACHINGS)
@on_ranks(2, 3)
def test_the_tensors_of_a_collective_get_other_data(me, how, strided):
    def step():
        block, gathered = me.full(COUNT, me.rank), me.full(2 * me.size * COUNT, 9)
        output = gathered[::2] if strided else gathered[: me.size * COUNT]
        result = output.detach()
        work = dist.all_gather_into_tensor(output, block, async_op=True)
        DETACHINGS[how](block)
        DETACHINGS[how](output)
        successors = take_freed_memory(me)

        def finish():
            work.wait()
            rows = result.view(me.size, -1)
            assert rows.amin(1).tolist() == rows.amax(1).tolist() == list(range(me.size))
            assert all(successor.max() == -1 for successor in successors)

        return finish

    first_rank_ahead(me, step)


def free_after_a_wait_elsewhere(me, kind):
    owner, waiter = torch.cuda.Stream(), torch.cuda.Stream()

    def step():
        gathered = me.full(2 * COUNT, 9)
        me.sync()
        with torch.cuda.stream(owner):
            block = me.full(COUNT, 5)
            if kind == "collective":
                work = dist.all_gather_into_tensor(gathered, block, async_op=True)
            else:
                work = dist.irecv(gathered[:COUNT], 0) if me.rank else dist.isend(block, 1)
            with torch.cuda.stream(waiter):
                work.wait()
            del block, work
            take_freed_memory(me)

        def finish():
            me.sync()
            received = gathered if kind == "collective" else gathered[: me.rank * COUNT]
            assert (received == 5).all()

        return finish

    first_rank_ahead(me, step)


@cuda_only
@pytest.mark.parametrize("kind", ["collective", "message"])
@on_ranks(2)
def test_an_input_is_freed_after_a_wait_on_another_stream(me, kind):
    free_after_a_wait_elsewhere(me, kind)


@cuda_only
@with_env(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
@on_ranks(2)
def test_the_same_under_cuda_malloc_async(me):
    for kind in ("collective", "message"):
        free_after_a_wait_elsewhere(me, kind)


@cuda_only
@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_memory_of_the_waiting_stream_is_free_at_once(me, async_op):
    """FSDP2's peak would otherwise depend on how far the host runs ahead."""
    addresses = []

    def step():
        for _ in range(4):
            tensor = me.full(COUNT, 1)
            addresses.append(tensor.data_ptr())
            if work := dist.all_reduce(tensor, async_op=async_op):
                work.wait()
            del tensor, work
        return lambda: None

    first_rank_ahead(me, step)
    assert len(set(addresses)) == 1
