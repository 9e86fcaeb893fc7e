"""What `--out` may replace: only a file that the same command wrote. Checked before the work."""

import os
import re
from pathlib import Path

import typer

from tccl.files import parse_json, read_bytes
from tccl.tools.harness.results import Result
from tccl.tools.harness.saved import command_of, file_names

_SIGNATURES = {  # of the files that are not JSON
    "tccl bench": rb"hardware\W+arm\W+collective\W+ranks\W+max_ctas\W+mode",
    "tccl bench overlap": rb"hardware\W+arm\W+collective\W+ranks\W+max_ctas\W+dtype",
    "tccl report": rb"# Collective performance\s+## Run 1|PNG(?s:.*)Software\0Matplotlib",
}


def _refusal(text: str) -> typer.BadParameter:
    return typer.BadParameter(text, param_hint="--out")


def check_writable(out: Path) -> None:
    folder = Path(os.path.realpath(out)).parent if out.is_symlink() else out.parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise _refusal(f"{folder} is not a writable folder")
    if out.is_dir():
        raise _refusal(f"{out} is a folder")
    if out.exists() and not (out.is_file() and os.access(out, os.W_OK)):
        raise _refusal(f"{out} is not a plain file that can be written")


def _kind(path: Path) -> object:
    try:
        data = read_bytes(path)
        return command_of(parse_json(data))
    except OSError:
        return None
    except ValueError:
        start = data[:200].removeprefix(b"\xef\xbb\xbf").lstrip(b'"\x89')
        return next((kind for kind, sign in _SIGNATURES.items() if re.match(sign, start)), None)


def _check_replaceable(command: str, *paths: Path) -> None:
    for path in paths:
        check_writable(path)
        if path.exists() and path.stat().st_size and _kind(path) != command:
            raise _refusal(f"{path} holds something that `{command}` did not write; name another")


def check_run(kind: type[Result], out: Path | None) -> None:
    if out:
        _check_replaceable(kind.COMMAND, *file_names(kind.COMMAND, out))


def check_report(out: Path) -> None:
    _check_replaceable("tccl report", out)
    if os.path.lexists(plots := out.with_name(f"{out.stem}-plots")):
        _check_replaceable("tccl report", plots / "01.png", *plots.glob("[0-9]*[0-9].png"))
