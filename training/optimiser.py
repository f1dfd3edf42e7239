"""AdamW with clipping, loss scaling for fp16, and layers that can be held still."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from isotrope.encoder.network import Network
from isotrope.training.defaults import Resolved

_MAX_GRADIENT_NORM = 1.0
_RATE_OF_NEW_HEADS = 10  # times the transformer's
_RATE_OF_TEMPERATURE = 0.01  # on its logarithm


class Optimiser:
    def __init__(self, network: Network, of_loss: Iterable[nn.Parameter], config: Resolved) -> None:
        pretrained = {*network.transformer.parameters(), *network.head.layers.parameters()}
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for weight in filter(lambda weight: weight.requires_grad, network.parameters()):
            rate = config.learning_rate * (1 if weight in pretrained else _RATE_OF_NEW_HEADS)
            decay = config.weight_decay if weight.ndim > 1 else 0.0
            groups.setdefault((rate, decay), []).append(weight)
        for weight in of_loss:
            groups.setdefault((_RATE_OF_TEMPERATURE, 0.0), []).append(weight)
        self._weights = [weight for weights in groups.values() for weight in weights]
        self._adamw = torch.optim.AdamW(
            [{"params": w, "peak": rate, "weight_decay": d} for (rate, d), w in groups.items()],
            fused=True,
        )
        self._heights = _heights(network)
        self._on_gpu = self._weights[0].is_cuda
        device_type = self._weights[0].device.type
        self.scaler = torch.amp.GradScaler(device_type, enabled=config.precision == "fp16")

    def step(self, rate_factor: float, trained_share: float = 1.0) -> Tensor:
        """Update the top `trained_share` of the layers. Returns the norm of their gradient."""
        for group in self._adamw.param_groups:
            group["lr"] = group["peak"] * rate_factor
        still = {w: w.grad for w, height in self._heights.items() if height < 1 - trained_share}
        for weight in still:
            weight.grad = None
        self.scaler.unscale_(self._adamw)
        norm = nn.utils.clip_grad_norm_(self._weights, _MAX_GRADIENT_NORM, foreach=True)
        self.scaler.step(self._adamw)
        self.scaler.update()
        for weight, gradient in still.items():
            weight.grad = gradient
        self._adamw.zero_grad(set_to_none=not self._on_gpu)  # CUDA graphs hold their addresses
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"adamw": self._adamw.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adamw.load_state_dict(state["adamw"])
        self.scaler.load_state_dict(state["scaler"])


def _heights(network: Network) -> dict[nn.Parameter, float]:
    """Of each of the transformer's weights: 0 for the embeddings, and up to 1 for the top."""
    layers = network.transformer.config.num_hidden_layers
    heights = {}
    for name, weight in network.transformer.named_parameters():
        layer = re.search(r"\.(\d+)\.", name)
        heights[weight] = (int(layer[1]) + 0.5) / layers if layer else float("embed" not in name)
    return heights
