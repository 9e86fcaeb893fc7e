"""The pytest side of a job: rank processes that are started once and used by many tests."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from harness.rank import VARIABLES, Job, serve
from tccl.tools.launch import NCCL_ON_SHARED_GPU, private_mps

TIMEOUT_S = {"cpu": 120, "cuda": 45}
GRACE_S = 8  # for the other ranks, once one has failed


@dataclasses.dataclass
class Outcome:
    value: object = None
    error: str | None = None
    output: str = ""
    exit_code: int | None = None


class Worker:
    def __init__(self, log, variables):
        # The loader and torch's allocator read their variables at the start, which a fork skips.
        fresh = any(name.startswith(("LD_", "PYTORCH_")) for name in variables)
        context = multiprocessing.get_context("spawn" if fresh else "forkserver")
        context.set_forkserver_preload(["torch", "pytest"])
        self.log = log
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(far_end, log, variables))
        log.write_text("")
        with mock.patch.dict(os.environ, variables if fresh else {}):
            self.process.start()
        far_end.close()

    def take_output(self):
        output = self.log.read_text(errors="replace")
        self.log.write_text("")
        return output

    def dump_stacks(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGUSR1)


def local_store():
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def rank_variables(stack, device, mps):
    """The environment of ranks on `device`. What it relies on lives until `stack` closes."""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if device == "cpu":
        return variables | {"CUDA_VISIBLE_DEVICES": ""}
    variables |= NCCL_ON_SHARED_GPU | {"NCCL_MAX_CTAS": "8"}  # Ranks must fit on one GPU together.
    if mps:
        return variables | stack.enter_context(private_mps())
    no_daemon = stack.enter_context(tempfile.TemporaryDirectory())
    return variables | {"CUDA_MPS_PIPE_DIRECTORY": no_daemon}


class Pool:
    def __init__(self, device, env, mps):
        self.device, self.env, self.mps = device, env, mps
        self.workers = {}
        self.resources = contextlib.ExitStack()

    def run(self, body, size, arguments=None, *, init=True, dies=(), timeout_s=None):
        """Call `body(me, **arguments)` in `size` ranks, and return each one's Outcome.

        init: whether to call `me.init()` first.
        dies: the ranks whose processes must end during the body.
        """
        self._start(size)
        store = local_store()
        name = (body.__module__, body.__name__)
        for rank in range(size):
            job = Job(name, arguments or {}, rank, size, self.device, store.port, init, dies)
            self.workers[rank].pipe.send(job)
        outcomes = {rank: Outcome() for rank in range(size)}
        sound = False
        try:
            sound = self._collect(outcomes, dies, timeout_s or TIMEOUT_S[self.device])
        finally:
            for rank, outcome in outcomes.items():
                outcome.output = self.workers[rank].take_output()
                if outcome.output:
                    print(f"--- output of rank {rank} ---\n{outcome.output[-6000:]}")
            if not sound:
                self.close()
        report(outcomes)
        return list(outcomes.values())

    def close(self):
        for worker in self.workers.values():
            worker.pipe.close()
        deadline = time.monotonic() + 3
        for worker in self.workers.values():
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()
            worker.process.join(GRACE_S)  # Its GPU memory is free only once it is gone.
        self.workers = {}
        self.resources.close()

    def _start(self, size):
        if not self.workers:
            self.logs = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
            self.variables = rank_variables(self.resources, self.device, self.mps) | self.env
        for rank in range(size):
            if rank not in self.workers or not self.workers[rank].process.is_alive():
                self.workers[rank] = Worker(self.logs / f"{rank}.log", self.variables)

    def _collect(self, outcomes, dies, timeout_s):
        """Fill in the outcomes. Returns whether the processes can serve another test."""
        busy = {self.workers[rank].pipe: rank for rank in outcomes}
        deadline = time.monotonic() + timeout_s
        sound = True
        while busy and (ready := wait(list(busy), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = busy[pipe]
                outcome = outcomes[rank]
                try:
                    kind, content = pipe.recv()
                except (EOFError, ConnectionError):
                    self.workers[rank].process.join(GRACE_S)
                    kind, content = "exit_code", self.workers[rank].process.exitcode
                    if rank not in dies:
                        outcome.error = outcome.error or f"the process ended with status {content}"
                        sound = False
                if kind in ("idle", "exit_code"):
                    del busy[pipe]
                if kind != "idle":
                    setattr(outcome, kind, content)
                if outcome.error:
                    deadline = min(deadline, time.monotonic() + GRACE_S)
        for rank in busy.values():
            self.workers[rank].dump_stacks()
            outcomes[rank].error = outcomes[rank].error or "did not finish; see its stack below"
        time.sleep(0.3 if busy else 0)
        return sound and not busy


def report(outcomes):
    ranks_by_error = {}
    for rank, outcome in outcomes.items():
        if outcome.error:
            ranks_by_error.setdefault(outcome.error.partition(VARIABLES)[0], []).append(rank)
    if ranks_by_error:
        lines = [f"ranks {ranks}: {outcomes[ranks[0]].error}" for ranks in ranks_by_error.values()]
        pytest.fail("\n".join(lines), pytrace=False)


class Pools:
    """One pool for each kind of process that tests ask for."""

    def __init__(self):
        self.pools = {}

    def get(self, device, env=None, mps=True):
        """Tests that kill a rank pass `mps=False`: a killed client can stall the others."""
        env, mps = env or {}, mps or device == "cpu"
        key = (device, tuple(sorted(env.items())), mps)
        return self.pools.setdefault(key, Pool(device, env, mps))

    def close_special(self):
        for pool in self.pools.values():
            if pool.env or not pool.mps:
                pool.close()

    def close(self):
        for pool in self.pools.values():
            pool.close()
