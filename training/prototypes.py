"""Staged rounding: prototype vectors, the loss that draws texts to them, and their names."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from isotrope.encoder.settings import ModelError, read_json
from isotrope.evaluation.geometry import Vectors
from isotrope.training.mining import index_of

FORMAT_VERSION = 1
PROTOTYPES_FILE = "prototypes.json"

_KEPT_AT_AN_UPDATE = 0.9


class Prototypes(nn.Module):
    centres: Tensor  # [K, D], unit rows

    def __init__(self, count: int, dimension: int, gumbel_temperature: float) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(count, dimension))
        self._gumbel_temperature = gumbel_temperature

    def fit(self, vectors: Vectors) -> None:
        """Spherical k-means, from the present centres if there are any."""
        import faiss

        count, width = self.centres.shape
        means = faiss.Kmeans(width, count, niter=10, spherical=True, min_points_per_centroid=1)
        means.train(
            vectors, init_centroids=self.centres.cpu().numpy() if self.centres.any() else None
        )
        self.centres.copy_(torch.from_numpy(np.asarray(means.centroids)))

    def follow(self, keys: Tensor) -> None:
        """Move each centre towards the mean of the momentum encoder's vectors that are nearest."""
        means = functional.normalize(self._nearest(keys).T @ keys)
        self.centres = functional.normalize(means.lerp(self.centres, _KEPT_AT_AN_UPDATE))

    def loss(
        self, anchors: Tensor, positives: Tensor, keys: Tensor, temperature: float, fine: bool
    ) -> Tensor:
        """Each anchor should pick its positive's prototype.

        In the coarse stage that is the nearest to the momentum encoder's vector. In the fine
        stage it is drawn by Gumbel-Softmax, through which the positive learns too.
        """
        targets = self.rounded(positives, temperature) if fine else self._nearest(keys)
        return functional.cross_entropy(anchors @ self.centres.T / temperature, targets)

    def rounded(self, vectors: Tensor, temperature: float) -> Tensor:
        """One-hot rows [N, K] with the gradient of the soft assignment."""
        logits = vectors @ self.centres.T / temperature
        return functional.gumbel_softmax(logits, self._gumbel_temperature, hard=True)

    def _nearest(self, vectors: Tensor) -> Tensor:
        nearest = (vectors @ self.centres.T).argmax(dim=1)
        return functional.one_hot(nearest, len(self.centres)).float()


@dataclass(frozen=True)
class NamedPrototypes:
    """A trained model's prototypes, each named by the training text that is nearest to it."""

    names: list[str]
    centres: Vectors

    @classmethod
    def of(cls, centres: Vectors, texts: list[str], vectors: Vectors) -> "NamedPrototypes":
        nearest = index_of(vectors).search(centres, 1)[1][:, 0]
        return cls([texts[place] for place in nearest], centres)

    @classmethod
    def load(cls, model: str | Path) -> "NamedPrototypes":
        stored = read_json(str(model), PROTOTYPES_FILE)
        if stored is None:
            raise ModelError(f"{model} has no prototypes; train it with prototypes = N")
        if stored.get("format_version") != FORMAT_VERSION:
            raise ModelError(f"{model} has a newer {PROTOTYPES_FILE}; upgrade Isotrope")
        return cls(stored["names"], np.array(stored["centres"], dtype=np.float32))

    def save(self, folder: Path) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "names": self.names,
            "centres": self.centres.tolist(),
        }
        (folder / PROTOTYPES_FILE).write_text(json.dumps(stored), encoding="utf-8")

    def name(self, vectors: Vectors) -> list[str]:
        """The prototype of each of the model's vectors."""
        return [self.names[place] for place in (vectors @ self.centres.T).argmax(axis=1)]
