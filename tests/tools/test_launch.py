import contextlib
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tccl.tools.launch import MPS_CONTROL, LaunchError, launch, private_mps


def add_indices(rank, offset):
    rank.init_process_group("gloo")
    total = torch.tensor(rank.index + offset)
    dist.all_reduce(total)
    rank.send((rank.index, total.item()))


def end_badly(rank, how):
    if rank.index == 1:
        rank.send("measured")
        if how == "raise":
            raise ValueError("no such size")
        if how == "exit":
            os._exit(3)
    time.sleep(60)


@pytest.fixture
def older_children():
    """The ranks that other tests keep for reuse."""
    return set(multiprocessing.active_children())


def test_every_rank_runs_and_reports():
    messages = []
    launch(add_indices, 10, ranks=3, device="cpu", deadline_s=60, receive=messages.append)
    assert sorted(messages) == [(0, 33), (1, 33), (2, 33)]


@pytest.mark.parametrize(
    ("how", "deadline_s", "error"),
    [
        ("raise", 30, "(?s)rank 1 failed.*no such size"),
        ("exit", 30, "rank 1 ended with status 3"),
        ("hang", 2, "did not finish within 2 s"),
    ],
)
def test_a_bad_end_is_named_and_loses_no_message(how, deadline_s, error, older_children):
    messages = []
    with pytest.raises(LaunchError, match=error):
        launch(
            end_badly, how, ranks=2, device="cpu", deadline_s=deadline_s, receive=messages.append
        )
    assert messages == ["measured"]
    assert set(multiprocessing.active_children()) <= older_children


def test_bad_input_that_a_rank_finds_gets_no_traceback():
    with pytest.raises(LaunchError, match=r"^rank 1 failed: no such size$"):
        launch(end_badly, "raise", ranks=2, device="cpu", deadline_s=30)


def test_ctrl_c_stops_the_ranks(older_children):
    def press_ctrl_c(message):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        launch(end_badly, "hang", ranks=2, device="cpu", deadline_s=30, receive=press_ctrl_c)
    assert set(multiprocessing.active_children()) <= older_children


def test_private_mps_starts_one_daemon_and_stops_it_after_an_error(tmp_path, monkeypatch):
    log = tmp_path / "log"
    control = tmp_path / MPS_CONTROL
    control.write_text(f'#!/bin/sh\necho "${{1:-$(cat)}} $CUDA_MPS_PIPE_DIRECTORY" >>{log}\n')
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with contextlib.suppress(KeyboardInterrupt), private_mps() as variables:
        home = variables["CUDA_MPS_PIPE_DIRECTORY"]
        monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", home)
        with private_mps() as nested:
            assert nested == {}
        raise KeyboardInterrupt
    assert log.read_text().splitlines() == [f"-d {home}", f"quit -t 10 {home}"]
    assert not Path(home).exists()
