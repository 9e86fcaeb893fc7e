"""The operators of tccl.ops at the sizes of a decode step, in a CUDA graph."""

from functools import partial

import torch
import torch.distributed as dist
from steps import CTAS, compare_steps, show_steps

from tccl.tools.bench.decode.add_norm import add_rms_norm
from tccl.tools.bench.decode.communicators import BackendCommunicator, communicator_over
from tccl.tools.harness import nccl
from tccl.tools.harness.backends import BACKENDS, Setup, backend_variables
from tccl.tools.harness.timing import as_batch, over_ranks, run_all
from tccl.tools.launch import environment_with

WIDTH, EPS = 8192, 1e-6
FUSED_TOKENS, PLAIN_TOKENS = (1, 2, 4, 8, 16), (1, 2, 4, 8, 16, 32, 64)
LEAST_FUSED_SPEED_UP, LEAST_PLAIN_SPEED_UP = 2, 1
MOST_ERROR = 0.02  # a few roundings to bfloat16
SIZES = {"cuda": (100, 10), "cpu": (2, 1)}  # calls in a batch; batches in a step
SYMMETRIC = ("torch-one-shot", "torch-two-shot")


class OneShotCommunicator(BackendCommunicator):
    def all_reduce(self, x):
        return torch.ops.symm_mem.one_shot_all_reduce(x, "sum", dist.group.WORLD.group_name)


class Calls:
    """Each has its own input in `heap`, which is symmetric memory for a library that needs that."""

    def __init__(self, rank, comm, heap, tokens, fused):
        count, self._batches = SIZES[rank.device.type]
        self.groups, self._rank, self._comm, self._fused = comm.tccl_groups, rank, comm, fused
        self._inputs = heap.view(torch.bfloat16)[: count * tokens * WIDTH].view(count, tokens, -1)
        self._residuals, self._outputs = torch.empty_like(self._inputs), [None] * count
        self._weight = torch.linspace(0.5, 1.5, WIDTH).to(self._inputs)
        self._refill(seed=0)
        self._call(0)  # Kernels are compiled and loaded here, outside the capture.
        calls = [partial(self._call, index) for index in range(count)]
        self._batch = as_batch(calls, in_graph=heap.is_cuda)

    def _call(self, index):
        x, residual, comm = self._inputs[index], self._residuals[index], self._comm
        if self._fused:
            self._outputs[index], _ = comm.all_reduce_add_rms_norm(x, residual, self._weight, EPS)
        else:
            self._outputs[index] = comm.all_reduce(x)

    def _refill(self, seed):
        """Returns the sum of the ranks' new inputs."""
        generator = torch.Generator(self._rank.device).manual_seed(seed)
        terms = self._inputs.new_empty(self._rank.count, *self._inputs.shape)
        self._inputs.copy_(terms.normal_(generator=generator)[self._rank.index])
        self._residuals.normal_(generator=generator)
        return terms.sum(0, dtype=torch.float32)

    def step(self):
        run_all([self._batch] * self._batches)

    def outcome(self):
        """The relative error of the worst token on any rank."""
        expected = self._refill(seed=1)
        if self._fused:
            expected, _ = add_rms_norm(expected, self._residuals.float(), self._weight, EPS)
        self._batch()
        errors = (torch.stack(self._outputs) - expected).norm(dim=2) / expected.norm(dim=2)
        return over_ranks([errors.nan_to_num(torch.inf).max().item()])[0]


def connect(setup, name):
    backend = BACKENDS["torch-symmetric" if name in SYMMETRIC else name](setup)
    backend.connect()
    return OneShotCommunicator(backend) if name == "torch-one-shot" else communicator_over(
        backend
    ), backend.heap


def measure(comparison, others, token_counts, fused, rounds):
    rank = comparison.rank
    size = SIZES[rank.device.type][0] * max(token_counts) * WIDTH * torch.bfloat16.itemsize
    heap = torch.empty(size, dtype=torch.uint8, device=rank.device)
    setup = Setup(rank.device, heap, CTAS, comparison.timeout_s, nccl.LOADED_LIBRARY)
    names = [name for name in ("tccl", *others) if name not in comparison.dropped]
    comms = {name: comparison.run_as(name, connect, setup, name) for name in names}
    for tokens in token_counts:
        makers = {name: partial(Calls, rank, *comms[name], tokens, fused) for name in comms}
        compare_steps(comparison, f"{tokens} x {WIDTH}", makers, rounds)


def compare(bench, title, others, token_counts, fused):
    """Returns tccl's speed-up for each number of ranks, other backend and case."""
    rank_counts, rounds = ((2, 4), 7) if bench.on_gpu else ((2,), 1)
    calls, batches = SIZES[bench.device]
    title, speed_ups = f"{title}; bf16, {calls * batches} calls a step", {}
    for ranks in rank_counts:
        with environment_with(backend_variables(ranks, bench.device)):
            arguments = (others, token_counts, fused, rounds)
            figures = bench.run(measure, *arguments, ranks=ranks, deadline_s=90, timeout_s=30)
        for other in others:
            bench.baseline = other
            pair = [figure for figure in figures if figure.backend in ("tccl", other)]
            for ours, theirs in show_steps(bench, title, "error", pair):
                assert max(ours.outcome, theirs.outcome) <= MOST_ERROR, (ours, theirs)
                speed_ups[ranks, other, ours.case] = theirs.milliseconds / ours.milliseconds
    assert len(speed_ups) == len(rank_counts) * len(others) * len(token_counts)
    return speed_ups


def test_fused_against_all_reduce_then_add_and_norm(bench):
    title = "AllReduce, add and RMSNorm in one launch, against two"
    speed_ups = compare(bench, title, [bench.baseline], FUSED_TOKENS, fused=True)
    assert not bench.on_gpu or min(speed_ups.values()) >= LEAST_FUSED_SPEED_UP, speed_ups


def test_all_reduce_against_symmetric_memory(bench):
    others = SYMMETRIC if bench.on_gpu else [bench.baseline]
    speed_ups = compare(bench, "AllReduce of a few tokens", others, PLAIN_TOKENS, fused=False)
    assert not bench.on_gpu or min(speed_ups.values()) >= LEAST_PLAIN_SPEED_UP, speed_ups
