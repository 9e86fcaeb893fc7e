"""What a tuning holds. The fields are those of tccl.h's structs, in order."""

from typing import NamedTuple

RINGLESS_ROUTES = ("one_shot", "two_shot")


class Configuration(NamedTuple):
    route: str
    ctas: int
    stages: int = 0
    chunk_bytes: int = 0


class Row(NamedTuple):
    collective: str
    ranks: int
    bytes: int
    configuration: Configuration
    time_us: float

    @property
    def call(self) -> tuple[str, int, int]:
        return self.collective, self.ranks, self.bytes
