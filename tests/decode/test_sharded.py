"""Decoding on ranks, against transformers' own unsharded model."""

import runpy
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import harness
from decode.models import WORDS, save_tiny_model, save_tiny_tokenizer, unsharded
from harness import capture, counting, cpu_only, cuda_only
from harness.scripts import EXAMPLES
from tccl.tools.bench.decode import communicators, decoder
from tccl.tools.bench.decode.measure import measure_decoding
from tccl.tools.bench.decode.plan import Plan
from tccl.tools.bench.decode.results import MODES, UNFUSED, Case
from tccl.tools.bench.decode.shard import load_shard
from tccl.tools.bench.decode.source import Source, find_weights, read_config
from tccl.tools.bench.decode.split import vocabulary_share
from tccl.tools.bench.serving import Load
from tccl.tools.harness.comparison import Comparison, Finished
from tccl.tools.launch import Rank

on_ranks = partial(harness.on_ranks, timeout_s=250)  # A first test imports, or downloads.
BATCH, PROMPT, STEPS = 3, 7, 12
FAMILIES = {
    "llama": {"num_key_value_heads": 6, "attention_bias": True, "mlp_bias": True},
    "mistral": {"num_key_value_heads": 1},
    "qwen2": {"num_key_value_heads": 3, "tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 12, "head_dim": 16},
}


@pytest.fixture
def env():
    """Ranks of their own: with transformers imported, other tests' would collect garbage slowly."""
    return {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@pytest.fixture
def folder(request, tmp_path):
    return save_tiny_model(tmp_path, request.param, **FAMILIES[request.param])


def start_decoding(me, folder):
    source = Source(read_config(folder), find_weights(folder))
    model = load_shard(source, me.rank, me.size, me.device, torch.float32)
    prompts = torch.randint(WORDS, (BATCH, PROMPT), generator=torch.Generator().manual_seed(1))
    comm = communicators.TcclCommunicator(me.device, dist.group.WORLD)
    decoding = decoder.Decoder(model, me.rank, me.size, BATCH, PROMPT + STEPS + 1)
    with mock.patch.object(decoder, "PREFILL_TOKENS", 2 * PROMPT):  # two unequal passes
        decoding.prefill(comm, prompts.to(me.device))
    assert torch.equal(decoding.sequences()[:, :PROMPT].cpu(), prompts)
    return decoding, comm


def check_against_unsharded(me, folder, sequences, logits):
    expected = unsharded(folder, me.device)(sequences[:, :-1]).logits
    assert sequences[:, PROMPT:].tolist() == expected[:, PROMPT - 1 :].argmax(2).tolist()
    own = expected[:, PROMPT:, vocabulary_share(WORDS, me.rank, me.size)]
    torch.testing.assert_close(torch.stack(logits, 1), own, atol=1e-3, rtol=0)


@pytest.mark.parametrize("folder", FAMILIES, indirect=True)
@on_ranks(3)
def test_each_family_gives_the_unsharded_logits_and_tokens(me, folder):
    decoding, comm = start_decoding(me, folder)
    with counting(me) as taken:
        logits = [decoding.step(comm) for _ in range(STEPS)]
    assert sum(taken.calls.values()) == STEPS * (2 * 2 + 1)  # two a layer, and one for the token
    check_against_unsharded(me, folder, decoding.sequences(), logits)


@cuda_only
@on_ranks(2, 4)
def test_a_graph_replays_the_step(me, tiny_model):
    decoding, comm = start_decoding(me, tiny_model)
    logits, captured = [decoding.step(comm)], []
    graph = capture(lambda: captured.append(decoding.step(comm)))
    for _ in range(STEPS - 1):
        graph.replay()
        logits.append(captured[0].clone())
    check_against_unsharded(me, tiny_model, decoding.sequences(), logits)


def run_example(*arguments):
    with mock.patch.object(sys, "argv", ["generate.py", *arguments]):
        return runpy.run_path(str(EXAMPLES / "generate.py"), run_name="__main__")


def check_example(me, model, prompt, tokens):
    """Returns what it printed."""
    found = run_example(prompt, "--model", model, "--tokens", str(tokens))
    answers = me.meet(found["answer"])
    if me.rank == 0:
        ids = torch.tensor([found["prompt"]], device=found["device"])
        expected = unsharded(model, ids.device).generate(
            ids, max_new_tokens=tokens, do_sample=False
        )
        assert answers == [expected[0, ids.shape[1] :].tolist()] * me.size
    assert (f"from {me.size} ranks on {found['device'].type}" in me.output()) == (me.rank == 0)
    return me.output()


@cpu_only
@on_ranks(3, init=False)
def test_a_pretrained_model_generates_the_same_tokens_as_unsharded(me):
    """Its answer ends by itself, before the limit."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output = check_example(me, model, "What is the capital of France?", tokens=48)
    assert ("Paris" in output) == (me.rank == 0)
    assert "48 tokens" not in output


@pytest.fixture
def chat_model(tmp_path):
    save_tiny_tokenizer(tmp_path)
    return save_tiny_model(tmp_path, "llama", eos_token_id=None)


@on_ranks(2, init=False)
def test_the_example_takes_a_folder(me, chat_model):
    output = check_example(me, chat_model, "w17 w4 w99", tokens=9)
    assert ("9 tokens" in output) == (me.rank == 0)


@cpu_only
@on_ranks(3, init=False)
def test_the_example_says_how_many_ranks_a_model_takes(me, tiny_model):
    with pytest.raises(SystemExit, match="2"):
        run_example("--model", tiny_model)
    assert "these numbers of ranks can: 1, 2, 4, 6, 12" in me.output()


def measure(me, source, backends):
    """Rank 0 gets the results."""
    me.select_device()
    messages = []
    rank = Rank(me.rank, me.size, me.device, None, messages.append)
    cases = [Case(mode, Load("short", 5, 4), 2) for mode in MODES[me.device.type]]
    dist.init_process_group("gloo")
    with torch.cuda.stream(torch.cuda.Stream() if me.cuda else None):
        measure_decoding(Comparison(rank, 60), Plan(source, "bfloat16", backends, cases, 2))
    return [result for m in messages if isinstance(m, Finished) for result in m.results]


@on_ranks(2, init=False)
def test_a_backend_that_sums_wrongly_is_found_out(me, tiny_model):
    with mock.patch.object(communicators.UnfusedTcclCommunicator, "all_reduce", lambda comm, x: x):
        results = measure(me, Source(read_config(tiny_model)), ("tccl", UNFUSED))
    if me.rank == 0:
        found = [(result.backend, result.wrong) for result in results]
        assert found == [("tccl", False), (UNFUSED, True)] * len(MODES[me.device.type])
