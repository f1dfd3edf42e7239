"""A measured value with its bootstrap interval."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isotrope.evaluation.ranking import Places

_RESAMPLES = 1000


class LeftOutError(Exception):
    """The data or the vectors do not allow a measure. The message says why."""


@dataclass(frozen=True)
class Figure:
    """Models that are asked the same items get the same resamples, so a difference is paired."""

    value: float
    count: int | None = None  # of the items behind it
    draws: NDArray[np.float64] | None = field(default=None, repr=False, compare=False)

    @property
    def interval(self) -> tuple[float, float] | None:
        """At 95%."""
        if self.draws is None:
            return None
        low, high = np.percentile(self.draws, [2.5, 97.5])
        return float(low), float(high)

    @property
    def sign(self) -> int:
        """Of a difference, where its whole interval has one; otherwise 0."""
        low, high = self.interval or (0, 0)
        return (low > 0) - (high < 0)

    def __sub__(self, other: "Figure") -> "Figure":
        draws = None if self.draws is None or other.draws is None else self.draws - other.draws
        return Figure(self.value - other.value, self.count, draws)


Figures = dict[str, Figure]


def bootstrap(count: int, statistic: Callable[[Places], float]) -> Figure:
    """`statistic` takes the places of the items to count."""
    chance = np.random.default_rng(0)
    draws = [statistic(chance.integers(count, size=count)) for _ in range(_RESAMPLES)]
    return Figure(float(statistic(np.arange(count))), count, np.array(draws))


def mean_of(values: ArrayLike, groups: ArrayLike | None = None) -> Figure:
    """The values of one group are not independent, so they are resampled together."""
    each = np.asarray(values, dtype=np.float64)
    if groups is None:
        return bootstrap(len(each), lambda places: each[places].mean())
    _, numbers, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    sums = np.bincount(numbers, each)
    grouped = bootstrap(len(sums), lambda places: sums[places].sum() / sizes[places].sum())
    return Figure(grouped.value, len(each), grouped.draws)
