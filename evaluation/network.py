"""The measures that need a graph's edges: paths, neighbours, and search fused with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from isotrope.corpus import Graph
from isotrope.evaluation.ranking import NOBODY, Places, Ranking

_WALKS_FROM_EACH = 4
_FUSED_HITS = 50
_NEIGHBOUR_WEIGHT = 0.25  # the best of 0.1 to 2, on a validation split of WordNet
_WIDEST_EXPANDED = 100  # a hub's neighbours would each get next to nothing, at a great cost


@dataclass(frozen=True)
class Edges:
    """Undirected, between distinct entity texts, numbered as `Graph.linking` numbers them."""

    texts: list[str]
    numbers: dict[str, int]  # by entity id
    adjacency: sparse.csr_array

    @classmethod
    def of(cls, graph: Graph) -> "Edges":
        texts: dict[str, int] = {}
        numbers = {e.id: texts.setdefault(e.text, len(texts)) for e in graph.entities}
        sources = np.fromiter((numbers[each.source] for each in graph.relations), np.int32)
        targets = np.fromiter((numbers[each.target] for each in graph.relations), np.int32)
        kept = sources != targets
        links = (np.ones(kept.sum(), dtype=bool), (sources[kept], targets[kept]))
        one_way = sparse.csr_array(links, shape=(len(texts), len(texts)))
        return cls(list(texts), numbers, one_way + one_way.T)

    @property
    def degrees(self) -> Places:
        return np.diff(self.adjacency.indptr)

    def neighbours(self, number: int) -> list[int]:
        return _row(self.adjacency, number).tolist()  # type: ignore[no-any-return]

    def paths(self, among: Sequence[int], hops: int) -> Places:
        """[P, hops + 1] places in `among`: a few walks from each, which repeat no entity.

        Walks weigh the entities about equally. Of all paths, nearly every one crosses a hub.
        """
        inner, chance = self.adjacency[among][:, among], Random(0)
        found: dict[tuple[int, ...], None] = {}
        for start in list(range(len(among))) * _WALKS_FROM_EACH:
            path = [start]
            while len(path) <= hops:
                near = _row(inner, path[-1])
                drawn = near[chance.sample(range(len(near)), min(len(near), len(path)))].tolist()
                if not (fresh := [place for place in drawn if place not in path]):
                    break
                path.append(fresh[0])
            else:
                found[min(tuple(path), tuple(reversed(path)))] = None
        return np.array(list(found), dtype=np.int64).reshape(-1, hops + 1)


def fused_hits(ranking: Ranking, edges: Edges, k: int = 10) -> NDArray[np.bool_]:
    """Whether an answer is in the top `k`, once each hit has passed weight to its neighbours.

    A hit weighs exp(cosine / σ), with σ over the query's hits, so a cone's width does not matter.
    """
    found, cosines, _ = (each[:, :_FUSED_HITS] for each in ranking.hits())
    degrees = edges.degrees
    within = np.zeros(len(found), dtype=bool)
    for query, answers in enumerate(np.split(ranking.answers, ranking.best[1:])):
        real = found[query] != NOBODY
        hits, own = found[query, real], cosines[query, real]
        weights = np.exp((own - own[0]) / max(own.std(), 1e-6))
        scores = dict(zip(hits.tolist(), weights.tolist(), strict=True))
        for hit, weight in list(scores.items()):
            if hit < len(degrees) and degrees[hit] <= _WIDEST_EXPANDED:
                near = _row(edges.adjacency, hit)
                shares = _NEIGHBOUR_WEIGHT * weight / np.sqrt(degrees[near] * len(near))
                for neighbour, share in zip(near.tolist(), shares.tolist(), strict=True):
                    scores[neighbour] = scores.get(neighbour, 0) + share
        best = max(scores.pop(answer, 0) for answer in answers.tolist())
        within[query] = best > 0 and sum(score >= best for score in scores.values()) < k
    return within


def _row(matrix: sparse.csr_array, row: int) -> Places:
    return matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]]  # type: ignore[no-any-return]
