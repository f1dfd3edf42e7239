"""A knowledge graph: what it trains on, and what it asks of held-out entities."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from isotrope.corpus.base import (
    Corpus,
    Examples,
    Linking,
    Split,
    collector_paused,
    match_key,
    position,
)
from isotrope.corpus.contexts import Context, find_contexts
from isotrope.corpus.elements import Entity, Relation, TextUnit
from isotrope.corpus.graph_rows import GraphRows
from isotrope.corpus.names import masked_descriptions
from isotrope.corpus.recipe import AUTOMATIC, Recipe

# Aliases are enough to train on when this share, and this number, of the entities have one.
_ALIASED_SHARE = 0.25
_ALIASED_ENTITIES = 100


@dataclass(frozen=True)
class Graph(Corpus):
    source: str
    entities: list[Entity]
    relations: list[Relation]
    release: str = ""  # the version that the file states, if it does
    text_units: list[TextUnit] = field(default_factory=list)

    def summary(self) -> str:
        aliases = sum(len(entity.aliases) for entity in self.entities)
        return (
            f"{len(self.entities):,} entities, {aliases:,} aliases "
            f"and {len(self.relations):,} relations"
        ) + (f", with {len(self.text_units):,} text units" if self.text_units else "")

    def documents(self) -> dict[str, str]:
        return {entity.id: entity.text for entity in self.entities}

    def columns(self) -> dict[str, list[str]]:
        return {
            "entities": [entity.text for entity in self.entities],
            "aliases": [alias for entity in self.entities for alias in entity.aliases],
        }

    @collector_paused()
    def examples(self, split: Split, recipe: Recipe = AUTOMATIC) -> Examples:
        self._check(recipe)
        mixed = recipe.positives is None and not self._aliases_suffice
        automatic = ("aliases", "descriptions", "relations", "mentions") if mixed else ("aliases",)
        kinds = recipe.positives or automatic
        held_out = self.held_out(split)
        ids = {entity.id for entity in held_out}
        hidden = _keys_of(held_out)
        if "descriptions" in kinds or recipe.siblings:
            hidden.update(match_key(text) for e in held_out for text in masked_descriptions(e))
        contexts = self._contexts if {"relations", "mentions"} & set(kinds) else []
        return GraphRows(
            [entity for entity in self.entities if entity.id not in ids],
            self.relations,
            [context for context in contexts if ids.isdisjoint(context.related)],
            hidden,
            recipe,
        ).examples(kinds, or_bare_names=mixed)

    @collector_paused()
    def visible_texts(self, split: Split, rows: Examples) -> tuple[list[str], list[str]]:
        """Also the name and the text of each kept entity that is in no training row."""
        hidden = _keys_of(self.held_out(split))
        queries, documents = super().visible_texts(split, rows)

        def joined(own: list[str], more: Iterable[str]) -> list[str]:
            return list(dict.fromkeys([*own, *(t for t in more if match_key(t) not in hidden)]))

        names, texts = (e.name for e in self.entities), (e.text for e in self.entities)
        return joined(queries, names), joined(documents, texts)

    @collector_paused()
    def linking(self, split: Split) -> Linking:
        """Aliases, and where those are few relation texts and mentions, against entity texts.

        With none of these to ask, it is `naming`.
        """
        queries = _new(self._queries(split), self._queries(Split(split.after)))
        if not queries and not self._aliases_suffice and any(e.description for e in self.entities):
            return self.naming(split)
        return self.linking_of(queries)

    @collector_paused()
    def linking_of(self, queries: Iterable[str]) -> Linking:
        """Names, aliases or sentences of this graph, against all entity texts."""
        texts = self.documents()
        names = ((name, texts[e.id]) for e in self.entities for name in (e.name, *e.aliases))
        sentences = ((c.text, texts[i]) for c in self._asked_contexts for i in c.related)
        return Linking.of(queries, texts.values(), chain(names, sentences))

    @collector_paused()
    def naming(self, split: Split) -> Linking:
        """Held-out names against all descriptions, each with its own entity's names masked."""
        masked = {e.id: text for e in self.entities for text in masked_descriptions(e)[:1]}

        def names(part: Split) -> Iterator[str]:
            return (entity.name for entity in self.held_out(part) if entity.id in masked)

        links = ((e.name, masked[e.id]) for e in self.entities if e.id in masked)
        return Linking.of(_new(names(split), names(Split(split.after))), masked.values(), links)

    def _queries(self, split: Split) -> Iterator[str]:
        held_out = self.held_out(split)
        ids = {entity.id for entity in held_out}
        yield from (mention for entity in held_out for mention in entity.mentions)
        yield from (c.text for c in self._asked_contexts if not ids.isdisjoint(c.about))

    def held_out(self, split: Split) -> list[Entity]:
        placed = zip(self.entities, self._positions, strict=True)
        return [entity for entity, place in placed if split.after <= place < split.holdout]

    def _check(self, recipe: Recipe) -> None:
        for kind in recipe.positives or ():
            if lacking := self._lacking(kind):
                raise self._lacks(lacking, f"the positives {kind!r}")
        if recipe.siblings and not self.relations:
            raise self._lacks("relations", "siblings")

    def _lacking(self, kind: str) -> str | None:
        if kind in ("aliases", "synonyms") and not any(e.mentions for e in self.entities):
            return "aliases"
        if kind == "descriptions" and not any(map(masked_descriptions, self.entities)):
            return "descriptions"
        if kind == "neighbours" and not self.relations:
            return "relations"
        if kind in ("relations", "mentions") and not any(c.kind == kind for c in self._contexts):
            return "relation descriptions" if kind == "relations" else "mentions in text units"
        return None

    @cached_property
    def _positions(self) -> "array[float]":
        return array("d", (position(entity.id) for entity in self.entities))

    @cached_property
    def _aliases_suffice(self) -> bool:
        enough = max(_ALIASED_ENTITIES, _ALIASED_SHARE * len(self.entities))
        aliased = (entity for entity in self.entities if entity.mentions)
        return any(count >= enough for count, _ in enumerate(aliased, 1))

    @cached_property
    def _contexts(self) -> list[Context]:
        return find_contexts(self.entities, self.relations, self.text_units)

    @property
    def _asked_contexts(self) -> list[Context]:
        return [] if self._aliases_suffice else self._contexts


def _keys_of(held_out: list[Entity]) -> set[str]:
    """A kept entity may share a text with a held-out one. Training on it would leak."""
    return {match_key(text) for e in held_out for text in (e.name, e.text, *e.aliases)}


def _new(queries: Iterable[str], earlier: Iterable[str]) -> list[str]:
    """A validation split must not ask what the test split before it asks."""
    asked = set(map(match_key, earlier))
    return [query for query in queries if match_key(query) not in asked]
