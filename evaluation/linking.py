"""How well queries find their answers among all candidates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from isotrope.evaluation.geometry import Vectors, alignment
from isotrope.evaluation.ranking import Places, Ranking, rank

PerQuery = dict[str, NDArray[np.float64]]  # a metric is the mean of its row


@dataclass(frozen=True)
class LinkingScores:
    queries: int
    candidates: int
    acc_at_1: float
    acc_at_10: float
    mrr: float
    alignment: float
    margin: float  # cosine to the answer, less the cosine to a random candidate

    @classmethod
    def of(cls, ranking: Ranking) -> "LinkingScores":
        random_cosines = np.repeat(ranking.mean_cosines, ranking.answer_counts)
        return cls(
            queries=len(ranking.ranks),
            candidates=ranking.candidates,
            **{name: float(each.mean()) for name, each in accuracies(ranking.ranks).items()},
            alignment=alignment(ranking.answer_cosines),
            margin=float((ranking.answer_cosines - random_cosines).mean(dtype=np.float64)),
        )


def accuracies(ranks: Places) -> PerQuery:
    return {"acc_at_1": (ranks == 1) * 1.0, "acc_at_10": (ranks <= 10) * 1.0, "mrr": 1 / ranks}


def hard_margins(ranking: Ranking) -> NDArray[np.float32]:
    """The best answer's cosine less the best wrong one's, which is −1 where none is wrong."""
    margins: NDArray[np.float32] = ranking.answer_cosines[ranking.best]
    return margins - ranking.rival_cosines[:, 0].clip(min=-1)  # type: ignore[no-any-return]


def retrieval(ranking: Ranking) -> PerQuery:
    """Every answer counts, and equally. The ranking is at least 100 deep."""
    *_, right = ranking.hits()
    discounts = 1 / np.log2(np.arange(10) + 2)
    ideal = discounts.cumsum()[np.minimum(ranking.answer_counts, 10) - 1]
    recalls = {f"recall_at_{k}": recall(ranking, k) for k in (10, 100)}
    return {"ndcg_at_10": right[:, :10] @ discounts / ideal, **recalls}


def recall(ranking: Ranking, k: int) -> NDArray[np.float64]:
    *_, right = ranking.hits()
    return right[:, :k].sum(axis=1) / ranking.answer_counts  # type: ignore[no-any-return]


def rank_answers(queries: Vectors, candidates: Vectors, answers: Sequence[Sequence[int]]) -> Places:
    return rank(queries, candidates.__getitem__, len(candidates), answers).ranks


def score_linking(
    queries: Vectors, candidates: Vectors, answers: Sequence[Sequence[int]]
) -> LinkingScores:
    return LinkingScores.of(rank(queries, candidates.__getitem__, len(candidates), answers))
