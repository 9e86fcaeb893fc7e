"""A run's files. Their format is named after the command that writes them."""

import csv
import io
import json
import typing
from collections.abc import Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from tccl.files import replace_text
from tccl.tools.harness.collectives import COLLECTIVES
from tccl.tools.harness.results import Absence, Result, Run

# These share the format of the first, with a list each, and have a CSV beside it.
_LISTS = {"tccl bench": "results", "tccl bench overlap": "overlaps"}
_HEAD = ("hardware", "link_gb_s", "hbm_gb_s", "command", "started", "complete", "machine")
_DIVISORS = ("time_us", "tokens_per_s", "ranks", "bytes", "rows", "columns", "depth")
_MOST = 1e15


class UnreadableError(ValueError):
    """Names the file, and the line or entry where it can."""


def file_names(command: str, out: Path) -> list[Path]:
    stem = out.with_suffix("") if out.suffix in (".json", ".csv") else out
    return [Path(f"{stem}.json"), Path(f"{stem}.csv")][: 1 + (command in _LISTS)]


def command_of(document: Any) -> Any:
    """That which wrote this JSON, if it is one of tccl's."""
    if not isinstance(document, dict):
        return None
    return "tccl bench overlap" if document.get("overlaps") else document.get("format")


def _format(command: str) -> str:
    return "tccl bench" if command in _LISTS else command


def _key(name: str) -> str:
    return "arm" if name == "backend" else name


def _entry(record: object) -> dict[str, Any]:
    return {_key(name): value for name, value in vars(record).items()}


def save(run: Run, out: Path) -> None:
    command, entries = run.results[0].COMMAND, [_entry(result) for result in run.results]
    document = {"format": _format(command), "version": run.results[0].VERSION} | run.settings
    document |= {name: getattr(run, name) for name in _HEAD} | {"results": entries}
    if command in _LISTS:
        document |= {key: entries if own == command else [] for own, key in _LISTS.items()}
    document["absences"] = [_entry(absence) for absence in run.absences]
    json_path, *csv_paths = file_names(command, out)
    replace_text(json_path, json.dumps(document, indent=1) + "\n")
    for path in csv_paths:
        rows = [{"hardware": run.hardware} | entry for entry in entries]
        for row, result in zip(rows, run.results, strict=True):
            row |= {key: getattr(result, key) for key in ("algbw", "busbw") if hasattr(result, key)}
        csv.writer(table := io.StringIO()).writerows([rows[0], *map(dict.values, rows)])
        replace_text(path, table.getvalue())


def parse_saved(document: Any, source: str, kinds: Sequence[type[Result]]) -> Run:
    named = document.get("format") if isinstance(document, dict) else None
    if not (kinds := [kind for kind in kinds if named == _format(kind.COMMAND)]):
        raise UnreadableError(f"{source}: this JSON was not saved by `tccl bench --out`")
    newest = max(kind.VERSION for kind in kinds)
    if (version := document.get("version")) not in range(1, newest + 1):
        message = f"its format is version {version!r:.60}; this tccl reads up to {newest}"
        raise UnreadableError(f"{source}: {message}")
    known = {name: document[name] for name in (*_HEAD, "absences") if name in document}
    run: Run = _build(Run, known | {"source": source}, source)
    own = ("format", "version", *known, *_LISTS.values())
    run.settings = {name: value for name, value in document.items() if name not in own}
    run.absences = [_build(Absence, entry, f"{source}, absences") for entry in run.absences]
    for kind in kinds:
        key = _LISTS.get(kind.COMMAND, "results")
        if not isinstance(entries := document.get(key, []), list):
            raise UnreadableError(f"{source}: {key} is {entries!r:.60}, expected list")
        run.results += (_build(kind, e, f"{source}, result {n}") for n, e in enumerate(entries, 1))
    if not run.results:
        raise UnreadableError(f"{source}: it holds no results")
    return run


def check_values(record: object) -> None:
    """Within these bounds no ratio, mean or axis of a report can fail."""
    for name, value in vars(record).items():
        least = 1e-6 if name in _DIVISORS else 0
        if name == "collective" and value not in COLLECTIVES:
            raise ValueError(f"{value!r:.60} is no collective")
        unbounded = name == "deviation" and isinstance(value, float)  # Wrong logits make it so.
        if isinstance(value, int | float) and not unbounded and not least <= value <= _MOST:
            raise ValueError(f"{name} is {value!r:.60}, not from {least} to {_MOST:g}")


def _build(kind: Any, entry: object, where: str) -> Any:
    if not isinstance(entry, dict):
        raise UnreadableError(f"{where}: expected an object, found {entry!r:.60}")
    values = {}
    for field in fields(kind):
        key, hint = _key(field.name), field.type
        if key not in entry and (field.default, field.default_factory) != (MISSING, MISSING):
            continue
        container = typing.get_origin(hint) in (list, dict)
        allowed: Any = (typing.get_origin(hint),) if container else typing.get_args(hint) or (hint,)
        values[field.name] = value = entry.get(key)
        if type(value) not in ((*allowed, int) if float in allowed else allowed):
            found = f"is {value!r:.60}" if key in entry else "is missing"
            raise UnreadableError(f"{where}: {key} {found}, expected {allowed[0].__name__}")
    try:
        check_values(built := kind(**values))
    except ValueError as error:
        raise UnreadableError(f"{where}: {error}") from None
    return built
