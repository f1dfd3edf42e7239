import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import ndcg_score

from isotrope.corpus import Linking
from isotrope.evaluation import linking, ranking, score, score_linking
from isotrope.evaluation.figures import mean_of

SQUARE = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]], dtype=np.float32)


def ranked(queries, candidates, answers, **options):
    return ranking.rank(queries, candidates.__getitem__, len(candidates), answers, **options)


def test_linking_ranks_the_best_answer():
    queries = np.array([[0.8, 0.6]] * 3, dtype=np.float32)  # cosines 0.8, 0.6, -0.8, -0.6
    answers = [[0], [3], [1, 2]]
    scores = score_linking(queries, SQUARE, answers)
    assert (scores.acc_at_1, scores.acc_at_10) == (1 / 3, 1)
    assert scores.mrr == pytest.approx((1 + 1 / 3 + 1 / 2) / 3)
    assert scores.margin == pytest.approx((0.8 - 0.6 + 0.6 - 0.8) / 4, abs=1e-6)
    hard = linking.hard_margins(ranked(queries, SQUARE, answers, depth=1))
    assert hard == pytest.approx([0.8 - 0.6, -0.6 - 0.8, 0.6 - 0.8], abs=1e-6)


@given(st.integers(0, 1000))
def test_a_model_collapsed_to_a_point_finds_nothing(scattered, seed):
    point = np.tile(scattered(seed, 1, 384), (120, 1))
    found = ranked(point, point, [[n] for n in range(120)], depth=100)
    assert found.ranks.tolist() == [120] * 120
    assert not any(each.any() for each in linking.retrieval(found).values())


@given(st.integers(0, 1000), st.integers(2, 150), st.integers(1, 40))
def test_blocks_give_what_a_full_sort_and_scikit_learn_do(scattered, seed, count, block):
    queries, candidates = scattered(seed, 9), scattered(seed + 1, count)
    right = np.random.default_rng(seed).random((9, count)) < 0.1
    right[:, seed % count] = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_CANDIDATES_AT_ONCE", block)
        patch.setattr(ranking, "_QUERIES_AT_ONCE", 4)
        found = ranked(queries, candidates, list(map(np.flatnonzero, right)), depth=100)
    cosines = queries @ candidates.T
    in_order = np.take_along_axis(right, np.argsort(-cosines), axis=1)
    scores = linking.retrieval(found)
    assert found.ranks.tolist() == (in_order.argmax(axis=1) + 1).tolist()
    assert scores["ndcg_at_10"].mean() == pytest.approx(ndcg_score(right, cosines, k=10))
    for k in (10, 100):
        assert scores[f"recall_at_{k}"] == pytest.approx(in_order[:, :k].sum(1) / right.sum(1))


def test_a_query_that_is_a_candidate_does_not_find_itself(unit):
    vectors = unit([[1, 0], [1, 0.1], [0, 1]])
    assert ranked(vectors[:1], vectors, [[1]]).ranks == 2
    assert ranked(vectors[:1], vectors, [[1]], themselves=[0]).ranks == 1


def test_queries_keep_their_answers_when_sampled(scattered):
    vectors = scattered(0, 12_000, 16)
    names = [str(n) for n in range(len(vectors))]
    task = Linking(names, names, [[n] for n in range(len(names))])
    scores = score(task, lambda texts: vectors[list(map(int, texts))])
    assert (scores.linking.queries, scores.linking.acc_at_1) == (10_000, 1)


def test_an_interval_agrees_with_scipy():
    values = np.random.default_rng(1).exponential(size=400)
    expected = stats.bootstrap((values,), np.mean, method="percentile", random_state=1)
    assert mean_of(values).interval == pytest.approx(expected.confidence_interval, abs=0.01)


def test_a_difference_is_paired():
    before = np.random.default_rng(0).normal(size=200)
    first, second = mean_of(before), mean_of(before + 0.01)
    assert second.interval[0] < first.interval[1]
    assert (second - first).interval == pytest.approx((0.01, 0.01))
    assert [(second - first).sign, (first - second).sign, (first - first).sign] == [1, -1, 0]


def test_copies_within_a_group_do_not_narrow_an_interval():
    values = np.random.default_rng(0).normal(size=50)
    grouped = mean_of(values.repeat(20), groups=np.arange(50).repeat(20))
    assert grouped.interval == pytest.approx(mean_of(values).interval)
