"""`tccl bench decode` and `tccl bench vllm`, which run the same workloads."""

import itertools
import os
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from tccl.tools.bench.decode.results import BACKENDS, MODES, UNFUSED, Case, DecodeResult
from tccl.tools.bench.serving import BATCHES, LOADS, Load
from tccl.tools.bench.vllm import measure as vllm_measure
from tccl.tools.bench.vllm import plan as vllm_plan
from tccl.tools.bench.vllm.results import VllmResult
from tccl.tools.cli import common, outputs
from tccl.tools.cli.common import any_of, option, parse_choices, parse_numbers
from tccl.tools.console import placement, report_failure
from tccl.tools.harness.comparison import Job
from tccl.tools.harness.machine import read_machine
from tccl.tools.harness.recorder import Recorder
from tccl.tools.harness.saved import file_names
from tccl.tools.launch import (
    environment_with,
    has_own_sms,
    own_sms_variables,
    shares_gpu,
    torchrun_ranks,
)

_DTYPES = ("bfloat16", "float16", "float32")
_DEFAULT_DTYPE = {"cuda": "bfloat16", "cpu": "float32"}
ALL_WORKLOADS, ALL_BATCHES = ",".join(LOADS), ",".join(map(str, BATCHES))
WorkloadsOption = Annotated[str, any_of(LOADS)]
BatchesOption = Annotated[str, option("Sequences at once.")]
ShortenOption = Annotated[int, typer.Option(min=1, max=1024, help="Divide all lengths by this.")]
RoundsOption = Annotated[int, typer.Option(min=1, help="Runs of each backend in each case.")]
OutOption = Annotated[Path | None, option("Save OUT.json.")]


def timeout_for(what: str) -> object:
    return typer.Option(min=1, max=10**6, help=f"Seconds that one {what} may take.")


def parse_loads(text: str, shorten: int) -> list[Load]:
    return [LOADS[name].shortened(shorten) for name in parse_choices(text, LOADS, "--workloads")]


def parse_batches(text: str) -> list[int]:
    if 0 in (batches := parse_numbers(text, "--batches")):
        raise typer.BadParameter("a batch has at least 1 sequence", param_hint="--batches")
    return list(dict.fromkeys(batches))


def decode(
    model: Annotated[
        str, typer.Argument(help="A name on the Hugging Face Hub, a folder, or a config.json.")
    ],
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Read no weights. A config.json implies it.")
    ] = False,
    layers: Annotated[
        int | None, typer.Option(min=1, help="Keep only the first layers.", show_default="all")
    ] = None,
    workloads: WorkloadsOption = ALL_WORKLOADS,
    batches: BatchesOption = ALL_BATCHES,
    shorten: ShortenOption = 1,
    modes: common.ModesOption = None,
    arms: Annotated[
        str | None,
        option(
            f"Any of {', '.join(BACKENDS['cuda'])}, {UNFUSED}; on CPU, gloo for NCCL.",
            f"all but {UNFUSED}",
        ),
    ] = None,
    dtype: Annotated[
        str | None, option(f"One of {', '.join(_DTYPES)}.", "bfloat16; float32 on CPU")
    ] = None,
    rounds: RoundsOption = 3,
    timeout: Annotated[int, timeout_for("step")] = 120,
    ranks: common.RanksOption = None,
    device: common.DeviceOption = None,
    out: OutOption = None,
) -> None:
    """Time a Hugging Face model's tensor-parallel decoding, on tccl and on NCCL."""
    where = common.chosen_device(device)
    count = common.checked_ranks(ranks, where)
    allowed = (*BACKENDS[where], UNFUSED)
    backends = parse_choices(arms, allowed, "--arms") if arms else BACKENDS[where]
    dtype, *more = parse_choices(dtype or _DEFAULT_DTYPE[where], _DTYPES, "--dtype")
    if more:
        raise typer.BadParameter("a run has only one", param_hint="--dtype")
    loads, sizes = parse_loads(workloads, shorten), parse_batches(batches)
    chosen_modes = parse_choices(modes, MODES[where], "--modes") if modes else MODES[where]
    cases = list(itertools.starmap(Case, itertools.product(chosen_modes, loads, sizes)))
    local = Path(os.path.realpath(os.path.expanduser(model)))
    if out:
        [out] = file_names(DecodeResult.COMMAND, out)
        if Path(os.path.realpath(out)) in (local, local / "config.json"):
            raise typer.BadParameter(f"{out} is the model's configuration", param_hint="--out")
    outputs.check_run(DecodeResult, out)

    try:
        import transformers

        from tccl.tools.bench.decode.measure import measure_decoding
        from tccl.tools.bench.decode.plan import Plan
        from tccl.tools.bench.decode.source import ModelError, Source, find_weights, read_config
    except ModuleNotFoundError as error:
        raise typer.Exit(report_failure(common.advice_on_transformers(error))) from None
    machine, random_weights = read_machine(), random_weights or local.is_file()
    machine.versions["transformers"] = transformers.__version__
    try:
        plan = Plan(Source(config := read_config(model, layers)), dtype, backends, cases, rounds)
        plan.check(count, where, machine)  # before any weights are downloaded
        plan = replace(plan, source=Source(config, None if random_weights else find_weights(model)))
        settings = {"placement": (place := placement(count, where)), "ranks": count, "dtype": dtype}
        settings |= {"random_weights": random_weights, "config": config.to_dict()}
        heading = (
            f"{config.model_type}, {config.num_hidden_layers} layers of width {config.hidden_size}"
            f", {'random' if random_weights else 'saved'} weights in {dtype}; {place}"
        )
        job = Job(measure_decoding, (plan,), count, where, len(cases), timeout)
        raise typer.Exit(Recorder(where, machine, out, heading, **settings).record([job]))
    except ModelError as error:
        raise typer.BadParameter(str(error), param_hint="MODEL") from None


def _vllm_cases(
    workloads: str | None, batches: str | None, shorten: int, device: str
) -> list[tuple[Load, int]]:
    loads: dict[str, tuple[Load, tuple[int, ...]]] = {
        name: (load.shortened(shorten), BATCHES) for name, load in LOADS.items()
    }
    if device == "cuda":
        loads[vllm_plan.STEP.name] = (vllm_plan.STEP, vllm_plan.STEP_BATCHES)
    names = list(loads) if workloads is None else parse_choices(workloads, loads, "--workloads")
    chosen = None if batches is None else parse_batches(batches)
    return [(loads[name][0], batch) for name in names for batch in chosen or loads[name][1]]


def vllm(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, or a folder.")],
    options: Annotated[
        list[str] | None, typer.Argument(help="After --, options of vLLM's engine.")
    ] = None,
    workloads: Annotated[
        str | None, option(f"Any of {', '.join(LOADS)}, step.", "all; no step on CPU")
    ] = None,
    batches: Annotated[str | None, option("Sequences at once.", "1 to 64; step to 128")] = None,
    shorten: ShortenOption = 1,
    arms: Annotated[
        str | None,
        option(f"Any of {', '.join(vllm_plan.BACKENDS['cuda'])}.", "all; tccl, default on CPU"),
    ] = None,
    rounds: RoundsOption = 3,
    timeout: Annotated[int, timeout_for("case")] = 1800,
    ranks: Annotated[
        int | None, option("The tensor-parallel size.", "one for each GPU, or 2")
    ] = None,
    experts: Annotated[
        bool, option(f"Expert parallelism instead, on {', '.join(vllm_plan.EXPERT_BACKENDS)}.")
    ] = False,
    device: common.DeviceOption = None,
    out: OutOption = None,
) -> None:
    """Time vLLM on tccl, on its own default, on NCCL alone, and with no communication."""
    if torchrun_ranks():
        raise typer.BadParameter("vLLM starts its own ranks, so run this without torchrun")
    where = common.chosen_device(device)
    count = common.checked_ranks(ranks, where)
    if experts and where != "cuda":
        raise typer.BadParameter("it needs a GPU", param_hint="--experts")
    allowed = vllm_plan.EXPERT_BACKENDS if experts else vllm_plan.BACKENDS[where]
    backends = parse_choices(arms, allowed, "--arms") if arms else allowed
    cases = _vllm_cases(workloads, batches, shorten, where)
    outputs.check_run(VllmResult, out)
    machine = read_machine()
    try:
        machine.versions["vLLM"] = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise typer.Exit(report_failure("vLLM is not installed beside this tccl")) from None
    plan = vllm_plan.Plan(model, options or [], count, where, cases, rounds, experts=experts)
    place = placement(count, where)
    if shares_gpu(count, where):
        plan = replace(plan, shared_cache_bytes=machine.usable_bytes_of_a_rank(count, where) // 3)
        with environment_with(own_sms_variables(count, where)):
            place += ", each on its own SMs" if has_own_sms(count, where) else " and its SMs"
    invariant = os.environ.get("VLLM_BATCH_INVARIANT") == "1"
    heading = f"{model}{', batch invariant' * invariant}{', sharded by expert' * experts}; {place}"
    settings = {"placement": place, "batch_invariant": invariant, "plan": asdict(plan)}
    recorder = Recorder(where, machine, out, heading, **settings)
    raise typer.Exit(recorder.record([*vllm_measure.jobs(plan, backends, timeout)]))
