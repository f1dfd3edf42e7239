"""Texts end to end in one row, in the few fixed shapes that CUDA graphs are captured for."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotrope.encoder.tokens import Tokens

MAX_TEXTS_PER_PASS = 512

_SMALL_SIZES = (16, 32, 64, 128, 256)
_MIN_SIZE_STEP = 512
_MAX_SIZE_STEPS = 32
# Attention launches thread blocks for text_count × max_length tokens, used or not. So a bucket
# holds either many short texts or a few long ones.
_SHORT_LENGTHS = (64, 512)
_MAX_LONG_TEXTS = 16
_MAX_LONG_BUCKET_SIZE = 4096


class Bucket(NamedTuple):
    """The capacity of one forward pass."""

    token_count: int
    text_count: int
    max_length: int

    @property
    def input_size(self) -> int:
        return 2 * self.token_count + 3 * self.text_count + 1

    def split_inputs(self, inputs: Any) -> tuple[Any, Any, Any, Any]:
        """Return four views of `inputs`, one array or tensor, so that one copy transfers them all.

        They are the token ids [T]; the positions [T]; the offset of each text and the end of the
        last [N + 1]; and the start and end of the pooled span of each text [2N].
        """
        offsets_start = 2 * self.token_count
        spans_start = offsets_start + self.text_count + 1
        return (
            inputs[: self.token_count],
            inputs[self.token_count : offsets_start],
            inputs[offsets_start:spans_start],
            inputs[spans_start:],
        )


class FlatPack(NamedTuple):
    bucket: Bucket
    text_count: int
    inputs: NDArray[np.int32]


def list_buckets(max_length: int, token_budget: int) -> list[Bucket]:
    """Return at most 82 buckets, smallest first. None exceeds `token_budget`."""
    step = max(_MIN_SIZE_STEP, -(-token_budget // _MAX_SIZE_STEPS))
    sizes = {size for size in _SMALL_SIZES if size < token_budget}
    sizes |= {*range(step, token_budget, step), token_budget}
    buckets = set()
    for size in sizes:
        for length in _SHORT_LENGTHS:
            text_count = min(size // 2, MAX_TEXTS_PER_PASS)
            buckets.add(Bucket(size, text_count, min(size, length, max_length)))
        if min(size, max_length) > _SHORT_LENGTHS[-1] and size <= _MAX_LONG_BUCKET_SIZE:
            buckets.add(Bucket(size, _MAX_LONG_TEXTS, min(size, max_length)))
    return sorted(buckets)


class FlatPacker:
    def __init__(self, max_length: int, token_budget: int, padding_id: int | None) -> None:
        """RoBERTa's family counts positions from after `padding_id`, and skips that token."""
        self.buckets = list_buckets(max_length, token_budget)
        self._token_budget = token_budget
        self._padding_id = padding_id

    def __call__(self, tokens: Tokens) -> Iterator[FlatPack]:
        """Yield each window of `tokens` once, in order. One over the budget has its own pass."""
        offsets = tokens.offsets
        first = 0
        while first < len(tokens.lengths):
            end = int(offsets.searchsorted(offsets[first] + self._token_budget, "right")) - 1
            end = min(max(end, first + 1), first + MAX_TEXTS_PER_PASS)
            token_count = int(offsets[end] - offsets[first])
            required = Bucket(token_count, end - first, int(tokens.lengths[first:end].max()))
            yield self.pack(self._select_bucket(required), tokens, first, end)
            first = end

    def _select_bucket(self, required: Bucket) -> Bucket:
        """Return the smallest listed bucket that holds `required`, or else an exact one."""
        for bucket in self.buckets[bisect_left(self.buckets, (required.token_count,)) :]:
            if (
                bucket.text_count >= required.text_count
                and bucket.max_length >= required.max_length
            ):
                return bucket
        # With max_length=1, flash attention assumes that every text has exactly one token.
        return required._replace(max_length=max(2, required.max_length))

    def pack(self, bucket: Bucket, tokens: Tokens, first: int, end: int) -> FlatPack:
        """Lay out the windows of `tokens` from `first` up to `end` in `bucket`."""
        inputs = np.zeros(bucket.input_size, dtype=np.int32)
        token_ids, positions, offsets, pooled_spans = bucket.split_inputs(inputs)
        lengths = tokens.lengths[first:end]
        ends = lengths.cumsum()
        starts = ends - lengths
        token_count = int(ends[-1])
        text_count = end - first
        token_ids[:token_count] = tokens.token_ids[tokens.offsets[first] : tokens.offsets[end]]
        if self._padding_id is None:
            positions[:token_count] = np.arange(token_count) - starts.repeat(lengths)
        else:
            counted = token_ids[:token_count] != self._padding_id
            running_count = counted.cumsum()
            running_count -= (running_count - counted)[starts].repeat(lengths)
            positions[:token_count] = running_count * counted + self._padding_id
        offsets[:text_count] = starts
        offsets[text_count:] = token_count
        pooled_spans[: 2 * text_count : 2] = starts + tokens.skips[first:end]
        pooled_spans[1 : 2 * text_count : 2] = ends
        # A span is reduced serially, so the padding is divided among the unused ones.
        unused_count = 2 * (bucket.text_count - text_count)
        padding_steps = np.arange(unused_count) * (bucket.token_count - token_count)
        pooled_spans[2 * text_count :] = token_count + padding_steps // max(unused_count, 1)
        return FlatPack(bucket, text_count, inputs)
