"""A transformer's training step, on tccl and on NCCL."""

from functools import partial

import pytest
import torch
from steps import CTAS, compare_steps, show_steps
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

from tccl.tools.harness.backends import new_group

RANKS, HEAD_WIDTH = 4, 64
STRATEGIES = ("DDP", "FSDP2", "FSDP2 x TP")
SIZES = {  # layers, width, sequences, tokens in each
    "cuda": (4, 2048, 4, 512),
    "cpu": (1, 128, 1, 8),
}
LEAST_DIRECT_SHARE = 0.9
TIMING_NOISE = 0.03


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.query, self.key, self.value, self.mix = (linear(width, width) for _ in range(4))
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def forward(self, stream):
        normal = functional.layer_norm(stream, stream.shape[-1:])
        heads = (
            projection(normal).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        stream = stream + self.mix(attended.transpose(1, 2).flatten(2))
        normal = functional.layer_norm(stream, stream.shape[-1:])
        return stream + self.down(functional.gelu(self.up(normal)))


class Meshes:
    """One backend's groups. DTensor tells meshes apart by their names, not by their groups."""

    def __init__(self, comparison, backend):
        self._comparison, self._backend, self._groups = comparison, backend, {}

    def _own_group(self, teams):
        key = str(teams)
        if key not in self._groups:
            made = [new_group(self._backend, CTAS, self._comparison.timeout_s, t) for t in teams]
            own = [self._comparison.rank.index in team for team in teams].index(True)
            self._groups[key] = made[own]
        return self._groups[key]

    def mesh(self, tensor_ranks):
        layout, device = (
            torch.arange(RANKS).view(-1, tensor_ranks),
            self._comparison.rank.device.type,
        )
        names = (f"{self._backend}_data", f"{self._backend}_tensor")
        data = self._own_group(layout.T.tolist())
        if tensor_ranks == 1:
            return DeviceMesh.from_group(data, device, mesh_dim_names=names[:1])
        groups = [data, self._own_group(layout.tolist())]
        return DeviceMesh.from_group(groups, device, layout.int(), mesh_dim_names=names)


class Training:
    def __init__(self, rank, strategy, meshes):
        layers, width, sequences, tokens = SIZES[rank.device.type]
        tensor_ranks = 2 if "TP" in strategy else 1
        mesh = meshes.mesh(tensor_ranks)
        self.groups = mesh.get_all_groups()
        torch.manual_seed(0)
        with rank.device:
            model = nn.Sequential(*(Block(width) for _ in range(layers)))
            torch.manual_seed(1 + rank.index // tensor_ranks)
            self._batch = torch.randn(sequences, tokens, width, dtype=torch.bfloat16)
        if strategy == "DDP":
            model = nn.parallel.DistributedDataParallel(
                model.bfloat16(), process_group=self.groups[0]
            )
        else:
            shard(model, mesh)
        self._model, self._losses = model, []

    def step(self):
        loss = self._model(self._batch).float().square().mean()
        loss.backward()
        with torch.no_grad():  # torch.optim takes seconds to import
            for weight in self._model.parameters():
                weight.add_(weight.grad, alpha=-0.1)
        self._model.zero_grad()
        self._losses.append(loss.detach())

    def outcome(self):
        """The loss after two updates, since backends warm up for different numbers of steps."""
        return self._losses[2].item()


def shard(model, mesh):
    data, *tensor = (mesh[name] for name in mesh.mesh_dim_names)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for block in model:
        if tensor:
            plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
            plan |= {name: RowwiseParallel() for name in ("mix", "down")}
            parallelize_module(block, tensor[0], plan)
        fully_shard(block, mesh=data, mp_policy=policy)
    fully_shard(model, mesh=data, mp_policy=policy)


def train(comparison, baseline, rounds):
    torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles its kernels at first use.
    meshes = {backend: Meshes(comparison, backend) for backend in ("tccl", baseline)}
    for strategy in STRATEGIES:
        makers = {
            name: partial(Training, comparison.rank, strategy, meshes[name]) for name in meshes
        }
        compare_steps(comparison, strategy, makers, rounds)


def test_training_step(bench, allocator):
    rounds = 7 if bench.on_gpu else 1
    figures = bench.run(
        train, bench.baseline, rounds, ranks=RANKS, deadline_s=45, timeout_s=20, allocator=allocator
    )
    pairs = show_steps(bench, f"A transformer's training step, {allocator}", "loss", figures)
    assert len(pairs) == len(STRATEGIES)
    for ours, theirs in pairs:
        assert ours.outcome == pytest.approx(theirs.outcome, rel=0.01)
        if bench.on_gpu:
            assert ours.direct_share >= LEAST_DIRECT_SHARE, ours
            assert ours.milliseconds <= theirs.milliseconds * (1 + TIMING_NOISE), (ours, theirs)
