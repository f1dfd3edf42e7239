"""Signs that a run is going badly, each said once, with its remedy."""

import logging
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrope.training.batches import Batch
from isotrope.training.defaults import Resolved

log = logging.getLogger(__name__)

_WINDOW = 10  # steps. One batch's loss is too noisy to judge by
_COLLAPSED_COSINE = 0.9
_SWING = 0.3
_SMALLEST_SWING = 0.1  # a loss near zero swings by a large share for no reason
_LEAST_FALL = 0.1
_LARGE_BATCH = 512
_LEAST_SHARE_ON_RARE_TERMS = 0.7
_FEWEST_QUERIES = 90


class Health:
    def __init__(self, config: Resolved) -> None:
        self._config = config
        self._losses: list[float] = []
        self._has_negatives = False
        self.findings: dict[str, str] = {}

    def watch(self, loss: float, lowest_cosine: float, batch: Batch) -> None:
        """`lowest_cosine` is between any anchor and any candidate of the step."""
        self._losses.append(loss)
        self._has_negatives |= not batch.excluded.all()
        if len(self._losses) >= 2 * _WINDOW and lowest_cosine > _COLLAPSED_COSINE:
            self._find(
                "collapse",
                f"Every cosine in a batch is still above {_COLLAPSED_COSINE}; "
                "set orthogonal_weight or mlm_weight",
            )
        if len(self._losses) >= 2 * _WINDOW:
            before = fmean(self._losses[-2 * _WINDOW : -_WINDOW])
            rise = fmean(self._losses[-_WINDOW:]) - before
            if rise > max(_SWING * before, _SMALLEST_SWING):
                follows = self._config.queue_size or self._config.prototypes
                remedy = "raising momentum to 0.999" if follows else "lower learning_rate"
                self._find("swing", f"The loss swings by over {_SWING:.0%}; {remedy}")

    def forget_losses(self) -> None:
        """When the examples get harder, the loss rises for a good reason."""
        self._losses.clear()

    def review_progress(self) -> None:
        if not self._has_negatives:
            raise ValueError(
                "all the examples are known matches of each other, so none is a negative"
            )
        if len(self._losses) < 4 * _WINDOW or self._config.batch_size >= _LARGE_BATCH:
            return
        if fmean(self._losses[-_WINDOW:]) > (1 - _LEAST_FALL) * fmean(self._losses[:_WINDOW]):
            self._find(
                "slow", f"The loss fell by under {_LEAST_FALL:.0%}; try batch_size = {_LARGE_BATCH}"
            )

    def review_rare_terms(self, scores: NDArray[np.float64], rarity: NDArray[np.float64]) -> None:
        if len(scores) < _FEWEST_QUERIES or self._config.inverse_frequency:
            return
        common, _, rare = (part.mean() for part in np.array_split(scores[rarity.argsort()], 3))
        if rare < _LEAST_SHARE_ON_RARE_TERMS * common:
            self._find(
                "rare",
                f"MRR is {rare:.2f} on rare terms and {common:.2f} on common ones; "
                "try inverse_frequency = true",
            )

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self._losses, "findings": self.findings, "any": self._has_negatives}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses, self.findings = state["losses"], state["findings"]
        self._has_negatives = state["any"]

    def _find(self, kind: str, message: str) -> None:
        if kind not in self.findings:
            self.findings[kind] = message
            log.warning(message)
