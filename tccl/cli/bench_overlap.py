"""`tccl bench overlap`."""

import itertools
from functools import partial
from typing import Annotated

import typer

from tccl.bench.campaign import free_bytes_of_a_rank
from tccl.bench.contest import hold_contest
from tccl.bench.machine import read_machine
from tccl.bench.overlap.results import Timed, by_setting, summary
from tccl.bench.saved import file_names
from tccl.cli import common, outputs
from tccl.cli.parsing import parse_budgets, parse_choices, parse_ranks, parse_sizes
from tccl.cli.recording import Recording

_DEFAULT_SHAPES = {  # M, N, K
    "cuda": ("8K,12K,16K,20K,24K,32K,40K,48K", "8K", "2K,4K,8K"),
    "cpu": ("512,1K", "256", "64"),
}
_DEFAULT_BUDGETS = {"cuda": "2,4,8", "cpu": None}
# A cluster needs its SMs side by side, which a GEMM does not leave, so NCCL would not overlap.
_NCCL_BESIDE_A_GEMM = {"NCCL_CGA_CLUSTER_SIZE": "0"}
_ROW = "{:>7} {:>7} {:>7}  {:<13} {:>10} {:>6}  {}"
_HEADER = _ROW.format("M", "N", "K", "arm", "time", "#wrong", "how")


def _describe(result: Timed) -> tuple[str, str]:
    wrong = "-" if result.wrong is None else result.wrong
    row = _ROW.format(*result.shape, result.arm, f"{result.time_us:.1f}", wrong, result.how)
    return f"{result.setting}; times in us\n{_HEADER}", row


def _lengths(name: str, index: int) -> object:
    default = "{}; {} on CPU".format(*(shape[index] for shape in _DEFAULT_SHAPES.values()))
    return typer.Option(help=f"Values of {name}, or ranges.", show_default=default)


def overlap(
    collectives: Annotated[
        str, typer.Option(help="Any of all_reduce, reduce_scatter, all_gather.")
    ] = "all_reduce",
    rows: Annotated[str | None, _lengths("M, over all ranks", 0)] = None,
    columns: Annotated[str | None, _lengths("N", 1)] = None,
    depths: Annotated[str | None, _lengths("K, on each rank", 2)] = None,
    dtypes: Annotated[str, typer.Option(help="bfloat16, float16.")] = "bfloat16",
    ranks: common.RankCountsOption = None,
    ctas: Annotated[
        str | None,
        typer.Option(help="CTA budgets, besides each library's own.", show_default="2,4,8"),
    ] = None,
    try_all: Annotated[
        bool, typer.Option(help="Also time every schedule that the search could choose.")
    ] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Samples of each arm at each shape.")] = 3,
    device: common.DeviceOption = None,
    out: common.RunFilesOption = None,
) -> None:
    """Time a GEMM with its collective beside it, against the two in turn."""
    from tccl.bench.overlap import measure  # It registers operators, which takes a while.
    from tccl.overlap.pipelines import COLLECTIVES
    from tccl.overlap.tiling import Product, divide_up

    where = common.chosen_device(device)
    counts = parse_ranks(ranks, where)
    budgets = parse_budgets(_DEFAULT_BUDGETS[where] if ctas is None else ctas, max(counts), where)
    given = {"--rows": rows, "--columns": columns, "--depths": depths}
    lengths = [
        parse_sizes(default if text is None else text, 2, option)
        for (option, text), default in zip(given.items(), _DEFAULT_SHAPES[where], strict=True)
    ]
    names = parse_choices(collectives, COLLECTIVES, "--collectives")
    types = parse_choices(dtypes, ("bfloat16", "float16"), "--dtypes")
    if out:
        outputs.check_replaceable("tccl bench overlap", *file_names(out))

    machine, launches, tasks = read_machine(), [], 0
    recording = Recording(where, machine, out, _describe)
    for count, dtype, budget in itertools.product(counts, types, dict.fromkeys((*budgets, None))):
        products = dict.fromkeys(
            Product(name, count, divide_up(m, count), n, k)
            for name in names
            for m, n, k in itertools.product(*lengths)
        )
        tasks += len(products)
        launch = partial(
            hold_contest,
            measure.measure_grid,
            measure.Grid(tuple(products), dtype, budget, rounds, try_all),
            free_bytes_of_a_rank(machine, count, where),
            ranks=count,
            device=where,
            receive=recording.receive,
            environment=_NCCL_BESIDE_A_GEMM if budget and where == "cuda" else None,
        )
        launches.append(launch)
    status = recording.make(launches, tasks)
    for setting, times in by_setting(recording.run.overlaps).items():
        recording.console.print(f"\n# {setting}; mean over the shapes (range)", style="bold")
        for name, figure in summary(times):
            recording.console.print(f"{name:<35} {figure}")
    raise typer.Exit(status)
