import copy
from functools import cache

import pytest
import torch
from torch import nn

from isotrope.encoder.devices import autocast
from isotrope.encoder.model import Encoder
from isotrope.training.attention import ATTENTION
from isotrope.training.dropout import drop
from isotrope.training.fast_layers import fast_layers

CPU = torch.device("cpu")
BF16, FP32 = torch.bfloat16, torch.float32
REGISTERED = ("bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "qwen3")
KINDS = (*REGISTERED, "mpnet", "deberta-v2")
TEXTS = ["pay", "an order gateway", "a text that is longer than the sliding window", "订单"]


@pytest.fixture(scope="module")
def load(make_model):
    """A network of the test's own, and a pack for it."""
    encoder_of = cache(lambda kind: Encoder.load(make_model(kind), CPU))

    def load(kind="bert"):
        encoder = encoder_of(kind)
        (pack,) = encoder.packer(512)(encoder.tokenizer(TEXTS))
        return copy.deepcopy(encoder.network), [torch.from_numpy(part) for part in pack.inputs]

    return load


def gradient(network, inputs, dtype=FP32):
    network.zero_grad()
    with autocast(CPU, dtype):
        vectors = network(*inputs)
    (vectors * torch.arange(vectors.numel()).view_as(vectors).sin()).sum().backward()
    return torch.cat([w.grad.flatten() for w in network.parameters() if w.grad is not None])


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_equal_the_plain_networks(load, kind):
    network, inputs = load(kind)
    expected = gradient(network, inputs)
    with fast_layers(network, 0.1, FP32):
        assert (network.transformer.config._attn_implementation == ATTENTION) == (
            kind in REGISTERED
        )
        assert error(gradient(network.eval(), inputs), expected) < 1e-5
    with fast_layers(network, 0.0, FP32):
        assert error(gradient(network.train(), inputs), expected) < 1e-5
    with fast_layers(network, 0.0, BF16):
        assert error(gradient(network.train(), inputs, BF16), expected) < 0.03


def test_dropout_falls_where_transformers_own_does(load, monkeypatch):
    network, inputs = load()
    network.transformer.set_attn_implementation("eager")
    with monkeypatch.context() as patch:
        patch.setattr(nn.functional, "dropout", lambda values, p, *_, **__: drop(values, p))
        torch.manual_seed(0)
        expected = gradient(network.train(), inputs)
    network.transformer.set_attn_implementation("sdpa")
    with fast_layers(network, 0.1, FP32):
        torch.manual_seed(0)
        assert error(gradient(network, inputs), expected) < 1e-5


@pytest.mark.parametrize("kind", ["bert", "modernbert", "qwen3"])
def test_a_plain_padding_mask_and_hidden_states_still_work(load, kind):
    transformer = (network := load(kind)[0]).transformer
    ids = torch.arange(4, 64).view(2, 30)
    options = {"attention_mask": (ids < 50).long(), "output_hidden_states": True}
    expected = transformer(ids, **options).hidden_states
    with fast_layers(network, 0.1, FP32):
        torch.testing.assert_close(transformer(ids, **options).hidden_states, expected)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_masks_have_the_rate_and_scale_and_are_independent(probability):
    torch.manual_seed(0)
    ones = torch.ones(999, 501, requires_grad=True)
    first, second = drop(ones, probability), drop(ones, probability)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - probability)], rel=1e-4)
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)
    dropped, again = (first == 0).flatten().double(), (second == 0).flatten().double()
    assert dropped.mean() == pytest.approx(probability, abs=0.003)
    others = [again, *(dropped.roll(lag) for lag in (1, 2, 3, 4, 501))]
    assert torch.stack([dropped, *others]).corrcoef()[0, 1:].abs().max() < 0.006


def test_bf16_does_not_bias_the_scale():
    torch.manual_seed(0)
    values = torch.rand(100_000).add(1).to(BF16)
    found = drop(values, 0.1).double()
    assert (found / values)[found != 0].mean() == pytest.approx(1 / 0.9, rel=2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_is_replayed_from_the_generators_state(load, kind):
    network, inputs = load(kind)
    torch.manual_seed(0)
    state = torch.get_rng_state()
    with fast_layers(network.train(), 0.1, BF16):
        first = gradient(network, inputs, BF16)
        assert error(gradient(network, inputs, BF16), first) > 0.05
        torch.set_rng_state(state)
        assert torch.equal(gradient(network, inputs, BF16), first)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # 5.17 has no other name
@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_checkpointed_layers_see_the_same_masks(load, kind):
    network, inputs = load(kind)
    with fast_layers(network.train(), 0.1, FP32):
        torch.manual_seed(0)
        expected = gradient(network, inputs)
        network.transformer.gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(0)
        assert error(gradient(network, inputs), expected) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_the_network_is_as_it_was_even_after_an_error(load, kind):
    def state():
        weights = {name: id(weight) for name, weight in network.named_parameters()}
        attributes = [dict(vars(module)) for module in network.modules()]
        return weights, attributes, dict(vars(network.transformer.config))

    network, _ = load(kind)
    before = state()
    with pytest.raises(ZeroDivisionError), fast_layers(network, 0.3, BF16):
        _ = 1 / 0
    assert state() == before


def test_off_the_cpu_only_the_probabilities_change(load):
    network = load()[0].to("meta")
    with fast_layers(network, 0.3, BF16):
        dropouts = [module for module in network.modules() if isinstance(module, nn.Dropout)]
        assert {(module.p, "forward" in vars(module)) for module in dropouts} == {(0.3, False)}
        assert network.transformer.config._attn_implementation == "sdpa"
