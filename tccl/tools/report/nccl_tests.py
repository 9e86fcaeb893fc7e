"""Read the output of NVIDIA's nccl-tests, in the layouts that it has had since 2017."""

import math
import re
from pathlib import Path

from tccl.tools.bench.sweep.results import SweepResult
from tccl.tools.harness.collectives import COLLECTIVES
from tccl.tools.harness.nccl_log import Choice, parse_choice
from tccl.tools.harness.results import Run
from tccl.tools.harness.saved import UnreadableError, check_values
from tccl.tools.report.log_lines import Line, lines_of

_START = ("# Collective test starting", "# nThread", "nThread", "# Using devices")
_DEVICE = re.compile(
    r"# Rank \d+(?: Group (?P<group>\d+))?(?: Pid \d+)? on (?P<host>\S+) device \d+ "
    r"\[(?P<bus>.*?)\] (?P<name>.*)"
)
_HEADER = re.compile(r"# (?:size count|bytes N) type ")
_ROW = re.compile(r"\d+ \d+(?: [a-z]|$)")
_HIDDEN_ROW = re.compile(r"\d \d+ (?:u?int\d*|char|half|b?float\d*|double|f8e\dm\d)\b.* \d+\.\d")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d$")
_PIN = re.compile(r"(NCCL_ALGO|NCCL_PROTO) set by environment to (\S+)")
_FAILURE = re.compile(
    r"(?:Test|NCCL|CUDA|Cuda) failure|Test timeout|Out of bounds values : \d+ FAILED"
    r"|Segmentation fault|exited on signal|exited with non-zero status|srun: error"
)
_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_DTYPES |= {"char": "int8", "int": "int32"}
# Old layouts print the largest error, of which nccl-tests allows this much for each peer.
_TOLERANCES = {"half": 1e-2, "bfloat16": 1e-2, "float": 1e-5, "double": 1e-12}
_ROUNDING = 0.1  # Some layouts print a time with two digits.


def parse_log(data: bytes, path: Path, collective: str | None = None) -> list[Run]:
    """One run for each test in the log. `collective` serves if neither log nor name says."""
    reader, where = _Reader(path, _collective_in(path.stem) or collective), str(path)
    try:
        for line in lines_of(data):
            where = f"{path}, line {line.number}"
            reader.read(line, where)
    except ValueError as error:
        raise UnreadableError(f"{where}: {error}") from None
    measured = [run for run in reader.runs if run.results]
    failed = [run for run in reader.runs if run.failures and not run.results]
    if failed and not measured:
        raise UnreadableError(f"{failed[0].failures[0]}; it FAILED before its first result")
    return measured + failed


def _collective_in(name: str) -> str | None:
    letters = re.sub("[^a-z]", "", name.lower())
    named = (each for each in COLLECTIVES if each.replace("_", "") in letters)
    return max(named, key=len, default=None)


class _Reader:
    def __init__(self, path: Path, collective: str | None) -> None:
        self._path, self._collective = path, collective
        self.runs: list[Run] = []
        self._start_test()

    def _start_test(self) -> None:
        self._devices: list[re.Match[str]] = []
        self._columns: list[str] = []
        self._choices: list[Choice] = []
        self._seen: set[tuple[str, str]] = set()
        self._pins: dict[str, str] = {}
        self._mode = "eager"
        again = f" (test {len(self.runs) + 1})" if self.runs else ""
        self._run = Run(f"{self._path}{again}", "an unknown GPU", complete=False)
        self.runs.append(self._run)

    def read(self, line: Line, where: str) -> None:
        text = " ".join(line.text.split())
        if (self._columns or self._run.failures) and text.startswith(_START):
            self._start_test()
        for debug in line.debug:
            self._pins.update(_PIN.findall(debug))
            self._choices += filter(None, [parse_choice(debug)])
        self._run.complete |= "Out of bounds values" in text
        if _FAILURE.search(text):  # It may cut a row short.
            self._run.failures.append(f"{where}: {text}")
        elif text.startswith("# Collective test starting:"):
            program = text.partition(":")[2].strip()
            self._collective = None if "alltoallv" in program else _collective_in(program)
            if not self._collective:
                raise ValueError(f"{program} is none of the collectives that tccl measures")
        elif "nThread" in text and re.search(" graph: [1-9]", text):
            self._mode = "graph"
        elif device := _DEVICE.match(text):
            self._devices += [device] if device["group"] in (None, "0") else []
        elif _HEADER.match(text):
            self._read_header(text.split()[1:])
        elif _ROW.match(text) and self._columns:
            self._read_row(_TIMESTAMP.sub("", text).split(), where)
        elif self._columns and _HIDDEN_ROW.search(text):
            raise ValueError(f"the row has a prefix that its header lacks: {text}")

    def _read_header(self, words: list[str]) -> None:
        if "time" not in words:
            raise ValueError("it has no time of the collective; run nccl-tests without -C 1")
        if not self._devices:
            raise ValueError("no '# Rank' line comes before this header, so the ranks are unknown")
        if not self._collective:
            raise ValueError("neither the log nor its name says the collective; give --collective")
        self._columns = [word for word in words[words.index("time") :] if word != "timestamp"]
        self._one_place = self._columns[: len(self._columns) // self._columns.count("time")]
        if self._columns not in (self._one_place, 2 * self._one_place):
            raise ValueError(f"the columns differ out of place and in place: {' '.join(words)}")
        self._us_per_unit = 1e3 if words[0] == "bytes" else 1  # Version 1 printed milliseconds.
        self._run.hardware = self._devices[0]["name"]
        self._gpus = len({(device["host"], device["bus"]) for device in self._devices})

    def _read_row(self, words: list[str], where: str) -> None:
        # Operator and root are left blank in some layouts, so figures are counted from the right.
        label, figures = words[: -len(self._columns)], words[-len(self._columns) :]
        if not 3 <= len(label) <= 5:
            raise ValueError(f"the row does not have the header's columns: {' '.join(words)}")
        size, dtype = label[0], label[2]
        choices = [c for c in self._choices if int(size) in (c.bytes, c.bytes * len(self._devices))]
        self._choices.clear()
        kept = int(size) and (size, dtype) not in self._seen  # or a further operator, root or cycle
        self._seen.add((size, dtype))
        places = 2 if COLLECTIVES[str(self._collective)].has_in_place else 1
        for in_place, start in enumerate(range(0, len(figures), len(self._one_place))[:places]):
            cells = dict(zip(self._one_place, figures[start:], strict=False))
            if fault := _fault(cells, _TOLERANCES.get(dtype, 0) * (len(self._devices) - 1)):
                self._run.failures.append(f"{where}: wrong results at {size} B, with {fault}")
            if kept:
                result = self._result(int(size), dtype, bool(in_place), cells, choices)
                self._run.results.append(result)

    def _result(
        self, size: int, dtype: str, in_place: bool, cells: dict[str, str], choices: list[Choice]
    ) -> SweepResult:
        time_us, busbw = _number(cells, "time") * self._us_per_unit, _number(cells, "busbw")
        result = SweepResult(
            backend="-".join(["nccl-tests", *sorted(self._pins.values())]).lower(),
            collective=str(self._collective),
            ranks=len(self._devices),
            max_ctas=None,
            mode=self._mode,
            in_place=in_place,
            dtype=_DTYPES.get(dtype, dtype),
            bytes=size,
            time_us=time_us,
            wrong=int(_number(cells, "#wrong")) if cells.get("#wrong", "N/A") != "N/A" else None,
            p99_us=_number(cells, "i_p99") if "i_p99" in cells else None,
            ctas=choices[-1].ctas if choices else None,
            path=choices[-1].path if choices else "",
            ranks_per_gpu=math.ceil(len(self._devices) / self._gpus),
        )
        check_values(result)
        if not math.isclose(result.busbw, busbw, rel_tol=_ROUNDING, abs_tol=0.011):
            raise ValueError(
                f"busbw is {busbw:g}, but {result.collective} of {size} bytes in {time_us:g} us at "
                f"{result.ranks} ranks has {result.busbw:.2f}: is it another collective's log?"
            )
        return result


def _fault(cells: dict[str, str], tolerance: float) -> str:
    name = next((name for name in ("#wrong", "error", "res") if name in cells), "")
    if cells.get(name, "N/A") == "N/A":
        return ""
    right = float(cells[name]) <= (0 if name == "#wrong" else tolerance)  # which a NaN is not
    return "" if right else f"{cells[name]} under {name}"


def _number(cells: dict[str, str], name: str) -> float:
    if not re.fullmatch(r"\d{1,20}(\.\d*)?(e[+-]?\d{1,2})?", cells.get(name, "")):
        raise ValueError(f"{name} is {cells.get(name)!r}, not a number")
    return float(cells[name])
