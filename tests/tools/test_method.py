"""How a sweep times and checks calls, and sets its peers up. The GPU's libraries are stand-ins."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tccl.tools.bench.sweep import measure
from tccl.tools.harness import backends, vllm_kernels
from tccl.tools.harness.collectives import RankView
from tccl.tools.harness.workload import Shape

SWEEP = measure.Sweep((), (), "eager")
PLAIN, NORMED = Shape("all_reduce", 128), Shape("all_reduce", 128, norm_width=64)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def setup(device="cpu", budget=None, shared_limit=None):
    heap = torch.empty(1 << 16, dtype=torch.uint8)
    return backends.Setup(torch.device(device), heap, budget, 1, "", shared_limit)


class Alone(backends.OperatorBackend):
    """Right for one rank, unless it has a `fault`."""

    devices = ("cpu",)

    def __init__(self, fault=""):
        super().__init__(setup())
        self.fault = fault

    def all_reduce(self, x):
        return x.flip(-1) if self.fault == "order" else x.clone()

    def with_norm(self, x, residual, weight):
        total = residual.add_(self.all_reduce(x))
        return torch.rms_norm(total, weight.shape, None if self.fault else weight), total


def trial_of(backend, shape=PLAIN, after="fill"):
    return measure.SweepTrial("arm", backend, shape, SWEEP, RankView(0, 1), after)


def result_of(trial, rounds=1):
    trial.prepare()
    trial.warm_up()
    return trial.result([trial.sample_us() for _ in range(rounds)])


@pytest.mark.parametrize(
    ("after", "clock", "time_us"),
    [("fill", [30, 80], 5), ("gemm", [900, 970], 7), ("fill", [80, 30], 0.01), ("call", [80], 8)],
)
def test_a_time_is_what_ten_calls_add_to_the_other_kernels(
    one_rank, monkeypatch, after, clock, time_us
):
    readings = iter(clock)
    monkeypatch.setattr(measure, "time_us", lambda *_: next(readings))
    result = result_of(trial_of(Alone(), after=after))
    assert (result.after, result.time_us, result.wrong) == (after, time_us, 0)


@pytest.mark.parametrize(
    ("shape", "fault"), [(NORMED, ""), (PLAIN, "order"), (NORMED, "order"), (NORMED, "weight")]
)
def test_faults_that_filled_inputs_would_hide_are_counted(one_rank, shape, fault):
    assert bool(result_of(trial_of(Alone(fault), shape)).wrong) == bool(fault)


def test_the_variant_with_the_least_median_counts_and_so_do_all_wrong_elements(one_rank):
    steady, lucky = trial_of(Alone()), trial_of(Alone("order"))
    steady.sample_us, lucky.sample_us = iter([4, 5, 6]).__next__, iter([9, 1, 9]).__next__
    result = result_of(measure._FastestTrial([lucky, steady]), rounds=3)
    assert result.time_us == 5
    assert result.wrong > 0


@pytest.fixture
def communicators(monkeypatch):
    """Each NCCL communicator's least and most CTAs, and the mixing that it was made under."""
    made = []

    def communicator(library, max_ctas, stream, min_ctas):
        made.append((min_ctas, max_ctas, os.environ.get("NCCL_GRAPH_MIXING_SUPPORT")))

    monkeypatch.delenv("NCCL_GRAPH_MIXING_SUPPORT", raising=False)
    monkeypatch.setattr(
        backends.nccl, "Library", lambda _: SimpleNamespace(version=lambda: "2.32.3")
    )
    monkeypatch.setattr(backends.nccl, "Communicator", communicator)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    return made


@pytest.mark.parametrize(("budget", "fixed"), [(8, 8), (None, 32)])
def test_nccl_at_its_best_leaves_nccl_at_its_defaults_alone(communicators, budget, fixed):
    for name in ("nccl-best", "nccl"):
        backends.BACKENDS[name](setup("cuda", budget)).connect()
    assert communicators == [(None, budget, "0"), (fixed, fixed, "0"), (None, budget, None)]
    assert "NCCL_GRAPH_MIXING_SUPPORT" in backends.backend_variables(2, "cuda")["NCCL_NO_CACHE"]


def test_an_nccl_that_cannot_have_both_settings_is_not_called_best(monkeypatch):
    monkeypatch.setattr(
        backends.nccl, "Library", lambda _: SimpleNamespace(version=lambda: "2.28.9")
    )
    with pytest.raises(RuntimeError, match="reads NCCL_GRAPH_MIXING_SUPPORT just once"):
        backends.BACKENDS["nccl-best"](setup("cuda"))


@pytest.mark.parametrize("shared_gpu", [True, False])
def test_vllms_link_checks_are_skipped_only_on_a_shared_gpu(shared_gpu):
    def communicator(group, device, max_size):
        linked = module._can_p2p() and module.current_platform.is_fully_connected()
        return SimpleNamespace(disabled=not linked)

    platform = SimpleNamespace(is_fully_connected=bool)
    module = SimpleNamespace(_can_p2p=bool, current_platform=platform, CustomAllreduce=communicator)
    refusal = pytest.raises(RuntimeError, match="does not use its kernel")
    with contextlib.nullcontext() if shared_gpu else refusal:
        assert not vllm_kernels.connect(module, torch.device("cuda"), shared_gpu).disabled
    assert module._can_p2p is platform.is_fully_connected is bool
