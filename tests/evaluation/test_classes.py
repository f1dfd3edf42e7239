import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import normalized_mutual_info_score

from isotrope.evaluation.classes import Classes, agreement, classify, cluster, prototypes
from isotrope.evaluation.figures import LeftOutError


def test_purity_by_hand_and_why_it_needs_nmi():
    types = np.array([0, 0, 0, 1, 1, 2])
    assert agreement(np.array([5, 5, 7, 7, 7, 7]), types)["purity"].value == pytest.approx(4 / 6)
    tiny = agreement(np.arange(6), types)
    assert (tiny["purity"].value, tiny["count"].value) == pytest.approx((1, 6))
    assert tiny["nmi"].value < 0.75


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1, 9))
def test_nmi_matches_scikit_learn_and_lies_in_its_interval(seed, count):
    chance = np.random.default_rng(seed)
    clusters, types = chance.integers(-1, count, 60), chance.integers(4, size=60)
    nmi = agreement(clusters, types)["nmi"]
    assert nmi.value == pytest.approx(normalized_mutual_info_score(types, clusters))
    assert nmi.interval[0] <= nmi.value <= nmi.interval[1]


def test_a_prototype_is_the_mean_direction(unit):
    found = prototypes(unit([[1, 0], [0, -1], [0, 1]]), np.array([0, 1, 0]))
    np.testing.assert_allclose(found, unit([[1, 1], [0, -1]]))


@pytest.mark.parametrize("cone", [0, 30])
def test_planted_types_are_found_whatever_the_cone_and_wrong_labels_count(scattered, unit, cone):
    types = np.arange(300) % 3
    vectors = unit(np.eye(16)[types] + 0.3 * scattered(0, 300, 16) + cone * np.eye(16)[15])
    stated = types.copy()
    stated[-30:] = (stated[-30:] + 1) % 3  # a fifth of those that are scored
    classes = Classes([], stated, known=150)
    figures = classify(vectors, classes) | cluster(vectors, classes)
    for name in ("knn", "probe", "prototypes", "leiden_purity", "kmeans_purity", "hdbscan_purity"):
        assert figures[name].value == pytest.approx(0.8), name
    assert [figures[f"{name}_count"].value for name in ("leiden", "kmeans", "hdbscan")] == [3] * 3


def test_a_scored_text_never_teaches():
    asked = [(f"t{n}", "AB"[n % 2]) for n in range(30)]
    classes = Classes.of([("x", "a"), ("y", "b"), *asked], [*asked, ("z", "untaught")])
    assert (classes.texts[: classes.known], len(classes.texts)) == (["x", "y"], 32)
    with pytest.raises(LeftOutError, match="two types"):
        Classes.of([("x", "a")], asked)
