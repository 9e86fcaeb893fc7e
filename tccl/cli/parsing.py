"""Lists, sizes and CTA counts, as the commands take them."""

import re
from collections.abc import Collection

import typer

from tccl.bench.arms import cta_limit
from tccl.cli.common import checked_ranks

MOST_CTAS, _MOST_BYTES = 128, 1 << 40


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip().lower() for item in text.split(",")))


def parse_choices(text: str, allowed: Collection[str], option: str) -> tuple[str, ...]:
    for item in (items := _items(text)):
        if item not in allowed:
            raise typer.BadParameter(f"{item!r} is none of {', '.join(allowed)}", param_hint=option)
    return tuple(items)


def parse_numbers(text: str, option: str) -> list[int]:
    for item in (items := _items(text)):
        if not re.fullmatch(r"\d{1,12}", item):
            raise typer.BadParameter(
                f"{item!r} is not a whole number below 10^12", param_hint=option
            )
    return [int(item) for item in items]


def parse_ranks(text: str | None, device: str) -> tuple[int, ...]:
    asked = [None] if text is None else parse_numbers(text, "--ranks")
    return tuple(checked_ranks(count, device) for count in asked)


def parse_size(text: str, option: str = "--sizes") -> int:
    found = re.fullmatch(r"(\d{1,15}) ?(?:([kmg])i?)?b?", text.strip().lower())
    size = int(found[1]) << 10 * " kmg".index(found[2] or " ") if found else 0
    if not 0 < size <= _MOST_BYTES:
        raise typer.BadParameter(f"{text!r} is not a size like 512, 16K or 8G", param_hint=option)
    return size


def parse_sizes(text: str, factor: int, option: str = "--sizes") -> tuple[int, ...]:
    """A range FROM..TO has both its ends, and grows by `factor` in between."""
    sizes = set()
    for item in _items(text):
        first, dots, last = item.partition("..")
        size, most = parse_size(first, option), parse_size(last if dots else first, option)
        if size > most:
            raise typer.BadParameter(f"{item!r} runs backwards", param_hint=option)
        while size < most:
            sizes.add(size)
            size *= factor
        sizes.add(most)
    return tuple(sorted(sizes))


def parse_budgets(text: str | None, ranks: int, device: str) -> tuple[int | None, ...]:
    if text is None:
        return (None,)
    if device == "cpu":
        raise typer.BadParameter("CPU tensors use no CTAs", param_hint="--ctas")
    most = cta_limit(ranks, device) or MOST_CTAS
    for budget in (budgets := parse_numbers(text, "--ctas")):
        if not 1 <= budget <= most:
            message = f"{budget} is not from 1 to {most}, the most that fits at {ranks} ranks"
            raise typer.BadParameter(message, param_hint="--ctas")
    return tuple(budgets)
