"""Making a call that must fail, eagerly or as a replay, and looking at what it leaves."""

import contextlib
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import tccl
from harness import Call, capture, check_path
from harness.marks import CUDA

each_mode = pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", "eager"),
        *(pytest.param("cuda", mode, marks=CUDA.marks) for mode in ("eager", "replayed")),
    ],
)


class Trial(Call):
    """A Call that has succeeded before, and can be made again in the test's mode."""

    def __init__(self, me, case, mode, group=None, path=None, timeout_s=None):
        super().__init__(me, case, group)
        self.start = self.run
        self.check(seed=0)
        if timeout_s:  # Only now, so that set-up and first uses have the usual time.
            me.meet()
            group.set_timeout(timedelta(seconds=timeout_s))
        if mode == "replayed":
            self.start = capture(self.run).replay
        if path == "direct":
            check_path(self, path, self.start)
        self.fill(seed=1)
        me.sync()

    def finish(self):
        """Make the call, wait for its end, and raise its error."""
        self.start()
        settle(self.me)


def settle(me):
    me.sync()
    tccl.check()


def bulk_paths(me):
    return ("staged", "direct") if me.cuda else ("staged",)


@contextlib.contextmanager
def fails(*patterns):
    """Expects a DistBackendError whose first line has every pattern. Yields pytest's record."""
    with pytest.raises(dist.DistBackendError) as raised:
        yield raised
    message = str(raised.value)
    for pattern in patterns:
        assert re.search(pattern, message.splitlines()[0]), f"no {pattern!r} in: {message}"


def discard(me, group, among=None):
    me.meet(among=among)
    dist.destroy_process_group(group)


def is_poisoned(call):
    """Float outputs are NaN, and all else (inputs and guards) is as it was before the call."""
    for guarded, (before, after) in zip(call.buffers, call.plan.buffers, strict=True):
        only_sent = before is after
        expected = before if only_sent else torch.full_like(after, torch.nan)
        if guarded.wrong_bytes(expected, any_nan=not only_sent).any():
            return False
    return True


def is_untouched(call):
    """Every byte is as it was before the call."""
    return all(
        torch.equal(guarded.raw, guarded.paint(torch.empty_like(guarded.raw), buffer.before))
        for guarded, buffer in zip(call.buffers, call.plan.buffers, strict=True)
    )


def is_as_a_failure_leaves_it(call):
    """A blocking CPU call that has moved no data keeps its tensors. Any other has poisoned them."""
    return is_poisoned(call) if call.me.cuda else is_untouched(call)
