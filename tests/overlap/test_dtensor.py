"""`overlap.enable` on models that DTensor's styles have parallelised."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness import cpu_only, each_engine, on_ranks
from ops.case import assert_same
from overlap.case import as_if_it_paid, gemm_module, products
from tccl import overlap
from tccl.overlap import pipelines
from tccl.overlap.tiling import Schedule


def compare(
    me,
    mesh,
    shape=(2, 4),
    dtype=torch.float64,
    wrap=None,
    wraps_first=False,
    running=None,
    **options,
):
    """Returns how many gathers and reductions took the pipelines."""
    from overlap import parallelized

    outcomes = []
    for enabled in (False, True):
        mlp = parallelized.make_mlp(mesh, dtype=dtype, **options)
        mlp = wrap(mlp) if wrap and wraps_first else mlp
        if enabled:
            overlap.enable(mlp)
        mlp = wrap(mlp) if wrap and not wraps_first else mlp
        with products() as counts:
            outcomes.append(parallelized.run(me, mlp, shape, dtype, **running or {}))
    (expected, expected_placements), (found, placements) = outcomes
    assert_same(found, expected)
    assert placements == expected_placements
    return counts["all_gather"], counts["reduce_scatter"]


@on_ranks(4, timeout_s=120)
def test_outputs_and_gradients_are_those_of_the_styles(me):
    from torch.utils.checkpoint import checkpoint

    from overlap import parallelized as models
    from training.sharded import make_mesh

    def under_autocast(mlp, x):
        with torch.autocast(me.device.type, torch.float16):
            return mlp(x)

    def recomputed(mlp, x):
        return checkpoint(mlp, x, use_reentrant=False)

    mesh = make_mesh(me)
    cast = {"dtype": torch.float32, "bias": False, "running": {"call": under_autocast}}
    cases = [  # with its gathers and reductions
        ({}, (2, 2)),
        ({"shape": (1, 4), "bias": False}, (2, 2)),
        ({"shape": (4,), "dim": 0}, (2, 2)),
        ({"shape": (2, 3, 2), "dim": 1}, (2, 2)),
        ({"gathers": "keyword", "running": {"call": lambda mlp, x: mlp(x=x)}}, (2, 2)),
        ({"gathers": "layer"}, (3, 3)),
        ({"body": models.wide_alone}, (2, 2)),
        ({"body": models.narrow_alone}, (2, 1)),
        ({"body": models.another_input}, (2, 2)),
        ({"body": models.whole_gradient}, (2, 2)),
        ({"body": models.checkpointed}, (2, 1)),
        ({"running": {"call": recomputed}}, (3, 3)),
        ({"running": {"x_requires_grad": False}}, (2, 1)),
        ({"wrap": lambda mlp: mlp.requires_grad_(False)}, (2, 2)),
        ({"wrap": copy.deepcopy}, (2, 2)),
        ({"body": models.wide_alone, "shape": (1, 2), **cast}, (1, 1)),
        ({"body": models.wide_alone, "shape": (1, 2), "gathers": "layer", **cast}, (2, 2)),
    ]
    assert compare(me, mesh) == (0, 0)  # So small a product gains nothing.
    with as_if_it_paid():
        for options, taken in cases:
            assert compare(me, mesh, **options) == taken


@each_engine
@on_ranks(2, timeout_s=120)
def test_all_four_products_overlap_with_the_same_bits(me):
    """All sums are whole and below 2,048, so float16 is exact."""
    from training.sharded import make_mesh

    with (
        gemm_module(me),
        mock.patch.object(pipelines, "schedule_for", return_value=Schedule(1, 1)),
        mock.patch.object(pipelines, "run_paced", wraps=pipelines.run_paced) as paced,
    ):
        compare(me, make_mesh(me), (2, 72), torch.float16, bias=False)
    assert paced.call_count == 4


@on_ranks(2)
def test_a_sequence_that_is_uneven_or_compiled_takes_the_styles_way(me):
    from torch.distributed.tensor import DTensor, Shard

    from training.sharded import make_mesh

    def uneven(mlp, x):
        own, shape = x[:, : 4 - me.rank], (1, 7, x.size(2))
        sharded = DTensor.from_local(own, mesh, [Shard(1)], shape=shape, stride=(112, 16, 1))
        return nn.functional.pad(mlp(sharded), (0, 0, 0, me.rank))

    def compiled(mlp):
        torch.compiler.reset()
        return torch.compile(mlp, fullgraph=True, backend="eager")

    mesh = make_mesh(me)
    with as_if_it_paid():
        assert compare(me, mesh, (1, 4), running={"call": uneven}) == (0, 0)
        assert compare(me, mesh, wrap=compiled) == (0, 0)


@on_ranks(4, timeout_s=120)
def test_under_fsdp2(me):
    from torch.distributed.fsdp import fully_shard

    from training.sharded import make_mesh

    mesh = make_mesh(me, "tensor")
    data, tensor = (mesh[name] for name in mesh.mesh_dim_names)
    with as_if_it_paid():
        for first in (False, True):
            wrap = functools.partial(fully_shard, mesh=data)
            assert compare(me, tensor, wrap=wrap, wraps_first=first) == (2, 2)


@cpu_only
@on_ranks(2)
def test_bad_input_changes_nothing_and_enabling_twice_nothing_more(me):
    from overlap import parallelized
    from training.sharded import make_mesh

    with pytest.raises(TypeError, match="model is str"):
        overlap.enable("model")
    with pytest.raises(ValueError, match="call parallelize_module first"):
        overlap.enable(nn.Linear(2, 2))
    meshes = make_mesh(me), make_mesh(me, group=dist.new_group(backend="gloo"))
    ours, on_gloo = map(parallelized.make_mlp, meshes)
    with pytest.raises(ValueError, match="expected 'tccl'"):
        overlap.enable(nn.Sequential(ours, on_gloo))
    with as_if_it_paid():
        for times, taken in ((0, 0), (2, 4)):
            for _ in range(times):
                overlap.enable(ours)
            with products() as counts:
                parallelized.run(me, ours, (2, 4), torch.float64)
            assert counts.total() == taken
