"""The output tables of Microsoft's GraphRAG. Before 2.0 their names start with create_final_."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from isotrope.corpus.elements import Entity, Located, TextUnit, connect, distinct_entities
from isotrope.corpus.extracted import unquoted
from isotrope.corpus.graph import Graph
from isotrope.corpus.layouts import Layout
from isotrope.corpus.native import RELATIONS, aliases_in, relation_rows
from isotrope.corpus.options import ReadOptions
from isotrope.corpus.rows import Row
from isotrope.corpus.tables import EmptyTableError, Table, read_table, table_in

GRAPHRAG_ENTITIES = Layout(
    "entities",
    ("id", "human_readable_id", "name"),
    ("description", "aliases", "type"),
    {"name": "title"},
    exported=True,
)
_RELATIONSHIPS = replace(RELATIONS, exported=True)
_TEXT_UNITS = Layout("texts", ("text",), ("entity_ids",), exported=True)
_TEMPLATE = "{name}:{description}"


def read_graphrag(
    source: Path, table: Table, relationships: Path | None, options: ReadOptions
) -> Graph:
    entities = distinct_entities(table.path, graphrag_entities(table, options))
    edges = (
        (_value(row, "source"), _value(row, "target"), "", _value(row, "description"))
        for row in relation_rows(relationships, options, _RELATIONSHIPS)
    )
    relations = connect(relationships, entities, edges, by_name=True)
    units = list(_text_units(source, options.encoding)) if source.is_dir() else []
    return Graph(str(source), entities, relations, text_units=units)


def graphrag_entities(table: Table, options: ReadOptions) -> Located:
    return ((row, _entity(row, options.template or _TEMPLATE)) for row in table.rows)


def _value(row: Row, column: str) -> str:
    return unquoted(row.optional(column))


def _entity(row: Row, template: str) -> Entity:
    name, description, kind = (_value(row, column) for column in ("name", "description", "type"))
    return Entity(row.required("id"), name, description, aliases_in(row), kind, template)


def _text_units(folder: Path, encoding: str) -> Iterator[TextUnit]:
    if path := table_in(folder, "text_units", "create_final_text_units"):
        with suppress(EmptyTableError):
            for row in read_table(path, ReadOptions(encoding=encoding), _TEXT_UNITS).rows:
                yield TextUnit(row.optional("text"), row.items("entity_ids"))
