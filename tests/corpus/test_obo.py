import pytest

from isotrope.corpus import DataError, Entity, Relation, read
from isotrope.workflows.demo import ONTOLOGY

OBO = r"""format-version: 1.2
data-version: v7

[Term]
id: X:1
name: 5\! cap {alpha} ! a comment
namespace: parts
def: "Called \"cap\"! Really." [ref:1]
synonym: "lid" EXACT layperson []
synonym: "cover" BROAD []
synonym: "top" []

[Term]
id: X:2
name: peak
is_a: X:1 {source="ref"} ! cap
relationship: part_of X:1 ! cap

[Term]
id: X:3
name: gone
is_obsolete: true

[Typedef]
id: part_of
"""


@pytest.mark.parametrize("content", [OBO, "\ufeff" + OBO.replace("\n", " \r\n")])
def test_terms_synonyms_and_relations(tmp_path, content):
    (tmp_path / "x.obo").write_bytes(content.encode())
    graph = read(tmp_path / "x.obo")
    assert graph.release == "v7"
    assert graph.entities == [
        Entity("X:1", "5! cap {alpha}", 'Called "cap"! Really.', ("lid",), "parts"),
        Entity("X:2", "peak"),
    ]
    assert graph.relations == [Relation("X:2", "X:1", "is_a"), Relation("X:2", "X:1", "part_of")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("name: peak\n", "", "line 13: the term X:2 has no 'name'"),
        ('"lid"', "lid", "line 9: 'synonym' needs its text in double quotes"),
        ("id: X:2", "id: X:1", "line 13: the id 'X:1' already belongs"),
        ("[Term]\nid: X:2", "id: X:2", "line 13: a second 'id'"),
        ("namespace: parts", "parts", "line 7: expected 'tag: value'"),
        ("[Term]", "[Instance]", "has no .Term."),
    ],
)
def test_bad_terms_name_their_line(tmp_path, old, new, message):
    (tmp_path / "x.obo").write_text(OBO.replace(old, new))
    with pytest.raises(DataError, match=message):
        read(tmp_path / "x.obo")


def test_the_human_phenotype_ontology():
    graph = read(ONTOLOGY)
    assert len(graph.entities) == 19_034
    kidney = next(entity for entity in graph.entities if entity.id == "HP:0000003")
    assert "Multicystic kidneys" in kidney.aliases
    assert Relation("HP:0000003", "HP:0000107", "is_a") in graph.relations
