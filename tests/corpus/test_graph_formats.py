import json
from xml.sax.saxutils import escape, quoteattr

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isotrope.corpus import DataError, Entity, ReadOptions, Relation, TextUnit, read


@pytest.mark.parametrize(
    ("prefix", "column", "quote"),
    [("", "title", ""), ("create_final_", "title", ""), ("create_final_", "name", '"')],
)
def test_graphrag_output(tmp_path, caplog, prefix, column, quote):
    def q(text):
        return f"{quote}{text}{quote}"

    tables = {
        "entities": {
            "id": ["u1", "u2", "u3"],
            "human_readable_id": [0, 1, 2],
            column: [q("MILL"), q("WEIR"), ""],
            "type": [q("GEO"), "", ""],
            "description": [q("Grinds oats."), None, ""],
            "description_embedding": [[0.5], [0.5], [0.5]],
        },
        "relationships": {
            "source": [q("WEIR"), q("WEIR")],
            "target": [q("MILL"), q("POND")],
            "description": [q("Feeds it."), ""],
        },
        "text_units": {"text": ["The mill.", "Nothing."], "entity_ids": [["u1"], None]},
    }
    (tmp_path / "output").mkdir()
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), tmp_path / "output" / f"{prefix}{name}.parquet")
    graph = read(tmp_path)
    assert graph.entities == [Entity("u1", "MILL", "Grinds oats.", (), "GEO"), Entity("u2", "WEIR")]
    assert graph.documents() == {"u1": "MILL:Grinds oats.", "u2": "WEIR"}
    assert graph.relations == [Relation("u2", "u1", "", "Feeds it.")]
    assert graph.text_units == [TextUnit("The mill.", ("u1",)), TextUnit("Nothing.", ())]
    assert "1 entities with no name" in caplog.text
    assert "1 relations that name an unknown entity" in caplog.text
    assert "not using" not in caplog.text


def graphml(nodes, edges=()):
    def data(values):
        return "".join(f'<data key="k{k}">{escape(v)}</data>' for k, v in values.items())

    names = {name for values in (*nodes.values(), *(e[2] for e in edges)) for name in values}
    return "\n".join(
        [
            '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">',
            *(f'<key id="k{name}" attr.name="{name}"/>' for name in names),
            "<graph>",
            *(f"<node id={quoteattr(key)}>{data(values)}</node>" for key, values in nodes.items()),
            *(
                f"<edge source={quoteattr(a)} target={quoteattr(b)}>{data(v)}</edge>"
                for a, b, v in edges
            ),
            "</graph></graphml>",
        ]
    )


def test_a_lightrag_working_folder(tmp_path, save):
    mill = {"entity_id": "磨坊", "entity_type": "geo", "description": "磨面<SEP>很旧<SEP>磨面"}
    nodes = {"磨坊": mill | {"source_id": "c1<SEP>c2"}, "Weir": {"source_id": "c2"}}
    save("graph.graphml", graphml(nodes, [("Weir", "磨坊", {"description": "供水<SEP>在上游"})]))
    save("kv_store_text_chunks.json", json.dumps({"c2": {"content": "水流向磨坊。"}}))
    graph = read(tmp_path)
    assert graph.documents() == {"磨坊": "磨坊\n磨面\n很旧", "Weir": "Weir"}
    assert graph.relations == [Relation("Weir", "磨坊", "", "供水\n在上游")]
    assert graph.text_units == [TextUnit("水流向磨坊。", ("磨坊", "Weir"))]
    save("kv_store_text_chunks.json", "[]")
    with pytest.raises(DataError, match=r"chunks\.json cannot be read"):
        read(tmp_path)


def test_nano_graphrag_quotes_are_only_in_the_embedded_text(save):
    node = {"entity_type": '"GEO"', "description": '"Grinds oats."<SEP>"Old.'}
    (mill,) = read(save("g.graphml", graphml({'"MILL"': node}))).entities
    assert mill == Entity('"MILL"', "MILL", "Grinds oats.\nOld.", (), "GEO")
    assert mill.text == '"MILL""Grinds oats.\nOld."'


def test_other_graphml_takes_mapped_attributes(save):
    path = save("g.graphml", graphml({"n0": {"label": "mill", "Note": "grinds"}}))
    assert read(path, ReadOptions({"description": "note"})).documents() == {"n0": "mill: grinds"}
    with pytest.raises(DataError, match="no attribute 'about'"):
        read(path, ReadOptions({"description": "about"}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<!DOCTYPE g [<!ENTITY a "aa">]><graphml>&a;</graphml>', "DOCTYPE"),
        ("<!DOCTYPE g><graphml/>".encode("utf-16"), "DOCTYPE"),
        (f"<!--{'x' * 70_000}--><!DOCTYPE g><graphml/>", "no XML element in its first"),
        ("<graphml><graph>", "cannot be read as GraphML: no element found"),
        ("<graphml/>", "no GraphML nodes"),
    ],
    ids=["entity", "utf-16", "late doctype", "cut short", "empty"],
)
def test_bad_graphml(save, content, message):
    with pytest.raises(DataError, match=message):
        read(save("g.graphml", content))


def test_an_apoc_export(save, caplog):
    path = save(
        "all.csv",
        '"_id","_labels","aliases","description","id","name","title","_start","_end","_type","description"\n'
        '"0",":Place:Old","[""works""]","grinds","x","mill","",,,,\n'
        '"1",":Book","","","x","","Rivers",,,,\n'
        '"2",":Tag","","","","","",,,,\n'
        ',,,,,,,"1","0","COVERS","in chapter two"\n',
    )
    graph = read(path)
    assert graph.entities == [
        Entity("0", "mill", "grinds", ("works",), "Place"),
        Entity("1", "Rivers", type="Book"),
    ]
    assert graph.relations == [Relation("1", "0", "COVERS", "in chapter two")]
    assert "1 entities with no name" in caplog.text


def test_an_admin_import_folder_keeps_its_id_spaces_apart(tmp_path, save):
    save("places.csv", "pid:ID(Place),name:string,aliases:string[],:LABEL\n01,mill,a;b,Place;Old\n")
    save("people.csv", ":ID(Person),called\n01,Ada\n")
    save("owns.csv", ":START_ID(Person),:END_ID(Place),:TYPE,since:int\n01,01,OWNS,1990\n")
    graph = read(tmp_path, ReadOptions({"name": "called"}))
    assert graph.entities == [
        Entity("Person:01", "Ada"),
        Entity("Place:01", "mill", "", ("a", "b"), "Place"),
    ]
    assert graph.relations == [Relation("Person:01", "Place:01", "OWNS")]
    with pytest.raises(DataError, match="no property 'nom'"):
        read(tmp_path, ReadOptions({"name": "nom"}))
    with pytest.raises(DataError, match="no Neo4j nodes"):
        read(tmp_path / "owns.csv")


def test_a_name_that_looks_like_a_neo4j_header_is_a_name(save):
    assert read(save("e.csv", "id,name\n1,user:id\n")).entities == [Entity("1", "user:id")]


def test_triples_with_an_id_to_text_file(tmp_path, save):
    save("entity2text.txt", '007\tmill, grinds oats, or "corn\n010\tweir\n')
    save("train.tsv", "010\t_feeds\t007\n")
    other = save("test.tsv", "007\t010\t_near\n")
    graph = read(tmp_path)
    assert graph.entities == [Entity("007", "mill", 'grinds oats, or "corn'), Entity("010", "weir")]
    assert graph.documents() == {"007": 'mill, grinds oats, or "corn', "010": "weir"}
    assert graph.relations == [Relation("010", "007", "_feeds")]
    assert read(save("t.csv", "tail,head\n007,010\n")).relations == [Relation("010", "007", "")]
    reordered = ReadOptions({"source": "1", "target": "2", "relation": "3"})
    assert read(other, reordered).relations == [Relation("007", "010", "_near")]
