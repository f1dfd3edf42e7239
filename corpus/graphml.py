"""GraphML, as LightRAG and nano-graphrag write it."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from isotrope.corpus.base import DataError
from isotrope.corpus.elements import Entity, Located, TextUnit, connect, distinct_entities
from isotrope.corpus.extracted import merged_values, unquoted
from isotrope.corpus.graph import Graph
from isotrope.corpus.grids import unreadable
from isotrope.corpus.options import ReadOptions
from isotrope.corpus.rows import Row
from isotrope.corpus.template import NATIVE
from isotrope.corpus.xml_guard import refuse_doctype

_CHUNKS_FILE = "kv_store_text_chunks.json"
# The attributes that may hold each column. "<id>" and the like are the element's own.
_ATTRIBUTES = {
    "entities": {
        "name": ("name", "label", "<id>"),
        "description": ("description",),
        "aliases": ("aliases",),
        "type": ("entity_type", "type"),
        "chunks": ("source_id",),
    },
    "relations": {"relation": ("relation", "label"), "description": ("description",)},
}

_Attributes = dict[str, str]


def read_graphml(path: Path, options: ReadOptions) -> Graph:
    found: dict[str, list[_Attributes]] = {"node": [], "edge": []}
    for tag, element in _parse(path):
        found[tag].append(element)
    nodes, raw_edges = found.values()
    entities = distinct_entities(path, _entities(path, lambda: nodes, options))
    edges = (
        (_id(edge, "source"), _id(edge, "target"), unquoted(edge["relation"]), _description(edge))
        for edge in _by_column(path, raw_edges, "relations", options)
    )
    units = _text_units(path.with_name(_CHUNKS_FILE), nodes)
    return Graph(str(path), entities, connect(path, entities, edges), text_units=units)


def graphml_entities(path: Path, options: ReadOptions) -> Located:
    return _entities(path, lambda: (each for tag, each in _parse(path) if tag == "node"), options)


def _entities(
    path: Path, nodes: Callable[[], Iterable[_Attributes]], options: ReadOptions
) -> Located:
    """The template depends on all the nodes, so they are gone through twice."""
    options.allow_columns(path, "entities", "relations")
    if next(iter(nodes()), None) is None:
        raise DataError(f"{path} has no GraphML nodes")
    template = options.template or _embedded_template(nodes())
    for node in _by_column(path, nodes(), "entities", options):
        yield path, _entity(path, node, template)


def _parse(path: Path) -> Iterator[tuple[str, _Attributes]]:
    """Nodes and edges. Each leaves the tree once it is read."""
    names: dict[str | None, str] = {}
    parents: list[ElementTree.Element] = []
    try:
        with path.open("rb") as file:
            refuse_doctype(path, file)
            file.seek(0)
            for event, element in ElementTree.iterparse(file, ("start", "end")):
                if event == "start":
                    parents.append(element)
                    continue
                parents.pop()
                tag = element.tag.rpartition("}")[2]
                if tag == "key":
                    names[element.get("id")] = element.get("attr.name", "").lower()
                elif tag in ("node", "edge") and parents:
                    own = {f"<{name}>": value for name, value in element.items()}
                    data = {names.get(d.get("key"), ""): d.text or "" for d in element}
                    yield tag, own | data
                    parents[-1].remove(element)
    except DataError:
        raise
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise unreadable(path, "GraphML", error) from None


def _embedded_template(nodes: Iterable[_Attributes]) -> str:
    typed, quoted = False, 0  # the quoted ids less the others
    for node in nodes:
        if "entity_id" in node:  # LightRAG
            return "{name}\n{description}"
        typed |= "entity_type" in node
        quoted += 1 if node.get("<id>", "").startswith('"') else -1
    if not typed:
        return NATIVE
    # nano-graphrag and early LightRAG run the two together, with whatever quotes they have.
    return '"{name}""{description}"' if quoted > 0 else "{name}{description}"


def _by_column(
    path: Path, elements: Iterable[_Attributes], table: str, options: ReadOptions
) -> Iterator[_Attributes]:
    """The elements, each given a value under every one of our columns."""
    sources, unseen = dict(_ATTRIBUTES[table]), options.headers(table)
    for column, name in unseen.items():
        if column not in sources:
            raise DataError(f"--column {column} does not apply to {path}")
        sources[column] = (name.lower(),)
    for element in elements:
        unseen = {column: name for column, name in unseen.items() if name.lower() not in element}
        element |= {
            column: next(filter(None, map(element.get, names)), "")
            for column, names in sources.items()
        }
        yield element
    for column, name in unseen.items():
        raise DataError(f"{path} has no attribute {name!r} for --column {column}")


def _id(element: _Attributes, attribute: str = "id") -> str:
    """As written, quotes and all: it is the source system's key."""
    return element.get(f"<{attribute}>", "")


def _description(element: _Attributes) -> str:
    return "\n".join(merged_values(element["description"]))


def _entity(path: Path, node: _Attributes, template: str) -> Entity:
    aliases = Row(path, 1, {"aliases": node["aliases"].replace("<SEP>", "|")}).items("aliases")
    kind = next(iter(merged_values(node["type"])), "")
    return Entity(_id(node), unquoted(node["name"]), _description(node), aliases, kind, template)


def _text_units(path: Path, nodes: list[_Attributes]) -> list[TextUnit]:
    if not path.is_file():
        return []
    extracted: defaultdict[str, list[str]] = defaultdict(list)
    for node in nodes:
        for chunk in merged_values(node["chunks"]):
            extracted[chunk].append(_id(node))
    try:
        chunks = json.loads(path.read_bytes())
        return [TextUnit(c["content"].strip(), tuple(extracted[i])) for i, c in chunks.items()]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise unreadable(path, "chunks with a 'content'", error) from None
