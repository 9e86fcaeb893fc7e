"""Decorators that say where a test runs."""

import contextlib
import functools
import inspect

import pytest

from harness.pool import Pools

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}

cpu_only = pytest.mark.parametrize("device", ["cpu"])
cuda_only = pytest.mark.parametrize("device", [CUDA])
each_allocator = pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["malloc", "expandable"])
# Host memory of different processes is never shared, so CPU tensors have no direct path.
each_path = pytest.mark.parametrize(
    ("device", "path"),
    [("cpu", "one_shot"), ("cpu", "staged")]
    + [pytest.param("cuda", path, marks=CUDA.marks) for path in ("one_shot", "staged", "direct")],
)
# Without a GPU, Triton's interpreter runs the kernels beside the CPU engine.
each_engine = pytest.mark.parametrize(
    ("device", "env"),
    [("cpu", {"TRITON_INTERPRET": "1"}), pytest.param("cuda", {}, marks=CUDA.marks)],
    ids=["interpreted", "cuda"],
)


def with_env(**variables):
    return pytest.mark.parametrize("env", [variables], ids=["env"])


def on_ranks(*sizes, mps=True, reuse=True, **run_options):
    """Run the test as `test(me, ...)` in each rank of a job, once for each size and device.

    Its other arguments come from pytest as usual. `reuse=False` gives it processes of its own;
    `Pools.get` and `Pool.run` explain the other options.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(pools, **given):
            with contextlib.nullcontext(pools) if reuse else contextlib.closing(Pools()) as source:
                pool = source.get(given["device"], given["env"], mps)
                pool.run(body, given["size"], {name: given[name] for name in wanted}, **run_options)

        wanted = list(inspect.signature(body).parameters)[1:]
        names = dict.fromkeys(["pools", "device", "env", "size", *wanted])
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return pytest.mark.parametrize("size", sizes, ids=lambda size: f"{size}ranks")(test)

    return decorate
