"""`tccl bench`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tccl.tools.bench.sweep.plan import Plan
from tccl.tools.bench.sweep.results import AFTER, SweepResult
from tccl.tools.cli import common, outputs
from tccl.tools.cli.common import any_of, option, parse_budgets, parse_choices, parse_sizes
from tccl.tools.harness import nccl, vllm_kernels
from tccl.tools.harness.backends import BACKENDS
from tccl.tools.harness.collectives import COLLECTIVES
from tccl.tools.harness.machine import read_machine
from tccl.tools.harness.recorder import Recorder
from tccl.tools.harness.workload import DTYPES

_DEFAULT_BACKENDS = {
    "cuda": "tccl,tccl-op,tccl-tma,nccl,nccl-best,nccl-torch,nccl-symmetric,nccl-symmetric-best,"
    "nccl-tma,torch-symmetric",
    "cpu": "tccl,gloo",
}
_DEFAULT_SIZES = {"cuda": "8..256M", "cpu": "8..8M"}
_NORM_DTYPES = ("bfloat16", "float16", "float32")
_MODES = {"cuda": ("graph", "eager"), "cpu": ("eager",)}


def _default_backends(device: str, norm: bool) -> str:
    names = "tccl-op" if norm else _DEFAULT_BACKENDS[device]
    return f"{names},vllm" if device == "cuda" and vllm_kernels.installed() else names


def bench(
    context: typer.Context,
    collectives: Annotated[str | None, any_of(COLLECTIVES, common.MAIN_COLLECTIVES)] = None,
    sizes: Annotated[
        str | None, option("Bytes, or ranges: 1K,8M..8G.", "8..256M; 8..8M on CPU")
    ] = None,
    factor: common.FactorOption = 4,
    dtypes: Annotated[str, any_of(DTYPES)] = "bfloat16",
    ranks: common.RankCountsOption = None,
    ctas: Annotated[
        str | None, option("CTA budgets.", "each library's, as far as they fit")
    ] = None,
    modes: common.ModesOption = None,
    places: Annotated[str, option("in, out: in place or out of place.")] = "in",
    after: Annotated[
        str,
        option("What runs before each call: a fill, a large gemm and a fill, or the last call."),
    ] = "fill",
    norm_width: Annotated[
        int | None,
        typer.Option(min=1, help="Time AllReduce with an add and an RMSNorm of rows this wide."),
    ] = None,
    arms: Annotated[str | None, any_of(BACKENDS, "all that pin nothing")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Samples of each backend at each size.")] = 5,
    nccl_library: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="For the C API.", show_default="torch's"),
    ] = None,
    device: common.DeviceOption = None,
    out: common.RunFilesOption = None,
) -> None:
    """Time tccl beside NCCL and others, in one run. Lists are separated by commas."""
    if context.invoked_subcommand:
        common.refuse_options_before_subcommand(context)
        return
    where = common.chosen_device(device)
    counts = common.parse_ranks(ranks, where)
    served, types = (("all_reduce",), _NORM_DTYPES) if norm_width else (COLLECTIVES, DTYPES)
    usual = "all_reduce" if norm_width else common.MAIN_COLLECTIVES
    plan = Plan(
        device=where,
        backends=parse_choices(
            arms or _default_backends(where, bool(norm_width)), BACKENDS, "--arms"
        ),
        collectives=parse_choices(
            usual if collectives is None else collectives, served, "--collectives"
        ),
        sizes=parse_sizes(sizes or _DEFAULT_SIZES[where], factor),
        dtypes=parse_choices(dtypes, types, "--dtypes"),
        in_place=tuple(place == "in" for place in parse_choices(places, ("in", "out"), "--places")),
        modes=parse_choices(modes, _MODES[where], "--modes") if modes else _MODES[where],
        ranks=counts,
        max_ctas=parse_budgets(ctas, max(counts), where),
        rounds=rounds,
        nccl_library=str(nccl_library.resolve()) if nccl_library else nccl.LOADED_LIBRARY,
        after=parse_choices(after, AFTER, "--after"),
        norm_width=norm_width,
    )
    if not any(map(plan.shapes, counts)):
        least = "a row" if norm_width else "an element for each rank"
        raise typer.BadParameter(f"none holds {least}", param_hint="--sizes")
    outputs.check_run(SweepResult, out)
    machine = read_machine(plan.nccl_library)
    with tempfile.TemporaryDirectory(prefix="tccl-bench-") as logs:
        raise typer.Exit(Recorder(where, machine, out).record([*plan.jobs(machine, Path(logs))]))
