"""Entities that hang from the same neighbour, as hard negatives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import TypeVar

from isotrope.corpus.elements import Relation

_Item = TypeVar("_Item")


class Siblings:
    def __init__(self, relations: Iterable[Relation]) -> None:
        families: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for source, target, kind, _ in relations:
            families[target, kind].append(source)
            if not kind:  # an edge with no type has no direction either
                families[source, kind].append(target)
        self._families: defaultdict[str, list[list[str]]] = defaultdict(list)
        for family in families.values():
            if len(family) > 1:
                for member in family:
                    self._families[member].append(family)

    def draw(self, entity_id: str, most: int, chance: Random) -> Iterator[str]:
        """Up to `most` ids, which may repeat. The cost does not grow with a family's size."""
        families = _from_anywhere(self._families.get(entity_id, []), chance)
        members = (member for family in families for member in _from_anywhere(family, chance))
        return (member for member in islice(members, most) if member != entity_id)


def _from_anywhere(items: Sequence[_Item], chance: Random) -> Iterator[_Item]:
    start = int(chance.random() * len(items))
    return (items[(start + step) % len(items)] for step in range(len(items)))
