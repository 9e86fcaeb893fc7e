"""The overlapped products and their layers, as users call them."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness import cpu_only, each_engine, on_ranks
from harness.values import make_terms
from ops.case import assert_same
from overlap.case import gemm_module
from tccl import overlap
from tccl.overlap import ColumnParallelLinear, RowParallelLinear
from tccl.overlap.tiling import Schedule


def matrices(me, shape, dtype, seed):
    """One for each rank, of -1, 0 and 1, so that no order of a short sum rounds."""
    count = torch.Size(shape).numel()
    terms = make_terms("whole", dtype, me.size, count, seed, me.device)
    return terms.sign().view(me.size, *shape)


def chunk(whole, me, dimension=0):
    block = -(-whole.size(dimension) // me.size)
    return whole.movedim(dimension, 0)[me.rank * block :][:block].movedim(0, dimension)


SHAPES = [  # (M, ...), K, N
    ((12,), 16, 24),
    ((1,), 1, 1),
    ((7,), 5, 3),
    ((2,), 8, 8),
    ((5, 3), 8, 16),
    ((0,), 8, 8),
    ((4,), 0, 8),
    ((4,), 8, 0),
]


@on_ranks(1, 2, 3)
def test_any_shape_and_layout(me):
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    for (rows, k, n), dtype, by_columns in itertools.product(SHAPES, dtypes, (False, True)):
        a, b = matrices(me, (*rows, k), dtype, 1), matrices(me, (k, n), dtype, 2)
        own_b = b[me.rank].T.contiguous().T if by_columns else b[me.rank]
        total = sum(left @ right for left, right in zip(a, b, strict=True))
        assert_same(overlap.matmul_all_reduce(a[me.rank], own_b), total)
        assert_same(overlap.matmul_reduce_scatter(a[me.rank], own_b), chunk(total, me))
        assert_same(overlap.all_gather_matmul(chunk(a[0], me), own_b, size=rows[0]), a[0] @ own_b)
        assert_same(overlap.all_gather_matmul(a[me.rank], own_b), a.flatten(0, 1) @ own_b)


@on_ranks(2)
def test_bad_input(me):
    a, b = torch.ones(4, 8, device=me.device), torch.ones(8, 2, device=me.device)
    gloo = dist.new_group(backend="gloo")
    for operator in (
        overlap.matmul_all_reduce,
        overlap.matmul_reduce_scatter,
        overlap.all_gather_matmul,
    ):
        for arguments, error, words in [
            ((a, b[:7]), ValueError, r"a has shape \(4, 8\) and b \(7, 2\)"),
            ((a[0], b), ValueError, r"a has shape \(8,\)"),
            ((a[0, 0], b), ValueError, r"a has shape \(\)"),
            ((a, b.half()), TypeError, "b torch.float16"),
            ((a.int(), b.int()), TypeError, "a has dtype torch.int32"),
            ((a, b.to("meta")), ValueError, "b is on meta"),
            ((a, b, gloo), ValueError, "expected 'tccl'"),
        ]:
            with pytest.raises(error, match=words):
                operator(*arguments)
    with pytest.raises(ValueError, match="chunk of 20, which is 10"):
        overlap.all_gather_matmul(a, b, size=20)
    assert_same(overlap.matmul_all_reduce(a, b), 2 * a @ b)


class Sharded(nn.Module):
    def __init__(self, whole, group=None, sequence_parallel=False):
        super().__init__()
        self.up = ColumnParallelLinear(whole[0], group, sequence_parallel=sequence_parallel)
        self.down = RowParallelLinear(whole[2], group, sequence_parallel=sequence_parallel)

    def forward(self, x, size):
        return self.down(self.up(x, size).tanh())


def check_against_unsharded(me, sequence_parallel, group=None, wrap=lambda model: model):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(6, 11), nn.Tanh(), nn.Linear(11, 5)).to(me.device).double()
    model = Sharded(whole, group, sequence_parallel)
    run = wrap(model)
    own = (lambda rows: chunk(rows, me)) if sequence_parallel else (lambda rows: rows)
    for shape in ((12, 6), (4, 2, 6)):
        x = torch.randn(shape, dtype=torch.float64, device=me.device, requires_grad=True)
        own_x = own(x.detach()).requires_grad_()
        y, own_y = whole(x), run(own_x, len(x))
        gradient = torch.randn_like(y)
        y.backward(gradient)
        own_y.backward(own(gradient))
        torch.testing.assert_close((own_y, own_x.grad), (own(y), own(x.grad)))
    up, _, down = whole
    expected = chunk(up.weight.grad, me), chunk(up.bias.grad, me), chunk(down.weight.grad, me, 1)
    gradients = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(gradients, [*expected, down.bias.grad])


each_form = pytest.mark.parametrize("sequence_parallel", [False, True], ids=["plain", "sequence"])


@each_form
@on_ranks(1, 2, 3)
def test_layers_have_the_gradients_of_unsharded_ones(me, sequence_parallel):
    check_against_unsharded(me, sequence_parallel)


@each_engine
@each_form
@on_ranks(2)
def test_overlapped_layers_have_them_too(me, sequence_parallel):
    """All sums are whole and below 2,048, or rounded only once, so float16 gives equal bits."""
    torch.manual_seed(0)

    def signs(*shape):
        return torch.randint(-1, 2, shape).to(me.device, torch.float16)

    up, down = nn.Linear(16, 32, bias=False), nn.Linear(32, 16, bias=False)
    up.weight, down.weight = nn.Parameter(signs(32, 16)), nn.Parameter(signs(16, 32))
    model = Sharded([up, None, down], sequence_parallel=sequence_parallel)
    own = (lambda rows: chunk(rows, me)) if sequence_parallel else (lambda rows: rows)
    x, gradient = signs(512, 16).requires_grad_(), signs(512, 16)
    own_x = own(x.detach()).requires_grad_()
    down(up(x)).backward(gradient)
    with (
        gemm_module(me),
        mock.patch.object(overlap.operators, "schedule_for", return_value=Schedule(1, 1)) as search,
    ):
        model.down(model.up(own_x)).backward(own(gradient))
    assert search.call_count == (4 if sequence_parallel else 2)
    assert_same(own_x.grad, own(x.grad))
    assert_same(model.up.weight.grad, chunk(up.weight.grad, me))
    assert_same(model.down.weight.grad, chunk(down.weight.grad, me, 1).contiguous())


@each_form
@on_ranks(3)
def test_layers_compile(me, sequence_parallel):
    torch.compiler.reset()

    def compiled(model):
        return torch.compile(model, fullgraph=True, backend="aot_eager")

    check_against_unsharded(me, sequence_parallel, me.group(), compiled)


@cpu_only
@each_form
@on_ranks(2)
def test_layers_on_a_group_that_is_handed_on(me, sequence_parallel):
    check_against_unsharded(me, sequence_parallel, me.group(host_id=1 + me.rank))


@each_form
@on_ranks(2)
def test_only_layers_with_even_shards_seek_a_schedule(me, sequence_parallel):
    """With shards of 7 and 8 columns, only one rank's would suit the GEMM."""
    for hidden, searches in [(15, 0), (16, 4 if sequence_parallel else 2)]:
        whole = nn.Sequential(nn.Linear(8, hidden), nn.Tanh(), nn.Linear(hidden, 8)).to(me.device)
        model = Sharded(whole, sequence_parallel=sequence_parallel)
        x = torch.ones(4, 8, device=me.device, requires_grad=True)
        with mock.patch.object(overlap.operators, "schedule_for", return_value=None) as search:
            model(x, None).sum().backward()
        assert search.call_count == searches


@each_form
@on_ranks(2)
def test_layers_under_autocast(me, sequence_parallel):
    whole = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(me.device)
    model = Sharded(whole, sequence_parallel=sequence_parallel)
    with torch.autocast(me.device.type, torch.bfloat16):
        y = model(torch.ones(4, 8, device=me.device), None)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}


@on_ranks(2)
def test_torch_accepts_the_registrations(me):
    a, b = (torch.ones(shape, device=me.device, requires_grad=True) for shape in ((6, 4), (4, 2)))
    name, operators = dist.group.WORLD.group_name, torch.ops.tccl
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for operator, arguments in [
        (operators.matmul_all_reduce, (a, b, name, True)),
        (operators.matmul_reduce_scatter, (a[:5], b, name, True)),
        (operators.all_gather_matmul, (a, b, 12, name, True)),
    ]:
        outcome = torch.library.opcheck(operator.default, arguments, test_utils=checks)
        assert outcome == dict.fromkeys(checks, "SUCCESS")
