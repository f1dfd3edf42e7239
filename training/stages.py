"""What changes between the stages of a run: the examples allowed, the negatives, the prototypes."""

from functools import cache

import numpy as np

from isotrope.training import mining
from isotrope.training.defaults import Resolved
from isotrope.training.measuring import Measuring
from isotrope.training.prototypes import NamedPrototypes
from isotrope.training.schedule import Schedule
from isotrope.training.trainer import Trainer

_CURRICULUM_STAGES = 3
_TEXTS_A_PROTOTYPE = 32


class Stages:
    def __init__(
        self, trainer: Trainer, measuring: Measuring, schedule: Schedule, config: Resolved
    ) -> None:
        self._batches = trainer.batches
        self._prototypes = trainer.objective.prototypes
        self._measuring = measuring
        self._schedule = schedule
        self._config = config

    @property
    def share(self) -> float:
        """Of the examples, easiest first, and of the layers, top first, that are in use."""
        stages = _CURRICULUM_STAGES if self._config.curriculum else 1
        return (self._schedule.part(stages) + 1) / stages

    def advance(self) -> bool:
        """Do what has fallen due. Returns whether the coming batches have changed."""
        batches, config, schedule = self._batches, self._config, self._schedule
        agree, step = self._measuring.ranks.agree, schedule.steps_done
        if step == 0 and self._prototypes is not None:
            self.settle_prototypes()
        harder = config.curriculum and schedule.begins_part("curriculum", _CURRICULUM_STAGES)
        mines = config.mined_negatives or config.grouping > 1
        refreshes = bool(mines) and schedule.begins_part("mining", config.mining_rounds)
        if not (harder or refreshes):
            return False
        pool, anchors = (
            cache(lambda: self._measuring.documents(batches.pool)),
            self._measuring.queries,
        )
        if refreshes and config.mined_negatives:
            batches.mined = agree(mining.hard_negatives(batches, pool(), anchors, config, step))
        if refreshes and config.grouping > 1:
            batches.neighbours = agree(mining.similar_positives(pool(), config.grouping))
        if harder and self.share < 1:
            batches.allowed = agree(mining.easiest(batches, pool(), anchors, self.share))
        elif harder:
            batches.allowed = np.arange(len(batches.examples))
        batches.reorder(step, batches.allowed if harder else None)
        return True

    def settle_prototypes(self) -> NamedPrototypes | None:
        """Fit them to the model as it is now."""
        if self._prototypes is None:
            return None
        pool = self._batches.pool
        texts = pool[:: max(1, len(pool) // (_TEXTS_A_PROTOTYPE * self._config.prototypes))]
        vectors = self._measuring.documents(texts)
        self._prototypes.fit(vectors)
        centres = self._measuring.ranks.agree(self._prototypes.centres.cpu())
        self._prototypes.centres.copy_(centres)
        return NamedPrototypes.of(centres.numpy(), texts, vectors)
