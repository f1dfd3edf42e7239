"""Finding and masking entities' names in running text, with or without spaces between words."""

import re
from collections import defaultdict
from collections.abc import Iterable

from isotrope.corpus.elements import Entity

MASK = "..."

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
_LETTER = re.compile(rf"[^\W_{_UNSPACED}]")
_WORD = re.compile(rf"[{_UNSPACED}]|{_LETTER.pattern}+")
_QUALIFIER = re.compile(r" ?[(（][^()（）]*[)）]$")
_ENDINGS = ("", "s", "es", "ed", "ing")
_SHORTEST_STEM = 4  # "ghost" gives away "ghostly", but "art" does not give away "party"


def words(text: str) -> tuple[str, ...]:
    """Lower-case words with no punctuation. A Chinese character counts as a word."""
    return tuple(_WORD.findall(text.casefold()))


def masked_descriptions(entity: Entity) -> list[str]:
    """The description without the entity's names, then each of its lines if it has several."""
    if not entity.description:
        return []
    names = _spellings(entity)
    masked = (_mask(" ".join(line.split()), names) for line in entity.description.splitlines())
    lines = list(dict.fromkeys(filter(_WORD.search, masked)))
    return ["\n".join(lines), *lines] if len(lines) > 1 else lines


def _spellings(entity: Entity) -> list[str]:
    names = [_folded(" ".join(name.split())) for name in (entity.name, *entity.aliases)]
    names += [_QUALIFIER.sub("", name).removeprefix("the ").strip(" '\"《》") for name in names]
    return sorted(dict.fromkeys(filter(None, names)), key=len, reverse=True)


def _folded(text: str) -> str:
    """Of the same length as `text`, so that places carry over."""
    return text.replace("İ", "i").lower().replace("’", "'").replace("-", " ").replace("_", " ")


def _mask(text: str, names: list[str]) -> str:
    # A regular expression for each entity would take minutes to compile on a large graph.
    folded = _folded(text)
    for name in names:
        kept, done, start = [], 0, folded.find(name)
        while start >= 0:
            end = start + len(name)
            first, last = start, end
            while first > done and _joined(folded, first):
                first -= 1
            while _joined(folded, last):
                last += 1
            whole = first == start and folded[end:last] in _ENDINGS
            telling = start == 0 or len(name) >= _SHORTEST_STEM
            if whole or (telling and not name[-1].isdigit()):
                kept.append(text[done:first])
                done = last
            start = folded.find(name, last)
        if kept:
            text = MASK.join([*kept, text[done:]])
            folded = _folded(text)
    return text


def _joined(text: str, place: int) -> bool:
    """Whether `place` is inside a word."""
    return bool(_LETTER.match(text, place) and _LETTER.match(text, place - 1))


class NameIndex:
    """Finds the entities that a text names, in time that does not grow with their number."""

    def __init__(self, entities: Iterable[Entity]) -> None:
        self._owners: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for entity in entities:
            for name in {words(name) for name in (entity.name, *entity.aliases) if len(name) > 1}:
                self._owners[name].append(entity.id)
        self._lengths: defaultdict[str, set[int]] = defaultdict(set)  # by first word
        for name in filter(None, self._owners):
            self._lengths[name[0]].add(len(name))

    def named_in(self, text: tuple[str, ...]) -> list[str]:
        """Entity ids, given a text's `words`. A name inside a longer name does not count."""
        found: list[str] = []
        covered = 0
        for start, word in enumerate(text):
            spans = (text[start : start + length] for length in self._lengths.get(word, ()))
            name = max((span for span in spans if span in self._owners), key=len, default=())
            if name and start + len(name) > covered:
                found += self._owners[name]
                covered = start + len(name)
        return found
