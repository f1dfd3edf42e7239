"""Pre-norm layers with rotary positions and gated feed-forwards, shared by several families.

The residual stream, the norms and the rotation are in fp32, since these models have activations
that half precision cannot resolve. Matrix products and attention are in the weights' precision.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from isotrope.encoder.flat_batch import FlatBatch
from isotrope.encoder.kernels import AttentionRule, PortableKernels

Affine = tuple[Tensor, Tensor | None]  # weight and bias
Rotary = tuple[Tensor, float]  # inverse frequencies [d / 2], and the scale of cosines and sines

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class Layer(TypedDict):
    attention_norm: Affine | None
    qkv: Affine
    query_key_norm: Tensor | None  # [heads + key heads, d]: the weights of an RMS norm
    rotary: str  # a key of `Weights.rotaries`
    window: int | None  # as in `AttentionRule`
    attention_out: Affine
    attention_out_norm: Affine | None
    feed_forward_norm: Affine
    up_proj: Affine  # the gate's rows, then the value's
    down_proj: Affine
    feed_forward_out_norm: Affine | None


class Weights(TypedDict):
    words: Tensor
    word_scale: float
    word_norm: Affine | None
    layers: list[Layer]
    final_norm: Affine
    rms_norm: bool  # False: layer norm
    epsilon: float
    activation: str
    head_count: int
    key_head_count: int
    attention_scale: float | None
    causal: bool
    rotaries: dict[str, Rotary]


def convert_linears(*linears: nn.Linear) -> Affine:
    """Return `linears`, which share an input, as one layer."""
    weight = torch.cat([linear.weight for linear in linears])
    return weight, None if linears[0].bias is None else torch.cat([item.bias for item in linears])


def convert_norm(norm: Any, weight_offset: float = 0.0) -> Affine:
    """Return the parameters of `norm` in fp32, with `weight_offset` added to the weight."""
    bias = getattr(norm, "bias", None)
    return norm.weight.float() + weight_offset, None if bias is None else bias.detach().float()


def convert_rotary(rotary: Any, layer_type: str | None = None) -> Rotary:
    """Read transformers' `rotary` module, which may have a table for each `layer_type`."""
    prefix = f"{layer_type}_" if layer_type else ""
    if (rotary.rope_type[layer_type] if layer_type else rotary.rope_type) == "longrope":
        raise NotImplementedError("its longrope frequencies depend on the length of the batch")
    frequencies = getattr(rotary, f"{prefix}inv_freq").float()
    return frequencies, float(getattr(rotary, f"{prefix}attention_scaling"))


def check_activation(name: str) -> str:
    """Return `name`, or raise NotImplementedError if there is no such activation."""
    if name not in _ACTIVATIONS:
        raise NotImplementedError(f"its activation {name} is not one of {', '.join(_ACTIVATIONS)}")
    return name


def run_layers(
    weights: Weights, batch: FlatBatch, kernels: PortableKernels, output_count: int
) -> list[Tensor]:
    """Return the states [T, H] of the last `output_count` layers. Only the last is normalized."""
    dtype = weights["words"].dtype

    def normalize(states: Tensor, norm: Affine | None) -> Tensor:
        if norm is None:
            return states
        if weights["rms_norm"]:
            return functional.rms_norm(states.float(), [len(norm[0])], norm[0], weights["epsilon"])
        return functional.layer_norm(states.float(), [len(norm[0])], *norm, weights["epsilon"])

    rotations = {
        name: _compute_rotation(batch.positions, rotary)
        for name, rotary in weights["rotaries"].items()
    }
    states = functional.embedding(batch.token_ids, weights["words"]).float() * weights["word_scale"]
    states = normalize(states, weights["word_norm"])
    outputs = []
    for index, layer in enumerate(weights["layers"]):
        if index > len(weights["layers"]) - output_count:
            outputs.append(states)
        qkv = kernels.linear(normalize(states, layer["attention_norm"]).to(dtype), *layer["qkv"])
        query, key, value = _split_heads(qkv, weights, layer, rotations[layer["rotary"]])
        rule = AttentionRule(weights["causal"], layer["window"], weights["attention_scale"])
        context = kernels.attend(query, key, value, batch, rule)
        update = kernels.linear(context, *layer["attention_out"])
        states = states + normalize(update, layer["attention_out_norm"])

        inputs = normalize(states, layer["feed_forward_norm"]).to(dtype)
        gate, gated = kernels.linear(inputs, *layer["up_proj"]).chunk(2, dim=1)
        activations = _ACTIVATIONS[weights["activation"]](gate) * gated
        update = kernels.linear(activations, *layer["down_proj"])
        states = states + normalize(update, layer["feed_forward_out_norm"])
    return [*outputs, normalize(states, weights["final_norm"])]


def _compute_rotation(positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
    """Return the factors [T, 1, d] of a vector, and of the vector with its halves swapped."""
    frequencies, scale = rotary
    angles = positions.view(-1, 1, 1).float() * frequencies
    cosines = angles.cos() * scale
    sines = angles.sin() * scale
    return torch.cat([cosines, cosines], dim=2), torch.cat([-sines, sines], dim=2)


def _split_heads(
    qkv: Tensor, weights: Weights, layer: Layer, rotation: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rotated queries and keys, and the values, each [T, heads, d]."""
    head_count = weights["head_count"]
    key_head_count = weights["key_head_count"]
    heads = qkv.unflatten(1, (head_count + 2 * key_head_count, -1))
    query_key, value = heads.split_with_sizes([head_count + key_head_count, key_head_count], dim=1)
    head_dimension = heads.shape[2]
    if layer["query_key_norm"] is not None:
        query_key = functional.rms_norm(query_key.float(), [head_dimension], eps=weights["epsilon"])
        query_key = query_key * layer["query_key_norm"]
    cosines, sines = rotation
    rotated = torch.addcmul(query_key * cosines, query_key.roll(head_dimension // 2, 2), sines)
    query, key = rotated.to(qkv.dtype).split_with_sizes([head_count, key_head_count], dim=1)
    return query, key, value
