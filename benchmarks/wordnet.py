"""WordNet's nouns as entities, from the `data.noun` file of Princeton's WordNet 3.0."""

from pathlib import Path

from isotrope.corpus import Entity, Graph, Relation

_POINTERS = {"@": "hypernym", "@i": "instance hypernym"}
_FIRST_NOUN_FILE = 3
_TYPES = """top act animal artifact attribute body cognition communication event feeling food group
location motive object person phenomenon plant possession process quantity relation shape state
substance time"""


def read_graph(folder: Path) -> Graph:
    entities, relations = [], []
    types = dict(enumerate(_TYPES.split(), _FIRST_NOUN_FILE))
    for line in (folder / "data.noun").read_text(encoding="utf-8").splitlines():
        if line.startswith(" "):  # the licence
            continue
        head, _, gloss = line.partition(" | ")
        offset, lexical_file, _, word_count, *rest = head.split()
        words_end = 2 * int(word_count, 16)
        name, *aliases = (word.replace("_", " ") for word in rest[:words_end:2])
        definition = gloss.partition('; "')[0].strip()  # examples of use follow it
        entities.append(Entity(offset, name, definition, tuple(aliases), types[int(lexical_file)]))
        pointers = rest[words_end + 1 :]  # after their count, four fields each
        for symbol, target in zip(pointers[::4], pointers[1::4], strict=True):
            if symbol in _POINTERS:
                relations.append(Relation(offset, target, _POINTERS[symbol]))
    return Graph(str(folder), entities, relations)


def read_nouns(folder: Path) -> list[Entity]:
    return read_graph(folder).entities
