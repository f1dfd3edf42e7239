from functools import cache

import pytest
import torch

from isotrope.encoder.model import Encoder

SLIDING_QWEN = {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
# The model type, pooling and config overrides. Every window is shorter than the test texts.
FUSED_MODELS = {
    "bert": ("bert", "mean", {}),
    "camembert": ("camembert", "max", {}),
    "xlm-roberta": ("xlm-roberta", "weightedmean", {}),
    "distilbert": ("distilbert", "cls", {}),
    "modernbert": ("modernbert", "mean", {}),
    "modernbert-biased": (
        "modernbert",
        "cls",
        {"norm_bias": True, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2": ("qwen2", "mean", {"rope_parameters": YARN_ROPE}),
    "qwen3": ("qwen3", "lasttoken", {}),
    "qwen3-sliding": ("qwen3", "mean", SLIDING_QWEN | {"num_attention_heads": 4}),
    "llama": ("llama", "lasttoken", {"rope_parameters": LLAMA3_ROPE}),
    "llama-bidirectional": ("llama", "mean", {"is_causal": False}),
    "mistral": ("mistral", "mean", {"num_attention_heads": 4, "num_key_value_heads": 2}),
    "mistral-bidirectional": ("mistral", "mean", {"is_causal": False}),
    "gemma3": ("gemma3_text", "lasttoken", {}),
    "gemma3-bidirectional": ("gemma3_text", "mean", {"use_bidirectional_attention": True}),
}


@pytest.fixture(scope="session")
def load_randomized():
    """transformers initializes biases and norms to constants, which would hide a misplaced one."""

    def load(model, **heads):
        encoder = Encoder.load(model, torch.device("cpu")).with_heads(**heads)
        torch.manual_seed(0)
        for name, parameter in encoder.network.named_parameters():
            if parameter.dim() == 1 or "gate.projection" in name:
                parameter.data += 0.2 * torch.randn_like(parameter)
        return encoder

    return cache(load)


@pytest.fixture(scope="session", params=FUSED_MODELS)
def fused_encoder(request, make_model, load_randomized):
    model_type, pooling, overrides = FUSED_MODELS[request.param]
    prompting = {"prompts": {"query": "q: "}, "default_prompt": "query", "include_prompt": False}
    return load_randomized(
        make_model(model_type, pooling=pooling, overrides=overrides, **prompting)
    )


@pytest.fixture(scope="session")
def encoder_with_every_head(make_model, load_randomized):
    def load(model_type):
        model = make_model(
            model_type,
            pooling="cls+max+mean+mean_sqrt_len_tokens+weightedmean+lasttoken",
            dense=(24, 40),
            layers=3,
            prompts={"query": "q: "},
            default_prompt="query",
            include_prompt=False,
        )
        return load_randomized(model, layer_fusion=3, dimension_gate=True, character_fusion=True)

    return cache(load)
