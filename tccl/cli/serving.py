"""The workloads' options, which `tccl bench decode` and `tccl bench vllm` share."""

from pathlib import Path
from typing import Annotated

import typer

from tccl.bench.serving_loads import BATCHES, LOADS, Load
from tccl.cli.parsing import parse_choices, parse_numbers

ALL_WORKLOADS, ALL_BATCHES = ",".join(LOADS), ",".join(map(str, BATCHES))
WorkloadsOption = Annotated[str, typer.Option(help=f"Any of {', '.join(LOADS)}.")]
BatchesOption = Annotated[str, typer.Option(help="Sequences at once.")]
ShortenOption = Annotated[int, typer.Option(min=1, max=1024, help="Divide all lengths by this.")]
RoundsOption = Annotated[int, typer.Option(min=1, help="Runs of each arm in each case.")]
OutOption = Annotated[Path | None, typer.Option(help="Save OUT.json.")]


def timeout_for(what: str) -> object:
    return typer.Option(min=1, max=10**6, help=f"Seconds that one {what} may take.")


def parse_loads(text: str, shorten: int) -> list[Load]:
    return [LOADS[name].shortened(shorten) for name in parse_choices(text, LOADS, "--workloads")]


def parse_batches(text: str) -> list[int]:
    if 0 in (batches := parse_numbers(text, "--batches")):
        raise typer.BadParameter("a batch has at least 1 sequence", param_hint="--batches")
    return list(dict.fromkeys(batches))
