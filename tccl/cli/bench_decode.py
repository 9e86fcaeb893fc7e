"""`tccl bench decode`."""

import itertools
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tccl.bench.decode.results import ARMS, MODES, UNFUSED, Case
from tccl.bench.machine import read_machine
from tccl.bench.saved import file_names
from tccl.cli import common, outputs, serving
from tccl.cli.parsing import parse_choices

_DTYPES = ("bfloat16", "float16", "float32")
_DEFAULT_DTYPE = {"cuda": "bfloat16", "cpu": "float32"}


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
    workloads: serving.WorkloadsOption = serving.ALL_WORKLOADS,
    batches: serving.BatchesOption = serving.ALL_BATCHES,
    shorten: serving.ShortenOption = 1,
    modes: Annotated[
        str | None, typer.Option(help="eager, graph.", show_default="both; eager on CPU")
    ] = None,
    arms: Annotated[
        str | None,
        typer.Option(
            help=f"Any of {', '.join(ARMS['cuda'])}, {UNFUSED}; on CPU, gloo for NCCL.",
            show_default=f"all but {UNFUSED}",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(_DTYPES)}.", show_default="bfloat16; float32 on CPU"),
    ] = None,
    rounds: serving.RoundsOption = 3,
    timeout: Annotated[int, serving.timeout_for("step")] = 120,
    ranks: common.RanksOption = None,
    device: common.DeviceOption = None,
    out: serving.OutOption = None,
) -> None:
    """Time a Hugging Face model's tensor-parallel decoding, on tccl and on NCCL."""
    where = common.chosen_device(device)
    count = common.checked_ranks(ranks, where)
    allowed = (*ARMS[where], UNFUSED)
    chosen_arms = parse_choices(arms, allowed, "--arms") if arms else ARMS[where]
    dtype, *more = parse_choices(dtype or _DEFAULT_DTYPE[where], _DTYPES, "--dtype")
    if more:
        raise typer.BadParameter("a run has only one", param_hint="--dtype")
    loads, sizes = serving.parse_loads(workloads, shorten), serving.parse_batches(batches)
    chosen_modes = parse_choices(modes, MODES[where], "--modes") if modes else MODES[where]
    cases = list(itertools.starmap(Case, itertools.product(chosen_modes, loads, sizes)))
    local = Path(os.path.realpath(os.path.expanduser(model)))
    if out:
        out = file_names(out)[0]
        if Path(os.path.realpath(out)) in (local, local / "config.json"):
            raise typer.BadParameter(f"{out} is the model's configuration", param_hint="--out")
        outputs.check_replaceable("tccl bench decode", out)

    try:
        from tccl.bench.decode.plan import Plan
        from tccl.bench.decode.source import ModelError, Source, find_weights, read_config
        from tccl.cli.decode_session import run
    except ModuleNotFoundError as error:
        advice = f"{error}: in tccl's folder, run pip install --no-build-isolation '.[decode]'"
        raise typer.Exit(common.report_failure(common.make_console(), advice)) from None
    try:
        machine = read_machine()
        plan = Plan(Source(read_config(model, layers)), dtype, chosen_arms, cases, rounds)
        plan.check(count, where, machine)  # before any weights are downloaded
        if not (random_weights or local.is_file()):
            plan = replace(plan, source=Source(plan.source.config, find_weights(model)))
        raise typer.Exit(run(plan, count, where, machine, timeout, out))
    except ModelError as error:
        raise typer.BadParameter(str(error), param_hint="MODEL") from None
