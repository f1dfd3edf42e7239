"""Everything that was found out about one model."""

from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotrope.evaluation.figures import Figures
from isotrope.evaluation.geometry import Vectors
from isotrope.evaluation.ranking import Cosines
from isotrope.evaluation.scores import Scores


class Miss(NamedTuple):
    query: str
    wanted: str
    found: str
    rank: int
    hard_margin: float


@dataclass(frozen=True)
class Sights:
    """What the report draws and lists."""

    true_cosines: Cosines  # of each query and its best answer
    random_cosines: Cosines
    spectrum: NDArray[np.float64]
    mapped: Vectors
    mapped_types: list[str]
    misses: list[Miss]


@dataclass(frozen=True)
class Verdict:
    diagnosis: str  # "healthy", "weak", "cone", "weak cone" or "low rank"
    headline: str
    findings: list[str]
    remedy: str
    cut_off: float
    cut_off_advice: str

    @property
    def paragraphs(self) -> list[str]:
        return [*self.findings, self.remedy, self.cut_off_advice]


@dataclass(frozen=True)
class Evaluation(Scores):
    figures: Figures  # by the names in `METRICS`
    left_out: dict[str, str]  # why, by a metric's or a section's name
    sights: Sights = field(repr=False)
    verdict: Verdict
    changes: Figures = field(default_factory=dict)  # from the model that it was set against

    def as_json(self) -> dict[str, object]:
        sections: dict[str, dict[str, float]] = {}
        for name, figure in self.figures.items():
            section, _, key = name.partition(".")
            sections.setdefault(section, {})[key] = figure.value
        tasks = {name: figure for name, figure in self.figures.items() if figure.interval}
        return {
            **dict.fromkeys(("geometry", "linking")),
            **sections,
            "intervals": {name: figure.interval for name, figure in tasks.items()},
            "counts": {name: figure.count for name, figure in tasks.items()},
            "changes": {
                name: {"value": change.value, "interval": change.interval}
                for name, change in self.changes.items()
            },
            "left_out": self.left_out,
            "verdict": asdict(self.verdict),
        }
