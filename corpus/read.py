"""Choosing the reader for a file or folder."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from isotrope.corpus.base import Corpus, DataError, Document, collector_paused
from isotrope.corpus.elements import Located, named_entities
from isotrope.corpus.graph import Graph
from isotrope.corpus.graphml import graphml_entities, read_graphml
from isotrope.corpus.graphrag import GRAPHRAG_ENTITIES, graphrag_entities, read_graphrag
from isotrope.corpus.labelled import LABELLED, read_labelled
from isotrope.corpus.layouts import Layout
from isotrope.corpus.native import ENTITIES, RELATIONS, native_entities, read_native
from isotrope.corpus.neo4j import is_neo4j, neo4j_entities, read_neo4j
from isotrope.corpus.obo import obo_entities, read_obo
from isotrope.corpus.options import DEFAULT_OPTIONS, ReadOptions
from isotrope.corpus.pairs import PAIRS, pair_documents, read_pairs
from isotrope.corpus.scored import SCORED_PAIRS, read_scored_pairs
from isotrope.corpus.tables import (
    READERS,
    MissingColumnsError,
    Table,
    has_table,
    read_table,
    table_in,
)
from isotrope.corpus.texts import (
    TEXTS,
    line_documents,
    read_text_table,
    read_texts,
    table_documents,
)
from isotrope.corpus.triples import TEXTS_FILE, read_triples, triples_entities

log = logging.getLogger(__name__)

_GRAPH_TABLES = {
    GRAPHRAG_ENTITIES: (read_graphrag, graphrag_entities),
    ENTITIES: (read_native, native_entities),
}
_FLAT_TABLES: dict[
    Layout, tuple[Callable[[Table], Corpus], Callable[[Table], Iterator[Document]]]
] = {
    SCORED_PAIRS: (read_scored_pairs, pair_documents),
    PAIRS: (read_pairs, pair_documents),
    LABELLED: (read_labelled, table_documents),
    TEXTS: (read_text_table, table_documents),
}
_LAYOUTS = (SCORED_PAIRS, PAIRS, *_GRAPH_TABLES, LABELLED, TEXTS)  # the first that fits wins
_OTHER_FILES = (".graphml", ".obo", ".txt")


class _Reader(NamedTuple):
    """Two ways through the same data, of which one is taken."""

    whole: Callable[[], Corpus]
    documents: Callable[[], Iterator[Document]]
    is_graph: bool = False


def read(data: str | Path | Corpus, options: ReadOptions = DEFAULT_OPTIONS) -> Corpus:
    """Read a graph, pairs or texts from a file or folder.

    A corpus that is already read is returned as it is.
    """
    if isinstance(data, Corpus):
        return data
    with collector_paused():
        corpus = _reader(Path(data), options).whole()
    log.info("Read %s from %s", corpus.summary(), Path(data).name or data)
    return corpus


def stream(data: str | Path | Corpus, options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[Document]:
    """`read(data).documents()` in constant memory, so repeated ids are left to the caller."""
    if isinstance(data, Corpus):
        return ((data.source, key, text) for key, text in data.documents().items())
    return _reader(Path(data), options).documents()


def _reader(path: Path, options: ReadOptions) -> _Reader:
    if not path.exists():
        raise DataError(f"{path} does not exist")
    reader = _folder_reader(path, options) if path.is_dir() else _file_reader(path, options)
    if options.template is not None and not reader.is_graph:
        raise DataError(f"{path} has no entities, so --template does not apply")
    return reader


def _graph(source: Path, whole: Callable[[], Graph], entities: Callable[[], Located]) -> _Reader:
    def documents() -> Iterator[Document]:
        return ((where, e.id, e.text) for where, e in named_entities(source, entities()))

    return _Reader(whole, documents, is_graph=True)


def _graph_table(
    source: Path, table: Table, relations: Path | None, options: ReadOptions
) -> _Reader:
    whole, entities = _GRAPH_TABLES[table.layout]
    loading = partial(whole, source, table, relations, options)
    return _graph(table.path, loading, partial(entities, table, options))


def _graph_file(
    path: Path,
    options: ReadOptions,
    whole: Callable[[Path, ReadOptions], Graph],
    entities: Callable[[Path, ReadOptions], Located],
) -> _Reader:
    return _graph(path, partial(whole, path, options), partial(entities, path, options))


def _neo4j(source: Path, files: list[Path], options: ReadOptions) -> _Reader:
    whole = partial(read_neo4j, source, files, options)
    return _graph(source, whole, lambda: neo4j_entities(source, files, options)[0])


def _folder_reader(folder: Path, options: ReadOptions) -> _Reader:
    entities = table_in(folder, "entities", "create_final_entities", "nodes")
    if entities and not is_neo4j(entities, options.encoding):
        options.allow_columns(folder, "entities", "relations")
        relations = table_in(
            folder, "relations", "relationships", "create_final_relationships", "edges"
        )
        table = read_table(entities, options, *_GRAPH_TABLES)
        return _graph_table(folder, table, relations, options)
    files = sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    if graphs := [path for path in files if path.suffix.lower() == ".graphml"]:
        if len(graphs) > 1:
            raise DataError(f"{folder} has both {graphs[0].name} and {graphs[1].name}; name one")
        return _file_reader(graphs[0], options)
    if train := table_in(folder, "train"):
        log.info("Reading %s, and no other split in %s", train.name, folder)
        return _file_reader(train, options)
    if exported := [path for path in files if is_neo4j(path, options.encoding)]:
        if others := [p.name for p in files if p not in exported and p.suffix.lower() in READERS]:
            log.warning("%s: left out %s, with no Neo4j header", folder, ", ".join(others))
        return _neo4j(folder, exported, options)
    for inner in (folder / "output", folder / "artifacts"):  # as in a GraphRAG project
        if inner.is_dir():
            return _folder_reader(inner, options)
    raise DataError(
        f"{folder} has no entities.csv (or other entities table), GraphRAG output, GraphML, "
        "Neo4j CSV or train table; name the file or folder that holds the data"
    )


def _file_reader(path: Path, options: ReadOptions) -> _Reader:
    suffix = path.suffix.lower()
    if suffix == ".graphml":
        return _graph_file(path, options, read_graphml, graphml_entities)
    if suffix == ".obo":
        return _graph_file(path, options, read_obo, obo_entities)
    if suffix == ".txt":
        return _Reader(partial(read_texts, path, options), partial(line_documents, path, options))
    if suffix not in READERS:
        known = ", ".join([*READERS, *_OTHER_FILES])
        raise DataError(f"{path} is not a graph folder, or a file ending in one of {known}")
    if is_neo4j(path, options.encoding):
        return _neo4j(path, [path], options)
    try:
        table = read_table(path, options, *_LAYOUTS)
    except MissingColumnsError:
        if path.with_name(TEXTS_FILE).is_file():
            return _graph_file(path, options, read_triples, triples_entities)
        raise
    if table.layout in _FLAT_TABLES:
        options.allow_columns(path, table.layout.table)
        whole, documents = _FLAT_TABLES[table.layout]
        return _Reader(partial(whole, table), partial(documents, table))
    options.allow_columns(path, "entities", "relations")
    has_sheet = suffix == ".xlsx" and has_table(path, options, RELATIONS)
    return _graph_table(path, table, path if has_sheet else None, options)
