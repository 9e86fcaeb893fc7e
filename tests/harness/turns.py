"""Several pytest processes may use a GPU at once, but not beside one that needs it alone."""

import contextlib
import fcntl
from pathlib import Path

# The locks are on files that exist anyway.
GPU_LOCK = Path(__file__)
QUEUE_LOCK = GPU_LOCK.with_name("pool.py")


@contextlib.contextmanager
def gpu_turn(*, alone=False):
    with GPU_LOCK.open() as gpu:
        with QUEUE_LOCK.open() as queue:  # It keeps sharers from overtaking.
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(gpu, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
