"""What a corpus lets us ask. Each task is built once, and every model is asked the same."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from isotrope.corpus import Corpus, Entity, Graph, Labelled, Linking, ScoredPair, ScoredPairs, Split
from isotrope.corpus.base import match_key, position
from isotrope.evaluation import slices
from isotrope.evaluation.classes import Classes, Typed
from isotrope.evaluation.figures import LeftOutError
from isotrope.evaluation.geometry import SAMPLE, sample_of
from isotrope.evaluation.network import Edges
from isotrope.evaluation.ranking import Places
from isotrope.evaluation.scores import MAX_QUERIES, limited

EVERYTHING = Split(1.0)
FEWEST = 10  # items for a score, beyond linking itself

_NO_TYPE = ("", "unknown")
_NEIGHBOUR_QUERIES = 2000


@dataclass(frozen=True)
class Paths:
    mentions: Linking  # one held-out mention of each entity
    paths: Places  # [P, hops + 1], of those
    hubs: Places  # [P]: the entity with the most edges on each path


@dataclass(frozen=True)
class Tasks:
    """A task that the data does not allow raises `LeftOutError`."""

    corpus: Corpus
    split: Split
    candidates: Corpus | None = None  # more to rank among; for labelled texts, the examples
    zero_shot: Corpus | None = None

    @cached_property
    def sample(self) -> list[str]:
        """The texts whose geometry is measured."""
        if isinstance(self.corpus, Graph | Labelled):  # their candidates may be few, or masked
            return sample_of(list(dict.fromkeys(self.corpus.documents().values())), SAMPLE)
        return sample_of(self._linking.candidates, SAMPLE)

    @property
    def asks_other_texts(self) -> bool:
        """Whether the queries are texts that `Corpus.documents` lacks."""
        return isinstance(self.corpus, Graph)

    @property
    def can_ask(self) -> bool:
        """Whether the split leaves any query. One aliased entity says so, without the long work."""
        aliased = isinstance(self.corpus, Graph) and any(e.mentions for e in self._held_out)
        return aliased or bool(self._linking.queries)

    @property
    def linking(self) -> Linking:
        if self._linking.queries:
            return self._linking
        if self.split != EVERYTHING and self.corpus.linking(EVERYTHING).queries:
            raise LeftOutError("training held out none of the queries")
        raise LeftOutError("the data has no aliases, descriptions or pairs")

    @cached_property
    def parts(self) -> dict[str, Places]:
        """Slices of the queries."""
        return slices.by_rarity(self.linking) | {"long": slices.long_ones(self.linking)}

    @cached_property
    def variants(self) -> dict[str, Linking]:
        """The queries, written otherwise."""
        task = self.linking
        found = {"typos": slices.with_typos(task), "stop_words": slices.with_stop_words(task)}
        if isinstance(self.corpus, Graph):
            names = (entity.name for entity in sample_of(self._held_out, MAX_QUERIES))
            found["misspelt_names"] = slices.with_typos(self.corpus.linking_of(names))
        return found

    @cached_property
    def scored_pairs(self) -> list[ScoredPair]:
        if not isinstance(self.corpus, ScoredPairs):
            raise LeftOutError("the data has no scored pairs")
        pairs = sample_of(self.corpus.held_out(self.split), MAX_QUERIES)
        if len(pairs) < FEWEST or len({pair.score for pair in pairs}) < 2:
            raise LeftOutError(f"it needs {FEWEST} held-out pairs, with different scores")
        return pairs

    @cached_property
    def unseen_domain(self) -> Linking:
        if self.zero_shot is None:
            raise LeftOutError("pass --zero-shot DATA, from a domain that was not trained on")
        return limited(self.zero_shot.linking(EVERYTHING))

    @cached_property
    def types(self) -> dict[str, str]:
        """By text."""
        corpora = [self.corpus, *filter(None, [self.candidates])]
        return {text: name for corpus in corpora for _, text, name in _typed(corpus)}

    @cached_property
    def classes(self) -> Classes:
        examples = list(_typed(self.candidates)) if self.candidates else []
        known: list[Typed] = [(text, name) for _, text, name in examples]
        asked: list[Typed] = []
        # Asked for everything, half still has to teach the classifiers.
        split = Split(0.5) if self.split == EVERYTHING and not examples else self.split
        for key, text, name in _typed(self.corpus):
            if split.holds_out(key):
                asked.append((text, name))
            elif not examples and position(key) >= split.holdout:
                known.append((text, name))
        return Classes.of(known, asked)

    @cached_property
    def edges(self) -> Edges:
        if not isinstance(self.corpus, Graph) or not self.corpus.relations:
            raise LeftOutError("the data has no relations")
        return Edges.of(self.corpus)

    @cached_property
    def connected(self) -> list[int]:
        """Held-out entities with a neighbour, numbered as in `edges`."""
        degrees = self.edges.degrees
        numbers = dict.fromkeys(self.edges.numbers[entity.id] for entity in self._held_out)
        found = sample_of([number for number in numbers if degrees[number]], _NEIGHBOUR_QUERIES)
        if len(found) < FEWEST:
            raise LeftOutError(f"fewer than {FEWEST} held-out entities have a neighbour")
        return found

    def paths(self, hops: int) -> Paths:
        """Paths on which every entity is held out, and has an alias."""
        edges = self.edges
        assert isinstance(self.corpus, Graph)
        aliases = {edges.numbers[e.id]: e.mentions[0] for e in self._held_out if e.mentions}
        among = list(aliases)
        paths = list(edges.paths(among, hops)) if among else []
        if len(paths) < FEWEST:
            raise LeftOutError(
                f"fewer than {FEWEST} paths have only held-out entities with an alias; "
                "a larger holdout gives more"
            )
        return _paths_task(self.corpus, edges, aliases, sample_of(paths, MAX_QUERIES // 4))

    @cached_property
    def _held_out(self) -> list[Entity]:
        assert isinstance(self.corpus, Graph)
        return self.corpus.held_out(self.split)

    @cached_property
    def _linking(self) -> Linking:
        if isinstance(self.corpus, Labelled) and isinstance(self.candidates, Labelled):
            return limited(self.corpus.linking(self.split, self.candidates))
        task = limited(self.corpus.linking(self.split))
        if self.candidates is None:
            return task
        more = self.candidates.documents().values()
        return replace(task, candidates=list(dict.fromkeys(chain(task.candidates, more))))


def _paths_task(graph: Graph, edges: Edges, aliases: dict[int, str], walks: list[Places]) -> Paths:
    entities = np.array(list(aliases))[np.array(walks)]
    mentions = graph.linking_of(aliases[number] for number in entities.ravel().tolist())
    places = {match_key(query): place for place, query in enumerate(mentions.queries)}
    paths = [[places[match_key(aliases[number])] for number in path] for path in entities.tolist()]
    hubs = entities[np.arange(len(entities)), edges.degrees[entities].argmax(axis=1)]
    return Paths(mentions, np.array(paths), hubs)


def _typed(corpus: Corpus) -> Iterator[tuple[str, str, str]]:
    """The key that splits it, the text and the type, of each text that has a type."""
    if isinstance(corpus, Graph):
        typed = (e for e in corpus.entities if e.type.casefold() not in _NO_TYPE)
        yield from ((entity.id, entity.text, entity.type) for entity in typed)
    elif isinstance(corpus, Labelled):
        yield from ((match_key(t), t, corpus.labels[key]) for key, t in corpus.texts.items())
