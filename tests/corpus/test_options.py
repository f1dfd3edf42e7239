import re

import pytest

from isotrope.corpus import DataError, Entity, ReadOptions, Relation, Split, read


def test_columns_are_mapped_in_each_table_of_a_gbk_folder(tmp_path, save):
    save("entities.csv", "名称,name,说明\n网关,x,下单\n支付,y,\n".encode("gbk"))
    save("relations.csv", "To,From,说明\n支付,网关,调用\n".encode("gbk"))
    columns = {"id": "名称", "name": "名称", "description": "说明", "source": "from"}
    columns |= {"relations.target": "TO", "relations.description": "说明"}
    graph = read(tmp_path, ReadOptions(columns, encoding="gbk"))
    assert graph.entities == [Entity("网关", "网关", "下单"), Entity("支付", "支付")]
    assert graph.relations == [Relation("网关", "支付", "", "调用")]
    with pytest.raises(DataError, match="not UTF-8 text; name its encoding with --encoding"):
        read(tmp_path, ReadOptions(columns))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("e.csv", ReadOptions({"type": "Kind"}), "no column 'Kind' for --column type; it has 'id,"),
        ("e.csv", ReadOptions({"id": "1", "name": "3"}), "no column '3' for --column name"),
        ("e.csv", ReadOptions({"source": "a"}), "--column source needs a relations table"),
        ("e.txt", ReadOptions({"text": "id"}), "--column text does not apply"),
        ("e.txt", ReadOptions(template="{name}"), "--template does not apply"),
    ],
)
def test_an_option_that_cannot_take_effect_is_an_error(save, name, options, message):
    with pytest.raises(DataError, match=re.escape(message)):
        read(save(name, "id,name\n1,a\n"), options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"title": "x"}}, "--column title: the names are id, name"),
        ({"columns": {"name": " "}}, "needs a header"),
        ({"encoding": "base64"}, "not a text encoding"),
        ({"template": "{name.__class__}"}, "no other field"),
        ({"template": "{name} {name!r:>99}"}, "no other field"),
        ({"template": "{type}"}, "needs {name} or {description}"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ReadOptions(**options)


@pytest.mark.parametrize(
    ("template", "texts"),
    [
        ("{name} ({type}): {description}", ["{type} (geo): grinds", "weir (dam)"]),
        ("{description}", ["grinds", "weir"]),
        ('{"name": "{name}"}', ['{"name": "{type}"}', '{"name": "weir"}']),
    ],
)
def test_a_template_is_plain_substitution_and_is_used_everywhere(save, template, texts):
    path = save("e.csv", "id,name,type,description,aliases\n1,{type},geo,grinds,a\n2,weir,dam,,b\n")
    graph = read(path, ReadOptions(template=template))
    assert list(graph.documents().values()) == graph.columns()["entities"] == texts
    assert graph.examples(Split(0.0)).positives == graph.linking(Split(1.0)).candidates == texts
