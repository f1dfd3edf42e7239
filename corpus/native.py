"""The native graph: a table of entities and, optionally, one of relations."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from isotrope.corpus.base import DataError
from isotrope.corpus.elements import Entity, Located, connect, distinct_entities
from isotrope.corpus.graph import Graph
from isotrope.corpus.layouts import Layout
from isotrope.corpus.options import ReadOptions
from isotrope.corpus.rows import Row
from isotrope.corpus.tables import EmptyTableError, Table, read_table
from isotrope.corpus.template import NATIVE

ENTITIES = Layout("entities", ("id", "name"), ("description", "aliases", "type"))
RELATIONS = Layout(
    "relations",
    ("source", "target"),
    ("relation", "description"),
    {"source": "head|subject", "target": "tail|object", "relation": "predicate|type"},
)

# People separate aliases with these too. Inside brackets, as in t(9;22), they are part of a name.
_OTHER_SEPARATOR = re.compile(r"[;；、，\n](?![^()（）]{0,40}[)）])")


def read_native(source: Path, table: Table, relations: Path | None, options: ReadOptions) -> Graph:
    entities = distinct_entities(table.path, native_entities(table, options))
    edges = relation_rows(relations, options, RELATIONS)
    return Graph(str(source), entities, connect(relations, entities, relations_from(edges)))


def native_entities(table: Table, options: ReadOptions) -> Located:
    return ((row, _entity(row, options.template or NATIVE)) for row in table.rows)


def relation_rows(path: Path | None, options: ReadOptions, layout: Layout) -> Iterable[Row]:
    if path is None and (mapped := options.headers("relations")):
        raise DataError(f"--column {next(iter(mapped))} needs a relations table; there is none")
    with suppress(EmptyTableError):
        return read_table(path, options, layout).rows if path else ()
    return ()


def relations_from(rows: Iterable[Row]) -> Iterator[tuple[str, str, str, str]]:
    for row in rows:
        description = row.optional("description") if "description" in row.cells else ""
        yield row.required("source"), row.required("target"), row.optional("relation"), description


def aliases_in(row: Row) -> tuple[str, ...]:
    return row.items("aliases", refuse=_OTHER_SEPARATOR)


def _entity(row: Row, template: str) -> Entity:
    return Entity(
        row.required("id"),
        row.required("name"),
        row.optional("description"),
        aliases_in(row),
        row.optional("type"),
        template,
    )
