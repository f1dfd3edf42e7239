"""Geometry and linking alone: the quick score that gates and benchmarks use."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from isotrope.corpus import Linking
from isotrope.evaluation.geometry import SAMPLE, Geometry, Vectors, measure_geometry, sample_of
from isotrope.evaluation.linking import LinkingScores, score_linking

Embed = Callable[[list[str]], Vectors]

MAX_QUERIES = 10_000  # keeps the cost linear in the candidates; Acc@1 is then within a point


@dataclass(frozen=True)
class Scores:
    geometry: Geometry
    linking: LinkingScores | None  # None for a task with no queries


def limited(task: Linking) -> Linking:
    queries, answers = (sample_of(task.queries, MAX_QUERIES), sample_of(task.answers, MAX_QUERIES))
    return replace(task, queries=queries, answers=answers)


def score(task: Linking, embed: Embed, embed_queries: Embed | None = None) -> Scores:
    if not task.queries:
        return Scores(measure_geometry(embed(sample_of(task.candidates, SAMPLE))), None)
    task = limited(task)
    queries, candidates = (embed_queries or embed)(task.queries), embed(task.candidates)
    return Scores(measure_geometry(candidates), score_linking(queries, candidates, task.answers))
