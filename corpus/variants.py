"""Other ways to write a text: slips of the hand, and synonyms swapped in."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from random import Random

from isotrope.corpus.base import match_key
from isotrope.corpus.elements import Entity

_SURFACES: tuple[Callable[[str], str], ...] = (
    str,
    str.lower,
    str.upper,
    str.title,
    lambda text: text.replace(" ", "-"),
    lambda text: text.replace("-", " ").replace("_", " "),
)
_SHORTEST_PERTURBED = 4  # a slip in a shorter text makes it another text
_TIMES_A_SWAP_IS_SEEN = 2


def perturbed(text: str, chance: Random) -> Iterator[str]:
    """One copy with a typo, in another case or spelling. Numbers are never changed."""
    places = [place for place in range(1, len(text) - 1) if text[place : place + 2].isalpha()]
    if places and len(text) >= _SHORTEST_PERTURBED:
        place = chance.choice(places)
        first, second = text[place], text[place + 1]
        slip = chance.choice([second, second + first, first + first + second])
        variant = chance.choice(_SURFACES)(text[:place] + slip + text[place + 2 :])
        if match_key(variant) not in match_key(text):
            yield variant


class Synonyms:
    """Words that stand in for each other: the one difference between a name and its alias."""

    def __init__(self, entities: Iterable[Entity]) -> None:
        seen = Counter(swap for entity in entities for swap in self._differences(entity))
        self._swaps: defaultdict[str, list[str]] = defaultdict(list)
        for (word, other), times in seen.items():
            if times >= _TIMES_A_SWAP_IS_SEEN:
                self._swaps[word].append(other)

    def substituted(self, name: str, chance: Random) -> Iterator[str]:
        """One copy with a word swapped, if any has a synonym."""
        words = name.split()
        places = [place for place, word in enumerate(words) if word.casefold() in self._swaps]
        if places and len(words) > 1:
            place = chance.choice(places)
            words[place] = chance.choice(self._swaps[words[place].casefold()])
            yield " ".join(words)

    @staticmethod
    def _differences(entity: Entity) -> Iterator[tuple[str, str]]:
        name = entity.name.casefold().split()
        for alias in (mention.casefold().split() for mention in entity.mentions):
            if len(alias) == len(name) > 1:
                changes = [(a, b) for a, b in zip(name, alias, strict=True) if a != b]
                if len(changes) == 1:
                    yield from (changes[0], changes[0][::-1])
