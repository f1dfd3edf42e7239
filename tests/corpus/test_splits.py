from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.corpus import (
    POSITIVES,
    DataError,
    Entity,
    Graph,
    Labelled,
    Pair,
    Pairs,
    Recipe,
    Relation,
    ScoredPair,
    ScoredPairs,
    Split,
    Texts,
    TextUnit,
)
from isotrope.corpus.base import match_key

WORD = st.text("abAB", min_size=1, max_size=3)  # few words, so that entities share them
WORDS = st.lists(WORD, max_size=3).map(tuple)


def test_the_split_is_stable_and_nested():
    tenth = {key for key in map(str, range(10_000)) if Split(0.1).holds_out(key)}
    assert 900 < len(tenth) < 1100
    assert all(map(Split(0.2).holds_out, tenth))
    # Trained models rely on this very hash.
    assert sorted(map(int, tenth))[:5] == [2, 12, 13, 17, 28]


def test_a_validation_split_is_the_band_between_two_shares():
    keys = list(map(str, range(1000)))
    test, validation, both = (
        set(filter(split.holds_out, keys)) for split in (Split(0.1), Split(0.15, 0.1), Split(0.15))
    )
    assert validation
    assert validation == both - test
    with pytest.raises(ValueError, match="after <= holdout"):
        Split(0.1, after=0.2)


TRAIN, VALIDATION, TEST = Split(0.4), Split(0.4, after=0.2), Split(0.2)
NAME = st.sampled_from([a + b for a in ("oak", "Elm", "ash", "榆树") for b in ("", " bud", " gum")])
TEXT = WORD | NAME


def checked_texts(corpus, recipe):
    """Every text that training sees, after the checks that hold for any corpus."""
    examples = corpus.examples(TRAIN, recipe)
    assert examples == corpus.examples(TRAIN, recipe)
    seen = set(
        map(
            match_key,
            chain(examples.anchors, examples.positives, *examples.negatives, *examples.groups),
        )
    )
    validation, test = corpus.linking(VALIDATION), corpus.linking(TEST)
    asked = [set(map(match_key, task.queries)) for task in (validation, test)]
    assert not seen & (asked[0] | asked[1])
    assert not asked[0] & asked[1]
    assert all(validation.answers + test.answers)
    groups = [set(map(match_key, group)) for group in examples.groups]
    for row in zip(examples.anchors, examples.positives, strict=True):
        assert any(group >= set(map(match_key, row)) for group in groups)
    return seen


@st.composite
def graphs(draw):
    description = st.sampled_from(["", "a tree", "tall and old\nfelled"])
    aliases = st.lists(NAME, max_size=draw(st.sampled_from([0, 2]))).map(tuple)
    rows = draw(st.lists(st.tuples(NAME, description, aliases), min_size=4, max_size=14))
    entities = [Entity(str(n), *row) for n, row in enumerate(rows)]
    pick = st.sampled_from(entities)
    ends = draw(st.lists(st.tuples(pick, pick, st.sampled_from(["", "is_a"])), max_size=12))
    relations = [
        Relation(a.id, b.id, kind, f"Edge {a.id} to {b.id} joins {a.name} and another.")
        for a, b, kind in ends
    ]
    units = [
        TextUnit(f"We saw {a.name} and {b.name} on the hill.", (a.id,))
        for a, b in draw(st.lists(st.tuples(pick, pick), max_size=4))
    ]
    return Graph("g", entities, relations, text_units=units)


def is_offered(graph, recipe):
    try:
        graph.examples(TRAIN, recipe)
    except DataError:
        return False
    return True


@given(graphs(), st.booleans(), st.integers(0, 3))
def test_nothing_of_a_held_out_entity_is_trained_on(graph, automatic, seed):
    offered = tuple(kind for kind in POSITIVES if is_offered(graph, Recipe((kind,))))
    recipe = Recipe(None if automatic else offered, 2 if graph.relations else 0, seed)
    seen = checked_texts(graph, recipe)
    held_out = {entity.id: entity for entity in graph.entities if TRAIN.holds_out(entity.id)}
    own = [text for e in held_out.values() for text in (e.name, e.text, e.description, *e.aliases)]
    edges = [r.description for r in graph.relations if held_out.keys() & {r.source, r.target}]
    mentions = [
        unit.text
        for unit in graph.text_units
        if any(
            f" {entity.name} {then}" in unit.text
            for entity in held_out.values()
            for then in ("and", "on")
        )
    ]
    assert not seen & set(map(match_key, own + edges + mentions))
    assert not seen & set(map(match_key, graph.naming(TRAIN).queries))


FLAT_RECIPES = st.sampled_from([Recipe(), Recipe(("perturbations",), seed=1)])


@given(st.lists(st.builds(Pair, TEXT, TEXT, WORDS), max_size=30), FLAT_RECIPES)
def test_no_held_out_anchor_is_trained_on(rows, recipe):
    checked_texts(Pairs("p", rows), recipe)


@given(st.lists(st.builds(ScoredPair, TEXT, TEXT, st.integers(1, 5)), min_size=1), FLAT_RECIPES)
def test_no_held_out_scored_pair_is_trained_on(rows, recipe):
    scored = ScoredPairs.of("s", rows)
    seen = checked_texts(scored, recipe)
    assert not seen & {match_key(pair.anchor) for pair in scored.held_out(TRAIN)}


@given(st.lists(st.tuples(TEXT, st.sampled_from("xyz")), max_size=30), FLAT_RECIPES)
def test_no_held_out_labelled_text_is_trained_on(rows, recipe):
    texts, labels = ({str(n): row[side] for n, row in enumerate(rows)} for side in (0, 1))
    checked_texts(Labelled("l", texts, labels), recipe)


@given(st.lists(TEXT), FLAT_RECIPES)
def test_bare_texts_ask_nothing_and_all_train(rows, recipe):
    texts = Texts("t", {str(number): text for number, text in enumerate(rows)})
    assert checked_texts(texts, recipe) >= set(map(match_key, rows))


def test_a_shared_alias_links_to_either_owner_and_a_name_is_no_query():
    entities = [
        Entity("1", "shore", "land", ("bank", "SHORE")),
        Entity("2", "lender", "firm", ("Bank",)),
        Entity("3", "other"),
    ]
    task = Graph("g", entities, []).linking(Split(1.0))
    assert task.candidates == ["shore: land", "lender: firm", "other"]
    assert (task.queries, task.answers) == (["Bank"], [[0, 1]])


def test_without_aliases_names_meet_bare_descriptions():
    graph = Graph("g", [Entity("1", "shore", "land"), Entity("2", "lender", "firm")], [])
    task, examples = graph.linking(Split(1.0)), graph.examples(Split(0.0))
    assert task.queries == examples.anchors == ["shore", "lender"]
    assert task.candidates == examples.positives == ["land", "firm"]
