"""Exact search that sees the candidates a block at a time, so they need not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from isotrope.evaluation.geometry import Vectors

Places = NDArray[np.int64]
Cosines = NDArray[np.float32]
Fetch = Callable[[Places], Vectors]  # the vectors of these candidates

NOBODY = -1  # fills a list that has too few candidates
_QUERIES_AT_ONCE, _CANDIDATES_AT_ONCE = 512, 16_384
_TIE = 1e-6  # equal vectors give cosines this far apart, by the order of the sums


@dataclass(frozen=True)
class Ranking:
    """Ties count against the answer throughout, or a model collapsed to a point would win."""

    candidates: int
    ranks: Places  # [Q], of each query's best answer, from 1
    answer_counts: Places  # [Q]
    answers: Places  # [A]: query by query, nearest first
    answer_cosines: Cosines  # [A]
    rivals: Places  # [Q, depth]: the nearest wrong candidates, nearest first
    rival_cosines: Cosines  # [Q, depth]
    mean_cosines: Cosines  # [Q], to all candidates

    @property
    def best(self) -> Places:
        """[Q]: where each query's best answer is in `answers`."""
        return np.subtract(self.answer_counts.cumsum(), self.answer_counts)

    def hits(self) -> tuple[Places, Cosines, NDArray[np.bool_]]:
        """Each [Q, depth]: what a search returns, the cosines, and which of them are answers."""
        depth = self.rivals.shape[1]
        present = np.arange(depth) < self.answer_counts[:, None]
        own = np.where(present, self.best[:, None] + np.arange(depth), 0)
        found = np.hstack([self.rivals, np.where(present, self.answers[own], NOBODY)])
        cosines = np.hstack(
            [self.rival_cosines + _TIE, np.where(present, self.answer_cosines[own], -np.inf)]
        )
        order = np.argsort(-cosines, axis=1, kind="stable")[:, :depth]
        found, cosines = (np.take_along_axis(each, order, axis=1) for each in (found, cosines))
        return found, cosines, (order >= depth) & (found != NOBODY)


def rank(
    queries: Vectors,
    fetch: Fetch,
    candidates: int,
    answers: Sequence[Sequence[int]],
    *,
    depth: int = 0,
    themselves: Sequence[int] = (),
) -> Ranking:
    """`themselves` says which candidate each query is, where the queries are candidates."""
    counts = np.fromiter(map(len, answers), np.int64)
    askers = np.repeat(np.arange(len(queries)), counts)
    right = np.fromiter(chain.from_iterable(answers), np.int64)
    cosines = np.empty(len(right), dtype=np.float32)
    by_candidate = right.argsort()
    for part in (by_candidate[block] for block in _blocks(len(right), _CANDIDATES_AT_ONCE)):
        cosines[part] = np.einsum("ij,ij->i", queries[askers[part]], fetch(right[part]))
    order = np.lexsort((-cosines, askers))
    right, cosines = right[order], cosines[order]
    bar = cosines[counts.cumsum() - counts, None] - _TIE
    masked_rows = np.concatenate([askers, np.arange(len(themselves))])
    masked_columns = np.concatenate([right, np.asarray(themselves, dtype=np.int64)])

    ranks, total = np.ones(len(queries), dtype=np.int64), np.zeros(queries.shape[1])
    rivals = np.full((len(queries), depth), NOBODY)
    rival_cosines = np.full((len(queries), depth), -np.inf, dtype=np.float32)
    for block in _blocks(candidates, _CANDIDATES_AT_ONCE):
        vectors = fetch(np.arange(block.start, block.stop))
        total += vectors.sum(axis=0, dtype=np.float64)
        inside = (block.start <= masked_columns) & (masked_columns < block.stop)
        rows, columns = masked_rows[inside], masked_columns[inside] - block.start
        for asked in _blocks(len(queries), _QUERIES_AT_ONCE):
            scores = queries[asked] @ vectors.T
            own = (asked.start <= rows) & (rows < asked.stop)
            scores[rows[own] - asked.start, columns[own]] = -np.inf
            ranks[asked] += np.count_nonzero(scores >= bar[asked], axis=1)
            if depth:
                _keep_nearest(rivals[asked], rival_cosines[asked], scores, block.start)
    mean_cosines = queries @ (total / candidates).astype(np.float32)
    return Ranking(candidates, ranks, counts, right, cosines, rivals, rival_cosines, mean_cosines)


def _keep_nearest(rivals: Places, cosines: Cosines, scores: Cosines, first: int) -> None:
    """In place. After the first block, few scores beat the last rival, so only those are sorted."""
    for row, own in enumerate(scores):
        (better,) = (own > cosines[row, -1]).nonzero()
        if len(better) > len(rivals[row]):
            better = better[own[better].argpartition(-len(rivals[row]))[-len(rivals[row]) :]]
        joined = np.concatenate([cosines[row], own[better]])
        order = np.argsort(-joined, kind="stable")[: len(rivals[row])]
        rivals[row] = np.concatenate([rivals[row], better + first])[order]
        cosines[row] = joined[order]


def _blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, count)) for first in range(0, count, size))
