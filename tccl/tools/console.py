"""How the commands speak, and their exit statuses."""

import sys
from collections.abc import Callable
from io import TextIOWrapper
from typing import Any, cast

import torch
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from tccl.tools.launch import LaunchError, is_leader, shares_gpu

FAILED, INTERRUPTED = 1, 130


def make_console() -> Console:
    """Silent on all but one of torchrun's processes."""
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # It quotes users' text.
    return Console(quiet=not is_leader(), markup=False, highlight=False, soft_wrap=True)


def progress_bar(console: Console) -> Progress:
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def placement(ranks: int, device: str) -> str:
    if device == "cpu":
        return f"{ranks} ranks on CPU"
    sharing = ", ranks share one GPU" if shares_gpu(ranks, device) else ""
    return f"{ranks} ranks on {torch.cuda.get_device_name(0)}{sharing}"


def report_failure(text: str) -> int:
    console = make_console()
    console.quiet = False  # Under torchrun, only the failed rank's process may know why.
    console.print(text, style="red")
    return FAILED


def status_of(
    progress: Progress, work: Callable[..., None], *arguments: Any, **options: Any
) -> int:
    """Runs work that launches ranks, and says so if it ends early."""
    try:
        with progress:
            work(*arguments, **options)
    except LaunchError as error:
        return report_failure(f"FAILED: {error}")
    except KeyboardInterrupt:
        progress.console.print("INTERRUPTED")
        return INTERRUPTED
    return 0
