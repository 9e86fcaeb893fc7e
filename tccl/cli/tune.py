"""`tccl tune`."""

from pathlib import Path
from typing import Annotated

import typer

from tccl.bench.arms import cta_limit
from tccl.bench.collectives import PLANNED_BY_SIZE
from tccl.cli import common, outputs
from tccl.cli.parsing import MOST_CTAS, parse_budgets, parse_choices, parse_sizes

_DEFAULT_SIZES = {"cuda": "4K..256M", "cpu": "256..256K"}
_DEFAULT_CTAS = (1, 2, 4, 8, 12, 16, 24, 32)
_MOST_BYTES = 1 << 30


def _cta_counts(text: str | None, ranks: int, device: str) -> tuple[int, ...]:
    if asked := tuple(filter(None, parse_budgets(text, ranks, device))):
        return asked
    most = 1 if device == "cpu" else cta_limit(ranks, device) or MOST_CTAS
    return tuple(count for count in _DEFAULT_CTAS if count <= most)


def tune(
    collectives: Annotated[
        str, typer.Option(help=f"Any of {', '.join(PLANNED_BY_SIZE)}.")
    ] = "all_reduce,reduce_scatter,all_gather",
    sizes: Annotated[
        str | None,
        typer.Option(
            help="Bytes, or ranges: 1K,8M..1G.", show_default="4K..256M; 256..256K on CPU"
        ),
    ] = None,
    factor: common.FactorOption = 4,
    ranks: common.RanksOption = None,
    ctas: Annotated[
        str | None,
        typer.Option(help="CTA counts to try.", show_default=",".join(map(str, _DEFAULT_CTAS))),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Samples of each configuration.")] = 3,
    device: common.DeviceOption = None,
    out: Annotated[
        Path | None, typer.Option(help="The file to extend.", show_default="where tccl looks")
    ] = None,
) -> None:
    """Measure routes, CTA counts and pipelines here, and save them for every later group."""
    from tccl.cli.tune_session import run_session
    from tccl.tune.search import Search, shapes_for  # These need the extension.

    where = common.chosen_device(device)
    ranks = common.checked_ranks(ranks, where)
    asked = parse_sizes(sizes or _DEFAULT_SIZES[where], factor)
    if max(asked) > _MOST_BYTES:
        message = "1G is the most; from 64M on, a size's figures serve all larger calls"
        raise typer.BadParameter(message, param_hint="--sizes")
    shapes = shapes_for(parse_choices(collectives, PLANNED_BY_SIZE, "--collectives"), asked, ranks)
    if not shapes:
        raise typer.BadParameter("none holds 16 bytes for each rank", param_hint="--sizes")
    if out:
        outputs.check_writable(out)
    search = Search(shapes, _cta_counts(ctas, ranks, where), rounds)
    raise typer.Exit(run_session(search, ranks, where, out))
