"""Token states to one unit vector a text, as sentence-transformers' modules do it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, activation: nn.Module) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias)
        self.activation = activation

    def forward(self, vectors: Tensor) -> Tensor:
        projected: Tensor = self.activation(self.linear(vectors))
        return projected


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=-1)


class Head(nn.Module):
    """Always in fp32: sums overflow fp16, and the epsilon of a norm rounds to zero in it."""

    def __init__(
        self, modes: Sequence[str], include_prompt: bool = True, layers: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.modes = tuple(modes)  # their results are laid end to end
        self.include_prompt = include_prompt
        self.layers = nn.Sequential(*layers)

    def dimension(self, width: int) -> int:
        widths = [layer.linear.out_features for layer in self.layers if isinstance(layer, Dense)]
        return widths[-1] if widths else len(self.modes) * width

    def forward(
        self, states: Tensor, segments: Tensor, starts: Tensor, skips: Tensor, steps: Tensor
    ) -> Tensor:
        """S slots' states [S, H] and segments [S], and N texts' starts and skips, to [N, D].

        `steps` counts from 0 up to at least the longest text.
        """
        with torch.autocast(states.device.type, enabled=False):
            states, first = states.float(), starts + skips
            members = segments[starts, None] == segments  # [N, S]
            slots = torch.arange(segments.shape[0], device=segments.device)
            if not self.include_prompt:
                members = members & (slots >= first[:, None])
            weights = members.float()
            counts = weights.sum(dim=1, keepdim=True)  # [N, 1]
            pooled = []
            for mode in self.modes:
                if mode == "cls":
                    pooled.append(states[first])
                elif mode == "lasttoken":
                    pooled.append(states[first + counts[:, 0].long() - 1])
                elif mode == "max":  # steps past a text's end read its last token again
                    own = first[:, None] + torch.minimum(steps[None], counts.long() - 1)
                    pooled.append(states[own].amax(dim=1))
                elif mode == "weightedmean":
                    rising = weights * (slots - starts[:, None] + 1)
                    pooled.append(rising @ states / rising.sum(dim=1, keepdim=True))
                else:
                    pooled.append(weights @ states / (counts if mode == "mean" else counts.sqrt()))
            return self.project(pooled)

    def project(self, pooled: list[Tensor]) -> Tensor:
        """`pooled` holds [N, H] for each mode. Returns unit vectors [N, D]."""
        return functional.normalize(self.layers(torch.cat(pooled, dim=1)), dim=-1)
