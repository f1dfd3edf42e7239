"""Running every measure that the data and the vectors allow, on one model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.stats import spearmanr

from isotrope.corpus import Pairs
from isotrope.evaluation import classes, linking
from isotrope.evaluation.figures import Figure, Figures, LeftOutError, bootstrap, mean_of
from isotrope.evaluation.geometry import (
    Vectors,
    measure_geometry,
    pair_cosines,
    sample_of,
    sample_places,
    spectrum,
)
from isotrope.evaluation.network import fused_hits
from isotrope.evaluation.ranking import Ranking, rank
from isotrope.evaluation.results import Evaluation, Miss, Sights
from isotrope.evaluation.sources import Source
from isotrope.evaluation.tasks import FEWEST, Tasks
from isotrope.evaluation.verdict import diagnose

_DEPTH = 100
_MAPPED = 1500
_MISSES = 15
_RANDOM_QUERIES = 200  # each against the whole sample


def run_suite(
    source: Source, tasks: Tasks, on_stage: Callable[[str], object] = lambda name: None
) -> Evaluation:
    suite = _Suite(source, tasks)
    on_stage("geometry")
    geometry = measure_geometry(suite.sample)
    suite.add("geometry", {name: Figure(value) for name, value in asdict(geometry).items()})
    for section in "linking retrieval similarity graph types clusters slices zero_shot".split():  # noqa: SIM905
        on_stage(section)
        with suite.unless_left_out(section):
            suite.add(section, getattr(suite, section)())
    linked = None if "linking" in suite.left_out else linking.LinkingScores.of(suite.ranking)
    sights = suite.sights()
    verdict = diagnose(geometry, suite.figures, sights)
    return Evaluation(geometry, linked, suite.figures, suite.left_out, sights, verdict)


class _Suite:
    """A method for each section of `METRICS`."""

    def __init__(self, source: Source, tasks: Tasks) -> None:
        self._source, self._tasks = source, tasks
        self.figures: Figures = {}
        self.left_out: dict[str, str] = {}

    def add(self, section: str, figures: Figures) -> None:
        self.figures |= {f"{section}.{name}": figure for name, figure in figures.items()}

    @contextmanager
    def unless_left_out(self, name: str) -> Iterator[None]:
        try:
            yield
        except LeftOutError as reason:
            self.left_out[name] = str(reason)

    @cached_property
    def sample(self) -> Vectors:
        return self._source.documents(self._tasks.sample)

    @cached_property
    def ranking(self) -> Ranking:
        if self._tasks.asks_other_texts:
            self._need_a_model()
        return self._source.rank(self._tasks.linking, _DEPTH)

    def linking(self) -> Figures:
        scores = asdict(linking.LinkingScores.of(self.ranking))
        hard_margin = float(linking.hard_margins(self.ranking).mean())
        plain = {name: Figure(v) for name, v in (scores | {"hard_margin": hard_margin}).items()}
        return plain | _means(linking.accuracies(self.ranking.ranks))

    def retrieval(self) -> Figures:
        if not isinstance(self._tasks.corpus, Pairs):
            raise LeftOutError("it needs pairs of queries and documents")
        return _means(linking.retrieval(self.ranking))

    def similarity(self) -> Figures:
        left, right, scores = zip(*self._tasks.scored_pairs, strict=True)
        cosines = (self._source.queries(left) * self._source.queries(right)).sum(axis=1)
        sides = np.array([cosines, scores])
        return {"spearman": bootstrap(len(scores), lambda places: _spearman(sides[:, places]))}

    def graph(self) -> Figures:
        tasks, source, edges = self._tasks, self._source, self._tasks.edges
        figures = {}
        for name, hops in (("two_hop", 2), ("three_hop", 3)):
            with self.unless_left_out(f"graph.{name}"):
                self._need_a_model()
                walked = tasks.paths(hops)
                right = source.rank(walked.mentions).ranks == 1
                figures[name] = mean_of(right[walked.paths].all(axis=1), walked.hubs)
        with self.unless_left_out("graph.neighbour_recall"):
            asked, fetch = tasks.connected, source.fetch(edges.texts)
            queries, answers = fetch(np.array(asked)), list(map(edges.neighbours, asked))
            ranking = rank(queries, fetch, len(edges.texts), answers, depth=10, themselves=asked)
            figures["neighbour_recall"] = mean_of(linking.recall(ranking, 10))
        with self.unless_left_out("graph.fused_recall"):
            alone = self.ranking.ranks <= 10
            if tasks.linking.candidates[: len(edges.texts)] != edges.texts:
                raise LeftOutError("linking asks for descriptions here, not for entities")
            figures["fused_recall"] = mean_of(fused_hits(self.ranking, edges))
            figures["fusion_gain"] = figures["fused_recall"] - mean_of(alone)
        return figures

    def types(self) -> Figures:
        return classes.classify(self._typed, self._tasks.classes)

    def clusters(self) -> Figures:
        return classes.cluster(self._typed, self._tasks.classes)

    def slices(self) -> Figures:
        right, figures = self.ranking.ranks == 1, {}
        for name, places in self._tasks.parts.items():
            with self.unless_left_out(f"slices.{name}"):
                _need_queries(len(places))
                figures[name] = mean_of(right[places])
        for name, task in self._tasks.variants.items():
            with self.unless_left_out(f"slices.{name}"):
                self._need_a_model()
                _need_queries(len(task.queries))
                figures[name] = mean_of(self._source.rank(task).ranks == 1)
        return figures

    def zero_shot(self) -> Figures:
        task = self._tasks.unseen_domain
        self._need_a_model()
        _need_queries(len(task.queries))
        return _means(linking.accuracies(self._source.rank(task).ranks))

    def sights(self) -> Sights:
        if "linking" in self.left_out:
            true, random, misses = np.empty(0, dtype=np.float32), pair_cosines(self.sample), []
        else:
            true, misses = self.ranking.answer_cosines[self.ranking.best], self._misses()
            some = sample_of(self._tasks.linking.queries, _RANDOM_QUERIES)
            random = (self._source.queries(some) @ self.sample.T).ravel()
        mapped = sample_places(len(self.sample), _MAPPED)
        types = [self._tasks.types.get(self._tasks.sample[place], "") for place in mapped]
        return Sights(true, random, spectrum(self.sample), self.sample[mapped], types, misses)

    def _misses(self) -> list[Miss]:
        """Those in which a wrong candidate wins by most."""
        task, ranking = self._tasks.linking, self.ranking
        margins, wanted = linking.hard_margins(ranking), ranking.answers[ranking.best]
        return [
            Miss(
                task.queries[query],
                task.candidates[wanted[query]],
                task.candidates[ranking.rivals[query, 0]],
                int(ranking.ranks[query]),
                float(margins[query]),
            )
            for query in margins.argsort(kind="stable")[:_MISSES]
            if ranking.ranks[query] > 1
        ]

    @cached_property
    def _typed(self) -> Vectors:
        return self._source.documents(self._tasks.classes.texts)

    def _need_a_model(self) -> None:
        if not self._source.embeds:
            raise LeftOutError("a vector file cannot embed queries")


def _means(per_query: linking.PerQuery) -> Figures:
    return {name: mean_of(values) for name, values in per_query.items()}


def _need_queries(count: int) -> None:
    if count < FEWEST:
        raise LeftOutError(f"there are fewer than {FEWEST} such queries")


def _spearman(sides: NDArray[np.float64]) -> float:
    """Of the two rows. A constant one is correlated with nothing."""
    return float(spearmanr(*sides).statistic) if np.ptp(sides, axis=1).all() else 0.0
