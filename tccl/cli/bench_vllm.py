"""`tccl bench vllm`."""

from importlib import metadata
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console

from tccl.bench.machine import read_machine
from tccl.bench.saved import file_names
from tccl.bench.vllm.measure import Served, measure_serving
from tccl.bench.vllm.plan import ARMS, Plan, variables_of
from tccl.bench.vllm.record import Record
from tccl.cli import common, outputs, serving
from tccl.cli.parsing import parse_choices
from tccl.launch import launch, shares_gpu, torchrun_ranks

_ROW = "{:<8} {:<13} {:>5} {:>5} {:>5} {:>10} {:>9} {:>9} {:>10} {:>11}"
_HEADER = _ROW.format(
    *("arm", "workload", "in", "out", "batch"),
    *("tokens/s", "p50 ms", "p99 ms", "tccl calls", "same tokens"),
)


class _Recorder:
    """Prints each case as it ends, and keeps the file up to date."""

    def __init__(self, record: Record, out: Path | None, console: Console) -> None:
        self._record, self._out, self._console = record, out, console
        self._first_tokens: dict[tuple[str, int], list[list[int]]] = {}

    def receive(self, message: tuple[Served, list[list[int]]] | None) -> None:
        if message is None:
            self._console.print(_HEADER, style="bold")
            return
        result, tokens = message
        self._record.results.append(result)
        self.save()
        first = self._first_tokens.setdefault((result.workload, result.batch), tokens)
        same = "-" if first is tokens else f"{np.equal(first, tokens).mean():.0%}"
        case = (result.workload, result.input_tokens, result.output_tokens, result.batch)
        times = (f"{result.tokens_per_s:.1f}", f"{result.p50_ms:.3f}", f"{result.p99_ms:.3f}")
        self._console.print(_ROW.format(result.arm, *case, *times, result.tccl_calls, same))

    def save(self) -> None:
        if self._out and self._record.results:
            self._record.save(self._out)


def _run_arms(plan: Plan, arms: tuple[str, ...], timeout_s: int, out: Path | None) -> int:
    """Returns the exit status."""
    console, machine = common.make_console(), read_machine()
    try:
        machine.versions["vLLM"] = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return common.report_failure(console, "vLLM is not installed beside this tccl")
    record = Record(common.command_line(), common.now(), plan, machine)
    recorder = _Recorder(record, out, console)
    common.print_versions(console, machine.versions)
    console.print(f"# {plan.model}; {common.placement(plan.ranks, plan.device)}")

    def launch_all() -> None:
        for arm in arms:
            console.print(f"\n# starting vLLM for the arm {arm}")
            # One process steps the engine, which starts the ranks and chooses their devices.
            launch(
                measure_serving,
                plan,
                arm,
                ranks=1,
                device="cpu",
                deadline_s=None,
                silence_s=timeout_s,
                environment=variables_of(arm),
                receive=recorder.receive,
            )

    status = common.status_of(launch_all, console)
    record.complete = not status
    recorder.save()
    for (workload, arm), speed_up in record.speed_ups().items():
        console.print(f"# {workload}: tccl has {speed_up:.2f}x the speed of {arm}")
    if out and record.results:
        console.print(f"# saved {out}")
    return status


def vllm(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, or a folder.")],
    options: Annotated[
        list[str] | None, typer.Argument(help="After --, options of vLLM's engine.")
    ] = None,
    workloads: serving.WorkloadsOption = serving.ALL_WORKLOADS,
    batches: serving.BatchesOption = serving.ALL_BATCHES,
    shorten: serving.ShortenOption = 1,
    arms: Annotated[
        str | None,
        typer.Option(help=f"Any of {', '.join(ARMS['cuda'])}.", show_default="all; no nccl on CPU"),
    ] = None,
    rounds: serving.RoundsOption = 3,
    timeout: Annotated[int, serving.timeout_for("case")] = 1800,
    ranks: Annotated[
        int | None,
        typer.Option(help="The tensor-parallel size.", show_default="one for each GPU, or 2"),
    ] = None,
    device: common.DeviceOption = None,
    out: serving.OutOption = None,
) -> None:
    """Time vLLM on tccl, on its own default, and on NCCL alone."""
    if torchrun_ranks():
        raise typer.BadParameter("vLLM starts its own ranks, so run this without torchrun")
    where = common.chosen_device(device)
    if shares_gpu(count := common.checked_ranks(ranks, where), where):
        raise typer.BadParameter(f"vLLM needs a GPU for each of {count}", param_hint="--ranks")
    chosen_arms = parse_choices(arms, ARMS[where], "--arms") if arms else ARMS[where]
    loads, sizes = serving.parse_loads(workloads, shorten), serving.parse_batches(batches)
    if out:
        outputs.check_replaceable("tccl bench vllm", out := file_names(out)[0])
    plan = Plan(model, options or [], count, where, loads, sizes, rounds)
    raise typer.Exit(_run_arms(plan, chosen_arms, timeout, out))
