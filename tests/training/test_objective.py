"""The mathematics of each term of the loss, against values worked by hand."""

import math

import numpy as np
import pytest
import torch
import transformers

from isotrope.corpus import Entity, Graph, Pair, Pairs, Split
from isotrope.encoder.model import Encoder
from isotrope.encoder.settings import ModelError
from isotrope.evaluation import measure_geometry
from isotrope.training import losses
from isotrope.training.batches import Batches
from isotrope.training.config import TrainConfig
from isotrope.training.mlm import MaskedLanguageLoss
from isotrope.training.momentum import MomentumEncoder, Queue
from isotrope.training.objective import Objective
from isotrope.training.prototypes import Prototypes
from isotrope.training.schedule import Moment
from isotrope.training.temperature import Temperature

ANCHORS = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
CANDIDATES = torch.tensor([[1.0, 0.0], [0.6, 0.8], [-1.0, 0.0]])
UNRELATED = torch.zeros(2, 3, dtype=torch.bool)
START = Moment(0.0, 0.0)


def cross_entropy(right, *wrong):
    return math.log(1 + sum(math.exp((cosine - right) / 0.5) for cosine in wrong))


def objective_on_two_pairs(dimension=2, weights=None, **settings):
    examples = Pairs("p", [Pair("a", "p"), Pair("b", "q")]).examples(Split(0.0))
    batches = Batches(examples, 2, seed=0)
    config = TrainConfig(temperature=0.5, symmetric=False, **settings)
    return Objective(config, dimension, batches.relatedness, weights), batches.at(0)


def test_info_nce():
    forward = np.array([cross_entropy(1, 0.6, -1), cross_entropy(0.8, 0, 0)])
    backward = np.array([cross_entropy(1, 0), cross_entropy(0.8, 0.6)])
    for symmetric, expected in ((False, forward), (True, (forward + backward) / 2)):
        found = losses.info_nce(ANCHORS, CANDIDATES, UNRELATED, 0.5, symmetric)
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_false_negative_leaves_both_directions_and_gets_no_gradient():
    related = torch.tensor([[True, True, True], [False, True, True]])
    candidates = CANDIDATES.clone().requires_grad_()
    loss = losses.info_nce(ANCHORS, candidates, related, 0.5, True).mean()
    loss.backward()
    assert loss.item() == pytest.approx((cross_entropy(0.8, 0) + cross_entropy(1, 0)) / 4)
    assert candidates.grad[2].abs().sum() == 0
    assert candidates.grad.isfinite().all()


def test_triplet_averages_the_hinges_that_are_active():
    found = losses.triplet(ANCHORS, CANDIDATES, UNRELATED, margin=0.9)
    np.testing.assert_allclose(found, [0.6 - 1 + 0.9, 0 - 0.8 + 0.9], rtol=1e-5)
    assert losses.triplet(ANCHORS, CANDIDATES, ~UNRELATED, margin=0.9).tolist() == [0, 0]


def test_alignment_and_uniformity():
    assert losses.alignment(ANCHORS, CANDIDATES[:2]) == pytest.approx((0 + 0.4) / 2)
    expected = math.log(sum(math.exp(-2 * squared) for squared in (0.8, 4, 3.2)) / 3)
    assert losses.uniformity(CANDIDATES) == pytest.approx(expected)
    assert measure_geometry(CANDIDATES.numpy()).uniformity == pytest.approx(expected)


def test_orthogonality_is_zero_on_a_basis_and_highest_on_one_point():
    assert losses.orthogonality(torch.eye(4)) == 0
    assert losses.orthogonality(torch.full((3, 4), 0.5)) == pytest.approx(1 - 1 / 4)


def test_regularisers_enter_with_their_weights():
    weights = {"alignment_weight": 2.0, "uniformity_weight": 3.0, "orthogonal_weight": 5.0}
    objective, batch = objective_on_two_pairs(**weights)
    terms = objective(torch.cat([ANCHORS, CANDIDATES[:2]]), batch, START)
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {
            "contrastive": (cross_entropy(1, 0.6) + cross_entropy(0.8, 0)) / 2,
            "alignment": 2 * 0.2,
            "uniformity": 3 * (-2 * 2 - 2 * 0.8) / 2,
            "orthogonal": 5 * (2 * 0.09**2 + 2 * 0.12**2),
        }
    )


def test_the_type_term_asks_for_one_near_member_and_skips_what_it_cannot_compare():
    vectors = torch.cat([CANDIDATES, ANCHORS]).requires_grad_()
    types, related = torch.tensor([0, 0, 1, -1, 0]), torch.eye(5, dtype=torch.bool)
    related[0, 4] = related[4, 0] = True
    loss = losses.same_type(vectors, types, related, 0.5)
    second = math.log(1 + math.exp(-1.2) / (math.exp(1.2) + math.exp(1.6)))
    expected = cross_entropy(0.6, -1) + second + cross_entropy(0.8, 0)
    assert loss.item() == pytest.approx(expected / 5)
    loss.backward()
    assert vectors.grad.isfinite().all()
    assert not vectors.grad[3].any()


def test_types_reach_the_loss_from_the_graph(trained):
    entities = [
        Entity(str(n), f"e{n}", aliases=(f"a{n}",), type=["x", "y", ""][n % 3]) for n in range(9)
    ]
    examples = Graph("g", entities, []).examples(Split(0.0))
    batch = Batches(examples, 9, seed=0).at(0)
    numbers = {(int(a[1:]) % 3, int(t)) for a, t in zip(batch.anchors, batch.types, strict=True)}
    assert len(numbers) == len(set(batch.types)) == 3
    assert (2, -1) in numbers
    plain, typed = (trained(data=examples, max_steps=1, type_weight=w)[1] for w in (0.0, 1.0))
    assert typed.final_loss > plain.final_loss + 0.1
    with pytest.raises(ValueError, match="two or more types"):
        trained(type_weight=1.0)


def test_example_weights_follow_their_rows():
    objective, batch = objective_on_two_pairs(weights=torch.tensor([2.0, 0.0]))
    each = [cross_entropy(1, 0.6), cross_entropy(0.8, 0)]
    found = objective(torch.cat([ANCHORS, CANDIDATES[:2]]), batch, START)["contrastive"]
    assert found == pytest.approx(each[batch.anchors.index("a")])


def test_matryoshka_averages_the_loss_over_renormalised_prefixes():
    objective, batch = objective_on_two_pairs(dimension=3, matryoshka=[2])
    vectors = torch.tensor([[0.6, 0, 0.8], [0, 0.6, 0.8]]).repeat(2, 1)
    expected = (cross_entropy(1, 0) + cross_entropy(1, 0.64)) / 2
    assert objective(vectors, batch, START)["contrastive"] == pytest.approx(expected)


def test_queued_vectors_are_negatives_but_not_to_their_own_anchor():
    objective, batch = objective_on_two_pairs(queue_size=8)
    objective.remember(batch, CANDIDATES[:2])
    found = objective(torch.cat([ANCHORS, ANCHORS]), batch, START)["contrastive"]
    assert found == pytest.approx((cross_entropy(1, 0, 0.6) + cross_entropy(1, 0, 0)) / 2)


def test_the_queue_keeps_the_newest():
    queue = Queue(3, 1)
    for keys in ([1, 2], [3, 4]):
        queue.push(torch.tensor(keys)[:, None] * 10.0, torch.tensor(keys))
    assert [held.flatten().tolist() for held in queue.held()] == [[30, 40, 10], [3, 4, 1]]


def test_the_momentum_encoder_follows_by_one_minus_m(tiny_model):
    network = Encoder.load(tiny_model).network
    follower, before = MomentumEncoder(network), [w.detach().clone() for w in network.parameters()]
    for weight in network.parameters():
        weight.data += 1
    follower.follow(network, 0.99)
    torch.testing.assert_close(list(follower.parameters()), [w + 0.01 for w in before])


def test_temperature_schedules():
    falling = Temperature(TrainConfig(temperature_schedule="linear"))
    moments = [(0, 0), (0.5, 1), (1, 2), (0.1, 5), (0.3, 15)]
    found = [falling.value(Moment(*moment)) for moment in moments]
    assert found == pytest.approx([0.05, 0.035, 0.02, 0.035, 0.02])
    assert Temperature(TrainConfig()).value(Moment(1, 20)) == 0.05
    learned = Temperature(TrainConfig(temperature_schedule="learned"))
    learned(START).backward()
    assert learned.logarithm.grad == pytest.approx(0.05)
    learned.logarithm.data.fill_(-20)
    assert learned.value(START) == pytest.approx(0.01)


@pytest.fixture
def prototypes():
    own = Prototypes(2, 2, gumbel_temperature=0.3)
    own.centres.copy_(ANCHORS)
    return own


def test_the_coarse_stage_follows_the_momentum_encoders_vectors(prototypes):
    keys = CANDIDATES[[1, 1]]
    found = prototypes.loss(ANCHORS, ANCHORS, keys, 0.5, fine=False)
    assert found == pytest.approx((cross_entropy(0, 1) + cross_entropy(1, 0)) / 2)
    prototypes.follow(keys)
    moved = np.array([0.06, 0.98]) / math.hypot(0.06, 0.98)
    np.testing.assert_allclose(prototypes.centres, [[1, 0], moved], rtol=1e-5)


def test_gumbel_rounding_samples_the_softmax_and_passes_a_gradient(prototypes):
    torch.manual_seed(0)
    vectors = CANDIDATES[1].repeat(20_000, 1).requires_grad_()
    rounded = prototypes.rounded(vectors, 0.5)
    assert set(rounded.detach().round(decimals=5).flatten().tolist()) == {0, 1}
    assert rounded[:, 1].mean().item() == pytest.approx(1 / (1 + math.exp(-0.4)), abs=0.01)
    rounded[:, 1].sum().backward()
    assert vectors.grad.mean(dim=0).sign().tolist() == [-1, 1]


@pytest.mark.parametrize("kind", ["bert", "distilbert", "xlm-roberta", "modernbert"])
def test_the_mlm_loss_is_the_full_models(make_masked_model, kind):
    folder = make_masked_model(kind)
    encoder = Encoder.load(folder, torch.device("cpu"))
    tokens = encoder.tokenizer(["order gateway"])
    token_ids, segments = map(torch.from_numpy, next(encoder.packer(99)(tokens)).inputs[:2])
    mlm = MaskedLanguageLoss(encoder)
    torch.manual_seed(0)
    shares = mlm.choose(token_ids.repeat(3000, 1), segments.repeat(3000, 1)).float().mean(dim=0)
    assert shares[1:13].mean() == pytest.approx(0.15, abs=0.01)
    assert shares[0] == shares[13:].sum() == 0

    chosen = torch.isin(torch.arange(token_ids.shape[1]), torch.tensor([2, 7]))[None]
    full = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    masked = token_ids.masked_fill(chosen, encoder.source_tokenizer.mask_token_id)
    expected = full(masked[:, :14], labels=token_ids.masked_fill(~chosen, -100)[:, :14]).loss
    torch.testing.assert_close(mlm(encoder.network, token_ids, segments, chosen), 2 * expected)


def test_mlm_names_a_base_without_the_head(make_masked_model, tmp_path):
    Encoder.load(make_masked_model("bert")).save(tmp_path)
    with pytest.raises(ModelError, match="needs a language-model head"):
        MaskedLanguageLoss(Encoder.load(tmp_path))
