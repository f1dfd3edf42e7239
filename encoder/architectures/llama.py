"""Llama, Mistral, Qwen2 and Qwen3: RMS norms and grouped-query attention, causal by default."""

from typing import Any

import torch
from torch import Tensor

from isotrope.encoder.architectures import pre_norm
from isotrope.encoder.architectures.pre_norm import Layer, Weights, convert_linears, convert_norm

_ROTARY = "shared"


def convert_llama(transformer: Any) -> Weights:
    """Convert transformers' Llama, Mistral, Qwen2 or Qwen3 `transformer`."""
    config = transformer.config
    causal = getattr(config, "is_causal", True)
    layers = []
    for layer in transformer.layers:
        attention = layer.self_attn
        window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        layers.append(
            Layer(
                attention_norm=convert_norm(layer.input_layernorm),
                qkv=convert_linears(attention.q_proj, attention.k_proj, attention.v_proj),
                query_key_norm=convert_query_key_norms(attention),
                rotary=_ROTARY,
                # A causal window counts the query's own token, and a bidirectional one does not.
                window=window - 1 if window and causal else window,
                attention_out=convert_linears(attention.o_proj),
                attention_out_norm=None,
                feed_forward_norm=convert_norm(layer.post_attention_layernorm),
                up_proj=convert_linears(layer.mlp.gate_proj, layer.mlp.up_proj),
                down_proj=convert_linears(layer.mlp.down_proj),
                feed_forward_out_norm=None,
            )
        )
    return Weights(
        words=transformer.embed_tokens.weight.detach(),
        word_scale=1.0,
        word_norm=None,
        layers=layers,
        final_norm=convert_norm(transformer.norm),
        rms_norm=True,
        epsilon=config.rms_norm_eps,
        activation=pre_norm.check_activation(config.hidden_act),
        head_count=config.num_attention_heads,
        key_head_count=config.num_key_value_heads,
        attention_scale=None,
        causal=causal,
        rotaries={_ROTARY: pre_norm.convert_rotary(transformer.rotary_emb)},
    )


def convert_query_key_norms(attention: Any, weight_offset: float = 0.0) -> Tensor | None:
    """Return one row of norm weights for each query head and key head of `attention`, if any."""
    if not hasattr(attention, "q_norm"):
        return None
    query_weight, _ = convert_norm(attention.q_norm, weight_offset)
    key_weight, _ = convert_norm(attention.k_norm, weight_offset)
    query_rows = query_weight.expand(attention.config.num_attention_heads, -1)
    return torch.cat([query_rows, key_weight.expand(attention.config.num_key_value_heads, -1)])
