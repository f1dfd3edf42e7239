"""The network behind the ragged inputs that Triton's native backends give a graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from isotrope.encoder.network import Network, Proof, attention_named
from isotrope.encoder.packing import FILLER, ragged_inputs

_ATTENTION = "isotrope_flat"


def _flat_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *,
    to_grid: Tensor,
    to_flat: Tensor,
    scaling: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """[1, heads, T, d] tokens attend within their texts, in a padded [B, heads, L, d] grid."""

    def in_grid(part: Tensor) -> Tensor:
        rows = part.transpose(1, 2).flatten(0, 1).index_select(0, to_grid.flatten())
        return rows.view(to_grid.shape[0], to_grid.shape[1], *rows.shape[1:]).transpose(1, 2)

    query, key, value = in_grid(query), in_grid(key), in_grid(value)
    if (groups := getattr(module, "num_key_value_groups", 1)) > 1:
        key, value = (part.repeat_interleave(groups, dim=1) for part in (key, value))
    mixed = functional.scaled_dot_product_attention(
        query, key, value, attention_mask, scale=scaling
    )
    return mixed.transpose(1, 2).flatten(0, 1).index_select(0, to_flat)[None], None


AttentionInterface.register(_ATTENTION, _flat_attention)


class RaggedNetwork(nn.Module):
    def __init__(self, network: Network, flat: bool) -> None:
        """With `flat`, everything but attention sees real tokens only; without, padded rows."""
        super().__init__()
        self.network = network
        self.flat = flat

    def forward(self, token_ids: Tensor, lengths: Tensor, skips: Tensor) -> Tensor:
        """[any], [B, 1] and [B, 1], from `ragged_inputs` and joined by Triton, to [B, D]."""
        network = self.network
        tokens = token_ids[token_ids != FILLER].long()  # [T]
        lengths, skips = lengths[:, 0].long(), skips[:, 0].long()
        starts = lengths.cumsum(dim=0) - lengths
        steps = _count_to(lengths.max())  # [L]
        texts = torch.arange(lengths.shape[0], device=lengths.device)
        real = steps < lengths[:, None]  # [B, L]
        to_grid = torch.where(real, starts[:, None] + steps, 0)
        segments = torch.where(real, texts[:, None], FILLER)
        if not self.flat:
            return network.forward(tokens[to_grid], segments, texts * steps.shape[0], skips)
        to_flat = real.flatten().nonzero()[:, 0]  # [T]
        counted = network.counted(tokens[to_grid], real)
        positions = network.positions(counted.long().cumsum(dim=1) - 1, counted)
        tokens = tokens[to_grid].flatten()[to_flat]
        layers = network.layers(
            input_ids=tokens[None],
            attention_mask=network.masks(real[:, None, :], steps),
            position_ids=positions.flatten()[to_flat][None],
            to_grid=to_grid,
            to_flat=to_flat,
        )
        return network.pool(layers, tokens, segments.flatten()[to_flat], starts, skips, steps)

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Run or trace it within this block."""
        transformer = self.network.transformer
        name = _ATTENTION if self.flat else transformer.config._attn_implementation
        with attention_named(transformer, name):
            yield


def _count_to(longest: Tensor) -> Tensor:
    """A range whose length stays a value of the graph, under either tracer."""
    end: Any = longest.clamp(min=2)  # or torch.export cannot tell whether the axis broadcasts
    if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        end = end.item()
        torch._check(end >= 2)
    return torch.arange(end, device=longest.device)


def runs_flat(network: Network, max_length: int) -> bool:
    proof = Proof(network.transformer, max_length)
    ragged = RaggedNetwork(proof.network(network.masking), flat=True)

    def embed() -> NDArray[np.float32]:
        token_ids, lengths, skips = ragged_inputs(proof.tokens)
        with ragged.ready():
            found: Tensor = ragged(*map(torch.from_numpy, (token_ids.ravel(), lengths, skips)))
        return found.numpy()

    return network.packs and proof.holds(embed)
