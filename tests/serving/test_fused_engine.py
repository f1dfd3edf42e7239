"""The padding-free engine against transformers. Tests marked `cuda` also run each CUDA variant."""

import logging
import random
from dataclasses import asdict

import numpy as np
import pytest
import torch

from isotrope.client import Client
from isotrope.contract.manifest import FUSED_FILE, TORCHSCRIPT_FILE
from isotrope.encoder.fused import FusedNetwork
from isotrope.encoder.kernels import to_fp8
from isotrope.encoder.model import Encoder
from isotrope.encoder.tokens import Tokens
from isotrope.export.fusing import fuse_network, quantize_feed_forwards, supports_fused_forward
from isotrope.export.traceable import in_half
from isotrope.serving.embedder import open_proven
from isotrope.serving.fused_engine import FusedEngine, list_fused_engines
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]


@pytest.fixture
def open_engines(tmp_path):
    """Save a fused network, and yield every engine that the device has for it."""

    def open_all(network, device, max_length=96, token_budget=512):
        network.save(tmp_path / FUSED_FILE)
        engines = list_fused_engines(tmp_path / FUSED_FILE, max_length, device, token_budget)
        return (construct() for construct in engines.values())

    return open_all


@pytest.mark.parametrize("device", DEVICES)
def test_vectors_match_transformers(fused_encoder, open_engines, awkward_texts, device):
    assert supports_fused_forward(fused_encoder)
    expected = fused_encoder.embed(awkward_texts)
    for engine in open_engines(fuse_network(fused_encoder.network), device):
        actual = engine.start(fused_encoder.tokenizer(awkward_texts))()
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["bert", "modernbert", "qwen3"])
def test_every_pooling_mode_and_head_matches(
    encoder_with_every_head, open_engines, awkward_texts, model_type, device
):
    encoder = encoder_with_every_head(model_type)
    # The second call fills its bucket exactly.
    for engine in open_engines(fuse_network(encoder.network), device):
        for texts in (awkward_texts, ["ab", "abcdef"]):
            actual = engine.start(encoder.tokenizer(texts))()
            np.testing.assert_allclose(actual, encoder.embed(texts), atol=2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "threshold"), [("fp16", 0.9999), ("bf16", 0.998)])
def test_half_precision_matches_as_lengths_change(
    fused_encoder, open_engines, precision, threshold, device
):
    rng = random.Random(0)
    calls = [
        ["".join(rng.choices("abcdefg ", k=rng.randrange(max_length))) for _ in range(text_count)]
        for text_count in (1, 60, 2, 9)
        for max_length in (3, 200)
    ]
    for engine in open_engines(fuse_network(in_half(fused_encoder.network, precision)), device):
        pending = [engine.start(fused_encoder.tokenizer(texts)) for texts in calls]
        for texts, wait in zip(calls, pending, strict=True):
            assert (wait() * fused_encoder.embed(texts)).sum(axis=1).min() > threshold


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_fp8_is_close_and_saturates(make_model, load_randomized, open_engines, model_type, device):
    if device != "cpu" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    encoder = load_randomized(make_model(model_type))
    network = quantize_feed_forwards(fuse_network(in_half(encoder.network, "fp16")))
    texts = [f"text {index} " * index for index in range(30)]
    for engine in open_engines(network, device):
        actual = engine.start(encoder.tokenizer(texts))()
        assert 0.99 < (actual * encoder.embed(texts)).sum(axis=1).min() < 0.99999
    assert to_fp8(torch.tensor([1e4], device=device)).item() == 448


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["bert", "modernbert", "mistral"])
def test_a_non_finite_text_leaves_its_neighbors_intact(
    make_model, open_engines, model_type, device
):
    network = fuse_network(Encoder.load(make_model(model_type), torch.device("cpu")).network)
    network.weights["words"][9] = torch.inf
    tokens = Tokens.from_lists([[5, 6] * 20, [9] * 3, [7, 8] * 20])
    for engine in open_engines(network, device):
        assert np.isfinite(engine.start(tokens)()).all(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize("device", DEVICES)
def test_chunks_and_windows_are_returned_in_order(tiny_model, tmp_path, device):
    directory = export(
        tiny_model, out=tmp_path, target="l4", precision="fp32", max_windows=3
    ).folder
    assert (directory / FUSED_FILE).exists()
    texts = [f"text {n} " * (n % 40) for n in range(2 * FusedEngine.texts_a_block + 3)]
    embedder = open_proven(directory, device, 1)
    vectors, tokens = embedder.embed_with_tokens(texts, [""] * len(texts))
    np.testing.assert_equal(asdict(tokens), asdict(embedder.tokenizer(texts)))
    alone = np.concatenate([embedder.embed([text]) for text in texts[::17]])
    np.testing.assert_allclose(vectors[::17], alone, atol=2e-5)
    assert embedder.embed([]).shape == (0, vectors.shape[1])


def test_triton_serves_each_family_as_sentence_transformers_does(
    make_model, reference, awkward_texts, move_to_cpu, tmp_path
):
    bidirectional = {"use_bidirectional_attention": True}
    models = {
        "modernbert": make_model("modernbert", pooling="cls"),
        "qwen3": make_model("qwen3", pooling="lasttoken"),
        "gemma3": make_model("gemma3_text", dense=(48, 32), overrides=bidirectional),
        "mistral": make_model("mistral", pooling="lasttoken"),
    }
    for name, model in models.items():
        exported = export(model, out=tmp_path, name=name, target="l4", execution_count=1)
        assert (exported.folder / FUSED_FILE).exists()
    move_to_cpu(tmp_path)
    with serve(tmp_path) as server:
        for name, model in models.items():
            with Client(server.url, name) as client:
                cosines = (client.embed(awkward_texts) * reference(model, awkward_texts)).sum(
                    axis=1
                )
            assert cosines.min() > 0.9999


def test_a_32k_model_fits_a_small_gpu_and_reads_past_the_token_budget(make_model, tmp_path):
    overrides = {"max_position_embeddings": 32_768}
    model = make_model("qwen3", pooling="lasttoken", overrides=overrides, max_length=32_768)
    directory = export(model, out=tmp_path, target="t4", precision="fp32").folder
    texts = ["short", "a b c d e f g " * 500]
    encoder = Encoder.load(model, torch.device("cpu"))
    actual = open_proven(directory, "cpu", 1).embed(texts)
    np.testing.assert_allclose(actual, encoder.embed(texts), atol=2e-5)


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        ("bert", {"hidden_act": "relu"}, "differs from transformers'"),
        ("llama", {"hidden_act": "relu"}, "its activation relu"),
        ("mpnet", {}, "mpnet is not supported"),
    ],
)
def test_an_unsupported_model_is_traced(
    make_model, tmp_path, caplog, model_type, overrides, reason
):
    with caplog.at_level(logging.INFO, "isotrope"):
        exported = export(make_model(model_type, overrides=overrides), out=tmp_path, target="t4")
    assert (exported.folder / TORCHSCRIPT_FILE).exists()
    assert reason in caplog.text


def test_a_later_format_version_is_rejected(tmp_path):
    torch.save({"format_version": 3}, tmp_path / FUSED_FILE)
    with pytest.raises(ValueError, match="format version 3"):
        FusedNetwork.load(tmp_path / FUSED_FILE, "cpu")
