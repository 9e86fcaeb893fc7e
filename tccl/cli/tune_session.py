"""The launcher's side of `tccl tune`: show and save each size as it is measured."""

import os
from pathlib import Path

from rich.progress import Progress

from tccl.bench.results import size_text
from tccl.cli import common
from tccl.launch import LaunchError, launch
from tccl.tune import files, places
from tccl.tune.rows import Row
from tccl.tune.search import ROUTES, Hardware, Measured, Search, run_search

_LINE = "{:<15} {:>10}  {:<14} {:<14} {:<28} {}"


def _fastest(rows: list[Row], route: str) -> str:
    rivals = [row for row in rows if row.configuration.route == route]
    if not rivals:
        return "-"
    best = min(rivals, key=lambda row: row.time_us)
    _, ctas, stages, chunk_bytes = best.configuration
    ring = f", {stages} x {size_text(chunk_bytes)}" if stages else ""
    return f"{best.time_us:.1f} on {ctas}{ring}"


class _Recorder:
    def __init__(self, out: Path | None, progress: Progress, shapes: int) -> None:
        self.path, self.hardware, self.saved = out, "", 0
        self._progress, self._say = progress, progress.console.print
        self._task = progress.add_task("tuning", total=shapes)

    def receive(self, message: Hardware | Measured) -> None:
        if isinstance(message, Hardware):
            self._begin(message.name)
            return
        if rows := message.rows:
            assert self.path
            files.extend(self.path, self.hardware, rows)
            self.saved += len(rows)
            fastest = (_fastest(rows, route) for route in ROUTES)
            self._say(_LINE.format(rows[0].collective, size_text(rows[0].bytes), *fastest))
        for complaint in message.missed:
            self._say(f"# not measured: {complaint}")
        self._progress.advance(self._task)

    def _begin(self, hardware: str) -> None:
        """Refuses a file that cannot be extended before any time goes into measuring."""
        self.hardware, self.path = hardware, self.path or places.path_for(hardware)
        files.rows_to_keep(self.path, hardware)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path.parent, os.W_OK):
            raise PermissionError(f"{self.path.parent} is not a writable folder")
        self._say("# each route's fastest: time in us, on CTAs, with stages x chunk")
        self._say(_LINE.format("collective", "size", *ROUTES), style="bold")


def run_session(search: Search, ranks: int, device: str, out: Path | None) -> int:
    """Returns the exit status."""
    console, status = common.make_console(), 0
    console.print(f"# {common.placement(ranks, device)}")
    with common.progress_bar(console) as progress:
        recorder = _Recorder(out, progress, len(search.shapes))
        try:
            launch(
                run_search,
                search,
                ranks=ranks,
                device=device,
                deadline_s=None,
                receive=recorder.receive,
            )
        except files.TuningFileError as error:
            advice = "It is left as it is. Remove it, or give --out another file."
            status = common.report_failure(console, f"FAILED: {error}. {advice}")
        except (LaunchError, OSError) as error:
            status = common.report_failure(console, f"FAILED: {error}")
        except KeyboardInterrupt:
            console.print("INTERRUPTED")
            status = common.INTERRUPTED
    if recorder.path and recorder.saved:
        console.print(f"# saved {recorder.saved} configurations in {recorder.path}")
        if os.path.realpath(recorder.path) not in map(os.path.realpath, places.paths()):
            console.print(f"# to use them, set {places.VARIABLE} to that file")
    elif recorder.hardware and not status:
        return common.report_failure(console, "FAILED: nothing could be measured")
    return status
