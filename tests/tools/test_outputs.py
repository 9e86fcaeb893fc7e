"""`--out` replaces only what the same command wrote."""

import errno
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tccl.files import replace_text
from tccl.tools.cli import app
from tuning.samples import document, row

LOG = Path(__file__).with_name("logs") / "new.txt"
COMMANDS = {
    "bench": "bench --device cpu --arms gloo --sizes 8 --collectives all_reduce --rounds 1",
    "overlap": "bench overlap --device cpu --rows 16 --columns 8 --depths 8 --rounds 1",
    "decode": "bench decode --device cpu config.json",
    "vllm": "bench vllm --device cpu model",
    "report": f"report {LOG}",
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, out):
    words = [*COMMANDS[command].split(), "--out", out]
    return CliRunner().invoke(app, words, env={"COLUMNS": "200"}, catch_exceptions=False)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("text", [document(row()), "my notes\n", "[1]", "[" * 9999], ids=range(4))
def test_a_file_of_another_kind_is_kept(command, text):
    Path("mine.json").write_text(text)
    result = run(command, "mine.json")
    assert result.exit_code == 2
    assert "mine.json holds something that `tccl " in result.output
    assert Path("mine.json").read_text() == text


@pytest.mark.parametrize(
    ("command", "name"),
    [("bench", "x.csv"), ("overlap", "x.csv"), ("report", "x-plots"), ("report", "x-plots/02.png")],
)
def test_so_is_a_file_that_would_be_written_beside_it(command, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("a,b\n")
    result = run(command, "x")
    assert result.exit_code == 2
    assert name in result.output
    assert Path(name).read_text() == "a,b\n"


@pytest.mark.parametrize(
    ("command", "other"), [("bench", "overlap"), ("overlap", "report"), ("report", "bench")]
)
def test_a_command_replaces_an_empty_file_and_its_own_but_no_other_does(command, other):
    Path("x.json").touch()
    assert [run(command, "x.json").exit_code for _ in range(2)] == [0, 0]
    saved = Path("x.json").read_text()
    assert run(other, "x.json").exit_code == 2
    assert Path("x.json").read_text() == saved != ""


def test_a_pipe_or_too_long_a_name_gets_a_message():
    os.mkfifo("pipe")
    assert "pipe is not a plain file" in run("report", "pipe").output
    assert "File name too long" in run("report", "x" * 300).output


def test_a_full_disk_gets_a_message_and_costs_no_earlier_report(monkeypatch):
    def fill(path, *arguments, **options):
        path.write_bytes(b"# Coll")
        raise OSError(errno.ENOSPC, "No space left on device")

    run("report", "r.md")
    before = Path("r.md").read_text()
    monkeypatch.setattr(Path, "write_text", fill)
    result = run("report", "r.md")
    assert (result.exit_code, Path("r.md").read_text()) == (1, before)
    assert "No space left on device" in result.output
    assert sorted(os.listdir()) == ["r-plots", "r.md"]


def test_a_replaced_file_keeps_its_links_and_permissions():
    Path("real").touch(0o600)
    Path("link").symlink_to("real")
    replace_text(Path("link"), "é")
    assert Path("real").read_bytes() == "é".encode()
    assert Path("real").stat().st_mode & 0o777 == 0o600
