"""Read which algorithm NCCL chose, from the log of NCCL_DEBUG_SUBSYS=TUNING."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_CHOICE = re.compile(
    r"\b(?P<bytes>\d+) Bytes -> "
    r"(?:Algo (?P<algorithm>\w+) proto (?P<protocol>\w+)|Kernel (?P<kernel>\w+))"
    r"(?: channel\{Lo\.\.Hi\}=\{(?P<low>\d+)\.\.(?P<high>\d+)\}| nchannels (?P<channels>\d+))?"
)
# Older versions print numbers.
_ALGORITHMS = ("TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT")
_PROTOCOLS = ("LL", "LL128", "SIMPLE")


@dataclass(frozen=True)
class Choice:
    bytes: int  # of the whole message, or of one rank's block
    path: str
    ctas: int | None


def parse_choice(line: str) -> Choice | None:
    if not (found := _CHOICE.search(line)):
        return None
    path = found["kernel"] or "/".join(
        (_name(found["algorithm"], _ALGORITHMS), _name(found["protocol"], _PROTOCOLS))
    )
    ctas = int(found["channels"]) if found["channels"] else None
    if found["low"]:
        ctas = int(found["high"]) - int(found["low"]) + 1
    return Choice(int(found["bytes"]), path, ctas)


def _name(word: str, names: tuple[str, ...]) -> str:
    return names[int(word)] if word.isdigit() and int(word) < len(names) else word


def logging_variables(folder: Path) -> dict[str, str]:
    """Each call then writes a line, which slows eager calls but not replays."""
    return {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "TUNING",
        "NCCL_DEBUG_FILE": str(folder / "nccl.%p"),
    }


class NcclLog:
    """The lines that this process logs from now on."""

    def __init__(self) -> None:
        self._path = Path(os.environ.get("NCCL_DEBUG_FILE", "").replace("%p", str(os.getpid())))
        self._start = self._path.stat().st_size if self._path.is_file() else 0

    def last_path(self) -> str:
        if not self._path.is_file():
            return ""
        with self._path.open(errors="replace") as log:
            log.seek(self._start)
            return ["", *(choice.path for choice in map(parse_choice, log) if choice)][-1]
