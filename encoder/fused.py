"""A whole encoder on flat tokens, and its file `fused.pt`. It needs no transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isotrope.encoder.architectures.registry import ARCHITECTURES
from isotrope.encoder.characters import CharacterFusion
from isotrope.encoder.flat import Bucket
from isotrope.encoder.flat_batch import FlatBatch
from isotrope.encoder.heads import DimensionGate, LayerFusion, OwnHeads
from isotrope.encoder.kernels import PortableKernels
from isotrope.encoder.pooling import Dense, Head, Normalize

FORMAT_VERSION = 2


@dataclass(frozen=True)
class FusedNetwork:
    model_type: str  # a key of ARCHITECTURES
    weights: Any  # from that architecture's `convert_weights`
    padding_id: int | None  # as for `FlatPacker`
    head: Head
    own_heads: OwnHeads

    @property
    def device(self) -> torch.device:
        return torch.device(self.weights["words"].device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.weights["words"].dtype
        return dtype

    @property
    def dimension(self) -> int:
        return self.head.dimension(self.weights["words"].shape[1])

    @property
    def feed_forward_parameter_count(self) -> int:
        layers = self.weights["layers"]
        return sum(layer[name][0].numel() for layer in layers for name in ("up_proj", "down_proj"))

    @torch.no_grad()
    def embed(self, bucket: Bucket, inputs: Tensor, kernels: PortableKernels) -> Tensor:
        """A `FlatPack`'s `inputs` to [bucket.text_count, D] in fp32. Unused rows are undefined."""
        batch = FlatBatch(bucket, inputs)
        heads = self.own_heads
        output_count = heads.layer_fusion.layers if heads.layer_fusion else 1
        run_layers = ARCHITECTURES[self.model_type].run_layers
        states = heads.mix_layers(run_layers(self.weights, batch, kernels, output_count)).float()
        vectors = self.head.project([batch.pool(states, mode) for mode in self.head.modes])
        if not any(heads.switches.values()):
            return vectors
        return heads.refine(vectors, batch.token_ids, batch.segments, batch.starts, batch.skips)

    def save(self, path: Path) -> None:
        """Write tensors and plain containers only, so that loading `path` runs no code."""
        stored = {
            "format_version": FORMAT_VERSION,
            "model_type": self.model_type,
            "weights": self.weights,
            "padding_id": self.padding_id,
            "pooling_modes": self.head.modes,
            "head_layers": list(map(_describe_head_layer, self.head.layers)),
            "layer_fusion": self.own_heads.switches["layer_fusion"],
            "own_heads": dict(self.own_heads.state_dict()),
        }
        torch.save(stored, path)

    @classmethod
    def load(cls, path: Path, device: str) -> "FusedNetwork":
        """Read `path`, of this or an earlier format version, onto `device`."""
        stored = torch.load(path, map_location=device, weights_only=True)
        if "format_version" not in stored:
            stored = _migrate_version_1(stored)
        if stored["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {stored['format_version']}, and this Isotrope reads "
                f"up to {FORMAT_VERSION}; upgrade Isotrope"
            )
        layers = list(map(_build_head_layer, stored["head_layers"]))
        head = Head(stored["pooling_modes"], layers=layers).to(device)
        dimension = head.dimension(stored["weights"]["words"].shape[1])
        own_heads = _build_own_heads(stored["layer_fusion"], stored["own_heads"], dimension)
        return cls(
            stored["model_type"],
            stored["weights"],
            stored["padding_id"],
            head,
            own_heads.to(device),
        )


def _describe_head_layer(layer: nn.Module) -> dict[str, Any]:
    if not isinstance(layer, Dense):
        return {"type": "normalize"}
    activation = type(layer.activation).__name__
    return {"type": "dense", "activation": activation, "state": dict(layer.linear.state_dict())}


def _build_head_layer(description: dict[str, Any]) -> nn.Module:
    if description["type"] == "normalize":
        return Normalize()
    state = description["state"]
    output_size, input_size = state["weight"].shape
    dense = Dense(
        input_size, output_size, "bias" in state, getattr(nn, description["activation"])()
    )
    dense.linear.load_state_dict(state)
    return dense


def _build_own_heads(layer_fusion: int, state: dict[str, Tensor], dimension: int) -> OwnHeads:
    heads = OwnHeads()
    if layer_fusion:
        heads.layer_fusion = LayerFusion(layer_fusion)
    if (spellings := state.get("character_fusion.spellings")) is not None:
        heads.character_fusion = CharacterFusion(spellings, dimension)
    if "dimension_gate.projection.weight" in state:
        heads.dimension_gate = DimensionGate(dimension)
    heads.load_state_dict(state)
    return heads


def _migrate_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no version key. It holds BERT's family, with mean or CLS pooling alone."""
    for layer in stored["layers"]:
        layer["up_proj"] = layer.pop("widen")
        layer["down_proj"] = layer.pop("narrow"), None
        layer["next_bias"] = None  # only layer fusion needs it
    weights = {key: stored[key] for key in ("words", "positions", "norm", "layers", "epsilon")}
    return {
        "format_version": 2,
        "model_type": "bert",
        "weights": weights | {"head_count": stored["heads"]},
        "padding_id": stored["padding_id"],
        "pooling_modes": ("cls",) if stored["pools_first_token"] else ("mean",),
        "head_layers": [],
        "layer_fusion": 0,
        "own_heads": {},
    }
