"""Run backends side by side, so that one's refusal, crash or hang costs only its own figures."""

import math
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from tccl.tools.harness.results import Absence, Result
from tccl.tools.harness.timing import first_complaint, interleave, join, synchronize
from tccl.tools.launch import LaunchError, Rank, first_line, launch, torchrun_ranks

_HEARTBEAT_S = 0.5
T = TypeVar("T")


@dataclass(frozen=True)
class Finished:
    case: Hashable
    results: Sequence[Any] = ()


class Trial:
    """One backend in one case. All ranks take each step together."""

    def prepare(self) -> None:
        """Raises if the backend refuses the case, which is then left out with the reason."""

    def warm_up(self) -> None:
        """Whatever else must not be timed."""

    def sample_us(self) -> float:
        raise NotImplementedError

    def result(self, samples_us: list[float]) -> Result:
        raise NotImplementedError


@dataclass(frozen=True)
class _Running:
    backend: str


@dataclass
class Comparison:
    """A rank's side. After a restart, `finished` cases and `dropped` backends are skipped."""

    rank: Rank
    timeout_s: float
    finished: set[Hashable] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)
    _next_heartbeat = 0.0

    def report(self, message: object) -> None:
        self.rank.report(message)

    def heartbeat(self) -> None:
        """Tells the launcher that long work goes on, too seldom to show in the times."""
        if time.monotonic() > self._next_heartbeat:
            self.report(None)
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_S

    def run_as(self, backend: str, step: Callable[..., T], *arguments: Any) -> T:
        """`backend` gets the blame if the ranks fail or hang before the next such step."""
        self.report(_Running(backend))
        return step(*arguments)

    def attempt(
        self, backend: str, what: str, step: Callable[[], object], connected: bool = False
    ) -> bool:
        """Whether the step worked on all ranks. If not, the reason is reported."""
        if backend in self.dropped:
            return False
        reason = ""
        try:
            self.run_as(backend, step)
        except (RuntimeError, OSError, AttributeError) as error:
            if connected and isinstance(error, dist.DistBackendError):
                raise  # A broken group or GPU would get other backends blamed.
            synchronize(self.rank.device)
            reason = first_line(error)
        if reason := first_complaint(reason):
            self.report(Absence(backend, what, reason))
        return not reason

    def sample(
        self, samplers: Mapping[str, Callable[[], float]], rounds: int
    ) -> dict[str, list[float]]:
        steps = {name: partial(self.run_as, name, sampler) for name, sampler in samplers.items()}
        return interleave(steps, rounds)

    def measure(self, case: Hashable, what: str, trials: Mapping[str, Trial], rounds: int) -> None:
        """Reports the case as Finished. `what` names it for a backend that refuses."""
        ready = {}
        for name, trial in trials.items():
            if self.attempt(name, what, trial.prepare, connected=True):
                self.run_as(name, trial.warm_up)
                ready[name] = trial
        samples = self.sample({name: trial.sample_us for name, trial in ready.items()}, rounds)
        results = [self.run_as(name, trial.result, samples[name]) for name, trial in ready.items()]
        self.report(Finished(case, results))


@dataclass(frozen=True)
class Job:
    """`function(Comparison, *arguments)` on each rank, which finishes so many `cases`."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]
    ranks: int
    device: str
    cases: int = 1
    timeout_s: float = 60  # A step that takes much longer has hung.
    deadline_s: float = math.inf
    environment: Mapping[str, str] = field(default_factory=dict)
    joins: bool = True  # whether the ranks make a default group
    amend: Callable[[Sequence[Any]], Sequence[Result]] = list  # a case's results, by the launcher

    def run(self, receive: Callable[[Any], None]) -> None:
        """After a failure it starts again, without the backend. An error that is sent is raised."""
        finished, dropped = set[Hashable](), set[str]()
        end, running = time.monotonic() + self.deadline_s, ""

        def note(message: object) -> None:
            nonlocal running
            if isinstance(message, Exception):
                raise message
            if isinstance(message, _Running):
                running = message.backend
            elif isinstance(message, Finished):
                finished.add(message.case)
                receive(Finished(message.case, self.amend(message.results)))
            elif message is not None:
                receive(message)

        while True:
            try:
                return launch(
                    partial(_enter, self.function, self.arguments, self.joins),
                    *(self.timeout_s, finished, dropped),
                    ranks=self.ranks,
                    device=self.device,
                    deadline_s=end - time.monotonic(),
                    silence_s=1.25 * self.timeout_s,
                    environment=self.environment,
                    receive=note,
                )
            except LaunchError as error:
                if not running or time.monotonic() > end or torchrun_ranks():
                    raise
                print(f"{running} is out: {error}", file=sys.stderr)
                receive(Absence(running, f"the rest at {self.ranks} ranks", first_line(error)))
                dropped.add(running)
                running = ""


def _enter(
    function: Callable[..., None], arguments: tuple[Any, ...], joins: bool, rank: Rank, *state: Any
) -> None:
    comparison = Comparison(rank, *state)
    if joins:
        join(rank, max(2 * comparison.timeout_s, 60))
    function(comparison, *arguments)
