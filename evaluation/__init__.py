"""Geometry and task metrics over arrays of unit vectors, and the report on them.

This much needs only NumPy. `suite` runs every measure, with the `evaluate` extra's libraries.
"""

from isotrope.evaluation.geometry import Geometry, alignment, measure_geometry, uniformity
from isotrope.evaluation.linking import LinkingScores, score_linking
from isotrope.evaluation.results import Evaluation
from isotrope.evaluation.scores import Scores, score
from isotrope.evaluation.table import format_scores
from isotrope.evaluation.thresholds import ThresholdError

__all__ = [
    "Evaluation",
    "Geometry",
    "LinkingScores",
    "Scores",
    "ThresholdError",
    "alignment",
    "format_scores",
    "measure_geometry",
    "score",
    "score_linking",
    "uniformity",
]
