"""Tensor-parallel decoding at batch 1, with Qwen2.5's layers and random weights."""

from dataclasses import replace
from pathlib import Path

from tccl.tools.bench.decode.measure import measure_decoding
from tccl.tools.bench.decode.plan import Plan
from tccl.tools.bench.decode.results import BACKENDS, MODES, UNFUSED, Case, DecodeResult
from tccl.tools.bench.decode.source import Source, read_config
from tccl.tools.bench.serving import LOADS, speed_up
from tccl.tools.harness.machine import read_machine

MODELS = Path(__file__).with_name("models")
JUDGED, REPORTED = "qwen2.5-1.5b-4kv", "qwen2.5-72b"
LEAST_SPEED_UP = 1.1


def pytest_generate_tests(metafunc):
    runs = [(model, ranks) for model in (JUDGED, REPORTED) for ranks in (2, 4)]
    rehearsal = metafunc.config.getoption("rehearse")
    metafunc.parametrize(("model", "ranks"), [(REPORTED, 2)] if rehearsal else runs)


def plan_for(bench, model, ranks):
    """The large model keeps as many layers as fit."""
    path, load = str(MODELS / f"{model}.json"), LOADS["conversation"]
    config, rounds = read_config(path), 3
    if not bench.on_gpu:
        load, rounds = load.shortened(128), 1
    cases = [Case(mode, load, batch=1) for mode in MODES[bench.device]]
    plan = Plan(Source(config), "bfloat16", (*BACKENDS[bench.device], UNFUSED), cases, rounds)
    if model == REPORTED:
        fitting = plan.footprint(ranks, bench.device, read_machine()).most_layers()
        config = read_config(path, min(max(fitting, 1), config.num_hidden_layers))
    if not bench.on_gpu:
        config.update({"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1})
    return replace(plan, source=Source(config))


def test_decoding(bench, model, ranks):
    plan = plan_for(bench, model, ranks)
    results = bench.run(measure_decoding, plan, ranks=ranks, deadline_s=240, timeout_s=60)
    by_key = {result.key: result for result in results}
    bench.show(
        f"Decoding {model}, {plan.source.config.num_hidden_layers} layers, bf16, batch 1",
        ["mode", *DecodeResult.HEADER],
        [[result.mode, *result.cells(by_key)] for result in results],
    )
    assert len(results) == len(plan.cases) * len(plan.backends)
    for result in results:
        assert not result.wrong, result
        if model == JUDGED and result.backend.startswith("nccl"):
            assert speed_up(result, by_key) >= LEAST_SPEED_UP, result
