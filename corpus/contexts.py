"""Sentences about entities, from relation texts and from text units."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from isotrope.corpus.elements import Entity, Relation, TextUnit
from isotrope.corpus.names import NameIndex, words

_MENTIONS_PER_ENTITY = 16  # or a story's hero would be most of the data
_MENTION_WORDS = range(6, 121)
_SHORTEST_RELATION_WORDS = 3

_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|No|vs))(?<!\bMrs)[.!?][\"'”’)]{0,2}(?= [^a-z])"
    r"|[。！？][”’」）]{0,2}"
)
_FINISHED = re.compile(r"[.!?。！？][\"'”’」）)]{0,2}$")


@dataclass(slots=True)
class Context:
    text: str
    kind: str  # "relations" or "mentions"
    about: dict[str, None] = field(default_factory=dict)  # the ids that it is paired with
    related: dict[str, None] = field(default_factory=dict)  # those, and all others that it names


def find_contexts(
    entities: list[Entity], relations: list[Relation], units: list[TextUnit]
) -> list[Context]:
    """Distinct sentences, without those that only repeat a part of an entity's text."""
    described = [relation for relation in relations if relation.description]
    if not described and not units:
        return []
    index, by_id = NameIndex(entities), {entity.id: entity for entity in entities}
    copied = {words(sentence) for e in entities for sentence in _sentences(e.description)}
    found: dict[tuple[str, ...], Context] = {}
    mentions: Counter[str] = Counter()

    @cache
    def plain_text(entity_id: str) -> str:
        return "".join(words(by_id[entity_id].text))

    def add(context: Context, key: tuple[str, ...], about: list[str], related: list[str]) -> None:
        context = found.setdefault(key, context)
        context.about |= dict.fromkeys(about)
        context.related |= dict.fromkeys([*about, *related])

    for source, target, _, description in described:
        for line in description.splitlines():
            for place, sentence in enumerate(_sentences(line)):
                named = index.named_in(key := words(sentence))
                # A later sentence that names neither end leans on the ones before it.
                stands_alone = not place or source in named or target in named
                if stands_alone and len(key) >= _SHORTEST_RELATION_WORDS:
                    add(Context(sentence, "relations"), key, [source, target], named)
    for unit in units:
        extracted = set(unit.entities)
        for sentence in _whole_sentences(unit.text):
            if len(key := words(sentence)) in _MENTION_WORDS and key not in found:
                named = list(dict.fromkeys(index.named_in(key)))
                about = [i for i in named if i in extracted and mentions[i] < _MENTIONS_PER_ENTITY]
                if about:
                    mentions.update(about)
                    add(Context(sentence, "mentions"), key, about, named)
    return [
        context
        for key, context in found.items()
        if key not in copied and not any("".join(key) in plain_text(i) for i in context.related)
    ]


def _sentences(text: str) -> list[str]:
    return list(filter(None, map(str.strip, _SENTENCE_END.sub("\\g<0>\n", text).splitlines())))


def _whole_sentences(passage: str) -> Iterator[str]:
    """Passages have wrapped lines, and are cut in the middle of a sentence at both ends."""
    for paragraph in re.split(r"\n[ \t\r]*\n", passage):
        for sentence in _sentences(" ".join(paragraph.split())):
            if not sentence[0].islower() and _FINISHED.search(sentence):
                yield sentence
