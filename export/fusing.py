"""Converting a network for the padding-free engine, and checking the result."""

import copy
import logging
from dataclasses import replace

import numpy as np
import torch

from isotrope.encoder.architectures.registry import ARCHITECTURES
from isotrope.encoder.fused import FusedNetwork
from isotrope.encoder.kernels import FP8_GAIN, to_fp8
from isotrope.encoder.model import Encoder
from isotrope.encoder.network import Network
from isotrope.encoder.packing import Packer
from isotrope.encoder.tokens import Tokens
from isotrope.serving.fused_engine import FusedEngine

log = logging.getLogger(__name__)

_HEAD_DIMENSION_STEP = 8  # of the attention kernels
_PARITY_LENGTHS = (70, 19, 9, 4, 3, 2)
_MAX_TOKENS_PAST_WINDOW = 512
_PARITY_TOKEN_BUDGET = 2048
_MAX_PARITY_DISTANCE = 1e-4  # between unit vectors; rounding in fp32 gives about 1e-6


def supports_fused_forward(encoder: Encoder) -> bool:
    """Whether the padding-free engine reproduces `encoder`. If not, the reason is logged."""
    try:
        _check_parity(encoder)
    except NotImplementedError as reason:
        log.info("%s gets a traced graph, not the padding-free engine: %s", encoder.name, reason)
        return False
    return True


def _check_parity(encoder: Encoder) -> None:
    """Compare with transformers, which runs each text alone with its own masks and positions."""
    config = encoder.network.transformer.config
    if config.model_type not in ARCHITECTURES:
        raise NotImplementedError(f"the model_type {config.model_type} is not supported")
    dimension = getattr(config, "head_dim", None) or encoder.width // config.num_attention_heads
    if dimension % _HEAD_DIMENSION_STEP:
        raise NotImplementedError(f"its head dimension {dimension} is not a multiple of 8")
    engine = FusedEngine(fuse_network(encoder.network), encoder.max_length, _PARITY_TOKEN_BUDGET)
    lengths = list(_PARITY_LENGTHS)
    if (window := encoder.network.window) and window < encoder.max_length:
        lengths.append(window + min(2 * window, _MAX_TOKENS_PAST_WINDOW))
    rng = np.random.default_rng(0)
    sizes = np.minimum(lengths, encoder.max_length)
    tokens = Tokens.from_lists([rng.integers(config.vocab_size, size=n).tolist() for n in sizes])
    reference = copy.copy(encoder.network)
    reference.masking = "own"
    packer = Packer(encoder.max_length, token_budget=1, shares_rows=False)
    with torch.no_grad():
        expected = packer.map(lambda pack: reference.run(pack).numpy(), tokens, encoder.dimension)
    distance = np.linalg.norm(engine.start(tokens)() - expected, axis=1).max()
    if not distance <= _MAX_PARITY_DISTANCE:
        raise NotImplementedError(f"a vector differs from transformers' by {distance:.1e}")


@torch.no_grad()
def fuse_network(network: Network) -> FusedNetwork:
    """Convert `network`, whose `model_type` is in ARCHITECTURES, keeping its precision."""
    model_type = network.transformer.config.model_type
    return FusedNetwork(
        model_type,
        ARCHITECTURES[model_type].convert_weights(network.transformer),
        padding_id=network.first_position - 1 if network.first_position else None,
        head=network.head,
        own_heads=network.own_heads,
    )


def quantize_feed_forwards(network: FusedNetwork) -> FusedNetwork:
    """Return `network` with fp8 feed-forwards. fp8 has an exponent, so it needs no calibration."""
    layers = [layer.copy() for layer in network.weights["layers"]]
    for layer in layers:
        for name in ("up_proj", "down_proj"):
            weight, bias = layer[name]
            layer[name] = to_fp8(weight * FP8_GAIN), bias
    return replace(network, weights=network.weights | {"layers": layers})
