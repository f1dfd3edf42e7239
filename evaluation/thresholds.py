"""Bounds on metrics, as a gate before deployment."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches

from isotrope.evaluation.metrics import METRICS
from isotrope.evaluation.results import Evaluation

Bounds = Mapping[str, float | str] | Iterable[tuple[str, float | str]]


class ThresholdError(ValueError):
    """A model missed a threshold. `evaluations` holds the whole result."""

    def __init__(self, failures: list[str], evaluations: dict[str, Evaluation]) -> None:
        super().__init__("; ".join(failures))
        self.evaluations = evaluations


@dataclass(frozen=True)
class Threshold:
    metric: str
    bound: float
    relative: bool  # whether the bound is a multiple of the other model's value
    upper: bool

    @classmethod
    def parse(cls, metric: str, stated: float | str, upper: bool) -> "Threshold":
        if metric not in METRICS:
            close = [name for name in METRICS if name.endswith(f".{metric}")]
            close = close or get_close_matches(metric, METRICS) or ["linking.mrr"]
            raise ValueError(f"there is no metric {metric!r}; try {' or '.join(close)}")
        text = str(stated).strip().replace("−", "-")
        unit = text[-1:] if text.endswith(("%", "x", "×")) else ""
        bound = math.nan
        with suppress(ValueError):
            bound = float(text.removesuffix(unit)) / (100 if unit == "%" else 1)
        if not math.isfinite(bound):
            raise ValueError(f"{metric}={stated} needs a bound such as 0.6, 60% or 0.98x")
        if unit in ("", "%") and "%" in METRICS[metric].style and bound > 1:
            raise ValueError(f"{metric} is a share, so {stated} is past it; write {bound:g}%")
        return cls(metric, bound, unit in ("x", "×"), upper)

    def failure(self, model: Evaluation, against: Evaluation | None) -> str | None:
        """What was not measured has not passed."""
        for each in (model, against) if self.relative else (model,):
            assert each is not None
            if self.metric not in each.figures:
                section = self.metric.partition(".")[0]
                why = each.left_out.get(self.metric) or each.left_out.get(section)
                return f"{self.metric} was not measured" + (f" ({why})" if why else "")
        value, bound = model.figures[self.metric].value, self.bound
        if self.relative and against:
            bound *= against.figures[self.metric].value
        if value <= bound if self.upper else value >= bound:
            return None
        return f"{self.metric} is {value:.6g}, {'above' if self.upper else 'below'} {bound:.6g}"


def thresholds(at_least: Bounds, at_most: Bounds) -> list[Threshold]:
    return [
        Threshold.parse(metric, stated, upper)
        for bounds, upper in ((at_least, False), (at_most, True))
        for metric, stated in (bounds.items() if isinstance(bounds, Mapping) else bounds)
    ]
