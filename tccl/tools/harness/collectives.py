"""What each collective means, and how to call it through torch.distributed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tccl.names import all_gather_tensor, reduce_scatter_tensor

Call = Callable[[], object]
Source = tuple[int, int]  # a rank, and a block of its input


@dataclass(frozen=True)
class RankView:
    """One rank's view of a call. For send_recv, `root` picks how far round the ring it sends."""

    rank: int
    ranks: int
    root: int = 0

    @property
    def is_root(self) -> bool:
        return self.rank == self.root

    def ring_neighbour(self, direction: int) -> int:
        return (self.rank + direction * (1 + self.root % (self.ranks - 1))) % self.ranks


@dataclass(frozen=True)
class Collective:
    """A wide buffer has one block for each rank; any other has one block."""

    name: str
    wide_input: bool = False
    wide_output: bool = False
    reduces: bool = False
    has_in_place: bool = True

    def blocks(self, ranks: int) -> int:
        return ranks if self.wide_input or self.wide_output else 1


COLLECTIVES = {
    collective.name: collective
    for collective in (
        Collective("all_reduce", reduces=True),
        Collective("reduce_scatter", wide_input=True, reduces=True),
        Collective("all_gather", wide_output=True),
        Collective("broadcast"),
        Collective("reduce", reduces=True),
        Collective("scatter", wide_input=True),
        Collective("gather", wide_output=True),
        Collective("all_to_all", wide_input=True, wide_output=True, has_in_place=False),
        Collective("all_to_all_uneven", wide_input=True, wide_output=True, has_in_place=False),
        Collective("send_recv", has_in_place=False),
    )
}
PLANNED_BY_SIZE = [name for name in COLLECTIVES if name not in ("all_to_all_uneven", "send_recv")]
IN_PLACE_ONLY = ("all_reduce", "reduce", "broadcast")  # in torch.distributed


def uneven_blocks(sender: int, receiver: int, ranks: int) -> int:
    """The uneven all-to-all gives a rank's own block to the next rank, so totals stay even."""
    return {0: 0, 1: 2}.get((receiver - sender) % ranks, 1)


def sources(name: str, view: RankView) -> list[list[Source]]:
    """For each block of this rank's output, the input blocks that it combines, in order."""
    everyone = range(view.ranks)
    match name:
        case "reduce" | "gather" if not view.is_root:
            return []
        case "all_reduce" | "reduce":
            return [[(peer, 0) for peer in everyone]]
        case "reduce_scatter":
            return [[(peer, view.rank) for peer in everyone]]
        case "all_gather" | "gather":
            return [[(peer, 0)] for peer in everyone]
        case "broadcast":
            return [[(view.root, 0)]]
        case "scatter":
            return [[(view.root, view.rank)]]
        case "all_to_all":
            return [[(peer, view.rank)] for peer in everyone]
        case "all_to_all_uneven":
            return [
                [(peer, sum(uneven_blocks(peer, r, view.ranks) for r in range(view.rank)) + block)]
                for peer in everyone
                for block in range(uneven_blocks(peer, view.rank, view.ranks))
            ]
        case "send_recv":
            return [[(view.ring_neighbour(-1), 0)]]
    raise ValueError(f"unknown collective {name}")


def torch_call(
    name: str,
    view: RankView,
    source: torch.Tensor,
    target: torch.Tensor,
    group: Any,
    op: str = "sum",
) -> Call:
    """The call that a user would make, on a group of all ranks."""
    reduce_op = getattr(dist.ReduceOp, op.upper())
    match name:
        case "all_reduce":
            return _on_copy(source, target, partial(dist.all_reduce, target, reduce_op, group))
        case "reduce":
            return _on_copy(
                source, target, partial(dist.reduce, target, view.root, reduce_op, group)
            )
        case "broadcast":
            call = partial(dist.broadcast, target, view.root, group)
            return _on_copy(source, target, call) if view.is_root else call
        case "reduce_scatter":
            return partial(reduce_scatter_tensor, target, source, reduce_op, group)
        case "all_gather":
            return partial(all_gather_tensor, target, source, group)
        case "scatter":
            blocks = list(source.chunk(view.ranks)) if view.is_root else None
            return partial(dist.scatter, target, blocks, view.root, group)
        case "gather":
            blocks = list(target.chunk(view.ranks)) if view.is_root else None
            return partial(dist.gather, source, blocks, view.root, group)
        case "all_to_all":
            return partial(dist.all_to_all_single, target, source, group=group)
        case "all_to_all_uneven":
            count, peers = source.numel() // view.ranks, range(view.ranks)
            received = [count * uneven_blocks(peer, view.rank, view.ranks) for peer in peers]
            sent = [count * uneven_blocks(view.rank, peer, view.ranks) for peer in peers]
            return partial(dist.all_to_all_single, target, source, received, sent, group)
        case "send_recv":
            send = dist.P2POp(dist.isend, source, view.ring_neighbour(1), group)
            receive = dist.P2POp(dist.irecv, target, view.ring_neighbour(-1), group)
            return lambda: [work.wait() for work in dist.batch_isend_irecv([send, receive])]
    raise ValueError(f"unknown collective {name}")


def _on_copy(source: torch.Tensor, target: torch.Tensor, call: Call) -> Call:
    """Where torch works in place only, a user who wants to keep the input copies it first."""
    if source.data_ptr() == target.data_ptr():
        return call
    return lambda: (target.copy_(source), call())
