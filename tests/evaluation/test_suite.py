"""The whole suite, on vectors that are planted so that each score is known."""

from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.corpus import (
    Entity,
    Graph,
    Labelled,
    Linking,
    Pair,
    Pairs,
    Relation,
    ScoredPair,
    ScoredPairs,
    Split,
    Texts,
)
from isotrope.evaluation import format_scores, slices
from isotrope.evaluation.metrics import METRICS
from isotrope.evaluation.network import Edges, fused_hits
from isotrope.evaluation.ranking import rank
from isotrope.evaluation.sources import Embedder
from isotrope.evaluation.suite import run_suite
from isotrope.evaluation.tasks import EVERYTHING, Tasks
from isotrope.evaluation.thresholds import Threshold
from isotrope.evaluation.verdict import compared


def planted(vectors, tasks):
    """A text's vector is the row that its digits name."""

    def embed(texts):
        return vectors[[int("".join(filter(str.isdigit, text))) for text in texts]]

    return run_suite(Embedder(embed), tasks)


def pairs(count):
    return Pairs("p", [Pair(f"query {n}", f"answer {n + count}") for n in range(count)])


def chains(count, length):
    entities = [Entity(str(n), f"name {n}", aliases=(f"alias {n + count}",)) for n in range(count)]
    links = [Relation(str(n), str(n + 1), "") for n in range(count) if (n + 1) % length]
    return Graph("g", entities, links)


def test_a_path_counts_only_if_every_mention_on_it_links(scattered):
    vectors = np.tile(scattered(0, 120, 64), (2, 1))
    vectors[120:160:4] *= -1  # the first alias of 10 of the 30 chains
    result = planted(vectors, Tasks(chains(120, 4), EVERYTHING))
    assert result.linking.acc_at_1 == pytest.approx(110 / 120)
    assert result.figures["graph.two_hop"].value == pytest.approx(50 / 60)
    assert result.figures["graph.three_hop"].value == pytest.approx(20 / 30)
    assert {miss.query for miss in result.sights.misses} == {
        f"alias {n}" for n in range(120, 160, 4)
    }
    assert result.figures.keys() <= METRICS.keys()


def test_paths_hold_no_entity_that_was_trained_on():
    graph, split = chains(2000, 100), Split(0.5)
    walked = Tasks(graph, split).paths(2)
    ids = [int(query.split()[1]) - 2000 for query in walked.mentions.queries]
    assert all(split.holds_out(str(number)) for number in ids)
    assert (np.abs(np.diff(np.array(ids)[walked.paths])) == 1).all()


def test_neighbours_are_retrieved_by_the_entitys_own_text(scattered, unit):
    vectors = unit(scattered(0, 50, 64).repeat(2, axis=0) + 0.1 * scattered(1, 100, 64))
    vectors[:20:2] *= -1  # parts 10 of the 50 couples
    result = planted(np.tile(vectors, (2, 1)), Tasks(chains(100, 2), EVERYTHING))
    assert result.figures["graph.neighbour_recall"].value == pytest.approx(0.8)


def test_fusion_finds_an_answer_through_a_neighbour_alone():
    angles = np.linspace(0.1, 1.5, 80)
    vectors = np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    graph = Graph("g", [Entity(str(n), str(n)) for n in range(80)], [Relation("0", "11", "")])
    queries = np.array([[1, 0]] * 3, dtype=np.float32)
    found = rank(queries, vectors.__getitem__, 80, [[11], [12], [3]], depth=100)
    assert found.ranks.tolist() == [12, 13, 4]
    assert fused_hits(found, Edges.of(graph)).tolist() == [True, False, True]


def test_spearman_by_hand(unit):
    order = [1, 0, *range(2, 10)]  # one swap: 1 − 6 × 2 / (10 × 99)
    vectors = unit([*([1, 0],) * 10, *([1 + place, 10] for place in order)])
    corpus = ScoredPairs.of("s", [ScoredPair(f"a{n}", f"b{n + 10}", n) for n in range(10)])
    figure = planted(vectors, Tasks(corpus, EVERYTHING)).figures["similarity.spearman"]
    assert figure.value == pytest.approx(1 - 12 / 990)


def test_candidates_join_the_pool_and_another_domain_is_asked_whole(scattered):
    vectors = np.tile(scattered(0, 40, 64), (3, 1))
    copies = Texts("c", {str(n): f"copy {n}" for n in range(80, 90)})  # they tie with 10 answers
    result = planted(vectors, Tasks(pairs(40), EVERYTHING, copies, zero_shot=pairs(40)))
    assert (result.linking.candidates, result.linking.acc_at_1) == (50, 0.75)
    assert result.figures["retrieval.ndcg_at_10"].value == pytest.approx(0.75 + 0.25 / np.log2(3))
    assert result.figures["zero_shot.acc_at_1"].value == 1


def test_labelled_candidates_are_the_only_examples(unit):
    def labelled(numbers, names):
        texts = {str(n): f"text {n}" for n in numbers}
        return Labelled("l", texts, {str(n): names[n % 2] for n in numbers})

    vectors, asked = unit(np.eye(4)[np.arange(50) % 2] + 0.1), labelled(range(40), "ab")
    for names, expected in (("AB", 1), ("ba", 0)):
        result = planted(vectors, Tasks(asked, EVERYTHING, labelled(range(40, 50), names)))
        figure = result.figures["types.prototypes"]
        assert (figure.value, figure.count, result.linking.acc_at_1) == (expected, 40, expected)


def test_slices_by_hand():
    candidates = ["common rare", "common middle", "common middle", "common", "字" * 513]
    queries = ["rare common", "middle", "common", "unheard of", "字", "common " * 513]
    task = Linking(queries, candidates, [[0], [1], [3], [0], [4], [3]])
    parts = {name: places.tolist() for name, places in slices.by_rarity(task).items()}
    assert parts == {"rare": [0, 4], "frequent": [2, 5], "unknown": [3]}
    assert slices.long_ones(task).tolist() == [4, 5]
    framed = slices.with_stop_words(
        Linking(["{x} gateway", "订单"], candidates, [[0], [1]])
    ).queries
    assert "{x} gateway" in framed[0] != "{x} gateway"
    assert len(framed[1]) > 2
    assert not any(map(str.isascii, framed[1]))


@given(st.text("aAb 订单7", min_size=1, max_size=12), st.integers())
def test_a_typo_changes_the_text_a_little_and_no_number(text, seed):
    if (slip := slices.misspelt(text, Random(seed))) is not None:
        assert slip.lower() != text.lower()
        assert abs(len(slip) - len(text)) <= 1
        assert slip.count("7") == text.count("7")


@pytest.fixture(scope="module")
def spaces(scattered, unit):
    answers, noise = scattered(0, 300, 64), scattered(1, 300, 64)
    good, poor = (np.vstack([unit(answers + size * noise), answers]) for size in (0.5, 5))
    made = {
        "healthy": good,
        "weak": poor,
        "cone": unit(good + 3 * np.eye(64)[0]),
        "weak cone": unit(poor + 3 * np.eye(64)[0]),
        "low rank": unit(good * (np.arange(64) < 3)),
        "low cone": unit(good * (np.arange(64) < 3) + 3 * np.eye(64)[9]),
        "point": np.tile(good[0], (600, 1)),
    }
    return {name: planted(each, Tasks(pairs(300), EVERYTHING)) for name, each in made.items()}


def test_the_verdict_tells_a_cone_from_lost_rank(spaces):
    found = {name: result.verdict.diagnosis for name, result in spaces.items()}
    assert found == {name: name for name in spaces} | {"low cone": "low rank", "point": "low rank"}
    assert "but still rank well" in spaces["cone"].verdict.headline
    assert "isotrope train" in spaces["weak cone"].verdict.remedy


def test_the_cut_off_is_the_highest_that_keeps_95_percent(spaces):
    for name in ("healthy", "weak", "cone"):
        cut_off, true = spaces[name].verdict.cut_off, spaces[name].sights.true_cosines
        assert (true >= cut_off).mean() >= 0.95 >= (true >= cut_off + 0.01).mean()
    advice = compared(spaces["healthy"], spaces["cone"], "base").verdict.cut_off_advice
    assert "With base, it keeps 100.0% of true matches and 100.0% of random pairs" in advice


@pytest.mark.parametrize(
    ("after", "before", "said"),
    [("healthy", "weak", "is better"), ("weak", "cone", "WORSE"), ("weak", "weak", "not clearly")],
)
def test_a_comparison_is_put_in_words(spaces, after, before, said):
    result = compared(spaces[after], spaces[before], "base")
    assert said in result.verdict.findings[0]
    assert ("clearly worse at: " in result.verdict.findings[0]) == (said == "WORSE")
    assert "Change" in format_scores({"base": spaces[before], "new": result})


@pytest.mark.parametrize(
    ("metric", "bound", "upper", "failure"),
    [
        ("linking.acc_at_1", "100%", False, None),
        ("linking.acc_at_1", "99%", True, "is 1, above 0.99"),
        ("geometry.uniformity", "−3", True, None),
        ("linking.mrr", "2x", False, None),
        ("linking.mrr", "100x", False, "below"),
        ("types.knn", 0, False, "not measured (the data does not have two types"),
    ],
)
def test_thresholds(spaces, metric, bound, upper, failure):
    found = Threshold.parse(metric, bound, upper).failure(spaces["healthy"], spaces["weak"])
    assert failure in found if failure else found is None
