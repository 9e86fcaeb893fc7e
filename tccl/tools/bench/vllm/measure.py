"""Times one backend's engine, in a process of its own."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tccl.tools.bench.serving import Load
from tccl.tools.bench.vllm.plan import Plan, variables_of
from tccl.tools.bench.vllm.results import VllmResult
from tccl.tools.harness.comparison import Comparison, Finished, Job

_WARM_UP_TOKENS = 4  # tccl shares memory once it has met it again.


@dataclass(frozen=True)
class Round:
    """For each sequence, its tokens and the seconds from the start at which they came."""

    tokens: list[list[int]]
    times: list[list[float]]


def summarize(backend: str, load: Load, rounds: list[Round], tccl_calls: int) -> VllmResult:
    speeds = [sum(map(len, run.tokens)) / max(map(max, run.times)) for run in rounds]
    gaps = np.concatenate([np.diff(times) for run in rounds for times in run.times])
    p50, p99 = map(float, np.percentile(gaps * 1e3, (50, 99)))
    case = (load.name, load.input_tokens, load.output_tokens, len(rounds[0].tokens))
    return VllmResult(
        backend, *case, statistics.median(speeds), p50, p99, tccl_calls // len(rounds)
    )


def _generate(engine: Any, load: Load, batch: int) -> Round:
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
    run = Round([[] for _ in prompts], [[] for _ in prompts])
    start = time.perf_counter()
    while engine.has_unfinished_requests():
        outputs, now = engine.step(), time.perf_counter() - start
        for output in outputs:
            number, new = int(output.request_id), output.outputs[0].token_ids
            run.tokens[number] += new
            run.times[number] += [now] * len(new)
    if (made := sum(map(len, run.tokens))) != batch * load.output_tokens:
        raise RuntimeError(f"vLLM made {made} tokens, not {batch} times {load.output_tokens}")
    return run


def _calls(engine: Any, backend: str) -> int:
    paths = engine.collective_rpc("tccl_stats")[0]["paths"] if backend == "tccl" else {}
    return sum(path["calls"] for path in paths.values())


def measure_serving(comparison: Comparison, plan: Plan, backend: str) -> None:
    """Each result comes with its tokens."""
    from tccl.tools.bench.vllm.engine import start_engine

    engine = start_engine(plan, backend)
    try:
        comparison.heartbeat()  # The timeout starts here.
        for load, batch in itertools.product(plan.loads, plan.batches):
            short = replace(load, output_tokens=min(load.output_tokens, _WARM_UP_TOKENS))
            _generate(engine, short, batch)
            before = _calls(engine, backend)
            rounds = [_generate(engine, load, batch) for _ in range(plan.rounds)]
            result = summarize(backend, load, rounds, _calls(engine, backend) - before)
            comparison.report(Finished((load, batch), [(result, rounds[0].tokens)]))
    finally:
        engine.engine_core.shutdown()  # The next backend needs the memory.


def jobs(plan: Plan, backends: Sequence[str], timeout_s: float) -> Iterator[Job]:
    """One process steps an engine, which starts the ranks and chooses their devices."""
    first_tokens: dict[object, object] = {}

    def compare_tokens(pairs: Sequence[Any]) -> list[VllmResult]:
        [(result, tokens)] = pairs
        first: Any = first_tokens.setdefault(result.case, tokens)
        same = None if first is tokens else float(np.equal(first, tokens).mean())
        return [replace(result, same_tokens=same)]

    cases = len(plan.loads) * len(plan.batches)
    for backend in backends:
        job = Job(measure_serving, (plan, backend), 1, "cpu", cases, timeout_s, joins=False)
        yield replace(job, environment=variables_of(backend), amend=compare_tokens)
