"""A `FlatPack` as tensors on the device, and pooling over it. No operation waits for the GPU."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from isotrope.encoder.flat import Bucket
from isotrope.encoder.packing import FILLER


class FlatBatch:
    def __init__(self, bucket: Bucket, inputs: Tensor) -> None:
        """`inputs` are those of a `FlatPack` in `bucket`: T tokens of N texts, with padding."""
        self.max_length = bucket.max_length
        self.token_ids: Tensor
        self.positions: Tensor
        self.offsets: Tensor
        self._spans: Tensor
        self.token_ids, self.positions, self.offsets, self._spans = bucket.split_inputs(inputs)
        self._indices = torch.arange(bucket.token_count, dtype=inputs.dtype, device=inputs.device)

    @cached_property
    def segments(self) -> Tensor:
        """[T]: the index of each token's text, or FILLER for padding."""
        text_indices = torch.searchsorted(self.offsets, self._indices, right=True) - 1
        return text_indices.masked_fill(self._indices >= self.offsets[-1:], FILLER)

    @cached_property
    def lengths(self) -> Tensor:
        """[N]: 0 for an unused text."""
        return self.offsets.diff().long()

    @cached_property
    def starts(self) -> Tensor:
        """[N]: the index of each text's first token; 0 for an unused text."""
        return self.offsets.narrow(0, 0, len(self.lengths)) * (self.lengths > 0).long()

    @cached_property
    def skips(self) -> Tensor:
        """[N]: leading tokens that are not pooled; 0 for an unused text."""
        return (self._spans[::2] - self.starts) * (self.lengths > 0)

    def pool(self, states: Tensor, mode: str) -> Tensor:
        """Reduce fp32 `states` [T, H] to [N, H] by the pooling `mode`. Unused rows are undefined.

        Unlike `Head`, it never multiplies across texts, so a NaN stays within its own text.
        """
        if mode == "cls":
            return states.index_select(0, self.starts + self.skips)
        if mode == "lasttoken":
            return states.index_select(0, (self.starts + self.lengths - 1).clamp(min=0))
        if mode == "max":
            return self._reduce_spans(states, "max")
        counts = self._spans.view(-1, 2).diff()  # [N, 1]
        if mode == "weightedmean":
            text_starts = self.starts.index_select(0, self.segments.clamp(min=0))
            weights = (self._indices - text_starts + 1).float()
            weight_sums = counts * (self.skips + 1 + self.lengths).unsqueeze(1) / 2
            return self._reduce_spans(states, "sum", weights) / weight_sums
        return self._reduce_spans(states, "sum") / (counts if mode == "mean" else counts.sqrt())

    def _reduce_spans(self, states: Tensor, mode: str, weights: Tensor | None = None) -> Tensor:
        # Bags must start at 0 and be contiguous, so every other one lies between two spans.
        bag_offsets = functional.pad(self._spans, (1, 0))
        return functional.embedding_bag(
            self._indices, states, bag_offsets, mode=mode, per_sample_weights=weights
        )[1::2]
