"""Anchors with their positives and, optionally, negatives."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from isotrope.corpus.base import Document, Examples, Linking, Split, count_left_out, match_key
from isotrope.corpus.flat import FlatCorpus
from isotrope.corpus.layouts import Layout, normalised
from isotrope.corpus.tables import Table

log = logging.getLogger(__name__)

PAIRS = Layout(
    "pairs",
    ("anchor", "positive"),
    ("negative", "negatives"),
    {"anchor": "query|sentence_?1", "positive": "pos|sentence_?2", "negatives": "neg"},
)


class Pair(NamedTuple):
    anchor: str
    positive: str
    negatives: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pairs(FlatCorpus):
    source: str
    pairs: list[Pair]

    def summary(self) -> str:
        return f"{len(self.pairs):,} pairs"

    def documents(self) -> dict[str, str]:
        """Pairs have no ids, so each distinct text is its own."""
        return {t: t for pair in self.pairs for t in (pair.anchor, pair.positive, *pair.negatives)}

    def columns(self) -> dict[str, list[str]]:
        return {
            "anchors": [pair.anchor for pair in self.pairs],
            "positives": [pair.positive for pair in self.pairs],
        }

    def linking(self, split: Split) -> Linking:
        return link_pairs(self.pairs, self.pairs, split)

    def _hidden(self, split: Split) -> set[str]:
        return held_out_keys((pair.anchor for pair in self.pairs), split)

    def _rows(self, hidden: set[str], chance: Random) -> Examples:
        examples = Examples()
        positives: defaultdict[str, list[str]] = defaultdict(list)
        for anchor, positive, negatives in self.pairs:
            if match_key(anchor) in hidden or match_key(positive) in hidden:
                continue
            kept = tuple(negative for negative in negatives if match_key(negative) not in hidden)
            examples.add(anchor, positive, kept)
            positives[match_key(anchor)].append(positive)
        examples.groups = [(anchor, *known) for anchor, known in positives.items()]
        return examples


def held_out_keys(texts: Iterable[str], split: Split) -> set[str]:
    return set(filter(split.holds_out, map(match_key, texts)))


def link_pairs(asked: list[Pair], pool: list[Pair], split: Split) -> Linking:
    """The held-out anchors of `asked`, against the positives and negatives of `pool`."""
    queries = (pair.anchor for pair in asked if split.holds_out(match_key(pair.anchor)))
    candidates = (text for pair in pool for text in (pair.positive, *pair.negatives))
    return Linking.of(queries, candidates, (pair[:2] for pair in asked))


def count_repeats(table: Table, pairs: Sequence[Hashable]) -> None:
    if repeats := len(pairs) - len(set(pairs)):
        log.warning("%s: has %d repeated pairs, which weigh more", table.path, repeats)


def read_pairs(table: Table) -> Pairs:
    pairs = list(_pairs(table))
    count_repeats(table, pairs)
    return Pairs(str(table.path), pairs)


def pair_documents(table: Table) -> Iterator[Document]:
    for anchor, positive, negatives in _pairs(table):
        yield from ((table.path, text, text) for text in (anchor, positive, *negatives))


def _pairs(table: Table) -> Iterator[Pair]:
    listed = normalised(table.headers["positive"]) == "pos"  # FlagEmbedding's is a list
    unanswered = 0
    for row in table.rows:
        anchor, negatives = row.required("anchor"), row.items("negatives")
        if isinstance(row.cells.get("negative"), list):
            negatives += row.items("negative")
        elif negative := row.optional("negative"):
            negatives += (negative,)
        if listed or isinstance(row.cells.get("positive"), list):
            positives = row.items("positive", separator=None)
        else:
            positives = (row.required("positive"),)
        unanswered += not positives
        yield from (Pair(anchor, positive, negatives) for positive in positives)
    count_left_out(table.path, unanswered, "rows with no positive")
