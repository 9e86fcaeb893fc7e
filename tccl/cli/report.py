"""`tccl report`."""

from pathlib import Path
from typing import Annotated

import typer

from tccl.bench.collectives import COLLECTIVES
from tccl.bench.nccl_tests import parse_log
from tccl.bench.saved import Run, UnreadableError, parse_saved
from tccl.cli import common, outputs
from tccl.files import parse_json, read_bytes


def read_runs(path: Path, collective: str | None = None) -> list[Run]:
    if path.suffix == ".csv":
        raise UnreadableError(f"{path}: give the JSON that was saved beside it")
    try:
        data = read_bytes(path)
    except OSError as error:
        raise UnreadableError(f"{path}: {error.strerror}") from None
    try:
        document = parse_json(data)
    except ValueError as error:  # A log may begin with a line of JSON, so only this tells.
        if runs := parse_log(data, path, collective):
            return runs
        raise UnreadableError(f"{path}: no table of nccl-tests, and not JSON: {error}") from None
    return [parse_saved(document, str(path))]


def _size(text: str) -> object:
    return typer.Option(min=1, max=1 << 20, help=text)


def report(
    files: Annotated[list[Path], typer.Argument(help="JSON of `tccl bench`, or nccl-tests logs.")],
    out: Annotated[Path, typer.Option(help="Plots go in a folder beside it.")] = Path("report.md"),
    link_gb_s: Annotated[
        float | None,
        typer.Option(min=1, help="A GPU's NVLink peak, one way, for files that do not hold it."),
    ] = None,
    collective: Annotated[
        str | None, typer.Option(help="For logs that name none, inside or in the file's name.")
    ] = None,
    layers: Annotated[int, _size("Of the model that decodes.")] = 80,
    width: Annotated[int, _size("Its hidden size.")] = 8192,
    batch: Annotated[int, _size("Sequences that it decodes at once.")] = 1,
) -> None:
    """Write one Markdown report, with plots, from saved runs and nccl-tests logs."""
    from tccl.bench.report import Model, write_report  # Ranks need not import Matplotlib.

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
    console = common.make_console()
    if complaints:
        raise typer.Exit(common.report_failure(console, "\n".join(complaints)))
    for run in runs:
        run.link_gb_s = run.link_gb_s or link_gb_s
    with common.progress_bar(console) as progress:
        progress.add_task("drawing", total=None)
        plots = write_report(runs, Model(layers, width, batch), out)
    for run in runs:
        if run.failures or any(result.wrong for result in run.measured):
            console.print(f"{run.source} FAILED, as the report says", style="red")
    console.print(f"wrote {out}, with {plots} plots")
