"""What a run of any benchmark holds."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

ALL_BACKENDS = "every arm"  # Tables and files name a backend as `--arms` does.
K = TypeVar("K")
T = TypeVar("T")


class Result:
    """One backend in one case. Each benchmark has a frozen dataclass of these, which is saved."""

    COMMAND: ClassVar[str]
    VERSION: ClassVar[int] = 1  # of its files; earlier ones are read too
    CASE: ClassVar[tuple[str, ...]]  # the fields that say what was measured
    HEADER: ClassVar[tuple[str, ...]]
    ROW: ClassVar[str]  # the format of the header and of the cells
    FAILURE: ClassVar[str] = "wrong results from {}"
    backend: str

    @property
    def case(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in self.CASE)

    @property
    def key(self) -> tuple[object, ...]:
        return self.backend, self.case

    @property
    def failed(self) -> bool:
        return bool(getattr(self, "wrong", False))

    def title(self, hardware: str) -> str:
        """Of the table in which it is a row."""
        raise NotImplementedError

    def cells(self, by_key: Mapping[object, Any]) -> Sequence[object]:
        """`by_key` has the run's results, for a column that compares."""
        raise NotImplementedError

    @staticmethod
    def summary(results: Sequence[Any]) -> Iterable[str]:
        return ()


@dataclass(frozen=True)
class Absence:
    """Why a backend has no figure for `what`."""

    backend: str
    what: str
    reason: str


@dataclass
class Run:
    """`hardware` is a GPU's name or "CPU". Peaks are in GB/s. `machine` is a Machine's fields."""

    source: str
    hardware: str = "unnamed hardware"
    link_gb_s: float | None = None
    hbm_gb_s: float | None = None
    command: str = ""
    started: str = ""
    complete: bool = True
    machine: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # whatever else its benchmark saves
    results: list[Result] = field(default_factory=list)
    absences: list[Absence] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # the lines of a log that tell of one

    def of(self, kind: type[T]) -> list[T]:
        return [result for result in self.results if isinstance(result, kind)]

    def by_key(self) -> dict[object, Result]:
        return {result.key: result for result in self.results}


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def size_text(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def spread_text(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def printable(text: object) -> str:
    """On one line, with escapes for what cannot be shown."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))
