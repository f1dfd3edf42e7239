"""Laying texts end to end in rows of one width, so that almost no slot is padding."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import tee

import numpy as np
from numpy.typing import NDArray

from isotrope.encoder.tokens import Tokens

FILLER = -1  # the segment of a slot that holds no token

# CPU kernels are compiled for each shape, so widths are few. These fill well with entity texts.
_SHARED_WIDTHS = (64, 96, 128)
_WIDTH_STEP = 16
# Attention is over the whole row: at this width it costs as much as the rest of a small model.
_WIDTH_THAT_DOUBLES_COST = 1000
_TEXTS_SORTED_TOGETHER = 8192


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass: N texts in R rows of W slots."""

    token_ids: NDArray[np.int64]  # [R, W]
    segments: NDArray[np.int64]  # [R, W]: which of the N texts a slot belongs to, or FILLER
    starts: NDArray[np.int64]  # [N]: each text's first slot, counted through all the rows
    skips: NDArray[np.int64]  # [N]: each text's leading tokens that are not pooled
    order: list[int]  # [N]: each text's place in the caller's list

    @classmethod
    def from_single_row(cls, tokens: Tokens) -> "Pack":
        """Lay out all of `tokens` in order, in one row with no padding."""
        indices = np.arange(len(tokens.lengths))
        return cls(
            tokens.token_ids.astype(np.int64)[None],
            indices.repeat(tokens.lengths)[None],
            tokens.offsets[:-1],
            tokens.skips.astype(np.int64),
            indices.tolist(),
        )

    @property
    def inputs(self) -> tuple[NDArray[np.int64], ...]:
        return self.token_ids, self.segments, self.starts, self.skips


Forward = Callable[[Pack], NDArray[np.float32]]  # to a vector for each text of the pack


@dataclass(frozen=True)
class Packer:
    max_length: int  # no text is longer, and no row is wider
    token_budget: int  # slots in a pass, unless one row alone is wider
    shares_rows: bool = True  # False gives length-sorted padded batches
    width: int | None = None  # of every row. None: the cheapest for each pass
    # For a runtime to which a change of shape costs as much as dozens of tokens, and each new
    # shape megabytes of kernels.
    few_shapes: bool = False

    def __call__(self, tokens: Tokens) -> Iterator[Pack]:
        """Every text once, longest first. Here each window of a long text is a text."""
        texts = tokens.ids
        for first in range(0, len(texts), _TEXTS_SORTED_TOGETHER):
            window = range(first, min(first + _TEXTS_SORTED_TOGETHER, len(texts)))
            waiting = sorted(window, key=lambda place: len(texts[place]))
            lengths = [len(texts[place]) for place in waiting]
            if lengths[0] == 0 or lengths[-1] > self.max_length:
                raise ValueError(f"a text must have 1 to {self.max_length} tokens")
            while waiting:
                width, rows = self._plan(lengths)
                for row in rows:
                    for pick in row:
                        lengths.pop(pick)
                yield _lay_out(tokens, [[waiting.pop(pick) for pick in row] for row in rows], width)

    def map(
        self,
        forward: Forward,
        tokens: Tokens,
        dimension: int,
        spread: Callable[..., Iterable[NDArray[np.float32]]] = map,  # or a thread pool's
    ) -> NDArray[np.float32]:
        """Run `forward` on each pack, and return a vector for each window, in the order given."""
        vectors = np.empty((len(tokens.ids), dimension), dtype=np.float32)
        packs, again = tee(self(tokens))
        for pack, found in zip(again, spread(forward, packs), strict=True):
            vectors[pack.order] = found
        return vectors

    def _plan(self, lengths: list[int]) -> tuple[int, list[list[int]]]:
        """The width that costs least for each real token, and the texts for its rows."""
        widths = {self._round_up(lengths[-1])}
        if self.shares_rows:
            widths.update(width for width in _SHARED_WIDTHS if width >= lengths[-1])
            if len(lengths) <= _SHARED_WIDTHS[-1] and sum(lengths) <= _SHARED_WIDTHS[-1]:
                widths = {self._round_up(sum(lengths))}
        if self.width is not None:
            widths = {self.width}
        plans = []
        for width in sorted({min(width, self.max_length) for width in widths}):
            rows, tokens = self._fill(lengths.copy(), width)
            cost = len(rows) * width * (1 + width / _WIDTH_THAT_DOUBLES_COST) / tokens
            plans.append((cost, width, rows))
        return min(plans)[1:]

    def _round_up(self, length: int) -> int:
        step = _WIDTH_STEP if length > 2 * _WIDTH_STEP else _WIDTH_STEP // 4
        if self.few_shapes and self.shares_rows and length <= _SHARED_WIDTHS[-1]:
            step = 2 * _WIDTH_STEP
        return -(-length // step) * step

    def _fill(self, lengths: list[int], width: int) -> tuple[list[list[int]], int]:
        """Fill each row with the longest texts that fit. Picks index `lengths` as it shrinks."""
        rows: list[list[int]] = []
        tokens = 0
        while lengths and len(rows) < max(1, self.token_budget // width):
            row: list[int] = []
            free = width
            while (pick := bisect_right(lengths, free) - 1) >= 0 and (self.shares_rows or not row):
                free -= lengths.pop(pick)
                row.append(pick)
            rows.append(row)
            tokens += width - free
        return rows, tokens


def ragged_inputs(tokens: Tokens) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """One request to a native backend: token ids [N, L], lengths [N, 1] and skips [N, 1].

    A request must be a rectangle, so short rows end in FILLER, which the graph drops.
    """
    lengths = tokens.lengths[:, None]
    token_ids = np.full((len(lengths), lengths.max()), FILLER, dtype=np.int32)
    token_ids[np.arange(token_ids.shape[1]) < lengths] = tokens.token_ids
    return token_ids, lengths, tokens.skips[:, None]


def _lay_out(tokens: Tokens, rows: list[list[int]], width: int) -> Pack:
    texts, order = tokens.ids, [place for row in rows for place in row]
    token_ids: list[int] = []
    segments: list[int] = []
    starts: list[int] = []
    for row in rows:
        for place in row:
            segments += [len(starts)] * len(texts[place])
            starts.append(len(token_ids))
            token_ids += texts[place]
        free = -len(token_ids) % width
        token_ids += [0] * free
        segments += [FILLER] * free
    return Pack(
        np.array(token_ids, dtype=np.int64).reshape(-1, width),
        np.array(segments, dtype=np.int64).reshape(-1, width),
        np.array(starts, dtype=np.int64),
        tokens.skips[order].astype(np.int64),
        order,
    )
