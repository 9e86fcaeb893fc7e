"""What the commands share: where ranks run, and how they speak."""

import enum
import shlex
import sys
from collections.abc import Callable
from datetime import datetime, timezone
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, cast

import torch
import typer
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from tccl.launch import LaunchError, is_leader, shares_gpu, torchrun_ranks

MOST_RANKS = 16
FAILED, INTERRUPTED = 1, 130  # exit statuses


class Device(str, enum.Enum):
    CUDA = "cuda"
    CPU = "cpu"


DeviceOption = Annotated[
    Device | None,
    typer.Option(help="Where the tensors live.", show_default="cuda if there is a GPU"),
]
FactorOption = Annotated[int, typer.Option(min=2, help="The step within a range of sizes.")]
DEFAULT_RANKS_HELP = "one for each GPU and at least 2, or torchrun's"
RanksOption = Annotated[
    int | None, typer.Option(help="Processes to start.", show_default=DEFAULT_RANKS_HELP)
]
RankCountsOption = Annotated[
    str | None, typer.Option(help="Rank counts.", show_default=DEFAULT_RANKS_HELP)
]
RunFilesOption = Annotated[Path | None, typer.Option(help="Save OUT.json and OUT.csv.")]


def chosen_device(device: Device | None) -> str:
    if device is Device.CUDA and not torch.cuda.device_count():
        raise typer.BadParameter("there is no GPU", param_hint="--device")
    return device.value if device else "cuda" if torch.cuda.device_count() else "cpu"


def checked_ranks(ranks: int | None, device: str) -> int:
    started = torchrun_ranks()
    if ranks is None:
        ranks = started or max(torch.cuda.device_count() if device == "cuda" else 0, 2)
    if started not in (None, ranks):
        raise typer.BadParameter(f"torchrun started {started}, not {ranks}", param_hint="--ranks")
    if not 2 <= ranks <= MOST_RANKS:
        raise typer.BadParameter(f"{ranks} is not from 2 to {MOST_RANKS}", param_hint="--ranks")
    return ranks


def placement(ranks: int, device: str) -> str:
    if device == "cpu":
        return f"{ranks} ranks on CPU"
    sharing = ", ranks share one GPU" if shares_gpu(ranks, device) else ""
    return f"{ranks} ranks on {torch.cuda.get_device_name(0)}{sharing}"


def make_console() -> Console:
    """Silent on all but one of torchrun's processes."""
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # It quotes users' text.
    return Console(quiet=not is_leader(), markup=False, highlight=False, soft_wrap=True)


def progress_bar(console: Console) -> Progress:
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def report_failure(console: Console, text: str) -> int:
    console.quiet = False  # Under torchrun, only the failed rank's process may know why.
    console.print(text, style="red")
    return FAILED


def status_of(work: Callable[[], None], console: Console) -> int:
    """Runs work that launches ranks, and says so if it ends early."""
    try:
        work()
    except LaunchError as error:
        return report_failure(console, str(error))
    except KeyboardInterrupt:
        console.print("INTERRUPTED")
        return INTERRUPTED
    return 0


def command_line() -> str:
    return shlex.join(["tccl", *sys.argv[1:]])


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def print_versions(console: Console, versions: dict[str, str]) -> None:
    console.print("# " + ", ".join(map(" ".join, versions.items())))


def refuse_options_before_subcommand(context: typer.Context) -> None:
    """They would go to the parent command, and be ignored."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if source and source.name == "COMMANDLINE":
            message = f"options of {context.invoked_subcommand} go after its name"
            raise typer.BadParameter(message, param_hint=option.opts[0])
