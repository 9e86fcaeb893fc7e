"""The plugin's adapter, without vLLM."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist

import tccl
from harness import MIB, capture, cpu_only, cuda_only, eventually, on_ranks
from tccl.vllm.adapter import Adapter, operator_group
from vllm_plugin.shapes import calls, check_even, check_uneven, part, total


def opened(me, ranks=None):
    return contextlib.closing(Adapter(ranks or range(me.size), me.device, "tp:0"))


@on_ranks(2, 3)
def test_collectives_are_right_and_counted(me):
    ranks = list(range(me.size))
    with opened(me) as adapter:
        before = calls(adapter.stats())
        made = check_even(me, ranks, adapter)
        made += check_uneven(me, ranks, adapter.all_gather, adapter.reduce_scatter)
        me.sync()
        assert calls(adapter.stats()) == before + made


@on_ranks(4)
def test_each_tensor_parallel_group_is_made_by_its_own_ranks(me):
    ranks = [0, 1] if me.rank < 2 else [2, 3]
    with opened(me, ranks) as adapter:
        check_even(me, ranks, adapter)


@on_ranks(2)
def test_sizes_that_do_not_fit_are_refused(me):
    x = me.full(5, 1)
    with opened(me) as adapter:
        with pytest.raises(ValueError, match=r"a length of 5 cannot be cut into \[2, 2\]"):
            adapter.reduce_scatter(x, 0)
        with pytest.raises(ValueError, match=r"sizes are \[5\], for 2 ranks"):
            adapter.all_gather(x, 0, [5])
        with pytest.raises(ValueError, match=f"but rank {me.rank} has 5"):
            adapter.all_gather(x, 0, [1, 2])


@cpu_only
@on_ranks(2)
def test_a_group_that_tccl_cannot_serve_is_refused(me):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCCL_HOST_ID", str(me.rank))
        with pytest.raises(dist.DistBackendError, match="forbids handing it on"):
            Adapter([0, 1], me.device, "tp:0")


@cuda_only
@on_ranks(2, reuse=False)
def test_no_rank_holds_on_to_what_a_trial_run_has_freed(me):
    with opened(me) as adapter:
        held = lambda: adapter.stats()["memory"]["mapped_bytes"]  # noqa: E731
        before, x = held(), torch.ones(16 * MIB, device=me.device)
        for _ in range(3):
            adapter.all_reduce(x)
        eventually(lambda: held() >= before + 64 * MIB, "the peer's tensor is mapped")
        me.sync()
        x = None
        if me.rank:
            time.sleep(0.2)  # Longer than a rank lingers in empty_cache for its peers.
        adapter.return_freed_memory()
        assert held() <= before


@cuda_only
@on_ranks(2, 4)
def test_a_captured_step_replays_before_and_after_sleep(me):
    ranks, shape = range(me.size), (8, 1024)
    x, residual, weight = part(me, 0, shape), part(me, 9, shape), part(me, 8, shape[1:])
    sizes, results = [8 - me.size + 1] + [1] * (me.size - 1), {}

    def step():
        results["sum"] = adapter.all_reduce(x)
        results["gathered"] = adapter.all_gather(x, -1)
        results["part"] = adapter.reduce_scatter(x, 0, sizes)
        results["normed"], results["total"] = torch.ops.tccl.all_reduce_add_rms_norm(
            x, residual, weight, 1e-6, operator_group("tp:0")
        )

    def replay(seed):
        x.copy_(part(me, me.rank, shape, seed))
        graph.replay()
        summed = total(me, ranks, shape, seed)
        assert torch.equal(results["sum"], summed)
        assert torch.equal(results["part"], summed.split(sizes)[me.rank])
        parts = [part(me, rank, shape, seed) for rank in ranks]
        assert torch.equal(results["gathered"], torch.cat(parts, -1))
        assert torch.equal(results["total"], summed + residual)
        normed = torch.rms_norm(summed + residual, shape[1:], eps=1e-6) * weight
        torch.testing.assert_close(results["normed"], normed)
        tccl.check()

    with opened(me) as adapter:
        workspace = adapter.stats()["memory"]["workspace_bytes"]
        assert workspace > 0
        graph = capture(step)  # with no eager call before it but the adapter's own
        replay(1)
        assert adapter.stats()["memory"]["workspace_bytes"] == workspace
        for asleep in (True, True, False, False):
            adapter.set_asleep(asleep)
            assert adapter.stats()["memory"]["suspended"] == asleep
        replay(2)
