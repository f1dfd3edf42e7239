"""Training rows from the part of a graph that is not held out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import chain, pairwise
from random import Random

from isotrope.corpus.base import Examples, match_key
from isotrope.corpus.contexts import Context
from isotrope.corpus.elements import Entity, Relation
from isotrope.corpus.names import masked_descriptions
from isotrope.corpus.recipe import Recipe
from isotrope.corpus.siblings import Siblings
from isotrope.corpus.variants import Synonyms, perturbed

_DESCRIPTIONS_PER_ENTITY = 8
_DRAWS_PER_SIBLING = 8  # some draws are repeats, or known matches

# How an entity is written on the document side. A row's negatives are written like its positive.
_TEXT, _DESCRIPTION, _NAME = range(3)
_Row = tuple[str, str, int]  # anchor, positive, and the positive's form


class GraphRows:
    """`kept` are the entities to train on. No text whose match key is in `hidden` gets out."""

    def __init__(
        self,
        kept: list[Entity],
        relations: list[Relation],
        contexts: list[Context],
        hidden: set[str],
        recipe: Recipe,
    ) -> None:
        self._kept = kept
        self._all_relations = relations
        self._hidden = hidden
        self._recipe = recipe
        self._chance = Random(recipe.seed)
        self._contexts: defaultdict[str, list[Context]] = defaultdict(list)
        for context in contexts:
            for entity_id in context.related:
                self._contexts[entity_id].append(context)
        self._examples = Examples()
        self._origins: list[tuple[str, int]] = []  # each row's entity and form, for siblings

    def examples(self, kinds: tuple[str, ...], *, or_bare_names: bool) -> Examples:
        """With `or_bare_names`, where most entities give no row, those meet their own names."""
        makers = [maker for kind, maker in self._makers().items() if kind in kinds]
        needs_every_group = or_bare_names or self._recipe.siblings or "neighbours" in kinds
        unused = []
        for entity in self._kept:
            text = entity.text
            rows = [row for maker in makers for row in maker(entity, text)]
            if rows or needs_every_group:
                before = len(self._examples)
                self._add_entity(entity, text, rows)
                if len(self._examples) == before:
                    unused.append(entity)
        if or_bare_names and len(unused) > len(self._kept) / 2:
            for entity in unused:
                if self._visible(entity.name):
                    self._add(entity, entity.name, entity.name, _NAME)
        if "neighbours" in kinds:
            self._add_neighbours()
        if self._recipe.siblings:
            self._add_siblings()
        return self._examples

    def _makers(self) -> dict[str, Callable[[Entity, str], Iterable[_Row]]]:
        return {
            "aliases": lambda entity, text: [(alias, text, _TEXT) for alias in entity.mentions],
            "descriptions": self._descriptions,
            "relations": lambda entity, text: self._sentences("relations", entity, text),
            "mentions": lambda entity, text: self._sentences("mentions", entity, text),
            "synonyms": self._synonyms,
            "perturbations": self._perturbations,
        }

    def _descriptions(self, entity: Entity, _: str) -> list[_Row]:
        if self._recipe.positives is None and entity.mentions:  # its aliases teach more
            return []
        descriptions = masked_descriptions(entity)[:_DESCRIPTIONS_PER_ENTITY]
        return [(entity.name, description, _DESCRIPTION) for description in descriptions]

    def _sentences(self, kind: str, entity: Entity, text: str) -> list[_Row]:
        contexts = self._contexts.get(entity.id, ())
        return [(c.text, text, _TEXT) for c in contexts if c.kind == kind and entity.id in c.about]

    def _synonyms(self, entity: Entity, text: str) -> Iterator[_Row]:
        mentions = entity.mentions
        yield from ((alias, entity.name, _NAME) for alias in mentions)
        yield from ((alias, other, _NAME) for alias, other in pairwise(mentions))
        for variant in self._word_swaps.substituted(entity.name, self._chance):
            yield variant, text, _TEXT

    def _perturbations(self, entity: Entity, text: str) -> Iterator[_Row]:
        for name in filter(self._visible, (entity.name, *entity.mentions)):
            yield from ((variant, text, _TEXT) for variant in perturbed(name, self._chance))

    def _add_entity(self, entity: Entity, text: str, rows: list[_Row]) -> None:
        own = [entity.name, text, *entity.aliases]
        own += (side for row in rows for side in row[:2])
        own += (context.text for context in self._contexts.get(entity.id, ()))
        if self._recipe.siblings:
            own += masked_descriptions(entity)[:1]
        visible = dict.fromkeys(filter(self._visible, dict.fromkeys(own)))
        for anchor, positive, form in rows:
            if anchor in visible and positive in visible:
                self._add(entity, anchor, positive, form)
        self._examples.groups.append(tuple(visible))

    def _add(self, entity: Entity, anchor: str, positive: str, form: int) -> None:
        self._examples.add(anchor, positive, type=entity.type)
        if self._recipe.siblings:
            self._origins.append((entity.id, form))

    def _add_neighbours(self) -> None:
        texts = {e.id: text for e in self._kept if self._visible(text := e.text)}
        for source, target in dict.fromkeys(relation[:2] for relation in self._relations()):
            if source in texts and target in texts and texts[source] != texts[target]:
                self._add(self._by_id[target], texts[source], texts[target], _TEXT)
                self._examples.groups.append((texts[source], texts[target]))

    def _add_siblings(self) -> None:
        siblings, most = Siblings(self._relations()), self._recipe.siblings
        groups_of: defaultdict[str, set[int]] = defaultdict(set)
        for number, group in enumerate(self._examples.groups):
            for text in group:
                groups_of[match_key(text)].add(number)

        @cache
        def written(entity_id: str, form: int) -> tuple[str, set[int]]:
            entity = self._by_id[entity_id]
            if form == _DESCRIPTION:
                text = next(chain(masked_descriptions(entity), [entity.text]))
            else:
                text = entity.name if form == _NAME else entity.text
            return text, groups_of[match_key(text)]  # a hidden text is in no group

        for row, (entity_id, form) in enumerate(self._origins):
            own = groups_of[match_key(self._examples.anchors[row])]
            negatives: dict[str, None] = {}
            for sibling in siblings.draw(entity_id, most * _DRAWS_PER_SIBLING, self._chance):
                text, groups = written(sibling, form)
                if groups and groups.isdisjoint(own):
                    negatives[text] = None
                    if len(negatives) == most:
                        break
            self._examples.negatives[row] = tuple(negatives)

    def _visible(self, text: str) -> bool:
        return match_key(text) not in self._hidden

    def _relations(self) -> Iterator[Relation]:
        kept = self._by_id
        return (r for r in self._all_relations if r.source in kept and r.target in kept)

    @cached_property
    def _by_id(self) -> dict[str, Entity]:
        return {entity.id: entity for entity in self._kept}

    @cached_property
    def _word_swaps(self) -> Synonyms:
        return Synonyms(self._kept)
