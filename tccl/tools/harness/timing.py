"""Time work on all ranks. They coordinate through the default group, which is never measured."""

import ctypes
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist

from tccl.tools.harness.collectives import Call
from tccl.tools.launch import Rank


def join(rank: Rank, timeout_s: float) -> None:
    """Makes the default group, and leaves the default stream, which cannot be captured."""
    rank.init_process_group("gloo", timeout_s)
    if rank.device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def over_ranks(values: Sequence[float], op: str = "max") -> list[float]:
    """Combines each value with the other ranks'."""
    combined = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(combined, getattr(dist.ReduceOp, op.upper()))
    return combined.tolist()


def first_complaint(own: str) -> str:
    """The lowest rank's that is not empty."""
    if not over_ranks([bool(own)])[0]:
        return ""
    complaints = [""] * dist.get_world_size()
    dist.all_gather_object(complaints, own)
    return next(filter(None, complaints))


def run_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this does not empty the cache, which would unshare it."""
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        run_all(calls)
    finally:
        graph.capture_end()
    graph.instantiate()
    return graph


def as_batch(calls: Sequence[Call], in_graph: bool) -> Call:
    return capture(calls).replay if in_graph else partial(run_all, calls)


def widest_grid(graph: torch.cuda.CUDAGraph, without: torch.cuda.CUDAGraph | None = None) -> int:
    """The most CTAs that a kernel of the graph launches, leaving out those of `without`."""
    return max(_grids(graph) - (_grids(without) if without else Counter()), default=0)


def _grids(graph: torch.cuda.CUDAGraph) -> Counter[int]:
    driver = ctypes.CDLL("libcuda.so.1")
    handle, count = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    driver.cuGraphGetNodes(handle, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    driver.cuGraphGetNodes(handle, nodes, ctypes.byref(count))
    grids = []
    for node in nodes:
        # CUDA_KERNEL_NODE_PARAMS starts with a pointer and the grid. Other nodes give an error.
        words = (ctypes.c_uint32 * 32)()
        if not driver.cuGraphKernelNodeGetParams_v2(ctypes.c_void_p(node), words):
            grids.append(words[2] * words[3] * words[4])
    return Counter(grids)


class Stopwatch:
    """Marks moments on the current stream, or on the host where there is no GPU."""

    def __init__(self, marks: int, device: torch.device, in_graph: bool = False) -> None:
        self._device = device
        self._seconds = [0.0] * marks
        self._events = [
            torch.cuda.Event(enable_timing=True, external=in_graph)
            for _ in range(marks if device.type == "cuda" else 0)
        ]

    def mark(self, index: int) -> None:
        if self._events:
            self._events[index].record()
        else:
            self._seconds[index] = time.perf_counter()

    def around(self, calls: Sequence[Call]) -> list[Call]:
        """The calls, with a mark before, between and after them."""
        marks: list[Call] = [partial(self.mark, index) for index in range(len(calls) + 1)]
        return [step for pair in zip(marks, calls, strict=False) for step in pair] + marks[-1:]

    def slowest_laps_us(self) -> list[float]:
        synchronize(self._device)
        if self._events:
            laps = [1e3 * a.elapsed_time(b) for a, b in itertools.pairwise(self._events)]
        else:
            laps = [1e6 * (b - a) for a, b in itertools.pairwise(self._seconds)]
        return over_ranks(laps)


def time_us(run: Call, device: torch.device, repeats: int) -> float:
    """The slowest rank's time for one of `repeats` runs, back to back."""
    stopwatch = Stopwatch(2, device)
    synchronize(device)
    dist.barrier()
    run()  # Ranks leave a host barrier at different moments; this lines them up.
    stopwatch.mark(0)
    run_all([run] * repeats)
    stopwatch.mark(1)
    return stopwatch.slowest_laps_us()[0] / repeats


def interleave(samplers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Takes one sample of each in turn, so that drift in clocks or load falls on all alike.

    Each round is shuffled, since a sampler inherits the clock that the one before it left.
    """
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for seed in range(rounds):  # All ranks must take the same order.
        for name in random.Random(seed).sample(list(samplers), len(samplers)):
            samples[name].append(samplers[name]())
    return samples
