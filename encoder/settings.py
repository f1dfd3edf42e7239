"""How a model pools, projects, truncates and prompts, as a sentence-transformers folder says."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from isotrope.encoder.pooling import MODES, Dense, Head, Normalize

_EMPTY_PROMPTS = {"query": "", "document": ""}  # every model answers to these names
_OLDER_SPELLING = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# What sentence-transformers 6 writes for a plain text encoder. Other values change the vectors.
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_PLAIN_LAYER = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
# Listed last in modules.json. Nothing can be imported by this name, so sentence-transformers stops
# at it, where it would otherwise give vectors without the heads.
_OWN_HEADS_TYPE = "isotrope.LoadThisModelWithIsotrope"
_OWN_HEADS_PATH = "isotrope_heads"
_OWN_HEADS_FORMAT = 1


class ModelError(ValueError):
    """A model that cannot be loaded, or cannot be reproduced exactly."""


@dataclass(frozen=True)
class StoredHeads:
    """The heads that only Isotrope has, as a folder holds them."""

    switches: dict[str, Any]
    weights: dict[str, Tensor]


@dataclass(frozen=True)
class Settings:
    head: Head | None = None  # None for a plain transformers model
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=_EMPTY_PROMPTS.copy)
    default_prompt: str | None = None
    subfolder: str = ""  # of the transformer
    own_heads: StoredHeads | None = None


def read_json(model: str, name: str) -> Any:
    """A JSON file of a model folder or hub repository, or None if it has no such file."""
    path = _find(model, name)
    try:
        return None if path is None else json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ModelError(f"{model}: {name} is not valid JSON: {error}") from None


def read_settings(model: str) -> Settings:
    modules = read_json(model, "modules.json")
    if modules is None:
        return Settings()
    own_heads = None
    if modules and modules[-1]["type"] == _OWN_HEADS_TYPE:
        own_heads = _read_own_heads(model, modules.pop()["path"])
    for module in modules:
        if not module["type"].startswith("sentence_transformers."):
            raise _unsupported(model, f"the custom module {module['type']}")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise _unsupported(model, f"the modules {', '.join(kinds)}")
    paths = [module["path"] for module in modules]
    layers = [_read_layer(model, *layer) for layer in zip(kinds[2:], paths[2:], strict=True)]
    while layers and isinstance(layers[-1], Normalize):
        layers.pop()  # the head ends with one anyway
    pooling = _required(model, f"{paths[1]}/config.json")
    head = Head(_pooling_modes(model, pooling), pooling.get("include_prompt", True), layers)

    transformer = read_json(model, str(Path(paths[0], "sentence_bert_config.json"))) or {}
    max_length = transformer.pop("max_seq_length", None)
    lower_case = transformer.pop("do_lower_case", False)
    _check_plain(model, "sentence_bert_config.json", transformer, _PLAIN_TRANSFORMER)
    general = read_json(model, "config_sentence_transformers.json") or {}
    if general.get("truncate_dim"):
        raise _unsupported(model, "truncate_dim")
    prompts = {**_EMPTY_PROMPTS, **(general.get("prompts") or {})}
    default_prompt = general.get("default_prompt_name")
    return Settings(head, max_length, lower_case, prompts, default_prompt, paths[0], own_heads)


def write_settings(folder: Path, settings: Settings, width: int) -> None:
    """In the older spelling where it can say the same, since every release loads that."""
    head = settings.head or Head(["mean"])
    pooling: dict[str, object] = {"word_embedding_dimension": width}
    if list(head.modes) == [mode for mode in MODES if mode in head.modes]:
        pooling |= {key: mode in head.modes for mode, key in _OLDER_SPELLING.items()}
    else:
        pooling["pooling_mode"] = head.modes
    layers = [*head.layers, Normalize()]
    kinds = ["Transformer", "Pooling", *(type(layer).__name__ for layer in layers)]
    paths = [f"{place}_{kind}" if place else "" for place, kind in enumerate(kinds)]
    types = {
        path: f"sentence_transformers.models.{kind}"
        for kind, path in zip(kinds, paths, strict=True)
    }
    if settings.own_heads:
        types[_OWN_HEADS_PATH] = _OWN_HEADS_TYPE
    files: dict[str, object] = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": types[path]}
            for i, path in enumerate(types)
        ],
        "1_Pooling/config.json": pooling | {"include_prompt": head.include_prompt},
        "sentence_bert_config.json": {
            "max_seq_length": settings.max_length,
            "do_lower_case": settings.lower_case,
        },
        "config_sentence_transformers.json": {
            "prompts": settings.prompts,
            "default_prompt_name": settings.default_prompt,
            "similarity_fn_name": "cosine",
        },
    }
    for path in types:
        (folder / path).mkdir(exist_ok=True)
    if own := settings.own_heads:
        save_file(own.weights, folder / _OWN_HEADS_PATH / "model.safetensors")
        files[f"{_OWN_HEADS_PATH}/config.json"] = {"format": _OWN_HEADS_FORMAT, **own.switches}
    for layer, path in zip(layers, paths[2:], strict=True):
        if isinstance(layer, Dense):
            save_file(layer.state_dict(), folder / path / "model.safetensors")
            activation = type(layer.activation)
            files[f"{path}/config.json"] = {
                "in_features": layer.linear.in_features,
                "out_features": layer.linear.out_features,
                "bias": layer.linear.bias is not None,
                "activation_function": f"{activation.__module__}.{activation.__name__}",
            }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _read_layer(model: str, kind: str, path: str) -> nn.Module:
    name = f"{path}/config.json"
    if kind == "Normalize":
        _check_plain(model, name, read_json(model, name) or {}, _PLAIN_LAYER)
        return Normalize()
    config = _required(model, name)
    activation = config.pop("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise _unsupported(model, f"the activation {activation}")
    shape = config.pop("in_features"), config.pop("out_features"), config.pop("bias", True)
    _check_plain(model, name, config, _PLAIN_LAYER)
    dense = Dense(*shape, getattr(nn, activation.rpartition(".")[2])())
    if weights := _find(model, f"{path}/model.safetensors"):
        dense.load_state_dict(load_file(weights))
    elif weights := _find(model, f"{path}/pytorch_model.bin"):
        dense.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    else:
        raise ModelError(f"{model} lacks {path}/model.safetensors")
    return dense


def _read_own_heads(model: str, path: str) -> StoredHeads:
    switches = _required(model, f"{path}/config.json")
    if (stated := switches.pop("format", None)) != _OWN_HEADS_FORMAT:
        raise ModelError(
            f"{model} has heads in format {stated}, and this Isotrope reads format "
            f"{_OWN_HEADS_FORMAT}; upgrade Isotrope"
        )
    if not (weights := _find(model, f"{path}/model.safetensors")):
        raise ModelError(f"{model} lacks {path}/model.safetensors")
    return StoredHeads(switches, load_file(weights))


def _pooling_modes(model: str, config: dict[str, Any]) -> list[str]:
    switched_on = [mode for mode, key in _OLDER_SPELLING.items() if config.get(key)]
    stated = config.get("pooling_mode") or switched_on or "mean"
    modes = [stated] if isinstance(stated, str) else stated
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise _unsupported(model, f"{unknown[0]} pooling")
    return modes


def _find(model: str, name: str) -> str | None:
    return cached_file(model, name, _raise_exceptions_for_missing_entries=False)


def _required(model: str, name: str) -> Any:
    if (content := read_json(model, name)) is None:
        raise ModelError(f"{model} lacks {name}")
    return content


def _check_plain(model: str, name: str, config: dict[str, Any], plain: dict[str, Any]) -> None:
    for key, value in config.items():
        if value and value != plain.get(key):
            raise _unsupported(model, f"{key} in {name}")


def _unsupported(model: str, what: str) -> ModelError:
    return ModelError(f"{model} uses {what}, which Isotrope cannot reproduce")
