"""Neo4j's CSV: one file from `apoc.export.csv`, or a folder in the `neo4j-admin import` format."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from isotrope.corpus.base import DataError
from isotrope.corpus.elements import Entity, Located, connect, distinct_entities
from isotrope.corpus.graph import Graph
from isotrope.corpus.grids import csv_grid
from isotrope.corpus.layouts import Layout
from isotrope.corpus.native import aliases_in
from isotrope.corpus.options import ReadOptions
from isotrope.corpus.rows import Row
from isotrope.corpus.tables import EmptyTableError, Table, read_table
from isotrope.corpus.template import NATIVE

log = logging.getLogger(__name__)

_NODES = Layout(
    "entities",
    ("_id",),
    ("name", "title", "description", "aliases", "type", "_labels"),
    {"_id": r"[^:]*:id([({].*)?", "_labels": "[^:]*:label"},
    exported=True,
)
_RELATIONSHIPS = Layout(
    "relations",
    ("_start", "_end"),
    ("relation", "description"),
    {
        "_start": r"[^:]*:start_id([({].*)?",
        "_end": r"[^:]*:end_id([({].*)?",
        "relation": "_type|[^:]*:type",
    },
    exported=True,
)
_ID_SPACE = re.compile(r":\w+\((.+?)\)")


def is_neo4j(path: Path, encoding: str) -> bool:
    """A bare `_id` is not enough: MongoDB's exports have one too."""
    if path.suffix.lower() not in (".csv", ".tsv"):
        return False
    header = _header(path, encoding)
    nodes = _NODES.locate(header, {})
    typed = "_id" in nodes and ("_labels" in nodes or ":" in header[nodes["_id"]])
    return typed or _RELATIONSHIPS.fits(header, {})


def read_neo4j(source: Path, files: list[Path], options: ReadOptions) -> Graph:
    located, spaces = neo4j_entities(source, files, options)
    entities = distinct_entities(source, located)
    relationships = _tables(source, files, options, _RELATIONSHIPS)
    edges = (edge for table in relationships for edge in _edges(table, spaces))
    return Graph(str(source), entities, connect(source, entities, edges))


def neo4j_entities(source: Path, files: list[Path], options: ReadOptions) -> tuple[Located, bool]:
    """And whether their ids carry their id space."""
    options.allow_columns(source, "entities", "relations")
    nodes = _tables(source, files, options, _NODES)
    if not nodes:
        raise DataError(
            f"{source} has no Neo4j nodes; name the folder that holds them, "
            "with each header in the same file as its rows"
        )
    # Ids are distinct only within their space, so they carry it where there are several.
    spaces = len({_space(table, "_id") for table in nodes}) > 1
    template = options.template or NATIVE
    return (pair for table in nodes for pair in _entities(table, spaces, template)), spaces


def _header(path: Path, encoding: str) -> list[str]:
    """The first row with several cells, since one further down may only look like a header."""
    return csv_grid(path, encoding, lambda cells: sum(map(bool, cells)) > 1).header


def _tables(source: Path, files: list[Path], options: ReadOptions, layout: Layout) -> list[Table]:
    """Labels differ in their properties, so a mapped one need only be in one of the files."""
    mapped, tables = options.headers(layout.table), []
    unused = dict(mapped)
    for path in files:
        header = _header(path, options.encoding)
        if layout.fits(header, {}):
            own = {c: mapped[c] for c in layout.locate(header, mapped) if c in mapped}
            unused = {column: name for column, name in unused.items() if column not in own}
            columns = {f"{layout.table}.{column}": name for column, name in own.items()}
            try:
                tables.append(read_table(path, replace(options, columns=columns), layout))
            except EmptyTableError:
                log.warning("%s: left out, since it has a header and no rows", path)
    if unused:
        column, name = unused.popitem()
        raise DataError(f"{source} has no property {name!r} that can be --column {column}")
    return tables


def _space(table: Table, column: str) -> str:
    found = _ID_SPACE.search(table.headers[column])
    return f"{found[1]}:" if found else ""


def _entities(table: Table, spaces: bool, template: str) -> Iterator[tuple[Row, Entity]]:
    space = _space(table, "_id") if spaces else ""
    array = table.headers.get("aliases", "").endswith("[]")
    for row in table.rows:
        if node := row.optional("_id"):  # APOC's relationship rows have none
            labels = filter(None, re.split("[:;]", row.optional("_labels")))
            yield (
                row,
                Entity(
                    space + node,
                    row.optional("name") or row.optional("title"),
                    row.optional("description"),
                    row.items("aliases", separator=";") if array else aliases_in(row),
                    row.optional("type") or next(labels, ""),
                    template,
                ),
            )


def _edges(table: Table, spaces: bool) -> Iterator[tuple[str, str, str, str]]:
    starts, ends = (_space(table, column) if spaces else "" for column in ("_start", "_end"))
    for row in table.rows:
        if row.optional("_start") or row.optional("_end"):  # APOC's node rows have neither
            start, end, kind = (
                row.required("_start"),
                row.required("_end"),
                row.optional("relation"),
            )
            yield starts + start, ends + end, kind, row.optional("description")
