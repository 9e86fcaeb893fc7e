"""Reading and writing users' files, within the limits that docs/tools.md states."""

import errno
import json
import os
import shutil
from pathlib import Path
from typing import Any

_MOST_DEPTH = 32


def read_bytes(path: Path, most_mib: int = 64) -> bytes:
    with path.open("rb") as file:
        data = file.read((most_mib << 20) + 1)
    if len(data) > most_mib << 20:
        raise OSError(errno.EFBIG, f"it is larger than {most_mib} MiB")
    return data


def parse_json(data: bytes) -> Any:
    """Raises ValueError with the cause. What it returns is safe to walk by recursion."""
    too_deep = ValueError(f"it is nested deeper than {_MOST_DEPTH} levels")
    try:
        document = json.loads(data)
    except UnicodeDecodeError as error:
        raise ValueError(f"its encoding is not UTF-8, at byte {error.start}") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [[document]]
    for _ in range(_MOST_DEPTH + 1):
        inner = (node.values() if isinstance(node, dict) else node for node in level)
        level = [node for nodes in inner for node in nodes if isinstance(node, dict | list)]
    if level:
        raise too_deep
    return document


def replace_text(path: Path, text: str) -> None:
    """In one step, so that an interrupt leaves the file whole. A link to it stays a link."""
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".tccl-{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", newline="")
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
