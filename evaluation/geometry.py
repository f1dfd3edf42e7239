"""How vectors lie on the sphere. For unit vectors, ‖x − y‖² = 2 − 2 cos."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]  # [N, D], unit rows
_Item = TypeVar("_Item")

SAMPLE = 10_000  # vectors. A covariance needs several for each dimension
_PAIRED = 2000  # of them, which make 2 million pairs
ROUNDING_VARIANCE = 1e-12


@dataclass(frozen=True)
class Geometry:
    cosine_low: float  # 1st percentile over random pairs
    cosine_median: float
    cosine_high: float  # 99th
    uniformity: float
    effective_rank: float  # exp of the entropy of the variance's shares
    top_variance: float  # the share of it that the first direction explains
    directions_for_90: int  # that explain 90% of it
    isotropy: float  # smallest over largest eigenvalue
    dimension: int


def alignment(cosines: NDArray[np.float32]) -> float:
    """Mean squared distance between positive pairs, from their cosines."""
    return float(2 - 2 * cosines.mean(dtype=np.float64))


def uniformity(cosines: NDArray[np.float32]) -> float:
    """log mean exp(−2 ‖x − y‖²), from the cosines of distinct pairs."""
    return float(np.log(np.exp(4 * cosines - 4).mean(dtype=np.float64)))


def sample_places(count: int, size: int) -> list[int]:
    """At most `size` of `count` places, in order, and the same ones every time."""
    return sorted(np.random.default_rng(0).permutation(count)[:size].tolist())


def sample_of(items: Sequence[_Item], size: int) -> list[_Item]:
    return [items[place] for place in sample_places(len(items), size)]


def pair_cosines(vectors: Vectors) -> NDArray[np.float32]:
    sample = vectors[sample_places(len(vectors), _PAIRED)]
    cosines: NDArray[np.float32] = (sample @ sample.T)[np.triu_indices(len(sample), k=1)]
    return cosines


def spectrum(vectors: Vectors) -> NDArray[np.float64]:
    """The covariance's eigenvalues as shares, largest first. N vectors can have N − 1.

    It is taken about the mean, so that a narrow cone keeps its rank. A point has one direction.
    """
    values = np.linalg.eigvalsh(np.atleast_2d(np.cov(vectors, rowvar=False)))[::-1]
    values = values[: len(vectors) - 1].clip(min=0)
    if values.sum() < ROUNDING_VARIANCE:
        return np.eye(1, len(values))[0]  # type: ignore[no-any-return]
    return values / values.sum()  # type: ignore[no-any-return]


def measure_geometry(vectors: Vectors) -> Geometry:
    if len(vectors) < 2:
        raise ValueError("geometry needs at least two vectors")
    vectors = vectors[sample_places(len(vectors), SAMPLE)]
    cosines, shares = pair_cosines(vectors), spectrum(vectors)
    low, median, high = np.percentile(cosines, [1, 50, 99]).tolist()
    used = shares[shares > 0]
    return Geometry(
        *(low, median, high),
        uniformity=uniformity(cosines),
        effective_rank=float(np.exp(-(used * np.log(used)).sum())),
        top_variance=float(shares[0]),
        directions_for_90=int(np.searchsorted(shares.cumsum(), 0.9)) + 1,
        isotropy=float(shares[-1] / shares[0]),
        dimension=vectors.shape[1],
    )
