"""Pairs with a similarity score: the high ones are positives, and the low ones negatives."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from isotrope.corpus.base import DataError, Linking, Split, count_left_out, match_key
from isotrope.corpus.layouts import normalised
from isotrope.corpus.pairs import (
    PAIRS,
    Pair,
    Pairs,
    count_repeats,
    held_out_keys,
    link_pairs,
    read_pairs,
)
from isotrope.corpus.tables import Table

log = logging.getLogger(__name__)

SCORED_PAIRS = replace(
    PAIRS,
    required=(*PAIRS.required, "score"),
    optional=(),
    also={"anchor": PAIRS.also["anchor"], "positive": "sentence_?2", "score": "label"},
    ruled_out_by=("neg", "negative", "negatives"),
)

# Shares of the scale, which runs from zero (or a lower score) to the highest score.
_HIGH = 0.7
_LOW = 0.4
_NEGATIVES_PER_ANCHOR = 64


class ScoredPair(NamedTuple):
    anchor: str
    other: str
    score: float


@dataclass(frozen=True)
class ScoredPairs(Pairs):
    """An anchor with low scores alone is its own positive, so that its negatives still count."""

    scores: list[ScoredPair]

    @classmethod
    def of(cls, source: str, scores: list[ScoredPair]) -> "ScoredPairs":
        values = [pair.score for pair in scores]
        bottom, top = min(0, *values), max(values)
        if bottom == top:
            raise DataError(f"{source}: every score is {top:g}, so no pair is a positive")
        high, low = (round(bottom + share * (top - bottom), 9) for share in (_HIGH, _LOW))
        log.info("%s: positives score %g or more, and negatives %g or less", source, high, low)
        middling = sum(low < value < high for value in values)
        count_left_out(
            source, middling, f"pairs from training, scored between {low:g} and {high:g}"
        )
        unlike: defaultdict[str, list[str]] = defaultdict(list)
        for anchor, other, score in scores:
            if score <= low:
                unlike[anchor].append(other)
        alike = [pair[:2] for pair in scores if pair.score >= high]
        matched = {anchor for anchor, _ in alike}
        alike += [(anchor, anchor) for anchor in unlike if anchor not in matched]
        pairs = [Pair(a, p, tuple(unlike.get(a, [])[:_NEGATIVES_PER_ANCHOR])) for a, p in alike]
        return cls(source, pairs, scores)

    def summary(self) -> str:
        return f"{len(self.scores):,} scored pairs"

    def documents(self) -> dict[str, str]:
        return {text: text for pair in self.scores for text in pair[:2]}

    def held_out(self, split: Split) -> list[ScoredPair]:
        """The scored pairs whose anchors `examples` never shows under the same split."""
        return [pair for pair in self.scores if split.holds_out(match_key(pair.anchor))]

    def linking(self, split: Split) -> Linking:
        asked = [pair for pair in self.pairs if pair.anchor != pair.positive]
        return link_pairs(asked, [Pair(*pair[:2]) for pair in self.scores], split)

    def _hidden(self, split: Split) -> set[str]:
        return held_out_keys((pair.anchor for pair in self.scores), split)


def read_scored_pairs(table: Table) -> Pairs:
    rows = list(table.rows)
    assumed = normalised(table.headers["score"]) == "label" and "score" not in table.mapped
    stated_positive = normalised(table.headers["positive"]) == "positive"
    if assumed and stated_positive and not any(row.has_number("score") for row in rows):
        log.warning("%s: not using the column label, which holds no scores", table.path)
        return read_pairs(replace(table, rows=iter(rows)))
    scores = [
        ScoredPair(row.required("anchor"), row.required("positive"), row.number_in("score"))
        for row in rows
    ]
    labels = {pair.score for pair in scores} - {-1}
    if assumed and labels == {0, 1, 2}:
        raise DataError(
            f"{table.path}: the labels 0, 1 and 2 may be entailment classes, where 0 is the "
            "match; if 2 is the most alike, pass --column score=label"
        )
    count_repeats(table, scores)
    return ScoredPairs.of(str(table.path), scores)
