"""The examples of each step, in an order that a resumed run repeats."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from isotrope.corpus import Examples
from isotrope.training.relatedness import Keys, Relatedness

Rows = NDArray[np.int64]
NONE = -1  # fills a row of `Batches.mined` or `Batches.neighbours` that has too few

_ROWS_OF_A_POSITIVE_TOGETHER = 4  # or a hub would fill a batch, and leave it no negatives


@dataclass(frozen=True)
class Batch:
    rows: Rows  # [B], of the examples
    anchors: list[str]  # [B]
    candidates: list[str]  # [C]: the B positives in the anchors' order, then explicit negatives
    anchor_keys: Keys  # [B]
    candidate_keys: Keys  # [C]
    excluded: NDArray[np.bool_]  # [B, C]: never a negative of this anchor
    types: Rows  # [B]: a number for the type of each positive's entity, or NONE


class Batches:
    """Every batch is full, because a short one has few negatives and a noisy gradient.

    The examples left over from one epoch differ from those left over from the next.
    """

    _STATE = ("mined", "neighbours", "allowed", "_order")

    def __init__(
        self,
        examples: Examples,
        size: int,
        seed: int,
        negatives: str = "both",
        grouping: int = 0,
    ) -> None:
        self.examples = examples
        self.size = size
        self.relatedness = Relatedness(examples.groups)
        numbers: dict[str, int] = {}
        self.positives = np.array([numbers.setdefault(t, len(numbers)) for t in examples.positives])
        self.pool = list(numbers)  # distinct positives, which `positives` and the next two index
        self.mined: Rows = np.empty((len(examples), 0), dtype=np.int64)
        self.neighbours: Rows = np.empty((len(self.pool), 0), dtype=np.int64)
        self.allowed: Rows = np.arange(len(examples))
        self._seed = seed
        self._negatives = negatives
        self._grouping = grouping
        self._order: Rows = self.allowed[:0]
        self._first_step = 0  # the one that `_order` starts at

    @property
    def steps_an_epoch(self) -> int:
        return len(self.examples) // self.size

    def at(self, step: int) -> Batch:
        """Steps are asked for in order, and any of them may be asked for again at once."""
        if len(self._left_at(step)) < self.size:
            self.reorder(step, self.allowed)
        return self._batch(self._left_at(step)[: self.size])

    def reorder(self, step: int, rows: Rows | None = None) -> None:
        """Go on with `rows`, or with the rest of this epoch, in a new order."""
        random = np.random.default_rng([self._seed, step])
        rows = random.permutation(self._left_at(step) if rows is None else rows)
        self._order = self._grouped(rows, random) if self._grouping and len(rows) else rows
        self._first_step = step

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: torch.from_numpy(getattr(self, name).copy()) for name in self._STATE}
        return {**arrays, "first_step": self._first_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._STATE:
            setattr(self, name, state[name].numpy())
        self._first_step = state["first_step"]

    def _left_at(self, step: int) -> Rows:
        return self._order[(step - self._first_step) * self.size :]

    def _grouped(self, rows: Rows, random: np.random.Generator) -> Rows:
        """Rows with the same positive side by side, and next to those with similar ones."""
        rows = rows[np.argsort(self.positives[rows], kind="stable")]
        positives = self.positives[rows]
        turns = np.arange(len(rows)) - np.searchsorted(positives, positives)
        parts = turns // _ROWS_OF_A_POSITIVE_TOGETHER * len(self.pool)
        _, groups = np.unique(parts + self._leaders(random)[positives], return_inverse=True)
        return rows[np.argsort(random.permutation(len(rows))[groups], kind="stable")]

    def _leaders(self, random: np.random.Generator) -> Rows:
        """For each text of the pool, the one that stands for its group."""
        if not self.neighbours.size:
            return np.arange(len(self.pool))
        leaders = np.full(len(self.pool), NONE)
        for text in random.permutation(len(self.pool)):
            if leaders[text] == NONE:
                leaders[text] = text
                near = self.neighbours[text]
                leaders[near[(near != NONE) & (leaders[near] == NONE)][: self._grouping - 1]] = text
        return leaders

    def _batch(self, rows: Rows) -> Batch:
        examples, picked = self.examples, rows.tolist()
        anchors = [examples.anchors[row] for row in picked]
        own = [
            (*examples.negatives[row], *(self.pool[n] for n in mined if n != NONE))
            for row, mined in zip(picked, self.mined[rows].tolist(), strict=True)
            if self._negatives != "batch"
        ]
        negatives = dict.fromkeys(text for texts in own for text in texts)
        candidates = [*(examples.positives[row] for row in picked), *negatives]
        keys = self.relatedness.keys(anchors), self.relatedness.keys(candidates)
        excluded = self.relatedness.between(*keys)
        if self._negatives == "explicit":
            columns = {text: column for column, text in enumerate(negatives, len(anchors))}
            others = np.ones_like(excluded)
            for row, texts in enumerate(own):
                others[row, [columns[text] for text in texts]] = False
            excluded |= others
        named = [examples.types[row] for row in picked]
        types = np.array([named.index(name) if name else NONE for name in named])
        return Batch(rows, anchors, candidates, *keys, excluded, types)
