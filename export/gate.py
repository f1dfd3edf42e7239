"""Whether vectors in a reduced precision are close enough to fp32 to be served."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from isotrope.contract.probes import Probes
from isotrope.evaluation.likeness import NEIGHBOURS, neighbour_recall

Vectors = NDArray[np.float32]
Embed = Callable[[Sequence[str]], Vectors]

_FEWEST_TEXTS_FOR_RECALL = 3 * NEIGHBOURS
_TASK_SCORE_KEPT = 0.98


@dataclass(frozen=True)
class Floors:
    lowest: float  # cosine to fp32
    mean: float
    recall: float


FLOAT = Floors(lowest=0.999, mean=0.999, recall=0.95)
EIGHT_BITS = Floors(lowest=0.975, mean=0.99, recall=0.8)
FP32 = Floors(lowest=0.99999, mean=0.99999, recall=0.95)
# The checked texts stand for all others, so `auto` reduces precision only with room to spare: among
# thousands of unseen texts, the worst was up to 3.4 times further off than the worst probe.
AUTO = Floors(lowest=0.9998, mean=0.9998, recall=0.95)


@dataclass(frozen=True)
class Fidelity:
    texts: int
    lowest: float
    mean: float  # over the user's texts, if there are any
    recall: float | None  # of each text's nearest neighbours in fp32
    task_score_kept: float | None

    def shortfall(self, floors: Floors) -> str | None:
        if self.lowest == -1:
            return "it overflows, and gives vectors that are not finite"
        for measure, value, floor in (
            ("the lowest cosine to fp32", self.lowest, floors.lowest),
            ("the mean cosine to fp32", self.mean, floors.mean),
            ("neighbour recall", self.recall, floors.recall),
            ("the share of the task score kept", self.task_score_kept, _TASK_SCORE_KEPT),
        ):
            if value is not None and value < floor:
                return f"{measure} is {value:.5f}, below {floor}"
        return None

    def __str__(self) -> str:
        parts = [f"cosine to fp32 {self.lowest:.5f} at lowest and {self.mean:.5f} on average"]
        if self.recall is not None:
            parts.append(f"neighbour recall {self.recall:.1%}")
        if self.task_score_kept is not None:
            parts.append(f"{self.task_score_kept:.1%} of the task score")
        return f"{', '.join(parts)}, over {self.texts} texts"


class Gate:
    def __init__(
        self,
        reference: Embed,
        probes: Probes,
        texts: Sequence[str] = (),
        task: Callable[[Embed], float] | None = None,
    ) -> None:
        """`texts` are the user's own, distinct. `task` scores a model on the user's task."""
        self._own = slice(len(probes.texts), None) if texts else slice(None)
        vectors = np.concatenate([probes.vectors, reference(texts)])
        self._expected = Probes([*probes.texts, *texts], vectors)
        self._has_neighbours = len(texts) >= _FEWEST_TEXTS_FOR_RECALL
        self._task = task
        self._task_score = task(reference) if task else 0.0

    def measure(self, embed: Embed, *, with_task: bool = True) -> Fidelity:
        served = embed(self._expected.texts)
        cosines = self._expected.cosines(served)
        finite = cosines.min() > -1
        recall = kept = None
        if finite and self._has_neighbours:
            recall = neighbour_recall(self._expected.vectors[self._own], served[self._own])
        if finite and with_task and self._task:
            kept = self._task(embed) / self._task_score
        mean = float(cosines[self._own].mean())
        return Fidelity(len(served), float(cosines.min()), mean, recall, kept)
