"""Find a model's configuration and weights, and refuse what cannot be sharded."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from tccl.files import parse_json, read_bytes

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")  # Their layers are wired alike.
_MOST = {
    "hidden_size": 1 << 24,
    "intermediate_size": 1 << 24,
    "vocab_size": 1 << 24,
    "num_attention_heads": 4096,
    "num_hidden_layers": 4096,
}


class ModelError(ValueError):
    """Says why this model cannot be run."""


@dataclass(frozen=True)
class Source:
    """`files` says where each tensor is saved. Without it, weights are random."""

    config: Any
    files: dict[str, Path] | None = None


def read_config(model: str, layers: int | None = None) -> Any:
    """Of a name on the Hub, a folder or a JSON file; cut to its first `layers`."""
    path = _config_path(model)
    settings = _read_json(path)
    _check_settings(settings, path)
    if layers:
        if layers > settings["num_hidden_layers"]:
            raise ModelError(f"it has {settings['num_hidden_layers']} layers, not {layers}")
        settings["num_hidden_layers"] = layers
        if isinstance(settings.get("layer_types"), list):
            del settings["layer_types"][layers:]
    try:
        config = AutoConfig.for_model(**settings)
        rope_type = config.rope_parameters["rope_type"]
    except Exception as error:  # Its validators raise many kinds.
        raise ModelError(f"{path}: {' '.join(str(error).split())}") from error
    if rope_type == "longrope":
        raise ModelError("longrope is not supported, as it changes while a sequence grows")
    if not getattr(config, "head_dim", None):
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config


def find_weights(model: str) -> dict[str, Path]:
    """Downloads them if `model` is no folder."""
    folder = Path(os.path.expanduser(model))
    if not folder.is_dir():
        folder = _download(snapshot_download, model, allow_patterns=["model*.safetensors*"])
    names = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").exists():
        if not isinstance(places := _read_json(index).get("weight_map"), dict):
            raise ModelError(f"{index} has no weight_map")
        names = set(map(str, places.values()))
    files: dict[str, Path] = {}
    for path in (folder / name for name in sorted(names)):
        try:
            with safe_open(path, "pt") as saved:
                files |= dict.fromkeys(saved.keys(), path)
        except (OSError, ValueError, SafetensorError) as error:
            raise ModelError(f"cannot read the weights in {path}: {error}") from error
    return files


def check_length(config: Any, tokens: int) -> None:
    """Attention here sees the whole sequence, which is right only within any sliding window."""
    for name in ("max_position_embeddings", "sliding_window"):
        if (most := getattr(config, name, None)) and tokens > most:
            raise ModelError(f"a sequence of {tokens} tokens is beyond its {name} of {most}")


def _config_path(model: str) -> Path:
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix == ".json":
        return path
    return _download(hf_hub_download, model, filename="config.json")


def _download(fetch: Callable[..., Any], name: str, **wanted: Any) -> Path:
    try:
        return Path(fetch(name, **wanted))
    except Exception as error:  # Its HTTP client has kinds of its own.
        reason = " ".join(str(error).split())
        raise ModelError(f"{name} is no file or folder, and the Hub says: {reason}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = parse_json(read_bytes(path))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"{path} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds no JSON object")
    return content


def _check_settings(settings: dict[str, Any], path: Path) -> None:
    if (kind := settings.get("model_type")) not in MODEL_TYPES:
        raise ModelError(f"{path}: model_type is {kind!r:.60}, not one of {', '.join(MODEL_TYPES)}")
    if settings.get("quantization_config"):
        raise ModelError(f"{path}: quantized models are not supported")
    optional = [
        name for name in ("num_key_value_heads", "head_dim") if settings.get(name) is not None
    ]
    for name in (*_MOST, *optional):  # transformers would fill a gap with a 7B model's size.
        size, most = settings.get(name), _MOST.get(name, 4096)
        if type(size) is not int or not 1 <= size <= most:
            raise ModelError(f"{path}: {name} is {size!r:.60}, not a whole number from 1 to {most}")
