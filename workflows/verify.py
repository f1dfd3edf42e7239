"""`isotrope verify`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from isotrope.client import Client
from isotrope.contract.manifest import MANIFEST_FILE, Manifest
from isotrope.contract.probes import Probes
from isotrope.contract.tensors import DEFAULT_MODEL


class VerificationError(ValueError):
    """A server does not give the vectors that were exported."""


@dataclass(frozen=True)
class Verified:
    version: int
    space: str
    lowest_cosine: float
    floor: float

    def __str__(self) -> str:
        return (
            f"Version {self.version} gives its exported vectors, in the space {self.space}: "
            f"lowest cosine {self.lowest_cosine:.5f}, with a floor of {self.floor}"
        )


def verify(
    repository: str | Path, *, url: str, model: str = DEFAULT_MODEL, **connection: Any
) -> Verified:
    """Check a live server against the probes of the version that it serves, alone and batched."""
    with Client(url, model, **connection) as client:
        version = max(client.describe().versions, default=0)
        folder = Path(repository, model, str(version))
        if not (folder / MANIFEST_FILE).is_file():
            raise VerificationError(f"{url} serves version {version}, but there is no {folder}")
        manifest, probes = Manifest.read(folder), Probes.read(folder)
        batched = client.embed(probes.texts)
        if client.space != manifest.space:
            raise VerificationError(
                f"{url} serves the space {client.space}, but {folder} holds {manifest.space}"
            )
        alone = np.concatenate([client.embed([text]) for text in probes.texts])
    cosines = np.minimum(probes.cosines(batched), probes.cosines(alone))
    if cosines.min() < manifest.cosine_floor:
        raise VerificationError(
            f"{url} gives {probes.texts[cosines.argmin()][:40]!r} a cosine of "
            f"{cosines.min():.5f} to its exported vector, below {manifest.cosine_floor}"
        )
    return Verified(version, manifest.space, float(cosines.min()), manifest.cosine_floor)
