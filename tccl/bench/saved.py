"""A run, and its files."""

import csv
import io
import json
import typing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tccl.bench.collectives import COLLECTIVES
from tccl.bench.overlap.results import Timed
from tccl.bench.results import Absence, Result
from tccl.files import replace_text

_FORMAT, _VERSION = "tccl bench", 1
_DIVISORS, _MOST = ("time_us", "ranks", "bytes", "rows", "columns", "depth"), 1e15
T = TypeVar("T")
R = TypeVar("R", Result, Timed)


class UnreadableError(ValueError):
    """Names the file, and the line or entry where it can."""


@dataclass
class Run:
    """`hardware` is a GPU's name or "CPU". Peaks are in GB/s. `machine` is a Machine's fields.

    `failures` are what a log says went wrong, each with its line.
    """

    source: str
    hardware: str
    link_gb_s: float | None = None
    hbm_gb_s: float | None = None
    command: str = ""
    started: str = ""
    complete: bool = True
    machine: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    overlaps: list[Timed] = field(default_factory=list)
    absences: list[Absence] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def measured(self) -> list[Result | Timed]:
        return [*self.results, *self.overlaps]


def file_names(out: Path) -> tuple[Path, Path]:
    stem = out.with_suffix("") if out.suffix in (".json", ".csv") else out
    return Path(f"{stem}.json"), Path(f"{stem}.csv")


def save_json(path: Path, format_name: str, version: int, fields: dict[str, Any]) -> None:
    document = {"format": format_name, "version": version} | fields
    replace_text(path, json.dumps(document, indent=1) + "\n")


def save(run: Run, out: Path) -> None:
    json_path, csv_path = file_names(out)
    fields = asdict(run)
    del fields["source"], fields["failures"]
    save_json(json_path, _FORMAT, _VERSION, fields)
    rows = [
        {"hardware": run.hardware, **asdict(result), "algbw": result.algbw, "busbw": result.busbw}
        for result in run.results
    ] or [{"hardware": run.hardware, **asdict(result)} for result in run.overlaps]
    table = io.StringIO()
    writer = csv.DictWriter(table, rows[0] if rows else ())
    writer.writeheader()
    writer.writerows(rows)
    replace_text(csv_path, table.getvalue())


def parse_saved(document: object, source: str) -> Run:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise UnreadableError(f"{source}: this JSON was not saved by `tccl bench --out`")
    if (version := document.get("version")) != _VERSION:
        raise UnreadableError(
            f"{source}: its format is version {version!r}; this tccl reads {_VERSION}"
        )
    run = _build(Run, {"overlaps": []} | document | {"source": source, "failures": []}, source)
    run.absences = [_build(Absence, entry, f"{source}, absences") for entry in run.absences]
    run.results = [
        _build_result(Result, entry, f"{source}, result {number}")
        for number, entry in enumerate(run.results, 1)
    ]
    run.overlaps = [
        _build_result(Timed, entry, f"{source}, overlap {number}")
        for number, entry in enumerate(run.overlaps, 1)
    ]
    if not run.measured:
        raise UnreadableError(f"{source}: it holds no results")
    return run


def check_figures(entry: object) -> None:
    """Within these bounds no ratio, mean or axis of a report can fail."""
    for name, value in vars(entry).items():
        least = 1e-6 if name in _DIVISORS else 0
        if isinstance(value, int | float) and not least <= value <= _MOST:
            raise ValueError(f"{name} is {value!r:.60}, not from {least} to {_MOST:g}")


def _build_result(kind: type[R], entry: object, where: str) -> R:
    result = _build(kind, entry, where)
    if result.collective not in COLLECTIVES:
        raise UnreadableError(f"{where}: {result.collective!r:.60} is no collective")
    return result


def _build(kind: type[T], entry: object, where: str) -> T:
    if not isinstance(entry, dict):
        raise UnreadableError(f"{where}: expected an object, found {entry!r:.60}")
    values = {}
    for name, hint in typing.get_type_hints(kind).items():
        container = typing.get_origin(hint) in (list, dict)
        allowed = (typing.get_origin(hint),) if container else typing.get_args(hint) or (hint,)
        values[name] = value = entry.get(name)
        if type(value) not in ((*allowed, int) if float in allowed else allowed):
            found = f"is {value!r:.60}" if name in entry else "is missing"
            raise UnreadableError(f"{where}: {name} {found}, expected {allowed[0].__name__}")
    try:
        check_figures(built := kind(**values))
    except ValueError as error:
        raise UnreadableError(f"{where}: {error}") from None
    return built
