"""`tccl bench`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tccl.bench import nccl
from tccl.bench.arms import ARMS
from tccl.bench.campaign import Campaign, Launch, Runner, plan_launches
from tccl.bench.collectives import COLLECTIVES
from tccl.bench.machine import read_machine
from tccl.bench.results import Absence, Result
from tccl.bench.saved import file_names
from tccl.bench.workload import DTYPES
from tccl.cli import common, outputs
from tccl.cli.parsing import parse_budgets, parse_choices, parse_ranks, parse_sizes
from tccl.cli.recording import Recording

_DEFAULT_ARMS = {
    "cuda": "tccl,tccl-tma,nccl,nccl-torch,nccl-symmetric,nccl-tma,torch-symmetric",
    "cpu": "tccl,gloo",
}
_DEFAULT_SIZES = {"cuda": "8..256M", "cpu": "8..8M"}
_MODES = {"cuda": ("graph", "eager"), "cpu": ("eager",)}
_ROW = "{:>11} {:<16} {:>9} {:>8} {:>8} {:>6} {:>9} {:>9} {:>4}  {}"
_HEADER = ("size (B)", "arm", "time", "algbw", "busbw", "#wrong", "p50", "p99", "SMs", "path")


def _describe(device: str, result: Result) -> tuple[str, str]:
    place = "in place" if result.in_place else "out of place"
    budget = f", at most {result.max_ctas} CTAs" if result.max_ctas else ""
    title = (
        f"{result.collective}, {result.dtype}, {place}, {result.mode}{budget}; "
        f"{common.placement(result.ranks, device)}; times in us, bandwidths in GB/s"
    )
    speeds = (f"{figure:.2f}" for figure in (result.time_us, result.algbw, result.busbw))
    tails = (f"{result.p50_us:.2f}", f"{result.p99_us:.2f}")
    ran = (result.ctas or "-", result.path or "-")
    row = _ROW.format(result.bytes, result.arm, *speeds, result.wrong, *tails, *ran)
    return f"{title}\n{_ROW.format(*_HEADER)}", row


def _measure(campaign: Campaign, out: Path | None) -> int:
    """Returns the exit status."""
    machine = read_machine(campaign.nccl_library)
    recording = Recording(campaign.device, machine, out, partial(_describe, campaign.device))
    plan = list(plan_launches(campaign, machine))
    recording.run.absences = [step for step in plan if isinstance(step, Absence)]
    launches = [step for step in plan if isinstance(step, Launch)]
    runner = Runner(campaign.device, recording.receive)
    shapes = sum(len(launch.sweep.shapes) for launch in launches)
    return recording.make([partial(runner.run, launch) for launch in launches], shapes)


def bench(
    context: typer.Context,
    collectives: Annotated[
        str, typer.Option(help=f"Any of {', '.join(COLLECTIVES)}.")
    ] = "all_reduce,reduce_scatter,all_gather",
    sizes: Annotated[
        str | None,
        typer.Option(help="Bytes, or ranges: 1K,8M..8G.", show_default="8..256M; 8..8M on CPU"),
    ] = None,
    factor: common.FactorOption = 4,
    dtypes: Annotated[str, typer.Option(help=f"Any of {', '.join(DTYPES)}.")] = "bfloat16",
    ranks: common.RankCountsOption = None,
    ctas: Annotated[
        str | None,
        typer.Option(
            help="CTA budgets.", show_default="each library's; on a shared GPU, at most 128/ranks"
        ),
    ] = None,
    modes: Annotated[
        str | None, typer.Option(help="graph, eager.", show_default="both; eager on CPU")
    ] = None,
    places: Annotated[str, typer.Option(help="in, out: in place or out of place.")] = "in",
    arms: Annotated[
        str | None,
        typer.Option(help=f"Any of {', '.join(ARMS)}.", show_default="all that pin nothing"),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Samples of each arm at each size.")] = 5,
    nccl_library: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="For the C API.", show_default="torch's"),
    ] = None,
    device: common.DeviceOption = None,
    out: common.RunFilesOption = None,
) -> None:
    """Time tccl beside NCCL and others, in one run. Lists are separated by commas."""
    if context.invoked_subcommand:
        common.refuse_options_before_subcommand(context)
        return
    where = common.chosen_device(device)
    counts = parse_ranks(ranks, where)
    campaign = Campaign(
        device=where,
        arms=parse_choices(arms or _DEFAULT_ARMS[where], ARMS, "--arms"),
        collectives=parse_choices(collectives, COLLECTIVES, "--collectives"),
        sizes=parse_sizes(sizes or _DEFAULT_SIZES[where], factor),
        dtypes=parse_choices(dtypes, DTYPES, "--dtypes"),
        in_place=tuple(place == "in" for place in parse_choices(places, ("in", "out"), "--places")),
        modes=parse_choices(modes, _MODES[where], "--modes") if modes else _MODES[where],
        ranks=counts,
        max_ctas=parse_budgets(ctas, max(counts), where),
        rounds=rounds,
        nccl_library=str(nccl_library.resolve()) if nccl_library else nccl.LOADED_LIBRARY,
    )
    if not any(map(campaign.shapes, counts)):
        raise typer.BadParameter("none holds an element for each rank", param_hint="--sizes")
    if out:
        outputs.check_replaceable("tccl bench", *file_names(out))
    raise typer.Exit(_measure(campaign, out))
