"""Buffers for many calls of one collective, with changing inputs and an exact check."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tccl.tools.harness.collectives import COLLECTIVES, RankView, Source, sources

DTYPES = ("bfloat16", "float16", "float32", "float64", "int8", "uint8", "int32", "int64")
ALIGNMENT_BYTES = 256
_PIECE_ELEMENTS = {"cuda": 1 << 23, "cpu": 1 << 18}  # bounds the temporaries of a fill or a check
_SHIFTS = 65521  # a prime: inputs are windows on one table of noise, at this many offsets
_SLOT_SHIFT = 7
_MOST_SLOTS = 1024
_POISON = 125  # above any sum of whole terms


@dataclass(frozen=True)
class Shape:
    """`count` is the elements in one block. With a `norm_width`, an AllReduce goes on to add a
    residual and take the RMSNorm of rows of that width."""

    collective: str
    count: int
    dtype: str = "bfloat16"
    in_place: bool = True
    norm_width: int | None = None

    def bytes(self, ranks: int) -> int:
        """The size of the larger buffer, as nccl-tests counts it."""
        blocks = COLLECTIVES[self.collective].blocks(ranks)
        return self.count * blocks * self.itemsize

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)

    def slot_bytes(self, ranks: int) -> int:
        """The heap that one call takes."""
        aligned = -(-self.bytes(ranks) // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        return aligned if self.in_place else 2 * aligned

    def skew_bytes(self, rank: int) -> int:
        """An offset that leaves neighbouring ranks' buffers aligned to their elements alone."""
        return (1 + rank) * self.itemsize


def shape_of_size(
    collective: str,
    size: int,
    ranks: int,
    dtype: str,
    in_place: bool,
    norm_width: int | None = None,
) -> Shape:
    """The largest shape of at most `size` bytes."""
    row = norm_width or 1
    rows = size // Shape(collective, row, dtype).bytes(ranks)
    return Shape(collective, rows * row, dtype, in_place, norm_width)


@functools.cache
def _noise(dtype: torch.dtype, device: torch.device, whole: bool) -> torch.Tensor:
    """The same on every rank, so that each can work out its peers' inputs."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.empty(
        _PIECE_ELEMENTS[device.type] + _SHIFTS + _MOST_SLOTS * _SLOT_SHIFT, dtype=dtype
    )
    if whole:
        noise.random_(0, 8, generator=generator)
    elif dtype.is_floating_point:
        noise.normal_(generator=generator)
    else:
        noise.random_(generator=generator)
    return noise.to(device)


class Workload:
    """`slots` calls, each on its own part of `heap`, a tensor of bytes.

    With `whole`, inputs are small whole numbers, whose sum is exact in any order and type.
    Otherwise they use every bit, and a sum must be rounded as tccl promises.
    """

    def __init__(
        self,
        shape: Shape,
        view: RankView,
        heap: torch.Tensor,
        slots: int,
        whole: bool = True,
        op: str = "sum",
    ) -> None:
        self.shape, self.view, self.slots, self.op = shape, view, slots, op
        dtype: torch.dtype = getattr(torch, shape.dtype)
        self._noise = _noise(dtype, heap.device, whole)
        self._accumulator = dtype
        if dtype.is_floating_point and not whole:
            self._accumulator = torch.promote_types(dtype, torch.float32)
        self._salt = 0
        self._sources = sources(shape.collective, view)

        collective = COLLECTIVES[shape.collective]
        rows = heap[: slots * shape.slot_bytes(view.ranks)].view(dtype).view(slots, -1)
        self._inputs = self._buffer(rows, collective.wide_input)
        if not shape.in_place:
            rows = rows[:, rows.shape[1] // 2 :]
        self._outputs = self._buffer(rows, collective.wide_output)
        self._rows = rows

    def _buffer(self, rows: torch.Tensor, wide: bool) -> torch.Tensor:
        """(slots, blocks, count). In place, a lone block is this rank's among the other's."""
        count, blocks = self.shape.count, COLLECTIVES[self.shape.collective].blocks(self.view.ranks)
        if wide:
            return torch.unflatten(rows[:, : blocks * count], 1, (blocks, count))
        start = self.view.rank * count if self.shape.in_place and blocks > 1 else 0
        return rows[:, None, start : start + count]

    def buffers(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each call's input and output."""
        return zip(self._inputs.flatten(1), self._outputs.flatten(1), strict=True)

    def refill(self) -> None:
        """Poisons the outputs, and gives the inputs values that they did not have before."""
        self._salt += 1
        self._rows.fill_(_POISON)
        for piece in self._pieces():
            for block in range(self._inputs.shape[1]):
                self._inputs[:, block, piece] = self._values((self.view.rank, block), piece)

    def count_wrong(self) -> torch.Tensor:
        """The output elements that are wrong after one call on each slot. Stays on the device."""
        wrong = torch.zeros((), dtype=torch.int64, device=self._noise.device)
        for piece in self._pieces():
            for block, terms in enumerate(self._sources):
                differs = self._outputs[:, block, piece] != self._expected(terms, piece)
                wrong += differs.sum(dtype=torch.int32)
        return wrong

    def _pieces(self) -> list[slice]:
        width, count = _PIECE_ELEMENTS[self._noise.device.type] // self.slots, self.shape.count
        return [slice(start, min(start + width, count)) for start in range(0, count, width)]

    def _values(self, source: Source, piece: slice) -> torch.Tensor:
        rank, block = source
        shift = (self._salt * 7919 + rank * 3571 + block * 211 + piece.start) % _SHIFTS
        size = (self.slots, piece.stop - piece.start)
        return self._noise.as_strided(size, (_SLOT_SHIFT, 1), shift)

    def _expected(self, terms: list[Source], piece: slice) -> torch.Tensor:
        first, *rest = (self._values(term, piece) for term in terms)
        total = first.to(self._accumulator) if rest else first
        for term in rest:
            total = torch.maximum(total, term) if self.op == "max" else total + term
        return total.to(first.dtype)
