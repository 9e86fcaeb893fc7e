from pathlib import Path

import pytest

from tccl.tools.harness.nccl_log import Choice, NcclLog, parse_choice
from tccl.tools.harness.saved import UnreadableError
from tccl.tools.report.inputs import read_runs

LOGS = Path(__file__).with_name("logs")
NEW = (LOGS / "new.txt").read_text()
OLD = (LOGS / "old_failed.txt").read_text()
FAILURE = "node07: Test NCCL failure common.cu:401 'unhandled cuda error'\n"
DEVICES = "# Using devices\n" + "".join(
    f"#   Rank  {rank} on     node07 device  {rank} [0x0{rank}] Tesla P100\n" for rank in range(2)
)


def read(tmp_path, text, name="log.txt", collective=None):
    (tmp_path / name).write_bytes(text.encode())
    return read_runs(tmp_path / name, collective)


def prefixed(prefix):
    return lambda text: "".join(
        prefix.format(n=7 * n) + line for n, line in enumerate(text.splitlines(True))
    )


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: "$ ./all_reduce_perf -g 4\n" + text + "\n$ exit\n",
        lambda text: "".join(f"[1,0]<stdout>:{line}" for line in text.splitlines(True)),
        lambda text: "".join(f"\x1b[1;32m{line}\x1b[0m\n" for line in text.splitlines()),
        lambda text: "".join(f" 0: {line}" for line in text.splitlines(True)),
        prefixed("[prterun-node-77@1,0]<stdout>: "),
        prefixed("2026-01-05T10:00:00.{n}Z "),
        prefixed("Jan  5 10:00:00 gpu-a{n} job[88]: "),
        prefixed("[{n:4}.25] "),
        prefixed("1767607{n:03} "),
        prefixed("worker-1  | "),
        lambda text: prefixed("[1,0]<stdout>:")(text.replace("  35205", "[1,0]<stdout>:  35205")),
        lambda text: '{"job": 7, "format": "tccl bench"}\n' + text,
        lambda text: text.replace("\n#", "\n\n#").replace("\n  8589", "\n\n  8589"),
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace("# Out", "7f3a9c:412:430 [0] a.cc:9 NCCL WARN late\n# Out"),
        *(
            lambda text, word=word: text.replace("# Out", f"NCCL {word * 400_000}\n# Out")
            for word in ("a", "1", " ", "a:1:1 ", "[1,", "# Rank 1 ", "nThread ")
        ),
    ],
)
def test_a_new_log_with_debug_lines_inside_its_rows(tmp_path, respell):
    [run] = read(tmp_path, respell(NEW))
    assert (run.hardware, run.complete, run.failures) == ("NVIDIA H100 80GB HBM3", True, [])
    assert {(r.collective, r.ranks, r.mode, r.dtype, r.wrong) for r in run.results} == {
        ("all_reduce", 4, "eager", "float32", 0)
    }
    assert [(r.bytes, r.in_place, r.time_us, r.path, r.ctas) for r in run.results] == [
        (16384, False, 23.4, "RING/LL", 2),
        (16384, True, 23.1, "RING/LL", 2),
        (8 << 30, False, 35301, "RING/SIMPLE", 24),
        (8 << 30, True, 35205, "RING/SIMPLE", 24),
    ]


def test_an_old_log_is_named_by_its_file():
    [run] = read_runs(LOGS / "old_all_gather.txt")
    assert [r.time_us for r in run.results] == [12.5, 12.25, 1600, 1550]
    assert {(r.collective, r.ranks, r.wrong) for r in run.results} == {("all_gather", 2, None)}


@pytest.mark.parametrize(
    ("name", "header", "row", "expected"),
    [
        (
            "broadcast",
            "bytes N type root time algbw busbw res",
            "1000000 250000 float 0 0.125 8.00 8.00 0e+00",
            [(125, None, None)],
        ),
        (
            "alltoall",
            "size count type redop time algbw busbw error time algbw busbw error",
            "1000000 125000 float 50.0 20.00 10.00 0e+00 40.0 25.00 12.50 N/A",
            [(50, None, None)],
        ),
        (
            "reduce_scatter",
            "size count type redop root"
            + 2 * " time algbw busbw #wrong i_min i_max i_p99 i_cv%"
            + " timestamp",
            "1000000 250000 half sum -1 50.00 20.00 10.00 3 49.0 70.0 65.0 4.0"
            " 40.00 25.00 12.50 N/A 39.0 44.0 43.0 1.0  2026-01-05 10:00:00",
            [(50, 3, 65), (40, None, 43)],
        ),
    ],
)
def test_other_layouts(tmp_path, name, header, row, expected):
    [run] = read(tmp_path, f"{DEVICES}# {header}\n{row}\n", f"{name}_perf.log")
    assert [(r.time_us, r.wrong, r.p99_us) for r in run.results] == expected


def test_each_test_in_a_log_keeps_its_own_settings(tmp_path):
    pin = "7f3a9c:1:1 [0] NCCL INFO NCCL_ALGO set by environment to Ring\n"
    pinned = NEW.replace("graph: 0", "graph: 20").replace("# Using", pin + "# Using")
    runs = read(tmp_path, NEW + pinned + NEW)
    eager, graph = ("nccl-tests", "eager", 4), ("nccl-tests-ring", "graph", 4)
    found = [{(r.backend, r.mode, r.ranks) for r in run.results} for run in runs]
    assert found == [{eager}, {graph}, {eager}]


@pytest.mark.parametrize(
    ("text", "results", "failures"),
    [
        (OLD, 4, ["11: wrong results at 1048576 B, with 3e+02 under error", "12: # Out of bounds"]),
        (OLD.replace("3e+02", "nan").split("# Out")[0], 4, ["11: wrong results"]),
        (OLD.replace("3e+02", "1e-06").replace("1 FAILED", "0 OK"), 4, []),
        (OLD.replace("     1048576 ", " 1024 "), 2, ["11: wrong results at 1024 B", "12: # Out"]),
        (NEW.replace("366.00       0", "366.00 12"), 4, ["20: wrong results at 8589934592 B"]),
        (NEW.split("  35301.0")[0] + FAILURE, 2, ["20: 8589934592 2147483648 float sum -1 node07"]),
        (NEW + FAILURE, 4, ["28: node07: Test NCCL failure"]),
        (NEW + "mpirun noticed that process rank 1 exited on signal 9\n", 4, ["28: mpirun"]),
    ],
    ids=["old", "nan", "rounding", "second operator", "new", "in a row", "at the end", "killed"],
)
def test_failures_are_kept_with_their_lines(tmp_path, text, results, failures):
    [run] = read(tmp_path, text, "all_reduce.log")
    assert len(run.results) == results
    for found, expected in zip(run.failures, failures, strict=True):
        assert f"all_reduce.log, line {expected}" in found


def test_a_test_that_fails_or_stops_early_is_told_from_the_others(tmp_path):
    head, cut_short = NEW.split("#       size")[0], NEW.split("# Out")[0]
    runs = read(tmp_path, head + FAILURE + cut_short + NEW)
    states = [(len(run.results), run.complete, len(run.failures)) for run in runs]
    assert states == [(4, False, 0), (4, True, 0), (0, False, 1)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (NEW.replace("    0.71    1.06       0", ""), "line 16: the row does not have"),
        (NEW.replace("35301.0", "35301,0"), "line 20: time is '35301,0', not a number"),
        (NEW.replace("all_reduce_perf", "all_gather_perf"), "line 16: .* another collective"),
        (NEW.replace("all_reduce_perf", "hypercube_perf"), "line 2: hypercube_perf is none"),
        (NEW.replace(" time ", " cputime "), "line 13: .* without -C 1"),
        (NEW.replace("# Collective test starting", "#"), "line 13: .* give --collective"),
        (NEW.replace("#  Rank", "#"), "line 13: .* the ranks are unknown"),
        (NEW.replace("#wrong\n", "#wrong more\n"), "line 13: the columns differ"),
        ("", "no table of nccl-tests"),
        (NEW.replace("  8589934592    2", "0: 8589934592    2"), "line 20: the row has a prefix"),
        (NEW.replace("35301.0", "1e-99"), "line 20: time_us is 1e-99"),
        (NEW.replace("8589934592    2", "9" * 400 + " 2"), "line 20: bytes is 999"),
        (NEW.split("#       size")[0] + FAILURE, "line 13: .*Test NCCL failure.* FAILED before"),
        (NEW.encode("utf-16-le").decode(), "its encoding is not UTF-8"),
        ("\n" * 1_000_001, "more than 1,000,000 lines"),
    ],
    ids=lambda text: text[-40:],
)
def test_an_unreadable_log_is_named_with_its_line(tmp_path, text, complaint):
    with pytest.raises(UnreadableError, match=f"log.txt.*{complaint}"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("line", "choice"),
    [
        ("1024 Bytes -> Algo 4 proto 2 time 25.0", Choice(1024, "NVLS/SIMPLE", None)),
        (
            "AllGather [Symmetric]: 256 Bytes -> Kernel AllGather_LL nchannels 3 nthreads 512",
            Choice(256, "AllGather_LL", 3),
        ),
        ("Connected all rings", None),
    ],
)
def test_tuning_lines(line, choice):
    assert parse_choice(f"node07:1:1 [0] NCCL INFO {line}") == choice


def test_the_live_log_gives_only_new_choices(tmp_path, monkeypatch):
    file = tmp_path / "nccl.log"
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(file))
    file.write_text("8 Bytes -> Algo TREE proto LL\n")
    log = NcclLog()
    assert log.last_path() == ""
    file.write_text(file.read_text() + "8 Bytes -> Algo RING proto LL128\n")
    assert log.last_path() == "RING/LL128"
