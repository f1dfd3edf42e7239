"""Which examples and negatives a step gets."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.corpus import Entity, Graph, Pair, Pairs, Split
from isotrope.encoder.model import Encoder
from isotrope.training import mining
from isotrope.training.batches import NONE, Batches
from isotrope.training.config import TrainConfig
from isotrope.training.rarity import example_weights, rarity


def batches_of(pairs, size=None, **options):
    examples = Pairs("p", [Pair(*pair) for pair in pairs]).examples(Split(0.0))
    return Batches(examples, size or len(examples), seed=1, **options)


def marked(batch, cells):
    return {(batch.anchors[r], batch.candidates[c]) for r, c in np.argwhere(cells)}


def at_angles(degrees):
    radians = np.radians(list(map(float, degrees)))
    return np.stack([np.cos(radians), np.sin(radians)], axis=1).astype(np.float32)


def test_aliases_are_related_to_every_entity_that_they_name():
    entities = [
        Entity("1", "shore", "land", ("coast", "bank")),
        Entity("2", "Bank", "firm", ("lender",)),
    ]
    batch = Batches(Graph("g", entities, []).examples(Split(0.0)), 3, seed=0).at(0)
    assert marked(batch, batch.excluded) == {
        ("coast", "shore: land"),
        ("bank", "shore: land"),
        ("bank", "Bank: firm"),
        ("lender", "Bank: firm"),
    }


@pytest.mark.parametrize(
    ("negatives", "expected"),
    [("both", "an bn bp cn cq cp"), ("batch", "bp cp cq"), ("explicit", "an bp")],
)
def test_which_negatives_count(negatives, expected):
    """A known positive is never one, even where it is listed as one."""
    pairs = [("a", "p", ("q", "n")), ("a", "q"), ("b", "q", ("p",)), ("c", "r")]
    batch = batches_of(pairs, negatives=negatives).at(0)
    found = {"".join(pair) for pair in marked(batch, ~batch.excluded)}
    assert found - {"ar", "br"} == set(expected.split())
    assert ("ar" in found) == (negatives != "explicit")


@given(st.lists(st.integers(0, 9), min_size=8, max_size=60), st.integers(0, 3), st.integers(1, 3))
def test_an_epoch_has_full_batches_and_no_repeat(positives, grouping, reorder_at):
    batches = batches_of([(f"a{n}", f"{p}") for n, p in enumerate(positives)], 4, grouping=grouping)
    if grouping > 1:
        batches.neighbours = mining.similar_positives(at_angles(batches.pool), grouping)
    rows = []
    for step in range(batches.steps_an_epoch):
        if step == reorder_at:
            batches.reorder(step)
        rows += batches.at(step).rows.tolist()
    assert len(set(rows)) == len(rows) == len(positives) // 4 * 4


def test_epochs_differ_and_a_seed_repeats_them():
    runs = [batches_of([(f"a{n}", f"p{n}") for n in range(10)], 4) for _ in range(2)]
    first, second = ([batches.at(step).anchors for step in range(4)] for batches in runs)
    assert first == second
    assert first[:2] != first[2:]


def test_grouping_puts_similar_positives_and_their_anchors_in_one_batch():
    degrees = [centre + offset for centre in range(0, 360, 30) for offset in (0, 1)]
    batches = batches_of([(f"{a}{d}", str(d)) for d in degrees for a in "ab"], 4, grouping=2)
    batches.neighbours = mining.similar_positives(at_angles(batches.pool), 2)
    for step in range(12):
        assert np.ptp(list(map(int, batches.at(step).candidates))) == 1


def test_a_hub_does_not_fill_a_grouped_batch():
    pairs = [(f"a{n}", "hub" if n % 2 else f"p{n}") for n in range(2000)]
    batches = batches_of(pairs, 64, grouping=1)
    assert not any(batches.at(step).excluded.all(axis=1).any() for step in range(31))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mining_margin": -2.0}, {"5", "30", "60"}),
        ({"mining_margin": 0.0}, {"30", "60"}),
        ({"mining_margin": 0.2}, {"60"}),
        ({"mining_margin": -2.0, "mining_skip": 4}, {"60", "90"}),
    ],
)
def test_mining_keeps_to_the_window_and_margin_and_skips_known_positives(settings, expected):
    pairs = [("0", "10"), ("0", "20"), *((f"{d}.1", str(d)) for d in (5, 30, 60, 90))]
    batches = batches_of(pairs)
    config = TrainConfig(mined_negatives=5, mining_window=5, **settings)
    batches.mined = mining.hard_negatives(batches, at_angles(batches.pool), at_angles, config, 0)
    assert {batches.pool[n] for n in batches.mined[0] if n != NONE} == expected
    assert expected <= set(batches.at(0).candidates[len(pairs) :])


def test_a_large_pool_gets_an_approximate_index_that_finds_neighbours(monkeypatch):
    monkeypatch.setattr(mining, "_LARGEST_EXACT_INDEX", 100)
    vectors = np.random.default_rng(0).normal(size=(3000, 8)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    index = mining.index_of(vectors)
    assert index.nlist == 54
    nearest = np.argsort(-vectors[:200] @ vectors.T)[:, 1]
    assert (index.search(vectors[:200], 3)[1] == nearest[:, None]).any(axis=1).mean() > 0.97


def test_the_easiest_examples_are_those_nearest_their_positives():
    batches = batches_of([("0", "80"), ("1", "3"), ("2", "40"), ("4", "14")], 2)
    assert mining.easiest(batches, at_angles(batches.pool), at_angles, 0.75).tolist() == [1, 3, 2]


def test_rare_terms_and_rare_entities_weigh_more(tiny_model):
    tokenizer = Encoder.load(tiny_model).tokenizer
    everywhere, once = math.log(1 + 3 / 4), math.log(1 + 3 / 2)
    found = rarity(tokenizer, ["a", "z"], ["a", "a", "a z"])
    np.testing.assert_allclose(found, [everywhere, (2 * everywhere + once) / 3])
    pairs = [*((letter, "hub") for letter in "abcd"), ("e", "lone")]
    weights = example_weights(tokenizer, batches_of(pairs))
    np.testing.assert_allclose(weights, np.array([1, 1, 1, 1, 2]) / 1.2, rtol=1e-6)
