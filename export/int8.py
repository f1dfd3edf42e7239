"""Static int8 for the transformer's linear layers. No scale depends on the batch."""

import copy
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from isotrope.encoder.model import Encoder
from isotrope.encoder.network import Network
from isotrope.encoder.packing import FILLER

# How far each input channel's range is moved into the weights, as in SmoothQuant.
_SMOOTHING_STRENGTHS = (0.0, 0.3, 0.5, 0.7, 0.9)
_ROWS_KEPT_A_PASS, _SENSITIVE_ROWS = 32, 8
# Unseen texts reach past the calibrated range, and clipping one outlier harms a vector far more
# than the loss of a bit does: it can take a text on BERT-base from cosine 0.995 to 0.94.
_HEADROOM = 2.0


class Int8Linear(nn.Module):
    """Centres and evens out its input's channels, then rounds input and weights to 8 bits."""

    floor: Tensor
    gain: Tensor
    scale: Tensor
    zero: Tensor
    weight: Tensor
    weight_scale: Tensor
    bias: Tensor

    def __init__(self, linear: nn.Linear, seen: "_Seen", strength: float) -> None:
        super().__init__()
        weight, centre = linear.weight.detach(), seen.total / seen.count  # [O, I] and [I]
        reach = torch.maximum(seen.high - centre, centre - seen.low).clamp(min=1e-5)
        reach = reach.clamp(min=reach.median())  # a quiet neuron may be one that seldom fires
        weight_reach = weight.abs().amax(dim=0).clamp(min=1e-5)
        spread = reach**strength / weight_reach ** min(strength, 1 - strength)
        low, high = ((seen.low - centre) / spread).min(), ((seen.high - centre) / spread).max()
        low, high = _HEADROOM * low, _HEADROOM * high  # so most goes to the side with the long tail
        scale = ((high - low) / 255).clamp(min=1e-8)
        weight_scale = ((weight * spread).abs().amax(dim=1) / 127).clamp(min=1e-12)
        levels = ((weight * spread).T / weight_scale).round()  # [I, O]
        zero = (-low / scale).round().clamp(0, 255)
        bias = weight @ centre + (0 if linear.bias is None else linear.bias.detach())
        # Every layer rounds to the same grid, so that a runtime compiles one kernel for them all.
        buffers = {
            "floor": centre - zero * scale * spread,
            "gain": 1 / (scale * spread),
            "scale": torch.tensor(1.0),
            "zero": torch.tensor(0, dtype=torch.uint8),
            "weight": levels.to(torch.int8).contiguous(),
            "weight_scale": scale * weight_scale,
            "bias": bias - zero * scale * weight_scale * levels.sum(dim=0),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, inputs: Tensor) -> Tensor:
        even = (inputs - self.floor) * self.gain
        if torch.onnx.is_in_onnx_export():
            node, grid = torch.onnx.ops.symbolic, (self.scale, self.zero)
            levels = node("QuantizeLinear", (even, *grid), dtype=torch.uint8, shape=even.shape)
            rounded = node("DequantizeLinear", (levels, *grid), dtype=even.dtype, shape=even.shape)
            weight = node(
                "DequantizeLinear",
                (self.weight, self.weight_scale),
                {"axis": 1},
                dtype=even.dtype,
                shape=self.weight.shape,
            )
        else:
            rounded, weight = even.round().clamp(0, 255), self.weight * self.weight_scale
        return rounded @ weight + self.bias


@dataclass
class _Seen:
    """What one linear layer was given during calibration, by input channel."""

    low: Tensor
    high: Tensor
    total: Tensor
    count: int = 0
    rows: list[Tensor] = field(default_factory=list)  # a sample of the inputs
    gradients: list[Tensor] = field(default_factory=list)  # at the outputs of those rows


class Calibration:
    def __init__(self, encoder: Encoder, texts: Sequence[str]) -> None:
        self._network = encoder.network
        self._layers: dict[nn.Linear, Int8Linear] = {}
        harms = {}
        for linear, seen in _observe(encoder, texts).items():
            tried = [Int8Linear(linear, seen, strength) for strength in _SMOOTHING_STRENGTHS]
            harms[linear], best = min((_harm(linear, t, seen), n) for n, t in enumerate(tried))
            self._layers[linear] = tried[best]
        self.worst_first = sorted(harms, key=harms.__getitem__, reverse=True)

    def network(self, in_float: Collection[nn.Linear]) -> Network:
        """A copy that shares its float weights, with every other linear layer in int8."""
        swapped: dict[int, object] = {id(weight): weight for weight in self._network.parameters()}
        swapped |= {id(old): new for old, new in self._layers.items() if old not in in_float}
        return copy.deepcopy(self._network, swapped)


@torch.no_grad()
def _harm(linear: nn.Linear, rounded: Int8Linear, seen: _Seen) -> float:
    """To first order, how far rounding this layer alone moves the final vectors."""
    rows = torch.cat(seen.rows)
    return float(
        ((rounded(rows) - linear(rows)) * torch.cat(seen.gradients)).sum(1).square().mean()
    )


def _observe(encoder: Encoder, texts: Sequence[str]) -> dict[nn.Linear, _Seen]:
    seen: dict[nn.Linear, _Seen] = {}
    calls: dict[nn.Linear, tuple[Tensor, Tensor]] = {}
    random = torch.Generator().manual_seed(0)
    with ExitStack() as hooks:
        for module in encoder.network.transformer.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(
                    module.register_forward_hook(lambda own, i, o: calls.update({own: (i[0], o)}))
                )
        for pack in encoder.packer(1024)(encoder.tokenizer(texts)):
            vectors = encoder.network.run(pack)
            # Along a random direction, the expected square of a change is its squared length.
            along = (vectors * torch.randn(vectors.shape, generator=random)).sum()
            outputs = [output for _, output in calls.values()]
            gradients = torch.autograd.grad(along, outputs, allow_unused=True)
            real = torch.from_numpy(pack.segments != FILLER)
            drawn = torch.randperm(int(real.sum()), generator=random)[:_ROWS_KEPT_A_PASS]
            for (linear, (given, _)), gradient in zip(calls.items(), gradients, strict=True):
                if gradient is None or given.shape[:-1] != real.shape:
                    continue  # it has no part in the vector, or does not work token by token
                rows = given.detach()[real]
                own = seen.setdefault(linear, _Seen(rows[0], rows[0], torch.zeros_like(rows[0])))
                own.low = torch.minimum(own.low, rows.amin(dim=0))
                own.high = torch.maximum(own.high, rows.amax(dim=0))
                own.total += rows.sum(dim=0)
                own.count += len(rows)
                # The gate is on the worst text, whose few tokens a random draw would miss.
                sensitive = gradient[real].norm(dim=1).argsort(descending=True)[:_SENSITIVE_ROWS]
                kept = torch.cat([drawn, sensitive])
                own.rows.append(rows[kept])
                own.gradients.append(gradient[real][kept])
    return seen
