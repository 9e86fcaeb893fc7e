"""A run from the launcher's side: its tables, its progress, its files and its exit status."""

import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from tccl import tuning
from tccl.tools.console import make_console, progress_bar, report_failure, status_of
from tccl.tools.harness.comparison import Finished, Job
from tccl.tools.harness.machine import Machine
from tccl.tools.harness.results import Absence, Result, Run
from tccl.tools.harness.saved import file_names, save
from tccl.tools.launch import is_leader

_SAVE_EVERY_S = 10


class Recorder:
    """`heading` is printed under the versions, and `settings` are saved with the run."""

    def __init__(
        self, device: str, machine: Machine, out: Path | None, heading: str = "", **settings: object
    ) -> None:
        gpu, tunings = machine.gpus[0] if device == "cuda" else None, list(map(str, tuning.paths()))
        self._run = Run(
            source="",
            hardware=gpu.name if gpu else "CPU",
            link_gb_s=gpu.nvlink_gb_s if gpu else None,
            hbm_gb_s=gpu.hbm_gb_s if gpu else None,
            command=shlex.join(["tccl", *sys.argv[1:]]),
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            complete=False,
            machine=asdict(machine) | {"tuning_files": tunings},
            settings=settings,
        )
        self._out, self._title, self._next_save = out, "", 0.0
        self._progress = progress_bar(make_console())
        self._say = self._progress.console.print
        versions = ", ".join(map(" ".join, machine.versions.items()))
        offered = [f"tccl is offered the tuning in {path}" for path in tunings]
        for line in filter(None, (versions, *offered, heading)):
            self._say(f"# {line}")

    def record(self, jobs: Sequence[Job | Absence]) -> int:
        """Returns the exit status."""
        cases = sum(job.cases for job in jobs if isinstance(job, Job))
        self._task = self._progress.add_task("measuring", total=cases)

        def run_all() -> None:
            for job in jobs:
                if isinstance(job, Job):
                    job.run(self._receive)
                else:
                    self._receive(job)
            self._run.complete = True

        try:
            status = status_of(self._progress, run_all)
        finally:
            self._save()
        return self._conclude(status)

    def _receive(self, message: Finished | Absence) -> None:
        if isinstance(message, Finished):
            self._run.results += message.results
            if time.monotonic() > self._next_save:
                self._save()
            self._print(message.results)
            self._progress.advance(self._task)
        elif message not in self._run.absences:
            self._run.absences.append(message)
            self._say(f"# {message.backend} is left out: {message.reason}")

    def _print(self, results: Sequence[Result]) -> None:
        by_key = self._run.by_key()
        for result in results:
            if (title := result.title(self._run.hardware)) != self._title:
                self._title = title
                self._say(f"\n# {title}\n{result.ROW.format(*result.HEADER)}", style="bold")
            row = result.ROW.format(*result.cells(by_key))
            self._say(row, style="red" if result.failed else None)

    def _save(self) -> None:
        if self._out and self._run.results:
            save(self._run, self._out)
            self._next_save = time.monotonic() + _SAVE_EVERY_S

    def _conclude(self, status: int) -> int:
        results = self._run.results
        for each in self._run.absences:
            self._say(f"# not measured: {each.backend} for {each.what}: {each.reason}")
        if not results:  # Under torchrun, only the leader's process is sent any.
            failed = is_leader() and not status
            return report_failure("FAILED: nothing could be measured") if failed else status
        for line in results[0].summary(results):
            self._say(line)
        if self._out:
            files = file_names(results[0].COMMAND, self._out)
            self._say(f"# saved {' and '.join(map(str, files))}")
        if wrong := sorted({result.backend for result in results if result.failed}):
            return report_failure(f"FAILED: {results[0].FAILURE.format(', '.join(wrong))}")
        return status
