"""Ontologies in the OBO flat file format."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from isotrope.corpus.base import DataError
from isotrope.corpus.elements import Entity, Relation, connect
from isotrope.corpus.graph import Graph
from isotrope.corpus.lines import read_lines
from isotrope.corpus.options import ReadOptions
from isotrope.corpus.template import NATIVE

_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"\s*(\w*)')
_QUALIFIERS_OR_COMMENT = re.compile(r'\s(?:\{[\w:.-]+="|!)')
_ESCAPES = {"n": "\n", "t": "\t", "W": " "}


@dataclass
class _Stanza:
    path: Path
    kind: str  # "term", "typedef", or "" for the file's header
    line: int
    tags: defaultdict[str, list[tuple[int, str]]] = field(default_factory=lambda: defaultdict(list))

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"

    def error(self, problem: str, line: int | None = None) -> DataError:
        return DataError(f"{self.path}, line {line or self.line}: {problem}")

    def plain(self, tag: str) -> list[str]:
        values = (_QUALIFIERS_OR_COMMENT.split(value, 1)[0] for _, value in self.tags[tag])
        return [_unescape(value) for value in values]

    def single(self, tag: str) -> str:
        values = self.plain(tag)
        if len(set(values)) > 1:
            raise self.error(f"a second '{tag}'; is [Term] missing?", self.tags[tag][1][0])
        return values[0] if values else ""

    def quoted(self, tag: str) -> Iterator[tuple[str, str]]:
        """Each quoted text, with the word that follows it."""
        for line, value in self.tags[tag]:
            match = _QUOTED.match(value)
            if match is None:
                raise self.error(f"'{tag}' needs its text in double quotes", line)
            yield _unescape(match[1]), match[2]


def read_obo(path: Path, options: ReadOptions) -> Graph:
    """Terms that are not obsolete. Only exact synonyms are aliases: the rest name other things."""
    release = next(_stanzas(path, options.encoding)).single("data-version")
    entities: dict[str, Entity] = {}
    relations: list[Relation] = []
    for term, entity in obo_entities(path, options):
        if entities.setdefault(entity.id, entity) != entity:
            raise term.error(f"the id {entity.id!r} already belongs to another term")
        relations += (Relation(entity.id, parent, "is_a") for parent in term.plain("is_a"))
        for relationship in term.plain("relationship"):
            kind, _, target = relationship.partition(" ")
            relations.append(Relation(entity.id, target.strip(), kind))
    terms = list(entities.values())
    return Graph(str(path), terms, connect(str(path), terms, relations), release)


def obo_entities(path: Path, options: ReadOptions) -> Iterator[tuple[_Stanza, Entity]]:
    options.allow_columns(path)
    found = False
    for term in _stanzas(path, options.encoding):
        if term.kind == "term" and term.single("is_obsolete").lower() != "true":
            found = True
            yield term, _entity(term, options.template or NATIVE)
    if not found:
        raise DataError(f"{path} has no [Term] that is not obsolete")


def _entity(term: _Stanza, template: str) -> Entity:
    term_id = term.single("id")
    if not term_id:
        raise term.error("this term has no 'id'")
    name = term.single("name")
    if not name:
        raise term.error(f"the term {term_id} has no 'name'")
    exact = [text for text, scope in term.quoted("synonym") if scope.upper() == "EXACT"]
    exact += [text for text, _ in term.quoted("exact_synonym")]
    description = next((text for text, _ in term.quoted("def")), "")
    aliases = tuple(dict.fromkeys(filter(None, exact)))
    return Entity(term_id, name, description, aliases, term.single("namespace"), template)


def _stanzas(path: Path, encoding: str) -> Iterator[_Stanza]:
    stanza = _Stanza(path, "", 1)
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        if line.startswith("["):
            yield stanza
            stanza = _Stanza(path, line[1:].partition("]")[0].strip().lower(), number)
        elif line and not line.startswith("!"):
            tag, colon, value = line.partition(":")
            if not colon:
                raise stanza.error(f"expected 'tag: value', not {line[:60]!r}", number)
            stanza.tags[tag.strip().lower()].append((number, value.strip()))
    yield stanza


def _unescape(value: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value).strip()
