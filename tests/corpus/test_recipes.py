import pytest

from isotrope.corpus import DataError, Entity, Graph, Pair, Pairs, Recipe, Relation, Split, TextUnit
from isotrope.corpus.names import masked_descriptions

NONE = Split(0.0)
MILL, WEIR, ADA = (
    "MILL: The Mill grinds oats.",
    "WEIR: A low dam.",
    "ADA REED: Ada Reed keeps bees.",
)
FEEDS = "The weir feeds the mill."
WALKED = "Mrs. Ada Reed walked to the mill at dawn."
STORY = Graph(
    "story",
    [
        Entity("1", "MILL", "The Mill grinds oats."),
        Entity("2", "WEIR", "A low dam."),  # the only one that Split(0.1) holds out
        Entity("3", "ADA REED", "Ada Reed keeps bees."),
    ],
    [
        Relation("2", "1", "", f"{FEEDS} It always has done."),
        Relation("3", "1", "", "Ada Reed keeps bees"),
    ],
    text_units=[
        TextUnit(
            "cut short by the mill long ago. Mrs. Ada Reed walked\nto the mill at dawn. "
            "The mill! Later on the mill was cut sh",
            ("3", "1"),
        )
    ],
)


def rows(corpus, *kinds, split=NONE, **recipe):
    examples = corpus.examples(split, Recipe(kinds or None, **recipe))
    return list(zip(examples.anchors, examples.positives, strict=True))


@pytest.mark.parametrize(
    ("name", "description", "masked"),
    [
        ("ADA REED", "Ada  Reed's hives, by ada-reed.", ["...'s hives, by ...."]),
        ("ART", "Art and arts at a party", ["... and ... at a party"]),
        ("wet", "wetness, as on a wetsuit", ["..., as on a wetsuit"]),
        ("GHOST", "A ghostly guest", ["A ... guest"]),
        ("GATE (NORTH)", "The gate is shut", ["The ... is shut"]),
        ("pump 1", "Pump 1 backs up pump 12", ["... backs up pump 12"]),
        ("订单网关", "新订单网关负责下单", ["新...负责下单"]),
        ("API", "对外的api接口", ["对外的...接口"]),
        ("oat", "İ oat", ["İ ..."]),
        ("oat", "Oat.", []),
        ("oat", "a grain\nOat\nfodder", ["a grain\nfodder", "a grain", "fodder"]),
    ],
)
def test_names_are_masked(name, description, masked):
    assert masked_descriptions(Entity("1", name, description)) == masked


def test_a_graph_without_aliases_trains_on_descriptions_relations_and_mentions():
    descriptions = [("MILL", "The ... grinds oats."), ("WEIR", "A low dam.")]
    descriptions.append(("ADA REED", "... keeps bees."))
    assert rows(STORY, "descriptions") == descriptions
    assert rows(STORY, "relations") == [(FEEDS, MILL), (FEEDS, WEIR)]
    assert rows(STORY, "mentions") == [(WALKED, MILL), (WALKED, ADA)]
    assert set(rows(STORY)) == set(rows(STORY, "descriptions", "relations", "mentions"))


def test_a_held_out_entity_is_asked_for_by_its_sentences_and_by_its_name():
    task, naming = STORY.linking(Split(0.1)), STORY.naming(Split(0.1))
    assert (task.queries, task.candidates, task.answers) == ([FEEDS], [MILL, WEIR, ADA], [[0, 1]])
    assert (naming.queries, naming.answers) == (["WEIR"], [[1]])
    assert naming.candidates == ["The ... grinds oats.", "A low dam.", "... keeps bees."]
    assert rows(STORY, "relations", split=Split(0.1)) == []


def test_chinese_sentences_are_cut_and_matched():
    entities = [Entity("1", "水闸", "挡水的门"), Entity("3", "磨坊", "磨面的地方")]
    unit = TextUnit("昨天下了大雨。管理员一早打开了水闸。河水很快退了。", ("1", "3"))
    graph = Graph("g", entities, [], text_units=[unit])
    assert rows(graph, "mentions") == [("管理员一早打开了水闸。", "水闸: 挡水的门")]


@pytest.mark.parametrize(("aliased", "expected"), [(3, 400), (99, 400), (100, 100)])
def test_aliases_are_used_alone_only_where_there_are_many(aliased, expected):
    entities = [Entity(str(n), f"n{n}", f"d{n}", (f"a{n}",) * (n < aliased)) for n in range(400)]
    made = rows(Graph("g", entities, []))
    assert len(made) == expected
    assert made[0] == ("a0", "n0: d0")


def test_names_meet_themselves_only_where_most_entities_have_nothing_else():
    oat, rye, corn = Entity("1", "oat"), Entity("2", "rye"), Entity("3", "corn", "a grain")
    assert rows(Graph("g", [oat, corn], [])) == [("corn", "a grain")]
    assert rows(Graph("g", [oat, rye, corn], []))[1:] == [("oat", "oat"), ("rye", "rye")]


def test_neighbours_are_paired_and_known_to_each_other():
    assert rows(STORY, "neighbours") == [(WEIR, MILL), (ADA, MILL)]
    groups = STORY.examples(NONE, Recipe(("neighbours",))).groups
    assert not any({WEIR, ADA} <= set(group) for group in groups)


def test_synonyms_pair_aliases_and_swap_the_words_that_they_differ_in():
    entities = [
        Entity("1", "kidney cyst", "", ("renal cyst", "nephrocyst")),
        Entity("3", "kidney pain", "", ("renal pain",)),
        Entity("4", "kidney stone", "a deposit"),
    ]
    assert set(rows(Graph("g", entities, []), "synonyms")) == {
        ("renal cyst", "kidney cyst"),
        ("nephrocyst", "kidney cyst"),
        ("renal cyst", "nephrocyst"),
        ("renal pain", "kidney pain"),
        ("renal stone", "kidney stone: a deposit"),
    }


def test_perturbations_are_seeded_typos_that_leave_numbers_alone():
    graph = Graph("g", [Entity("1", "valve 1207", "shut")], [])
    made = {row for seed in range(30) for row in rows(graph, "perturbations", seed=seed)}
    assert {positive for _, positive in made} == {"valve 1207: shut"}
    assert {anchor[:-5].lower() for anchor, _ in made} <= {
        *("vlve", "vave", "vale", "vlave", "vavle", "valev", "vaalve", "vallve", "valvve")
    }
    assert len(made) > 10
    assert all(anchor.endswith("1207") for anchor, _ in made)


def test_siblings_are_negatives_unless_held_out_or_known_to_match():
    aliases = {"1": "jay", "2": "owl", "3": "JAY", "4": "tit", "5": "eel"}
    entities = [Entity(key, f"n{key}", "", (alias,)) for key, alias in aliases.items()]
    relations = [*(Relation(key, "0", "is_a") for key in "1234"), Relation("5", "0", "eaten_by")]
    graph = Graph("g", [*entities, Entity("0", "bird")], relations)
    examples = graph.examples(Split(0.1), Recipe(("aliases",), siblings=5))
    negatives = dict(zip(examples.anchors, map(sorted, examples.negatives), strict=True))
    assert negatives == {"jay": ["n4"], "JAY": ["n4"], "tit": ["n1", "n3"], "eel": []}


def test_a_hub_gives_each_row_just_the_siblings_asked_for():
    entities = [Entity(str(n), f"n{n}", f"d{n}") for n in range(10_000)]
    graph = Graph("g", entities, [Relation(entity.id, "0", "is_a") for entity in entities[1:]])
    negatives = graph.examples(NONE, Recipe(siblings=2)).negatives[1:]
    assert set(map(len, negatives)) == {2}
    assert {text[0] for row in negatives for text in row} == {"d"}  # written like the positive


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Recipe(("aliases",)), "no aliases; leave out the positives 'aliases'"),
        (Recipe(("synonyms",)), "no aliases; leave out the positives 'synonyms'"),
        (Recipe(("descriptions",)), "no descriptions"),
        (Recipe(("relations",)), "no relation descriptions"),
        (Recipe(("mentions",)), "no mentions in text units"),
        (Recipe(("neighbours",)), "no relations"),
        (Recipe(siblings=1), "no relations; leave out siblings"),
    ],
)
def test_asking_for_what_the_data_lacks_is_an_error(recipe, message):
    with pytest.raises(DataError, match=f"names has {message}"):
        Graph("names", [Entity("1", "oat")], []).examples(NONE, recipe)
    with pytest.raises(DataError, match="pairs has no graph"):
        Pairs("pairs", [Pair("a", "b")]).examples(NONE, recipe)


@pytest.mark.parametrize(
    "settings", [{"positives": ("alias",)}, {"positives": ()}, {"siblings": -1}]
)
def test_bad_recipes_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Recipe(**settings)
