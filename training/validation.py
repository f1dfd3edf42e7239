"""Scoring the model as it trains, and keeping the weights that score best."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from isotrope.corpus import Corpus, Linking, Split
from isotrope.evaluation.linking import rank_answers
from isotrope.training.config import TrainConfig
from isotrope.training.measuring import Measuring

_FEWEST_QUERIES = 10
_ENOUGH_KEYS = 1000
# Queries and candidates, which take a few seconds on either.
_SAMPLES = {"cpu": (500, 1500), "cuda": (5000, 20_000)}


def set_aside(corpus: Corpus, config: TrainConfig) -> tuple[Split, Linking | None]:
    """What training may not see, and the validation queries, which lie next to the test's."""
    share = config.validation
    if share is None:
        usual = min(config.holdout, 1 - config.holdout) / 2
        share = min(usual, _ENOUGH_KEYS / len(corpus.documents()))
    if share:
        task = corpus.linking(Split(config.holdout + share, after=config.holdout))
        if len(task.queries) >= _FEWEST_QUERIES:
            return Split(config.holdout + share), task
    return Split(config.holdout), None


@dataclass(frozen=True)
class Validated:
    queries: int
    candidates: int
    base_mrr: float
    best_mrr: float
    best_step: int


class Validator:
    def __init__(self, task: Linking, measuring: Measuring) -> None:
        self.task = task.sample(*_SAMPLES[measuring.encoder.device.type])
        self._measuring = measuring
        self._network = measuring.encoder.network
        self._scores: dict[int, float] = {}  # by step. The base's is step 0
        self._best_step = 0
        self._best_weights: dict[str, Tensor] = {}

    def check(self, step: int) -> NDArray[np.float64]:
        """Score the model as it is now. Returns each query's reciprocal rank."""
        measuring, task = self._measuring, self.task
        vectors = measuring.queries(task.queries), measuring.documents(task.candidates)
        reciprocals = measuring.ranks.agree(1 / rank_answers(*vectors, task.answers))
        self._scores[step] = float(reciprocals.mean())
        if step and (not self._best_step or self._scores[step] >= self._scores[self._best_step]):
            weights = self._network.state_dict().items()
            self._best_step = step
            self._best_weights = {name: weight.to("cpu", copy=True) for name, weight in weights}
        return reciprocals

    def restore_best(self) -> Validated:
        self._network.load_state_dict(self._best_weights)
        sizes = len(self.task.queries), len(self.task.candidates)
        return Validated(*sizes, self._scores[0], self._scores[self._best_step], self._best_step)

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self._scores, "step": self._best_step, "weights": self._best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scores, self._best_step = state["scores"], state["step"]
        self._best_weights = state["weights"]
