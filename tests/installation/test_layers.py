"""Which of the package's modules may import which."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import tccl

ROOT = Path(tccl.__file__).parent
JOB = """
import sys, torch, torch.distributed as dist
before = set(sys.modules)
import tccl, tccl.ops, tccl.overlap, tccl.vllm.adapter, tccl.vllm.hooks
dist.init_process_group("tccl", store=dist.HashStore(), rank=0, world_size=1)
assert tccl.stats()["tuning"]["cpu"]["refusal"].endswith("has nothing for 1 ranks")
tccl.ops.all_reduce(torch.ones(1)), tccl.LocalGroup
print(*set(sys.modules) - before)
"""


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def import_graph():
    """Imports inside functions count too."""
    paths = {name_of(path): path for path in [*ROOT.rglob("*.py"), *ROOT.glob("*.pyi")]}
    graph = {}
    for name, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                imported |= {each if each in paths else node.module for each in inner}
        graph[name] = imported & paths.keys()
    return graph


def users_of(package):
    return {
        name
        for name, imported in import_graph().items()
        if not name.startswith(package) and any(each.startswith(package) for each in imported)
    }


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter(import_graph()).static_order())  # A cycle raises.
    assert order.index("tccl.tuning") < order.index("tccl.backend") < order.index("tccl")


def test_only_the_entry_point_imports_the_tools():
    assert users_of("tccl.tools") == users_of("tccl.tools.cli") == {"tccl.__main__"}


def test_the_harness_knows_no_benchmark():
    users = users_of("tccl.tools.bench") | users_of("tccl.tools.report")
    assert "tccl.tools.cli.bench" in users
    assert [name for name in users if name.startswith("tccl.tools.harness")] == []


def test_a_job_loads_no_tool(monkeypatch):
    monkeypatch.setenv("TCCL_TUNING", str(Path(__file__).parents[1] / "tools/stored/tuning.json"))
    loaded = subprocess.check_output([sys.executable, "-c", JOB], text=True).split()
    assert "tccl.tuning" in loaded
    unwanted = ("tccl.tools", "typer", "click", "rich", "matplotlib", "transformers")
    assert [name for name in loaded if name.startswith(unwanted)] == []
