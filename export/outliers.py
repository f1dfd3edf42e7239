"""Taking the few neurons with huge outputs out of each feed-forward, so that the rest fit int8.

On separators and punctuation they fire hundreds of times as strongly as the others. In one matrix
with them, they leave the others a level or two of the 256.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from isotrope.encoder.model import Encoder

_NEURONS_APART = 16  # one vector register's worth
_OUTLYING = 8  # times the strongest that would stay. Below that, the split costs more than it gives
# The widening layer, the activation and the narrowing layer, in BERT's family and in DistilBERT.
_SPELLINGS = (
    ("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense"),
    ("lin1", "activation", "lin2"),
)


class _SplitFeedForward(nn.Module):
    """The neurons `apart` are bare weights, which calibration leaves in float."""

    def __init__(
        self,
        widen: nn.Linear,
        activation: Callable[[Tensor], Tensor],
        narrow: nn.Linear,
        apart: Tensor,
    ) -> None:
        super().__init__()
        rest = torch.ones(widen.out_features, dtype=torch.bool).index_fill(0, apart, False)
        self.activation = activation
        self.widen = _linear(widen.weight[rest], widen.bias[rest])
        self.narrow = _linear(narrow.weight[:, rest], narrow.bias)
        self.into, self.bias = nn.Parameter(widen.weight[apart]), nn.Parameter(widen.bias[apart])
        self.out_of = nn.Parameter(narrow.weight[:, apart])

    def forward(self, states: Tensor) -> Tensor:
        outliers = self.activation(functional.linear(states, self.into, self.bias))
        rest: Tensor = self.narrow(self.activation(self.widen(states)))
        return rest + functional.linear(outliers, self.out_of)


@torch.no_grad()
def with_outliers_apart(encoder: Encoder, texts: Sequence[str]) -> Encoder:
    """A copy that gives the same vectors, and shares the weights that it does not split."""
    shared: dict[int, object] = {id(weight): weight for weight in encoder.network.parameters()}
    split = replace(encoder, network=copy.deepcopy(encoder.network, shared))
    found = list(_feed_forwards(split.network))
    peaks: dict[nn.Module, list[Tensor]] = {layer.get_submodule(n[2]): [] for layer, n in found}
    with ExitStack() as hooks:
        for module in peaks:
            hooks.enter_context(
                module.register_forward_pre_hook(
                    lambda own, given: peaks[own].append(given[0].flatten(0, -2).abs().amax(dim=0))
                )
            )
        before = split.embed(texts)
    for layer, names in found:
        widen, activation, narrow = attrgetter(*names)(layer)
        reach = torch.stack(peaks[narrow]).amax(dim=0) * narrow.weight.abs().amax(dim=0)
        strongest = reach.topk(_NEURONS_APART + 1)
        if strongest.values[0] > _OUTLYING * strongest.values[-1]:
            whole = _SplitFeedForward(widen, activation, narrow, strongest.indices[:-1])
            for name, part in zip(names, (nn.Identity(), nn.Identity(), whole), strict=True):
                owner, _, attribute = name.rpartition(".")
                setattr(layer.get_submodule(owner), attribute, part)
    # Another architecture may use these names for other things.
    same = np.allclose(split.embed(texts[:32]), before[:32], rtol=0, atol=1e-4)
    return split if same else encoder


def _feed_forwards(network: nn.Module) -> Iterator[tuple[nn.Module, tuple[str, str, str]]]:
    for layer in network.modules():
        for names in _SPELLINGS:
            try:
                widen, _, narrow = attrgetter(*names)(layer)
            except AttributeError:
                continue
            plain = all(type(m) is nn.Linear and m.bias is not None for m in (widen, narrow))
            if plain and widen.out_features == narrow.in_features > _NEURONS_APART:
                yield layer, names


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), nn.Parameter(bias)
    return linear
