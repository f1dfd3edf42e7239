"""The loss of a batch's vectors: the contrastive term, and whatever else is switched on."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from isotrope.training import losses
from isotrope.training.batches import Batch
from isotrope.training.config import TrainConfig
from isotrope.training.momentum import Queue
from isotrope.training.prototypes import Prototypes
from isotrope.training.relatedness import Relatedness
from isotrope.training.schedule import Moment
from isotrope.training.temperature import Temperature

_FINE_STAGE_FROM = 0.5  # of the run
_TYPE_TEMPERATURE = 0.1


class Objective(nn.Module):
    def __init__(
        self,
        config: TrainConfig,
        dimension: int,
        relatedness: Relatedness,
        weights: Tensor | None = None,  # of every example
    ) -> None:
        super().__init__()
        self._config = config
        self._widths = sorted({*config.matryoshka, dimension})
        self._relatedness = relatedness
        self._weights = weights
        self.temperature = Temperature(config)
        self.queue = Queue(config.queue_size, dimension) if config.queue_size else None
        self.prototypes = (
            Prototypes(config.prototypes, dimension, config.gumbel_temperature)
            if config.prototypes
            else None
        )

    def forward(
        self, vectors: Tensor, batch: Batch, moment: Moment, keys: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The terms to add up, each with its weight.

        `vectors` are the anchors' and then the candidates'. `keys` are the momentum encoder's
        vectors of the positives.
        """
        config, count = self._config, len(batch.anchors)
        anchors, candidates = vectors[:count], vectors[count:]
        positives, temperature = candidates[:count], self.temperature(moment)
        terms = {"contrastive": self._contrastive(anchors, candidates, batch, temperature)}
        if weight := config.alignment_weight:
            terms["alignment"] = weight * losses.alignment(anchors, positives)
        if weight := config.uniformity_weight:
            sides = losses.uniformity(anchors) + losses.uniformity(positives)
            terms["uniformity"] = weight * sides / 2
        if weight := config.orthogonal_weight:
            terms["orthogonal"] = weight * losses.orthogonality(vectors)
        if weight := config.type_weight:
            types, related = (
                torch.from_numpy(array).to(vectors.device, non_blocking=True)
                for array in (batch.types, batch.excluded[:, :count])
            )
            loss = losses.same_type(positives, types, related, _TYPE_TEMPERATURE)
            terms["types"] = weight * loss
        if self.prototypes is not None:
            assert keys is not None
            fine = moment.progress >= _FINE_STAGE_FROM
            loss = self.prototypes.loss(anchors, positives, keys, config.temperature, fine)
            terms["prototypes"] = config.prototype_weight * loss
        return terms

    def remember(self, batch: Batch, keys: Tensor) -> None:
        if self.queue is not None:
            numbers = torch.from_numpy(batch.candidate_keys[: len(keys)])
            self.queue.push(keys, numbers.to(keys.device))
        if self.prototypes is not None:
            self.prototypes.follow(keys)

    def _contrastive(
        self, anchors: Tensor, candidates: Tensor, batch: Batch, temperature: Tensor | float
    ) -> Tensor:
        config, excluded = self._config, torch.from_numpy(batch.excluded)
        if self.queue is not None:
            queued, keys = self.queue.held()
            related = self._relatedness.between(batch.anchor_keys, keys.cpu().numpy())
            excluded = torch.cat([excluded, torch.from_numpy(related)], dim=1)
            candidates = torch.cat([candidates, queued])
        excluded = excluded.to(anchors.device, non_blocking=True)

        def cut_to(width: int) -> Tensor:
            left, right = (functional.normalize(side[:, :width]) for side in (anchors, candidates))
            if config.loss == "triplet":
                return losses.triplet(left, right, excluded, config.triplet_margin)
            return losses.info_nce(left, right, excluded, temperature, config.symmetric)

        each = torch.stack([cut_to(width) for width in self._widths])
        if self._weights is not None:
            each = each * self._weights[batch.rows].to(each.device, non_blocking=True)
        return each.mean()
