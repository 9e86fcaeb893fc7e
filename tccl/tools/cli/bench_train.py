"""`tccl bench train`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from tccl.tools.bench.train.results import SCHEMES, TrainResult
from tccl.tools.cli import common, outputs
from tccl.tools.cli.bench_serving import OutOption, RoundsOption, timeout_for
from tccl.tools.cli.common import any_of, option, parse_budgets, parse_choices, parse_ranks
from tccl.tools.console import report_failure
from tccl.tools.harness.comparison import Job
from tccl.tools.harness.machine import read_machine
from tccl.tools.harness.recorder import Recorder
from tccl.tools.harness.results import ALL_BACKENDS, Absence, group_by

if TYPE_CHECKING:
    from tccl.tools.bench.train.plan import Plan

_DEFAULT_TOKENS = {"cuda": 4096, "cpu": 64}
_DEFAULT_LAYERS = 4


def _nccl_budgets(text: str, ranks: int, device: str) -> tuple[int | None, ...]:
    try:
        return parse_budgets(text, ranks, device)
    except typer.BadParameter as error:
        raise typer.BadParameter(error.message, param_hint="--nccl-ctas") from None


def _jobs(plan: "Plan", device: str, timeout: int) -> Iterator[Job | Absence]:
    """Schemes share a launch where they can."""
    from tccl.tools.bench.train.measure import measure_training
    from tccl.tools.bench.train.plan import variables_for

    for scheme in filter(plan.refusal, plan.schemes):
        yield Absence(ALL_BACKENDS, f"{scheme} at {plan.ranks} ranks", plan.refusal(scheme))
    launches = group_by(
        (scheme for scheme in plan.schemes if not plan.refusal(scheme)),
        lambda scheme: tuple(variables_for(scheme, plan.ranks, device).items()),
    )
    for variables, schemes in launches.items():
        work = (measure_training, (replace(plan, schemes=schemes),), plan.ranks, device)
        yield Job(*work, 2 * len(schemes), timeout, environment=dict(variables))


def train(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A name on the Hugging Face Hub, a folder, or a config.json. No weights are read.",
            show_default="the layers of Llama 3.1 8B; small ones on CPU",
        ),
    ] = None,
    schemes: Annotated[str, any_of(SCHEMES)] = ",".join(SCHEMES),
    layers: Annotated[
        int | None, typer.Option(min=1, max=4096, show_default="4, or as many as fit")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1, max=1 << 20, help="A rank's first batch.", show_default="4096; 64 on CPU"
        ),
    ] = None,
    ranks: common.RankCountsOption = None,
    ctas: Annotated[int | None, option("tccl's CTA budget.", "its own")] = None,
    nccl_ctas: Annotated[
        str | None,
        option(
            "Budgets, of which NCCL gets the fastest.", "8,16,32 and its own, as far as they fit"
        ),
    ] = None,
    rounds: RoundsOption = 3,
    profile: Annotated[bool, option("Also say where each step's time goes.")] = False,
    timeout: Annotated[int, timeout_for("step")] = 120,
    device: common.DeviceOption = None,
    out: OutOption = None,
) -> None:
    """Time a transformer's training step on NCCL, on tccl, and with no communication."""
    where = common.chosen_device(device)
    counts, names = parse_ranks(ranks, where), parse_choices(schemes, SCHEMES, "--schemes")
    [budget] = parse_budgets(None if ctas is None else str(ctas), max(counts), where)
    others = None if nccl_ctas is None else _nccl_budgets(nccl_ctas, max(counts), where)
    outputs.check_run(TrainResult, out)
    try:
        import transformers

        from tccl.tools.bench.decode.source import ModelError, read_config
        from tccl.tools.bench.train.plan import Plan, baseline_budgets, default_config
    except ModuleNotFoundError as error:
        raise typer.Exit(report_failure(common.advice_on_transformers(error))) from None
    machine = read_machine()
    machine.versions["transformers"] = transformers.__version__
    wanted, tokens = layers or _DEFAULT_LAYERS, tokens or _DEFAULT_TOKENS[where]
    try:
        config = read_config(model, layers) if model else default_config(where, wanted)
        plans = [
            Plan(
                config=config,
                layers=min(wanted, config.num_hidden_layers),
                ranks=count,
                schemes=names,
                tokens=tokens,
                baseline_budgets=others or baseline_budgets(count, where),
                rounds=rounds,
                free_bytes=machine.usable_bytes_of_a_rank(count, where),
                budget=budget,
                profiles=profile,
            )
            for count in counts
        ]
        fitting = min(plan.most_layers() for plan in plans)
        if layers and fitting < layers:
            raise ModelError(f"only {fitting} layers fit in memory. Lower --layers or --tokens")
    except ModelError as error:
        raise typer.BadParameter(str(error), param_hint="MODEL" if model else None) from None
    jobs = [job for plan in plans for job in _jobs(replace(plan, layers=fitting), where, timeout)]
    heading = f"{config.model_type}, {fitting} layers of width {config.hidden_size}, in bfloat16"
    recorder = Recorder(where, machine, out, heading, layers=fitting, config=config.to_dict())
    raise typer.Exit(recorder.record(jobs))
