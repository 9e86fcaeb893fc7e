"""Time the decoding of one model by several backends in turn."""

import gc
import math
import statistics
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tccl.tools.bench.decode.communicators import Communicator, connect
from tccl.tools.bench.decode.decoder import Decoder
from tccl.tools.bench.decode.plan import ALL_REDUCES, Plan
from tccl.tools.bench.decode.results import Case, DecodeResult
from tccl.tools.bench.decode.shard import load_shard
from tccl.tools.bench.decode.source import ModelError
from tccl.tools.bench.serving import Model
from tccl.tools.harness.comparison import Comparison, Trial
from tccl.tools.harness.counters import warm_up
from tccl.tools.harness.timing import Stopwatch, as_batch, over_ranks, synchronize, time_us


class _Inputs:
    """What the backends of one case share: the weights, the cache and the prompts."""

    def __init__(self, comparison: Comparison, model: Any, case: Case) -> None:
        rank, config = comparison.rank, model.config
        self.case, self.device, self.heartbeat = case, rank.device, comparison.heartbeat
        self.decoder = Decoder(model, rank.index, rank.count, case.batch, case.length)
        self.size = Model(config.num_hidden_layers, config.hidden_size, case.batch)
        generator, shape = torch.Generator().manual_seed(0), (case.batch, case.load.input_tokens)
        self.prompts = torch.randint(config.vocab_size, shape, generator=generator).to(rank.device)
        self.messages = model.lm_head.weight.new_empty(
            ALL_REDUCES[rank.device.type], case.batch, config.hidden_size
        )
        self.expected_logits: Tensor | None = None


class _DecodeTrial(Trial):
    def __init__(self, backend: str, comm: Communicator, inputs: _Inputs) -> None:
        self._backend, self._comm, self._inputs = backend, comm, inputs
        self._prefill = partial(inputs.decoder.prefill, comm, inputs.prompts, inputs.heartbeat)
        self._first_us: list[float] = []
        self._gaps_us: list[float] = []
        self._all_reduce_us: list[float] = []

    def _eager_step(self) -> None:
        self._logits = self._inputs.decoder.step(self._comm)

    def _start_alike(self) -> None:
        """Rounding may make the backends choose different first tokens."""
        self._prefill()
        self._inputs.decoder.replace_newest(self._inputs.prompts[:, 0])

    def warm_up(self) -> None:
        inputs, comm, in_graph = self._inputs, self._comm, self._inputs.case.mode == "graph"
        self._start_alike()
        self._eager_step()  # Kernels are compiled and loaded here, outside any capture.
        if inputs.expected_logits is None:
            inputs.expected_logits = self._logits.float()
        self._step = as_batch([self._eager_step], in_graph)
        calls = [partial(comm.all_reduce, message) for message in inputs.messages.normal_()]
        self._all_reduces = as_batch(calls, in_graph)

        def rehearse() -> None:
            self._all_reduces()
            self._start_alike()
            self._step()

        warm_up(rehearse, comm.tccl_groups, inputs.device)
        error = (self._logits - inputs.expected_logits).norm() / inputs.expected_logits.norm()
        [self._deviation] = over_ranks([error.nan_to_num(math.inf).item()])

    def sample_us(self) -> float:
        """Generates the whole workload. Returns the time from the first token to the last."""
        inputs, gaps = self._inputs, self._inputs.case.load.output_tokens - 1
        phases, tokens = Stopwatch(3, inputs.device), Stopwatch(gaps + 1, inputs.device)
        synchronize(inputs.device)
        dist.barrier()
        phases.mark(0)
        self._prefill()
        phases.mark(1)
        tokens.mark(0)
        for index in range(1, gaps + 1):
            self._step()
            tokens.mark(index)
            inputs.heartbeat()
        phases.mark(2)
        first_us, rest_us = phases.slowest_laps_us()
        self._first_us.append(first_us)
        self._gaps_us += tokens.slowest_laps_us()
        batch_us = time_us(self._all_reduces, inputs.device, 2)
        self._all_reduce_us.append(batch_us / len(inputs.messages.normal_()))
        return rest_us

    def result(self, samples_us: list[float]) -> DecodeResult:
        case, load, size = self._inputs.case, self._inputs.case.load, self._inputs.size
        samples = (samples_us, self._first_us, self._all_reduce_us)
        rest_us, first_us, all_reduce_us = map(statistics.median, samples)
        p50_us, p99_us = np.percentile(self._gaps_us, (50, 99)).tolist()
        return DecodeResult(
            backend=self._backend,
            mode=case.mode,
            workload=load.name,
            input_tokens=load.input_tokens,
            output_tokens=load.output_tokens,
            batch=case.batch,
            tokens_per_s=1e6 * case.batch * (load.output_tokens - 1) / rest_us,
            end_to_end_tokens_per_s=1e6 * case.batch * load.output_tokens / (first_us + rest_us),
            first_token_ms=first_us / 1e3,
            p50_ms=p50_us / 1e3,
            p99_ms=p99_us / 1e3,
            all_reduce_us=all_reduce_us,
            ceiling_tokens_per_s=case.batch * size.tokens_per_second(all_reduce_us),
            deviation=self._deviation,
        )


def measure_decoding(comparison: Comparison, plan: Plan) -> None:
    """A rank that finds a fault in the weights sends its ModelError."""
    rank, dtype, heartbeat = comparison.rank, getattr(torch, plan.dtype), comparison.heartbeat
    torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles a kernel for each new shape.
    try:
        model = load_shard(plan.source, rank.index, rank.count, rank.device, dtype, heartbeat)
    except ModelError as error:
        rank.send(error)
        return
    comms = connect(comparison, plan.backends)
    # A library's eager calls cost more once it has been captured.
    for case in sorted(plan.cases, key=lambda case: case.mode == "graph"):
        if comms and case not in comparison.finished:
            inputs = _Inputs(comparison, model, case)
            trials = {name: _DecodeTrial(name, comm, inputs) for name, comm in comms.items()}
            comparison.measure(case, "some cases", trials, plan.rounds)
            del inputs, trials
            gc.collect()
            torch.cuda.empty_cache()  # A rank on the same GPU may need this case's memory.
