"""A mix of calls that can be run many times, on changing data, and checked exactly."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tccl.tools.harness.collectives import Call, RankView, torch_call
from tccl.tools.harness.timing import capture, run_all, synchronize
from tccl.tools.harness.workload import ALIGNMENT_BYTES, Shape, Workload
from tccl.tools.launch import Rank

_DELAYS = 2  # on each rank in each run
_MOST_DELAY_US = 300
_CYCLES_PER_US = 2000


@dataclass(frozen=True)
class Part:
    """`calls` calls of one shape. If `skewed`, each rank's buffers are misaligned differently."""

    shape: Shape
    calls: int
    root: int = 0
    op: str = "sum"
    skewed: bool = False
    whole: bool = False

    def heap_bytes(self, ranks: int) -> int:
        return self.calls * self.shape.slot_bytes(ranks) + ALIGNMENT_BYTES

    def __str__(self) -> str:
        shape = self.shape
        place = "in place" if shape.in_place else "out of place"
        return f"{shape.collective} of {shape.count} {shape.dtype}, {place}"


class Gemms:
    """Matrix products that compete with the collectives for the GPU, or for the cores."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        width, dtype = (4096, torch.bfloat16) if on_gpu else (128, torch.float32)
        self._factor, self._product = torch.randn(2, width, width, dtype=dtype, device=device)
        self._stream = torch.cuda.Stream() if on_gpu else None

    def start(self) -> None:
        multiply = partial(torch.mm, self._factor, self._factor, out=self._product)
        if self._stream is None:
            multiply()
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run_all([multiply] * 2)


def _fall_behind(device: torch.device, microseconds: int) -> None:
    if device.type == "cuda":
        torch.cuda._sleep(microseconds * _CYCLES_PER_US)
    else:
        time.sleep(microseconds / 1e6)


class Case:
    """The parts' calls, shuffled alike on all ranks. Each rank lags at places of its own."""

    def __init__(
        self, rank: Rank, group: Any, parts: Sequence[Part], heap: torch.Tensor, gemms: Gemms
    ) -> None:
        self.group, self._parts, self._gemms, self._device = group, parts, gemms, rank.device
        self._workloads: list[Workload] = []
        self._steps: list[Call] = []
        for part in parts:
            self._add(part, RankView(rank.index, rank.count, part.root), heap)
            heap = heap[part.heap_bytes(rank.count) :]
        self.calls = len(self._steps)
        random.Random(0).shuffle(self._steps)
        own = random.Random(f"{rank.index} {parts}")
        for _ in range(_DELAYS):
            delay = partial(_fall_behind, rank.device, own.randrange(_MOST_DELAY_US))
            self._steps.insert(own.randrange(self.calls), delay)
        self._graph: torch.cuda.CUDAGraph | None = None

    def _add(self, part: Part, view: RankView, heap: torch.Tensor) -> None:
        skew = part.shape.skew_bytes(view.rank) if part.skewed else 0
        workload = Workload(part.shape, view, heap[skew:], part.calls, part.whole, part.op)
        self._workloads.append(workload)
        self._steps += [
            torch_call(part.shape.collective, view, *pair, self.group, part.op)
            for pair in workload.buffers()
        ]

    def run(self, mode: str) -> str:
        """Makes each call once, "eager" or from a "graph". Returns what was wrong, if anything."""
        if mode == "graph" and self._graph is None:
            self._graph = capture(self._steps)
        for workload in self._workloads:
            workload.refill()
        self._gemms.start()
        if mode == "graph" and self._graph is not None:
            self._graph.replay()
        else:
            run_all(self._steps)
        wrong = torch.stack([workload.count_wrong() for workload in self._workloads]).tolist()
        synchronize(self._device)
        faults = (
            f"{count} wrong elements in {part}, {mode}"
            for part, count in zip(self._parts, wrong, strict=True)
            if count
        )
        return next(faults, "")
