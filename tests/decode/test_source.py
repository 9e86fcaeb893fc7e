"""Reading a model, and cutting it into shares."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from decode.models import TINY, unsharded
from tccl.tools.bench.decode.shard import load_shard
from tccl.tools.bench.decode.source import ModelError, Source, find_weights, read_config

SETTINGS = TINY | {"model_type": "qwen2"}


def shard(source, rank, ranks):
    return load_shard(source, rank, ranks, torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "my model.json"
    path.write_text(json.dumps(SETTINGS, indent=2), encoding, newline="\r\n")
    assert SETTINGS.items() <= read_config(str(path)).to_dict().items()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"model_type": "qwen2",\n}', "is not JSON: .* line [12]"),
        ("[]", "holds no JSON object"),
        ({"model_type": "gpt2"}, "model_type is 'gpt2', not one of llama"),
        ({"hidden_size": "96"}, "hidden_size is '96', not a whole number"),
        pytest.param("[" * 100_000, "deeper than 32 levels", id="deep"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, not .* from 1 to 4096"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"pad_token_id": 5000}, "Padding_idx"),
        ({"vocab_size": None}, "vocab_size is None"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"hidden_act": "sillu"}, "sillu"),
        ({"quantization_config": {"bits": 4}}, "quantized models are not supported"),
        ({"num_key_value_heads": 5}, "5 KV heads do not divide its 12"),
    ],
)
def test_a_bad_configuration_is_refused_with_the_cause(tmp_path, content, complaint):
    path = tmp_path / "config.json"
    path.write_text(content if isinstance(content, str) else json.dumps(SETTINGS | content))
    with pytest.raises(ModelError, match=complaint):
        shard(Source(read_config(str(path))), 0, 2)


def test_weights_that_are_cut_short_or_of_another_model_are_named(tiny_model, tmp_path):
    config, files = read_config(tiny_model), find_weights(tiny_model)
    with pytest.raises(ModelError, match=r"its weights lack model\.embed_tokens\.weight"):
        shard(Source(config, {}), 0, 2)
    config.intermediate_size = 60
    with pytest.raises(ModelError, match=r"gate_proj.weight is \[120, 96\] .* but \[60, 96\]"):
        shard(Source(config, files), 0, 2)
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    broken = tmp_path / Path(files["lm_head.weight"]).name
    broken.write_bytes(broken.read_bytes()[:-100])
    with pytest.raises(ModelError, match=re.escape(f"cannot read the weights in {broken}")):
        find_weights(str(tmp_path))


def test_an_index_without_a_map_is_named(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": []}')
    with pytest.raises(ModelError, match=r"index\.json has no weight_map"):
        find_weights(str(tmp_path))


def test_neighbours_repeat_a_kv_head_where_ranks_outnumber_them(tiny_model):
    def keys(model):
        return model.model.layers[0].self_attn.k_proj.weight

    config = read_config(tiny_model, layers=1)
    saved, random = (
        [keys(shard(Source(config, files), rank, 4)) for rank in range(4)]
        for files in (find_weights(tiny_model), None)
    )
    assert torch.equal(torch.cat(saved[::2]), keys(unsharded(tiny_model, "cpu")))
    for heads in (saved, random):
        assert [torch.equal(head, heads[0]) for head in heads] == [True, True, False, False]
        assert torch.equal(heads[2], heads[3])
