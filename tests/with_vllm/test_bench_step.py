"""How `tccl bench vllm` finds a step's graph, with a stand-in for the engine and the GPU."""

from types import SimpleNamespace

import pytest
import torch

from harness import cpu_only, on_ranks
from tccl.tools.bench.vllm import measure
from tccl.tools.bench.vllm.graphs import REPLAYS


class Clock:
    """Both graphs and events. A replay takes a millisecond for each sequence and rank."""

    now = replays = 0

    def __init__(self, cost=0, enable_timing=False):
        self.cost = cost

    def replay(self):
        Clock.now, Clock.replays = Clock.now + self.cost, Clock.replays + 1

    def record(self):
        self.time = Clock.now

    def elapsed_time(self, later):
        return later.time - self.time


class Engine:
    """It admits one request a step, up to `room`, and replays `graphs` graphs in each."""

    model_config = SimpleNamespace(get_vocab_size=lambda: 100)

    def __init__(self, me, room, graphs):
        self.me, self.room, self.graphs, self.waiting, self.left = me, room, graphs, [], {}

    def add_request(self, name, prompt, parameters):
        self.waiting.append((name, parameters.max_tokens))

    def has_unfinished_requests(self):
        return bool(self.waiting or self.left)

    def collective_rpc(self, method):
        return [{"paths": {"one_shot": {"calls": 5 * Clock.replays}}}]

    def step(self):
        if self.waiting and len(self.left) < self.room:
            self.left.update([self.waiting.pop(0)])
        for _ in range(self.graphs):
            Clock(len(self.left) * (1 + self.me.rank)).replay()
        token = [SimpleNamespace(token_ids=[0])]
        outputs = [SimpleNamespace(request_id=name, outputs=token) for name in self.left]
        self.left = {name: left - 1 for name, left in self.left.items() if left > 1}
        return outputs


@cpu_only
@on_ranks(2, timeout_s=280)
def test_the_slowest_rank_times_the_graph_of_the_whole_batch(me):
    import vllm.distributed

    def time_step(room=4, graphs=1):
        engine = Engine(me, room, graphs)
        outcome = measure._Subject(engine, "tccl", "tccl", rounds=1).time_step(4)
        assert not engine.has_unfinished_requests()
        return outcome

    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in {"CUDAGraph": Clock, "Event": Clock, "synchronize": int}.items():
            patch.setattr(torch.cuda, name, stand_in)
        world = SimpleNamespace(cpu_group=None)
        patch.setattr(vllm.distributed, "get_world_group", lambda: world)
        result = time_step()
        assert Clock.replays > 4 * REPLAYS
        assert (result.p50_ms, result.tokens_per_s, result.tccl_calls) == (8, 500, 5)
        assert "one CUDA graph" in time_step(graphs=0).reason
        assert "one CUDA graph" in time_step(graphs=3).reason
        assert "4 sequences at once" in time_step(room=3).reason
