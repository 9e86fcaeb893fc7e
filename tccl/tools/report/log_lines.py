"""Take a log's lines apart from what launchers, terminals and NCCL itself print among them."""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, field

_MOST_LINES, _MOST_CHARACTERS = 1_000_000, 2000
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_MPI_TAG = re.compile(r"\[[\w.@-]{1,99},\d+\]<std(?:out|err)>:")  # Each piece of a row has one.
# Whatever stands before one of these is a prefix, as the lines after it have too.
_LANDMARK = re.compile(r"# {1,20}(?:Collective test|nThread|Using devices|Rank +\d|size +count)")
_OWN_LINE = re.compile(r" *(?:#|\d+ +\d+ +[a-z])")
_HOST = re.compile(r"# +Rank .*? on +([\w-]+)")
_HOST_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_AFTER_HOST = re.compile(r":\d+:\d+ (?:\[\d+\] |NCCL )")
_DEBUG_TIME = re.compile(r"\[[\d :.-]{1,40}\] $")


@dataclass
class Line:
    """`debug` has NCCL's own lines, which landed before it or between its pieces."""

    number: int
    text: str = ""
    debug: list[str] = field(default_factory=list)


def lines_of(data: bytes) -> Iterator[Line]:
    """Raises ValueError if the data is no log."""
    if b"\0" in data:
        raise ValueError("its encoding is not UTF-8; it may be UTF-16, or compressed")
    if max(data.count(b"\n"), data.count(b"\r")) > _MOST_LINES:
        raise ValueError(f"it has more than {_MOST_LINES:,} lines")
    texts = [*_without_prefixes(data), ""]
    line, hosts = Line(1), set[str]()
    for number, (text, following) in enumerate(zip(texts, [*texts[1:], ""], strict=True), 1):
        hosts.update(_HOST.findall(text) if text.startswith("#") else ())
        piece = _before_debug(text, hosts)
        if line.text and _OWN_LINE.match(piece):
            yield line
            line = Line(number)
        line.number = line.number if line.text else number
        line.text += f" {piece}" if piece.strip() else ""
        if piece != text:
            line.debug.append(text[len(piece) :])
        # A warning begins with a line break of its own.
        elif "NCCL WARN" not in following or "#" in line.text or len(line.text) > _MOST_CHARACTERS:
            yield line
            line = Line(number + 1)


def _without_prefixes(data: bytes) -> Iterator[str]:
    prefix = re.compile("")
    for raw in data.splitlines():
        text = raw[:_MOST_CHARACTERS].decode("utf-8-sig", errors="replace")
        text = _MPI_TAG.sub(" ", _COLOUR.sub("", text)).expandtabs(1)
        if (mark := _LANDMARK.search(text)) and not prefix.fullmatch(text, 0, mark.start()):
            prefix = _shaped_like(text[: mark.start()])
        yield text[found.end() :] if (found := prefix.match(text)) else text


def _shaped_like(sample: str) -> re.Pattern[str]:
    """Times, ranks and hosts differ from line to line, but the signs between them do not."""
    tokens = re.findall(r"(\d+\b)|(\w+)|(\S)", sample)
    shapes = (r"\d+\b" if n else r"\w+\b" if word else re.escape(sign) for n, word, sign in tokens)
    return re.compile("".join(f" *{shape}" for shape in shapes) + " *")


def _before_debug(text: str, hosts: set[str]) -> str:
    if "NCCL " not in text or not (found := _AFTER_HOST.search(text)):
        return text.partition("NCCL version ")[0]
    head = text[: found.start()]
    start = len(head.rstrip(_HOST_CHARACTERS))
    # Only its known name tells where a host that begins with a digit starts, after a number.
    known = (at for at in range(start, len(head))[-255:] if head[at:] in hosts)
    unknown = start and len(head) - len(head[start:].lstrip("0123456789.-"))
    return _DEBUG_TIME.sub("", head[: next(known, unknown)])
