"""A plan in words."""

from collections.abc import Iterator
from dataclasses import replace

from tccl.bench.results import size_text
from tccl.plan.steps import Query, RankPlan, Region, Step, link_bytes, plan_all, plan_rank
from tccl.tune.rows import RINGLESS_ROUTES

_SLOTTED = ("staging", "inbox", "relay")


def _regions(regions: list[Region], first: int) -> str:
    """Ranks with the same buffer and offset are named together, in their order."""
    ranks_at: dict[str, list[str]] = {}
    for rank, buffer, offset in regions:
        place = f"{buffer} slot {offset}" if buffer in _SLOTTED else f"{buffer}+{offset + first}"
        ranks_at.setdefault(place, []).append(str(rank))
    return " and ".join(f"{place} of {','.join(ranks)}" for place, ranks in ranks_at.items())


def _describe(step: Step) -> str:
    pieces = -(-step.bytes // step.piece_bytes)
    cut = f" ({pieces} windows of {step.piece_bytes} B, {step.stride} B apart)" * (pieces > 1)
    ends = (_regions(regions, step.first) for regions in (step.sources, step.destinations))
    return f"{step.phase:<8}{step.operation} {step.bytes} B: {' -> '.join(ends)}{cut}"


def _rank_lines(rank: int, plan: RankPlan) -> Iterator[str]:
    yield f"Logical tasks of rank {rank}"
    yield from [f"  {_describe(task)}" for task in plan.tasks] or ["  none"]
    yield f"Programs of rank {rank}"
    lines = [
        f"  {'any CTA' if step.cta is None else f'CTA {step.cta}':<9}{_describe(step)}"
        for step in plan.program
    ]
    yield from lines or ["  none"]


def _link_lines(plans: list[RankPlan]) -> Iterator[str]:
    moved, ranks = link_bytes(plans), range(len(plans))
    tagged = plans[0].configuration.route in RINGLESS_ROUTES
    yield "Bytes of data on each link" + "; flags double them" * tagged
    table = [["from", *(f"to {end}" for end in ranks), "sent"]]
    for start in ranks:
        sent = [moved[start, end] for end in ranks]
        cells = ["-" if end == start else str(sent[end]) for end in ranks]
        table.append([str(start), *cells, str(sum(sent))])
    width = 2 + max(len(cell) for line in table for cell in line)
    yield from ("".join(cell.rjust(width) for cell in line) for line in table)


def explain(query: Query, shown_ranks: list[int]) -> Iterator[str]:
    """The lines for one route."""
    try:
        plans = plan_all(query)
    except ValueError as error:
        yield f"# {query.route}: not possible, since {error}"
        return
    default = plan_rank(replace(query, route="auto"), 0).configuration.route
    route, ctas, stages, chunk_bytes = plans[0].configuration
    ring = f", {stages} stages of {size_text(chunk_bytes)}" * (route not in RINGLESS_ROUTES)
    name = route if query.route == "auto" else query.route
    yield f"# {name}{' (the default)' * (name == default)}: {ctas} CTA{'s' * (ctas > 1)}{ring}"
    for rank in shown_ranks:
        if plans[rank].configuration.route != name:
            yield f"Rank {rank} goes direct: its shard is empty, or no multiple of 16 bytes"
        yield from _rank_lines(rank, plans[rank])
    yield from _link_lines(plans)
