import os
import re
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from tccl.tools.cli import app
from tccl.tools.harness.collectives import COLLECTIVES
from tccl.tools.launch import launch
from tccl.tools.selftest import checks, run


def selftest(*arguments):
    return CliRunner().invoke(app, ["selftest", "--device", "cpu", *arguments])


def flip_a_bit(rank):
    broadcast = dist.broadcast

    def faulty(tensor, *arguments):
        broadcast(tensor, *arguments)
        if rank.index == 1 and tensor.numel() == 16001:
            tensor.view(torch.uint8)[-tensor.itemsize] ^= 1

    dist.broadcast = faulty


def take_another_path(rank):
    checks.OPTIONS["one_shot"]["path"] = "staged"


def leak(rank):
    soak_round, hoard = run._Selftest._soak_round, []

    def leaky(self, number):
        soak_round(self, number)
        if rank.index == 1 and number == 1:
            hoard.extend([os.pipe(), torch.ones(1 << 23)])
            threading.Thread(target=threading.Event().wait, daemon=True).start()

    run._Selftest._soak_round = leaky


def stall_a_callback(rank):
    soak_round = run._Selftest._soak_round

    def stalling(self, number):
        soak_round(self, number)
        group = self._groups["mixed"]
        if number == 0:  # The group's own worker starts with its first such call.
            dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
        if number == 1:
            time.sleep(0.05 * rank.index)  # Rank 0's callbacks then run on the pool.
            works = [dist.all_reduce(torch.ones(1), group=group, async_op=True) for _ in range(2)]
            torch.futures.wait_all([w.get_future().then(lambda _: time.sleep(0.05)) for w in works])

    run._Selftest._soak_round = stalling


def die(rank):
    if rank.index == 1:
        dist.gather = lambda *arguments: os._exit(7)


def run_with_fault(fault, rank, soak_s):
    fault(rank)
    run.run_selftest(rank, soak_s)


def test_it_passes_and_soaks():
    result = selftest("--ranks", "3", "--seconds", "1")
    assert result.exit_code == 0, result.output
    passed = {tuple(line.split()[1:3]) for line in result.output.splitlines() if line[:2] == "ok"}
    assert {name for name, _ in passed} == {*COLLECTIVES, "all", "barrier", "soak"}
    assert {path for _, path in passed} == {"one_shot", "two_shot", "staged", "channel", "mixed"}
    assert "descriptors +0, threads +0" in result.output
    assert "PASSED" in result.output


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (flip_a_bit, r"FAIL broadcast +one_shot .* rank 1: 2 wrong elements in broadcast of 16001"),
        (take_another_path, r"FAIL all_reduce +one_shot .* counted as \{'staged': 16\}"),
        (leak, r"FAIL soak .* host MiB grew by .*, descriptors grew by 2, threads grew by 1"),
        (die, r"rank 1 (ended with status 7|is gone)"),
    ],
)
def test_it_fails_on_a_fault(fault, complaint, monkeypatch):
    monkeypatch.setattr("tccl.tools.cli.selftest.run_selftest", partial(run_with_fault, fault))
    result = selftest("--ranks", "2", "--seconds", "1")
    assert result.exit_code == 1
    assert re.search(complaint, result.output), result.output
    assert "FAILED" in result.output
    assert "PASSED" not in result.output


def test_it_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *rendezvous, "-m", "tccl", "selftest", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("PASSED") == 1


def test_the_gpu_checks_cover_every_collective_on_every_bulk_path():
    covered = {(check.path, check.collective) for check in checks.checks(8, "cuda")}
    bulk = set(COLLECTIVES) - {"send_recv"}
    assert {(path, name) for path in ("direct", "staged") for name in bulk} <= covered
    unrooted = {"all_reduce", "reduce_scatter"}
    assert {name for path, name in covered if path == "tma_reduce"} == unrooted


def test_a_bad_rank_count_is_named():
    result = selftest("--ranks", "17")
    assert result.exit_code == 2
    assert "17 is not from 2 to 16" in result.output


def test_a_spare_worker_for_callbacks_is_no_leak():
    messages = []
    job = partial(run_with_fault, stall_a_callback)
    launch(job, 0.01, ranks=2, device="cpu", deadline_s=120, receive=messages.append)
    [growth] = [message for message in messages if isinstance(message, run.Growth)]
    assert growth.resources["threads"] == 0
