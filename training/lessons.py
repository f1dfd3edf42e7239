"""The texts that a student learns from. A row is a pair only if its texts share a group."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, cycle

from isotrope.corpus import Examples

_ROWS_A_PASSAGE = 64
_PASSAGE_CHARACTERS = 200, 2000


def lessons(
    queries: Sequence[str], documents: Sequence[str], pairs: Examples, seed: int
) -> Examples:
    """Every text once or more, and a few long ones, joined from the documents.

    A query goes with its positive among `pairs`, and any other with a document by chance.
    """
    chance, rows, known = random.Random(seed), Examples(groups=pairs.groups), set(documents)
    partners = {
        anchor: positive
        for anchor, positive in zip(pairs.anchors, pairs.positives, strict=True)
        if anchor != positive and positive in known
    }
    for query in filter(partners.__contains__, queries):
        rows.add(query, partners[query])
    used = set(rows.positives)
    lone_queries = [query for query in queries if query not in partners]
    lone_documents = [document for document in documents if document not in used]
    count = max(len(lone_queries), len(lone_documents))
    lone_documents += (
        _passage(documents, chance) for _ in range((len(rows) + count) // _ROWS_A_PASSAGE)
    )

    def endless(lone: Sequence[str], every: Sequence[str]) -> Iterator[str]:
        return chain(chance.sample(lone, len(lone)), cycle(chance.sample(every, len(every))))

    left, right = endless(lone_queries, queries), endless(lone_documents, documents)
    for _ in range(max(len(lone_queries), len(lone_documents))):
        rows.add(next(left), next(right))
    return rows


def _passage(documents: Sequence[str], chance: random.Random) -> str:
    """A student that saw only short texts would be a poor copy on long ones."""
    length, passage = chance.randint(*_PASSAGE_CHARACTERS), chance.choice(documents)
    while len(passage) < length:
        passage += f". {chance.choice(documents)}"
    return passage
