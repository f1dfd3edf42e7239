"""BERT's family: learned positions and post-norm layers, in seven kernels a layer.

Each norm's bias already holds the bias of the next projection into the residual stream, so that
projection is accumulated in place.
"""

from operator import attrgetter
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from isotrope.encoder.flat_batch import FlatBatch
from isotrope.encoder.kernels import AttentionRule, PortableKernels

Affine = tuple[Tensor, Tensor]  # weight and bias

_BERT_MODULES = attrgetter(
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)
_DISTILBERT_MODULES = attrgetter(
    "attention.q_lin",
    "attention.k_lin",
    "attention.v_lin",
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)


class Layer(TypedDict):
    qkv: Affine
    attention_out: Tensor
    attention_norm: Affine
    up_proj: Affine
    down_proj: tuple[Tensor, None]
    norm: Affine
    next_bias: Tensor | None  # what `norm` adds for the next layer


class Weights(TypedDict):
    words: Tensor
    positions: Tensor
    norm: Affine
    layers: list[Layer]
    head_count: int
    epsilon: float


def convert_bert(transformer: Any) -> Weights:
    """Convert transformers' BERT, RoBERTa, XLM-R or CamemBERT `transformer`."""
    return _convert(transformer, [_BERT_MODULES(layer) for layer in transformer.encoder.layer])


def convert_distilbert(transformer: Any) -> Weights:
    """Convert transformers' DistilBERT `transformer`."""
    layers = transformer.transformer.layer
    return _convert(transformer, [_DISTILBERT_MODULES(layer) for layer in layers])


def _convert(transformer: Any, layer_modules: list[tuple[Any, ...]]) -> Weights:
    first_bias, *next_biases = [modules[3].bias.detach() for modules in layer_modules]
    layers = []
    for modules, next_bias in zip(layer_modules, [*next_biases, None], strict=True):
        query, key, value, attention_out, attention_norm, up_proj, down_proj, norm = modules
        layers.append(
            Layer(
                qkv=_cancel_input_bias(attention_out.bias, query, key, value),
                attention_out=attention_out.weight.detach(),
                attention_norm=_add_bias(attention_norm, down_proj.bias),
                up_proj=_cancel_input_bias(down_proj.bias, up_proj),
                down_proj=(down_proj.weight.detach(), None),
                norm=_add_bias(norm, next_bias),
                next_bias=next_bias,
            )
        )
    embeddings = transformer.embeddings
    positions = embeddings.position_embeddings.weight.detach()
    if hasattr(embeddings, "token_type_embeddings"):
        positions = positions + embeddings.token_type_embeddings.weight[0]
    return Weights(
        words=embeddings.word_embeddings.weight.detach(),
        positions=positions,
        norm=_add_bias(embeddings.LayerNorm, first_bias),
        layers=layers,
        head_count=transformer.config.num_attention_heads,
        epsilon=embeddings.LayerNorm.eps,
    )


def _add_bias(norm: nn.LayerNorm, bias: Tensor | None) -> Affine:
    return norm.weight.detach(), norm.bias + (0 if bias is None else bias)


def _cancel_input_bias(input_bias: Tensor, *linears: nn.Linear) -> Affine:
    """Return `linears` as one layer, for an input to which `input_bias` was added early."""
    weight = torch.cat([linear.weight for linear in linears])
    bias = torch.cat([linear.bias for linear in linears])
    return weight, (bias.float() - weight.float() @ input_bias.float()).to(weight.dtype)


def run_layers(
    weights: Weights, batch: FlatBatch, kernels: PortableKernels, output_count: int
) -> list[Tensor]:
    """Return the states [T, H] of the last `output_count` layers."""

    def normalize(states: Tensor, norm: Affine) -> Tensor:
        return functional.layer_norm(states, states.shape[1:], *norm, weights["epsilon"])

    states = functional.embedding(batch.token_ids, weights["words"])
    states += functional.embedding(batch.positions, weights["positions"])
    states = normalize(states, weights["norm"])
    outputs = []
    for index, layer in enumerate(weights["layers"]):
        qkv = kernels.linear(states, *layer["qkv"]).unflatten(1, (3, weights["head_count"], -1))
        query, key, value = qkv.unbind(1)
        context = kernels.attend(query, key, value, batch, AttentionRule())
        states = kernels.add_linear(states, context, layer["attention_out"])
        states = normalize(states, layer["attention_norm"])
        activations = kernels.linear_gelu(states, *layer["up_proj"])
        states = kernels.add_linear(states, activations, layer["down_proj"][0])
        states = normalize(states, layer["norm"])
        if index >= len(weights["layers"]) - output_count:
            outputs.append(states if layer["next_bias"] is None else states - layer["next_bias"])
    return outputs
