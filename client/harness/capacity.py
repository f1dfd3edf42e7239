"""What each of some servers does under the most callers that a p99 limit allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from isotrope.client.harness.load import Load
from isotrope.client.harness.measurement import Measurement, measure
from isotrope.client.harness.target import Target

_RUNS = 4
_MOST_CALLERS = 512  # half of the queue
_AIM = 0.85  # of the limit, since a short run's p99 scatters
_CLEAR_GAIN = 1.05


@dataclass(frozen=True)
class Capacity:
    limit_ms: float
    runs: tuple[Measurement, ...] = ()

    @property
    def within(self) -> list[Measurement]:
        """The runs that kept to the limit with no error, fastest first."""
        kept = (run for run in self.runs if run.p99_ms <= self.limit_ms and not run.errors)
        return sorted(kept, key=lambda run: -run.texts_per_s)

    @property
    def best(self) -> Measurement:
        """With no run within the limit, the nearest."""
        return (self.within or sorted(self.runs, key=lambda run: run.p99_ms))[0]

    def gains_over(self, other: "Capacity") -> list[float]:
        """Run by run, under the same callers. A run past the limit loses in proportion."""

        def score(run: Measurement) -> float:
            return run.texts_per_s * min(1, self.limit_ms / run.p99_ms) / (2 if run.errors else 1)

        return [score(a) / score(b) for a, b in zip(self.runs, other.runs, strict=True)]

    def beats(self, other: "Capacity") -> bool:
        """In every run, and clearly in most. Noise alone does that less than one time in 16."""
        gains = self.gains_over(other)
        return min(gains) > 1 and median(gains) > _CLEAR_GAIN


def next_concurrency(last: Measurement, limit_ms: float) -> int:
    """By Little's law, a busy server's latency grows in step with its callers."""
    factor = 0.5 if last.errors else min(8.0, _AIM * limit_ms / last.p99_ms)
    return max(1, min(_MOST_CALLERS, round((last.concurrency or 1) * factor)))


def find_capacities(targets: Sequence[Target], load: Load, limit_ms: float) -> list[Capacity]:
    """They take turns under the same load, in alternating order, so that drift favours none."""
    runs: dict[Target, list[Measurement]] = {target: [] for target in targets}
    for number in range(_RUNS):
        for target in targets[:: -1 if number % 2 else 1]:
            runs[target] += measure(target, [load])
        callers = max(next_concurrency(own[-1], limit_ms) for own in runs.values())
        load = replace(load, concurrency=callers)
    return [Capacity(limit_ms, tuple(own)) for own in runs.values()]
