"""What a graph is made of."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from isotrope.corpus.base import DataError, count_left_out, match_key
from isotrope.corpus.template import NATIVE, render


@dataclass(frozen=True, slots=True)
class Entity:
    id: str
    name: str
    description: str = ""  # several descriptions take a line each
    aliases: tuple[str, ...] = ()
    type: str = ""
    template: str = field(default=NATIVE, compare=False, repr=False)

    @property
    def text(self) -> str:
        return render(self.template, self.name, self.description, self.type)

    @property
    def mentions(self) -> list[str]:
        """The distinct aliases that are not simply the name again."""
        if not self.aliases:
            return []
        distinct = {match_key(alias): alias for alias in self.aliases}
        distinct.pop(match_key(self.name), None)
        return list(distinct.values())


class Relation(NamedTuple):
    source: str
    target: str
    relation: str
    description: str = ""


class TextUnit(NamedTuple):
    """A passage, with the ids of the entities that were extracted from it."""

    text: str
    entities: tuple[str, ...]


Located = Iterable[tuple[object, Entity]]  # each with where it was read


def named_entities(source: object, located: Located) -> Located:
    """Nameless ones are counted aloud."""
    read = nameless = 0
    for each in located:
        read += 1
        if each[1].name:
            yield each
        else:
            nameless += 1
    if read == nameless:
        raise DataError(f"{source} has no entity with a name; choose one with --column name=HEADER")
    count_left_out(source, nameless, "entities with no name")


def distinct_entities(source: object, located: Located) -> list[Entity]:
    """Each named entity once. Repeated ones are counted aloud."""
    entities: dict[str, Entity] = {}
    repeated = 0
    for where, entity in named_entities(source, located):
        if (earlier := entities.setdefault(entity.id, entity)) is not entity:
            if earlier != entity:
                raise DataError(
                    f"{where}: the id {entity.id!r} already belongs to a row for {earlier.name!r}"
                )
            repeated += 1
    count_left_out(source, repeated, "repeated entities")
    return list(entities.values())


def connect(
    source: object,
    entities: list[Entity],
    relations: Iterable[tuple[str, str, str, str]],
    *,
    by_name: bool = False,
) -> list[Relation]:
    """The distinct relations that have both ends among `entities`. The rest are counted aloud."""
    # Edges share the entities' id strings. Of two entities with one name, the first is meant.
    ids = {entity.name if by_name else entity.id: entity.id for entity in reversed(entities)}
    kinds: dict[str, str] = {}
    kept: dict[Relation, None] = {}
    read = dangling = 0
    for start, end, kind, description in relations:
        read += 1
        if (head := ids.get(start)) is not None and (tail := ids.get(end)) is not None:
            kept[Relation(head, tail, kinds.setdefault(kind, kind), description)] = None
        else:
            dangling += 1
    count_left_out(source, dangling, "relations that name an unknown entity")
    count_left_out(source, read - dangling - len(kept), "repeated relations")
    return list(kept)
