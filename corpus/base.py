"""What every kind of data offers to training, evaluation and embedding."""

import gc
import hashlib
import logging
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

from isotrope.corpus.recipe import AUTOMATIC, Recipe

log = logging.getLogger(__name__)


class DataError(ValueError):
    """Data that cannot be used. The message names the file and, where there is one, the row."""


def count_left_out(source: object, count: int, what: str) -> None:
    if count:
        log.warning("%s: left out %d %s", source, count, what)


Document = tuple[object, str, str]  # where it was read, its id and its text


def match_key(text: str) -> str:
    """Texts that differ only in case and spacing count as one."""
    return " ".join(text.casefold().split())


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows form no cycles, and searching millions of them for one is slow."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def position(key: str) -> float:
    """Where a key falls in [0, 1)."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest(), "big") / 2**48


@dataclass(frozen=True)
class Split:
    """Holds out the keys with `after <= position(key) < holdout`.

    A key stays on its side however the data is ordered or grown, and a smaller share is part
    of every larger one. Trained models record only the share, so the hash must never change.
    """

    holdout: float = 0.1
    after: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.after <= self.holdout <= 1:
            raise ValueError(f"{self} needs 0 <= after <= holdout <= 1")

    def holds_out(self, key: str) -> bool:
        return self.after <= position(key) < self.holdout


@dataclass
class Examples:
    """Training rows, column by column. An anchor equal to its positive is two dropout views."""

    anchors: list[str] = field(default_factory=list)
    positives: list[str] = field(default_factory=list)
    negatives: list[tuple[str, ...]] = field(default_factory=list)
    # Texts that stand for one thing. Two texts of one group are never each other's negatives.
    groups: list[tuple[str, ...]] = field(default_factory=list)
    types: list[str] = field(default_factory=list)  # of each positive's entity; "" if unknown

    def add(
        self, anchor: str, positive: str, negatives: tuple[str, ...] = (), type: str = ""
    ) -> None:
        self.anchors.append(anchor)
        self.positives.append(positive)
        self.negatives.append(negatives)
        self.types.append(type)

    def __len__(self) -> int:
        return len(self.anchors)


@dataclass(frozen=True)
class Linking:
    """Queries to be matched against distinct candidates."""

    queries: list[str]
    candidates: list[str]
    answers: list[list[int]]  # for each query, the candidates that are right

    @classmethod
    def of(
        cls, queries: Iterable[str], candidates: Iterable[str], links: Iterable[tuple[str, str]]
    ) -> "Linking":
        """`links` holds (mention, candidate): a mention of several things is right with any."""
        numbers = {text: number for number, text in enumerate(dict.fromkeys(candidates))}
        distinct = {match_key(query): query for query in queries}
        answers: dict[str, set[int]] = {key: set() for key in distinct}
        for mention, candidate in links:
            if (found := answers.get(match_key(mention))) is not None:
                found.add(numbers[candidate])
        return cls(list(distinct.values()), list(numbers), [sorted(a) for a in answers.values()])

    def sample(self, queries: int, candidates: int) -> "Linking":
        """A seeded part of the queries, with their answers and enough other candidates."""
        chance = random.Random(0)
        asked = chance.sample(range(len(self.queries)), min(queries, len(self.queries)))
        links = [(self.queries[q], self.candidates[a]) for q in asked for a in self.answers[q]]
        others = max(0, min(candidates - len(links), len(self.candidates)))
        kept = [*(answer for _, answer in links), *chance.sample(self.candidates, others)]
        return Linking.of((self.queries[q] for q in asked), kept, links)


class Corpus(ABC):
    source: str  # the path that it was read from, for messages

    @abstractmethod
    def documents(self) -> dict[str, str]:
        """The texts to embed, by id."""

    @abstractmethod
    def examples(self, split: Split, recipe: Recipe = AUTOMATIC) -> Examples:
        """Training rows, with nothing in them that `linking` asks for under the same split."""

    @abstractmethod
    def linking(self, split: Split) -> Linking:
        """Held-out queries against all candidates."""

    @abstractmethod
    def summary(self) -> str: ...

    def visible_texts(self, split: Split, rows: Examples) -> tuple[list[str], list[str]]:
        """The distinct queries and documents that training may see, given the split's examples."""
        documents = chain(rows.positives, *filter(None, rows.negatives))
        return list(dict.fromkeys(rows.anchors)), list(dict.fromkeys(documents))

    def columns(self) -> dict[str, list[str]]:
        """Every kind of text that a model would read, by a plural noun for it."""
        return {"texts": list(self.documents().values())}

    def _lacks(self, what: str, setting: str) -> DataError:
        return DataError(f"{self.source} has no {what}; leave out {setting}")
