"""ModernBERT: layer norms, and alternating global and sliding-window attention."""

from typing import Any

from isotrope.encoder.architectures import pre_norm
from isotrope.encoder.architectures.pre_norm import Layer, Weights, convert_linears, convert_norm


def convert_modernbert(transformer: Any) -> Weights:
    """Convert transformers' ModernBERT `transformer`."""
    config = transformer.config
    layers = [
        Layer(
            attention_norm=convert_norm(layer.attn_norm) if index else None,
            qkv=convert_linears(layer.attn.Wqkv),
            query_key_norm=None,
            rotary=layer_type,
            window=config.sliding_window if layer_type == "sliding_attention" else None,
            attention_out=convert_linears(layer.attn.Wo),
            attention_out_norm=None,
            feed_forward_norm=convert_norm(layer.mlp_norm),
            up_proj=convert_linears(layer.mlp.Wi),
            down_proj=convert_linears(layer.mlp.Wo),
            feed_forward_out_norm=None,
        )
        for index, (layer, layer_type) in enumerate(
            zip(transformer.layers, config.layer_types, strict=True)
        )
    ]
    return Weights(
        words=transformer.embeddings.tok_embeddings.weight.detach(),
        word_scale=1.0,
        word_norm=convert_norm(transformer.embeddings.norm),
        layers=layers,
        final_norm=convert_norm(transformer.final_norm),
        rms_norm=False,
        epsilon=config.norm_eps,
        activation=pre_norm.check_activation(config.hidden_activation),
        head_count=config.num_attention_heads,
        key_head_count=config.num_attention_heads,
        attention_scale=None,
        causal=False,
        rotaries={
            layer_type: pre_norm.convert_rotary(transformer.rotary_emb, layer_type)
            for layer_type in config.layer_types
        },
    )
