import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.corpus import DataError, Entity, Pair, Relation, read

ENTITIES = [
    Entity("007", "NA", "sodium, a metal", ("Na", "natrium"), "element"),
    Entity("8", "订单网关"),
]
CLEAN = (
    'id,name,description,aliases,type\n007,NA,"sodium, a metal",Na|natrium,element\n8,订单网关,,,\n'
)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(",\n"),
        CLEAN.replace("id,name", " ID , Name"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "Our entities,,,,\n\n" + CLEAN,
        "sep=;\n" + re.sub(",(?! )", ";", CLEAN),
        re.sub(",(?! )", "\t", CLEAN),
        re.sub(",(?! )", ", ", CLEAN),
        CLEAN + CLEAN,
        CLEAN.replace("Na|natrium", "Na | natrium |"),
        CLEAN.replace("Na|natrium", '"[""Na"", ""n\\u0061trium""]"'),
        CLEAN.replace("Na|natrium", "\"['Na', 'natrium']\""),
        CLEAN.replace("Na|natrium", "['Na' 'natrium']"),
    ],
)
def test_csv_as_people_save_it(tmp_path, save, content):
    save("entities.csv", content)
    assert read(tmp_path).entities == ENTITIES


def test_jsonl_and_parquet_match_csv(tmp_path, save):
    first = {"id": "007", "name": "NA", "description": "sodium, a metal", "type": "element"}
    rows = [first | {"aliases": ["Na", "natrium"]}, {"id": "8", "name": "订单网关", "type": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "e.parquet")
    rows[1] |= {"id": 8.0, "description": float("nan")}
    save("e.jsonl", "\n\n".join(map(json.dumps, rows)))
    assert read(tmp_path / "e.parquet").entities == read(tmp_path / "e.jsonl").entities == ENTITIES


@pytest.mark.parametrize("alias", ["t(9;22)", "[3H]thymidine", "diabetes, type 2"])
def test_punctuation_inside_one_alias_is_kept(save, alias):
    path = save("e.csv", f'id,name,aliases\n1,x,"{alias}"\n')
    assert read(path).entities[0].aliases == (alias,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("e.csv", "", "has no rows"),
        ("e.csv", "id,name\n", "has no rows"),
        ("e.csv", "id,title\n1,x\n", "anchor and positive, or id and name; it has 'id,title'"),
        ("e.csv", "id,name,Name\n1,x,y\n", "column 'name' twice"),
        ("e.csv", 'id,name\n1,"two\nlines"\n2,\n', "line 4: 'name' is empty"),
        ("e.csv", "title\nid,name\n1,a,b\n", "line 3: 3 cells under 2 columns"),
        ("e.csv", 'id,name\n1,"open\n2,b\n', "line 2: a quote is open"),
        ("e.csv", "id,name\n1,a\n1,b\n", "line 3: the id '1' already belongs"),
        ("e.csv", "id,name,aliases\n1,a,b; c\n", "line 2: 'aliases' is 'b; c'"),
        ("e.csv", "id,name,aliases\n1,a,甲、乙\n", "separate them with |"),
        ("e.csv", "id,name,aliases\n1,a,['b\n", "not a list of quoted texts"),
        ("e.csv", "id,name\n1,网关\n".encode("gbk"), "not UTF-8"),
        ("e.txt", "plain".encode("utf-16-le"), "not UTF-8"),
        ("e.jsonl", '{"id": 1, "name": "a"}\n{"id": 2,\n', "line 2: not JSON"),
        ("e.jsonl", "[1]", "line 1: not a JSON object"),
        ("e.jsonl", '{"id": 1, "name": {}}', "'name' must be text, not dict"),
        ("e.jsonl", '{"id": 1, "name": "\\ud83d"}', "surrogate"),
        ("e.parquet", "not parquet", "cannot be read as Parquet"),
        ("e.txt", "\n \n", "has no text"),
        ("e.docx", "", "ending in one of .csv"),
    ],
)
def test_bad_files_name_the_file_and_cause(save, name, content, message):
    with pytest.raises(DataError, match=re.escape(message)) as caught:
        read(save(name, content))
    assert name in str(caught.value)


def test_oversized_input_is_refused(save):
    with pytest.raises(DataError, match="line 2: over the limit"):
        read(save("t.txt", "a\n" + "b" * 2**24))
    with pytest.raises(DataError, match="too deeply nested"):
        read(save("t.jsonl", "[" * 1_000_000))


def test_what_is_left_out_is_counted_aloud(tmp_path, save, caplog):
    save("entities.csv", "id,name,alias\n1,a,\n2,b,\n2,b,\n")
    save("relations.csv", "source,target,relation\n1,2,is\n1,2,is\n1,9,is\n9,1,is\n")
    assert read(tmp_path).relations == [Relation("1", "2", "is")]
    for said in ("columns alias", "1 repeated entities", "2 relations", "1 repeated relations"):
        assert said in caplog.text


def test_a_folder_needs_exactly_one_entities_table(tmp_path, save):
    with pytest.raises(DataError, match=r"has no entities\.csv"):
        read(tmp_path)
    save("entities.csv", CLEAN)
    save("relations.csv", "source,target,relation\n")
    assert read(tmp_path).relations == []
    save("entities.jsonl", "")
    with pytest.raises(DataError, match="keep one"):
        read(tmp_path)


def test_texts_keep_their_line_numbers(save):
    path = save("t.txt", "\ufeffone\r\n\r\n two\u2028halves \r\none")
    assert read(path).documents() == {"1": "one", "3": "two\u2028halves", "4": "one"}


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\0\r")).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELL, CELL, CELL), min_size=1), st.sampled_from(",;\t"))
def test_any_pairs_survive_csv(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "pairs.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(["anchor", "positive", "negatives"])
        writer.writerows((a, p, json.dumps([n])) for a, p, n in rows)
    assert read(path).pairs == [Pair(a, p, (n,)) for a, p, n in rows]
