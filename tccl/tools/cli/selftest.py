"""`tccl selftest`."""

from typing import Annotated

import typer
from rich.progress import Progress

from tccl.tools.cli import common
from tccl.tools.console import FAILED, make_console, placement, progress_bar, status_of
from tccl.tools.launch import launch
from tccl.tools.selftest.run import TIMEOUT_S, Growth, Outcome, Soaking, count_checks, run_selftest

_CHECKS_DEADLINE_S = 600
_SOAK_LINE_S = 10


class _Watcher:
    def __init__(self, progress: Progress, checks: int, soak_s: float) -> None:
        self._progress, self._print, self._soak_s = progress, progress.console.print, soak_s
        self._task = progress.add_task("checking", total=checks)
        self._next_line_s = _SOAK_LINE_S
        self.outcomes: list[Outcome] = []

    def receive(self, message: Outcome | Soaking | Growth) -> None:
        match message:
            case Outcome(path, collective, calls, problem):
                self.outcomes.append(message)
                self._progress.advance(self._task)
                word, style = ("FAIL", "red") if problem else ("ok", None)
                line = f"{word:<5}{collective:<18}{path:<11}{calls:>10,} calls  {problem}"
                self._print(line.rstrip(), style=style)
            case Soaking(seconds, calls):
                text = f"soaking: {calls:,} calls in {seconds:.0f} s"
                self._progress.update(
                    self._task, description=text, total=self._soak_s, completed=seconds
                )
                if seconds >= self._next_line_s:
                    self._next_line_s *= 2
                    self._print(text)
            case Growth(resources):
                figures = (f"{name} {gain:+.3g}" for name, gain in resources.items())
                self._print(f"growth during the soak, at most: {', '.join(figures)}")


def selftest(
    ranks: common.RanksOption = None,
    device: common.DeviceOption = None,
    seconds: Annotated[
        int, typer.Option(min=0, max=10**8, help="Then soak for this long, and fail on any leak.")
    ] = 0,
) -> None:
    """Check every collective on every path, bit for bit. Run it first on a new machine."""
    where = common.chosen_device(device)
    ranks = common.checked_ranks(ranks, where)
    console = make_console()
    console.print(f"tccl selftest: {placement(ranks, where)}")
    watcher = _Watcher(progress := progress_bar(console), count_checks(ranks, where), seconds)
    limits = {"deadline_s": _CHECKS_DEADLINE_S + seconds, "silence_s": 3 * TIMEOUT_S}
    settings = {"ranks": ranks, "device": where, "receive": watcher.receive} | limits
    status = status_of(progress, launch, run_selftest, seconds, **settings)
    outcomes = watcher.outcomes
    if status:
        word = "FAILED" if status == FAILED else "INTERRUPTED"
        console.print(f"{word} after {len(outcomes)} checks")
        raise typer.Exit(status)
    if failed := sum(bool(outcome.problem) for outcome in outcomes):
        console.print(f"FAILED: {failed} of {len(outcomes)} checks", style="red")
        raise typer.Exit(FAILED)
    calls = sum(outcome.calls for outcome in outcomes)
    console.print(f"PASSED: {len(outcomes)} checks, {calls:,} calls, no wrong bit", style="green")
