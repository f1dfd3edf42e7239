"""Every way of computing a batch's gradient gives the same one."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from isotrope.encoder.devices import DTYPES, autocast
from isotrope.encoder.model import Encoder
from isotrope.training import memory
from isotrope.training.cuda_graphs import padded
from isotrope.training.fast_layers import fast_layers
from isotrope.training.losses import info_nce
from isotrope.training.passes import Passes
from isotrope.training.ranks import Ranks

TEXTS = [f"text {n} " * (1 + n * n % 7) for n in range(64)]


def loss_of(vectors, scale=1):
    anchors, positives = vectors.chunk(2)
    excluded = torch.zeros(len(anchors), len(anchors), dtype=torch.bool, device=vectors.device)
    return scale * info_nce(anchors, positives, excluded, 0.05, True).mean()


def take_gradient(network):
    gradient = torch.cat([w.grad.flatten() for w in network.parameters() if w.requires_grad])
    network.zero_grad(set_to_none=False)
    return gradient


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_packed_gradients_equal_those_of_each_text_alone(tiny_model, device):
    encoder = Encoder.load(tiny_model, device)
    network, tokens = encoder.network, encoder.tokenizer(TEXTS[:8])
    passes = Passes(network, torch.float32, 96, Ranks())
    passes.backward(passes.plan(tokens, 0), 8, loss_of)
    packed = take_gradient(network)
    alone = [network.transformer(torch.tensor([t], device=device))[0].mean(1) for t in tokens.ids]
    loss_of(functional.normalize(torch.cat(alone))).backward()
    assert distance(packed, take_gradient(network)) < 1e-4


@pytest.mark.parametrize(("precision", "scale"), [("fp32", 1), ("bf16", 1), ("fp16", 256)])
def test_gradcache_equals_the_full_batch_with_dropout_and_loss_scaling(
    make_model, device, precision, scale
):
    stated = {"prompts": {"query": "q: "}, "default_prompt": "query", "include_prompt": False}
    encoder, dtype = Encoder.load(make_model(**stated), device), DTYPES[precision]
    network = encoder.network.train()
    with fast_layers(network, 0.3, dtype):
        passes = Passes(network, dtype, 96, Ranks(), fewest_chunks=8)
        chunks = passes.plan(encoder.tokenizer(TEXTS), seed=5)
        assert len(chunks) >= 8
        passes.backward(chunks, 64, lambda vectors: loss_of(vectors, scale))
        cached = take_gradient(network)
        vectors = torch.empty(64, encoder.dimension, device=device)
        for seed, pack in (each for chunk in chunks for each in chunk):
            torch.manual_seed(seed)
            with autocast(device, dtype):
                vectors[pack.order] = network.run(pack)
        loss_of(vectors, scale).backward()
        assert distance(cached, take_gradient(network)) < 1e-5
        passes.backward(passes.plan(encoder.tokenizer(TEXTS), seed=6), 64, loss_of)
        assert distance(scale * take_gradient(network), cached) > 0.1  # so dropout was on


def test_chunks_shrink_with_free_memory(tiny_model, monkeypatch):
    encoder = Encoder.load(tiny_model, torch.device("cpu"))
    sizes = []
    for room in (2**22, 2**25):
        monkeypatch.setattr(memory, "_MOST_ON_A_CPU", room)
        passes = Passes(encoder.network, torch.float32, 96, Ranks())
        chunks = passes.plan(encoder.tokenizer(TEXTS), 0)
        assert max(sum(p.token_ids.size for _, p in c) for c in chunks) <= passes.chunk_tokens
        sizes.append(passes.chunk_tokens)
    assert sizes[1] == 8 * sizes[0] > 96


def test_padding_a_pack_for_a_graph_changes_no_vector(tiny_model):
    encoder = Encoder.load(tiny_model, torch.device("cpu"))
    (pack,) = encoder.packer(99_999)(encoder.tokenizer(["x" * 90] * 33))
    arrays = padded(pack)
    assert [len(array) for array in arrays] == [36] * 4
    found = encoder.network(*map(torch.from_numpy, arrays))
    np.testing.assert_allclose(found[:33].detach(), encoder.network.run(pack).detach(), atol=1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["bert", "distilbert", "xlm-roberta", "modernbert", "qwen3"])
def test_cuda_graphs_give_the_eager_gradient_as_shapes_change(make_model, kind):
    encoder = Encoder.load(make_model(kind), torch.device("cuda"))
    if kind == "bert":
        encoder.with_heads(layer_fusion=2, dimension_gate=True, character_fusion=True)
    network = encoder.network.train()
    with fast_layers(network, 0.0, torch.float32):
        ways = [Passes(network, torch.float32, 96, Ranks(), cuda_graphs=on) for on in (True, False)]
        for texts in (TEXTS, TEXTS[:34], TEXTS[::-1], TEXTS[10:16], TEXTS[20:54]):
            gradients = []
            for passes in ways:
                passes.backward(passes.plan(encoder.tokenizer(texts), 0), len(texts), loss_of)
                gradients.append(take_gradient(network))
            assert distance(*gradients) < 1e-3
    assert len(ways[0]._graphs._captured) >= 3


@pytest.mark.cuda
def test_dropout_in_a_cuda_graph_follows_the_seed(tiny_model):
    encoder = Encoder.load(tiny_model, torch.device("cuda"))
    network, gradients = encoder.network.train(), []
    with fast_layers(network, 0.3, torch.float32):
        passes = Passes(network, torch.float32, 96, Ranks(), cuda_graphs=True)
        for seed in (0, 1, 0):
            passes.backward(passes.plan(encoder.tokenizer(TEXTS), seed), 64, loss_of)
            gradients.append(take_gradient(network))
    assert distance(gradients[0], gradients[2]) < 1e-4 < 0.1 < distance(*gradients[:2])
