"""Finds the CUDA graph of an engine's step, and times it by the GPU's clock."""

import itertools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

REPLAYS = 20  # in a sample


def graphs_replayed_by(step: Callable[[], object]) -> list[Any]:
    """vLLM's model runners each keep their graphs in another place, but all must replay them."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay

    def noting(graph: Any) -> None:
        graphs.append(graph)
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", noting):
        step()
    return graphs


def replay_times_ms(graph: Any, samples: int, hosts: dist.ProcessGroup) -> list[float]:
    """The slowest rank's in each sample. `hosts` is the ranks' group on the CPU."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    dist.barrier(hosts)
    for mark in marks:  # The replays before the first mark line the ranks up.
        for _ in range(REPLAYS):
            graph.replay()
        mark.record()
    torch.cuda.synchronize()
    laps = torch.tensor([a.elapsed_time(b) / REPLAYS for a, b in itertools.pairwise(marks)])
    dist.all_reduce(laps, dist.ReduceOp.MAX, hosts)
    return laps.tolist()
