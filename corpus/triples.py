"""Triples of ids beside a file that gives each id a text, as link-prediction sets come."""

from dataclasses import replace
from pathlib import Path

from isotrope.corpus.elements import Entity, Located, connect, distinct_entities
from isotrope.corpus.graph import Graph
from isotrope.corpus.lines import read_lines
from isotrope.corpus.native import RELATIONS, relation_rows, relations_from
from isotrope.corpus.options import ReadOptions
from isotrope.corpus.rows import Row
from isotrope.corpus.tables import has_table

TEXTS_FILE = "entity2text.txt"

_HEAD_RELATION_TAIL = {"source": "1", "relation": "2", "target": "3"}
_TEMPLATE = "{name}, {description}"  # which gives the file's own text back


def read_triples(path: Path, options: ReadOptions) -> Graph:
    options.allow_columns(path, "relations")
    entities = distinct_entities(path.with_name(TEXTS_FILE), triples_entities(path, options))
    if not options.columns and not has_table(path, options, RELATIONS):
        options = replace(options, columns=_HEAD_RELATION_TAIL)
    edges = relations_from(relation_rows(path, options, RELATIONS))
    return Graph(str(path), entities, connect(path, entities, edges))


def triples_entities(triples: Path, options: ReadOptions) -> Located:
    path, template = triples.with_name(TEXTS_FILE), options.template or _TEMPLATE
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if line.strip():
            row, (key, tab, text) = Row(path, number, {}), line.partition("\t")
            if not tab:
                raise row.error("expected an id, a tab and a text")
            name, _, description = text.strip().partition(", ")
            yield row, Entity(key.strip(), name.strip(), description.strip(), template=template)
