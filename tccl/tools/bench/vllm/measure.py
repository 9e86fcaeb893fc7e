"""Times one backend's engine, in processes of its own."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tccl.tools.bench.serving import Load
from tccl.tools.bench.vllm.graphs import REPLAYS, graphs_replayed_by, replay_times_ms
from tccl.tools.bench.vllm.plan import STEP, Plan, is_tccl, variables_of
from tccl.tools.bench.vllm.results import VllmResult
from tccl.tools.harness.comparison import Comparison, Finished, Job
from tccl.tools.harness.results import Absence

_WARM_UP_TOKENS = 4  # tccl shares memory once it has met it again.
_SAMPLES_A_ROUND = 3


@dataclass(frozen=True)
class Round:
    """For each sequence, its tokens and the seconds from the start at which they came."""

    tokens: list[list[int]]
    times: list[list[float]]


def summarize(backend: str, load: Load, rounds: list[Round], tccl_calls: int) -> VllmResult:
    speeds = [sum(map(len, run.tokens)) / max(map(max, run.times)) for run in rounds]
    gaps = np.concatenate([np.diff(times) for run in rounds for times in run.times])
    batch, calls = len(rounds[0].tokens), tccl_calls // len(rounds)
    return _result(backend, load, batch, speeds, (gaps * 1e3).tolist(), calls)


def _result(
    backend: str, load: Load, batch: int, speeds: list[float], gaps_ms: list[float], calls: int
) -> VllmResult:
    p50, p99 = map(float, np.percentile(gaps_ms, (50, 99)))
    speed = statistics.median(speeds)
    spread = (max(speeds) - min(speeds)) / speed if len(speeds) > 1 else None
    case = (load.name, load.input_tokens, load.output_tokens, batch)
    return VllmResult(backend, *case, speed, p50, p99, calls, spread=spread)


class _Generation:
    """A batch on its way through an engine."""

    def __init__(self, engine: Any, load: Load, batch: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        greedy = SamplingParams(
            temperature=0,
            max_tokens=load.output_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        vocabulary = engine.model_config.get_vocab_size()
        prompts = np.random.default_rng(0).integers(vocabulary, size=(batch, load.input_tokens))
        for number, prompt in enumerate(prompts.tolist()):
            engine.add_request(str(number), {"prompt_token_ids": prompt}, greedy)
        self._engine, self._wanted = engine, batch * load.output_tokens
        self.round = Round([[] for _ in prompts], [[] for _ in prompts])
        self._start = time.perf_counter()

    def step(self) -> None:
        outputs, now = self._engine.step(), time.perf_counter() - self._start
        for output in outputs:
            number, new = int(output.request_id), output.outputs[0].token_ids
            self.round.tokens[number] += new
            self.round.times[number] += [now] * len(new)

    def finish(self) -> Round:
        while self._engine.has_unfinished_requests():
            self.step()
        if (made := sum(map(len, self.round.tokens))) != self._wanted:
            raise RuntimeError(f"vLLM made {made} tokens, not {self._wanted}")
        return self.round


@dataclass(frozen=True)
class _Subject:
    """A backend's running engine. `label` is its name in the tables."""

    engine: Any
    backend: str
    label: str
    rounds: int

    def _calls(self) -> int:
        if not is_tccl(self.backend):
            return 0
        paths = self.engine.collective_rpc("tccl_stats")[0]["paths"]
        return sum(path["calls"] for path in paths.values())

    def time_workload(self, load: Load, batch: int) -> tuple[VllmResult, object]:
        """The result comes with its tokens, if they mean anything."""
        short = replace(load, output_tokens=min(load.output_tokens, _WARM_UP_TOKENS))
        _Generation(self.engine, short, batch).finish()
        before = self._calls()
        rounds = [_Generation(self.engine, load, batch).finish() for _ in range(self.rounds)]
        result = summarize(self.label, load, rounds, self._calls() - before)
        return result, None if self.backend == "none" else rounds[0].tokens

    def time_step(self, batch: int) -> VllmResult | Absence:
        from vllm.distributed import get_world_group

        generation = _Generation(self.engine, STEP, batch)
        while not all(tokens := generation.round.tokens):
            generation.step()
        graphs = graphs_replayed_by(generation.step)
        outcome: VllmResult | Absence
        if len(graphs) != 1:
            outcome = Absence(self.label, STEP.name, "vLLM does not decode in one CUDA graph")
        elif max(map(len, tokens)) > STEP.output_tokens - 2:  # vLLM schedules a step ahead.
            reason = f"vLLM does not decode {batch} sequences at once"
            outcome = Absence(self.label, STEP.name, reason)
        else:
            torch.cuda.synchronize()
            before, samples = self._calls(), _SAMPLES_A_ROUND * self.rounds
            times = replay_times_ms(graphs[0], samples, get_world_group().cpu_group)
            calls = (self._calls() - before) // (REPLAYS * (samples + 1))
            speeds = [1e3 * batch / each for each in times]
            outcome = _result(self.label, STEP, batch, speeds, times, calls)
        generation.finish()  # tccl's plugin raises here if a replay failed.
        return outcome


def _measure_cases(comparison: Comparison, plan: Plan, subject: _Subject) -> None:
    for load, batch in plan.cases:
        if load != STEP:
            pairs = [subject.time_workload(load, batch)]
        elif isinstance(outcome := subject.time_step(batch), Absence):
            comparison.report(outcome)
            pairs = []
        else:
            pairs = [(outcome, None)]
        comparison.report(Finished((load, batch), pairs))


def measure_serving(comparison: Comparison, plan: Plan, backend: str) -> None:
    if comparison.dropped:
        return
    from tccl.tools.bench.vllm.engine import label_of, start_engine

    engine = start_engine(plan, backend, comparison.rank)
    subject = _Subject(engine, backend, label_of(plan, backend), plan.rounds)
    try:  # The timeout starts here.
        comparison.run_as(subject.label, _measure_cases, comparison, plan, subject)
    finally:
        if plan.device == "cpu":  # On a GPU the workers are the ranks, which end by themselves.
            engine.engine_core.shutdown()


def jobs(plan: Plan, backends: Sequence[str], timeout_s: float) -> Iterator[Job]:
    """On GPUs each rank steps an engine. On the CPU one process does, and vLLM starts the ranks."""
    first_tokens: dict[object, object] = {}

    def compare_tokens(result: VllmResult, tokens: Any) -> VllmResult:
        first: Any = tokens and first_tokens.setdefault(result.case, tokens)
        same = None if first is tokens else float(np.equal(first, tokens).mean())
        return replace(result, same_tokens=same)

    processes = plan.ranks if plan.device == "cuda" else 1
    for backend in backends:
        yield Job(
            measure_serving,
            (plan, backend),
            processes,
            plan.device,
            len(plan.cases),
            timeout_s,
            environment=variables_of(plan, backend),
            joins=False,
            amend=lambda pairs: [compare_tokens(*pair) for pair in pairs],
        )
