"""Which calls the self-test makes."""

import itertools
from dataclasses import dataclass

from tccl.tools.harness.collectives import COLLECTIVES
from tccl.tools.harness.workload import DTYPES, Shape, shape_of_size
from tccl.tools.selftest.case import Part

# The options that force each path, as the counters name it. "mixed" leaves the choice to tccl.
OPTIONS = {
    "one_shot": {"path": "one_shot", "reduction": "ordered"},
    "two_shot": {"path": "two_shot", "reduction": "ordered"},
    "direct": {"path": "direct", "reduction": "ordered"},
    "tma_reduce": {"path": "direct", "reduction": "tma"},
    "staged": {"path": "staged", "reduction": "ordered"},
    "channel": {},
    "mixed": {"path": "auto", "reduction": "ordered"},
}
_SMALL_COUNTS = (1, 7, 1000, 16001)
_BULK_COUNTS = (1, 1031, 65536)
_LARGE_BYTES = {"cuda": 40 << 20, "cpu": 1 << 20}  # on a GPU, more than the workspace holds
_MIXED_CALLS = {"cuda": 100, "cpu": 3}
_WIDE_DTYPES = tuple(dtype for dtype in DTYPES if not dtype.endswith("int8"))


@dataclass(frozen=True)
class Check:
    path: str
    collective: str
    parts: tuple[Part, ...]

    def took_its_path(self, paths: set[str]) -> bool:
        # tccl may pick TMA reduction where the bits are the same, and a rank may own no shard.
        alike = {"direct", "tma_reduce"} if self.path in ("direct", "tma_reduce") else {self.path}
        return self.path == "mixed" or (self.path in paths and paths <= alike)


def checks(ranks: int, device: str) -> list[Check]:
    """Each collective on each path that serves it, and last, all of them mixed."""
    pairs = [pair for pair in itertools.product(OPTIONS, COLLECTIVES) if _serves(*pair, device)]
    forced = [
        Check(path, name, tuple(_parts(path, name, ranks, device, turn)))
        for turn, (path, name) in enumerate(pairs)
    ]
    return [*forced, Check("mixed", "all", tuple(_mixed_parts(ranks, device)))]


def _serves(path: str, collective: str, device: str) -> bool:
    if collective == "send_recv" or path == "channel":
        return (path, collective) == ("channel", "send_recv")
    return {
        "one_shot": collective != "all_to_all_uneven",
        "two_shot": collective == "all_reduce",
        "direct": device == "cuda",
        "tma_reduce": device == "cuda" and collective in ("all_reduce", "reduce_scatter"),
        "staged": True,
        "mixed": False,
    }[path]


def _parts(path: str, collective: str, ranks: int, device: str, turn: int) -> list[Part]:
    """Every type, and every rank as the root. `turn` varies which type meets which size."""
    tma = path == "tma_reduce"  # It needs aligned shards, and rounds at every step.
    small = path in ("one_shot", "two_shot")
    dtypes, parts = _WIDE_DTYPES if tma else DTYPES, []
    for index in range(max(ranks, len(DTYPES))):
        dtype = dtypes[(index + turn) % len(dtypes)]
        counts = _SMALL_COUNTS if small else _BULK_COUNTS
        count = counts[index % len(counts)]
        if index == 0 and not small:
            count = shape_of_size(collective, _LARGE_BYTES[device], ranks, dtype, True).count
        if tma:
            count += -count % (8 * ranks)
        in_place = COLLECTIVES[collective].has_in_place and (index + index // 4) % 2 == 0
        op = "max" if index == 5 and not tma else "sum"
        shape = Shape(collective, count, dtype, in_place)
        parts.append(Part(shape, 2, index % ranks, op, index >= 4 and not tma, whole=tma))
    return parts


def _mixed_parts(ranks: int, device: str) -> list[Part]:
    """Mostly small calls, whose number tries the protocol, with a few bulk ones among them."""
    small = [
        Part(Shape(name, count, dtype, in_place=False), _MIXED_CALLS[device], index % ranks)
        for count, dtype in ((512, "bfloat16"), (37, "float32"))
        for index, name in enumerate(COLLECTIVES)
    ]
    bulk = ("all_reduce", "reduce_scatter", "all_gather")
    return small + [Part(Shape(name, 1 << 18, "bfloat16"), calls=2) for name in bulk]
