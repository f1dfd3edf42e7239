"""Gemma 3, causal or bidirectional: a norm after each block too, and scaled embeddings."""

from typing import Any

from isotrope.encoder.architectures import pre_norm
from isotrope.encoder.architectures.llama import convert_query_key_norms
from isotrope.encoder.architectures.pre_norm import Layer, Weights, convert_linears, convert_norm

_NORM_OFFSET = 1.0  # Gemma's norms multiply by 1 + weight


def convert_gemma3(transformer: Any) -> Weights:
    """Convert transformers' Gemma 3 text `transformer`."""
    config = transformer.config
    layers = []
    for layer, layer_type in zip(transformer.layers, config.layer_types, strict=True):
        attention = layer.self_attn
        layers.append(
            Layer(
                attention_norm=convert_norm(layer.input_layernorm, _NORM_OFFSET),
                qkv=convert_linears(attention.q_proj, attention.k_proj, attention.v_proj),
                query_key_norm=convert_query_key_norms(attention, _NORM_OFFSET),
                rotary=layer_type,
                window=attention.sliding_window and attention.sliding_window - 1,
                attention_out=convert_linears(attention.o_proj),
                attention_out_norm=convert_norm(layer.post_attention_layernorm, _NORM_OFFSET),
                feed_forward_norm=convert_norm(layer.pre_feedforward_layernorm, _NORM_OFFSET),
                up_proj=convert_linears(layer.mlp.gate_proj, layer.mlp.up_proj),
                down_proj=convert_linears(layer.mlp.down_proj),
                feed_forward_out_norm=convert_norm(layer.post_feedforward_layernorm, _NORM_OFFSET),
            )
        )
    return Weights(
        words=transformer.embed_tokens.weight.detach(),
        word_scale=config.hidden_size**0.5,
        word_norm=None,
        layers=layers,
        final_norm=convert_norm(transformer.norm, _NORM_OFFSET),
        rms_norm=True,
        epsilon=config.rms_norm_eps,
        activation=pre_norm.check_activation(config.hidden_activation),
        head_count=config.num_attention_heads,
        key_head_count=config.num_key_value_heads,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        causal=not config.use_bidirectional_attention,
        rotaries={
            layer_type: pre_norm.convert_rotary(transformer.rotary_emb, layer_type)
            for layer_type in config.layer_types
        },
    )
