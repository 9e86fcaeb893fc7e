"""`tccl report`."""

from pathlib import Path
from typing import Annotated

import typer

from tccl.tools.bench.serving import Model
from tccl.tools.cli import outputs
from tccl.tools.cli.common import option
from tccl.tools.console import make_console, progress_bar, report_failure
from tccl.tools.harness.collectives import COLLECTIVES
from tccl.tools.harness.saved import UnreadableError
from tccl.tools.report.inputs import read_runs


def _size(text: str) -> object:
    return typer.Option(min=1, max=1 << 20, help=text)


def report(
    files: Annotated[list[Path], typer.Argument(help="JSON of `tccl bench`, or nccl-tests logs.")],
    out: Annotated[Path, option("Plots go in a folder beside it.")] = Path("report.md"),
    link_gb_s: Annotated[
        float | None,
        typer.Option(min=1, help="A GPU's NVLink peak, one way, for files that do not hold it."),
    ] = None,
    collective: Annotated[
        str | None, option("For logs that name none, inside or in the file's name.")
    ] = None,
    layers: Annotated[int, _size("Of the model that decodes.")] = 80,
    width: Annotated[int, _size("Its hidden size.")] = 8192,
    batch: Annotated[int, _size("Sequences that it decodes at once.")] = 1,
) -> None:
    """Write one Markdown report, with plots, from saved runs and nccl-tests logs."""
    from tccl.tools.report.document import write_report  # Ranks need not import Matplotlib.

    if collective not in (None, *COLLECTIVES):
        message = f"{collective!r} is none of {', '.join(COLLECTIVES)}"
        raise typer.BadParameter(message, param_hint="--collective")
    outputs.check_report(out)
    runs, complaints = [], []
    for path in dict.fromkeys(files):
        try:
            runs += read_runs(path, collective)
        except UnreadableError as error:
            complaints.append(str(error))
    console = make_console()
    if complaints:
        raise typer.Exit(report_failure("\n".join(complaints)))
    for run in runs:
        run.link_gb_s = run.link_gb_s or link_gb_s
    with progress_bar(console) as progress:
        progress.add_task("drawing", total=None)
        plots = write_report(runs, Model(layers, width, batch), out)
    for run in runs:
        if run.failures or any(result.failed for result in run.results):
            console.print(f"{run.source} FAILED, as the report says", style="red")
    console.print(f"wrote {out}, with {plots} plots")
