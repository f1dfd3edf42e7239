"""Texts with their fp32 vectors, by which a served model proves itself."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from isotrope.contract.manifest import PROBES_FILE


@dataclass(frozen=True)
class Probes:
    texts: list[str]
    vectors: NDArray[np.float32]  # [N, D], unit rows

    def cosines(self, served: NDArray[np.float32]) -> NDArray[np.float32]:
        """[N] agreements with the stored vectors; -1 where `served` is not finite."""
        cosines: NDArray[np.float32] = np.einsum("nd,nd->n", served, self.vectors)
        return np.where(np.isfinite(cosines), cosines, np.float32(-1))

    def lowest_cosine(self, served: NDArray[np.float32]) -> float:
        return float(self.cosines(served).min())

    def write(self, folder: Path) -> None:
        fields = {"texts": self.texts, "vectors": self.vectors.tolist()}
        (folder / PROBES_FILE).write_text(json.dumps(fields), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Probes":
        fields = json.loads((folder / PROBES_FILE).read_bytes())
        return cls(fields["texts"], np.array(fields["vectors"], dtype=np.float32))
