import json

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, models
from torch.nn import functional

from isotrope.client import Client
from isotrope.encoder.characters import CharacterFusion, character_windows, spell_vocabulary
from isotrope.encoder.heads import DimensionGate, LayerFusion
from isotrope.encoder.model import Encoder
from isotrope.encoder.packing import FILLER
from isotrope.encoder.settings import ModelError
from isotrope.export.probes import space_of
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

CPU = torch.device("cpu")
ALL_HEADS = {"layer_fusion": 2, "dimension_gate": True, "character_fusion": True}
TEXTS = ["", "x", "order gateway", "订单网关 🙂", "a ledger of all accounts " * 9]


def with_random_heads(model):
    encoder = Encoder.load(model, CPU).with_heads(**ALL_HEADS)
    own, random = encoder.network.own_heads, torch.Generator().manual_seed(0)
    own.layer_fusion.scores.data = torch.tensor([0.03, 0.0])
    own.character_fusion.gate.bias.data.zero_()
    for layer in (own.character_fusion.gate, own.dimension_gate.projection):
        layer.weight.data.normal_(generator=random)
    return encoder


@pytest.fixture(scope="module")
def base(make_model):
    return make_model(include_prompt=False, prompts={"q": "ask: "}, default_prompt="q", dense=[24])


@pytest.fixture(scope="module")
def fused(base):
    return with_random_heads(base)


@pytest.fixture(scope="module")
def fused_model(fused, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    fused.save(folder)
    return folder


def test_layer_fusion_mixes_states_at_the_length_of_the_last():
    fusion = LayerFusion(2)
    fusion.scores.data = torch.tensor([1.0, 3.0]).log() / 10
    mixed = fusion([torch.tensor([[0.0, 6e4]]).half(), torch.tensor([[3.0, 4.0]]).half()])
    assert mixed.tolist() == [pytest.approx([0.75 * 3, 0.25 * 5 + 0.75 * 4])]


def test_the_dimension_gate_scales_each_dimension():
    gate = DimensionGate(2)
    gate.projection.weight.data[0, 1] = np.log(3) / 0.8  # the gates are 3/4 and 1/2
    expected = np.array([0.6 * 0.75, 0.8 * 0.5]) / 0.3625**0.5
    assert gate(torch.tensor([[0.6, 0.8]])).tolist() == [pytest.approx(expected)]


def test_character_fusion_is_a_gated_convolution_over_the_whole_text():
    spellings = torch.tensor([[0, 0], [7, 8], [9, 0], [5, 6]])
    fusion = CharacterFusion(spellings, dimension=2).requires_grad_(False)
    fusion.gate.bias.fill_(np.log(1 / 3))
    kernel = fusion.convolution.weight.unflatten(1, (5, -1)).transpose(1, 2)
    features = functional.conv1d(fusion.embedding.weight[[7, 8, 9]].T, kernel, padding=2).tanh()
    spelt = functional.normalize(fusion.projection(features.sum(dim=1) / 3**0.5), dim=0)
    vector = torch.tensor([[0.6, 0.8]])
    # A special token, a skipped prompt, the text's two tokens, and filler.
    token_ids, segments = torch.tensor([0, 3, 1, 2, 3]), torch.tensor([0, 0, 0, 0, FILLER])
    found = fusion(vector, token_ids, segments, torch.tensor([0]), torch.tensor([2]))
    torch.testing.assert_close(found, functional.normalize(0.25 * spelt + 0.75 * vector))


def test_windows_cross_tokens_but_not_texts():
    characters = torch.tensor([[1, 2], [3, 0], [0, 0], [4, 0], [5, 6]])
    windows = character_windows(characters, torch.tensor([0, 0, 0, 0, 1]))
    assert windows[characters != 0].tolist() == [
        [0, 0, 1, 2, 3],
        [0, 1, 2, 3, 4],
        [1, 2, 3, 4, 0],
        [2, 3, 4, 0, 0],
        [0, 0, 5, 6, 0],
        [0, 5, 6, 0, 0],
    ]
    assert not windows[characters == 0].any()


@pytest.mark.parametrize(
    ("model", "space"),
    [
        (models.WordPiece({"<s>": 0, "pay": 1, "p": 2, "##ay": 3}), " "),
        (models.Unigram([(piece, 0.0) for piece in ("<s>", "▁pay", "▁p", "ay")]), "▁"),
        (models.BPE({"<s>": 0, "Ġpay": 1, "Ġp": 2, "ay": 3}, []), "Ġ"),
    ],
)
def test_a_word_is_spelt_the_same_however_it_is_split(model, space):
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(["<s>"])
    special, whole, first, rest, unused = (
        row[row != 0].tolist() for row in spell_vocabulary(tokenizer.to_str(), 5)
    )
    assert whole == first + rest == [ord(character) % 8191 + 1 for character in f"{space}pay"]
    assert special == unused == []


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # older releases have only it
@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_fresh_heads_keep_the_vectors_and_all_learn(make_model, kind):
    encoder = Encoder.load(make_model(kind), CPU)
    network, before = encoder.network, encoder.embed(TEXTS)
    assert not network.has_own_heads
    assert (encoder.with_heads(**ALL_HEADS).embed(TEXTS) * before).sum(axis=1).min() > 0.999
    network.train().transformer.gradient_checkpointing_enable()
    (pack,) = encoder.packer(512)(encoder.tokenizer(TEXTS))
    with torch.autocast("cpu", torch.bfloat16):
        vectors = network.run(pack)
    assert vectors.dtype == torch.float32
    (vectors[0] @ vectors[1]).backward()
    for name, weight in network.own_heads.named_parameters():
        assert 0 < weight.grad.norm() < 100, name


def test_a_text_has_one_vector_alone_packed_and_padded(fused):
    alone = np.concatenate([fused.embed([text]) for text in TEXTS])
    np.testing.assert_allclose(fused.embed(TEXTS), alone, atol=1e-5)
    (pack,) = fused.packer(512)(fused.tokenizer(TEXTS))
    token_ids, segments, starts, skips = map(torch.from_numpy, pack.inputs)
    padded = fused.network(
        functional.pad(token_ids, (0, 0, 0, 2)),
        functional.pad(segments, (0, 0, 0, 2), value=FILLER),
        *(functional.pad(each, (0, 3)) for each in (starts, skips)),
    ).detach()
    assert padded.isfinite().all()
    np.testing.assert_allclose(padded[:-3], alone[pack.order], atol=1e-5)


def test_states_are_the_last_layers(fused):
    token_ids = torch.tensor([[0, 5, 6, 2]])
    torch.testing.assert_close(
        fused.network.states(token_ids, torch.zeros_like(token_ids)),
        fused.network.transformer(token_ids).last_hidden_state,
    )


@pytest.mark.parametrize("layers", [-1, 1, 3])
def test_impossible_layer_counts_are_refused(fused, layers):
    with pytest.raises(ModelError, match=f"layer_fusion={layers} must be .* the 2 layers"):
        fused.with_heads(layer_fusion=layers)


def test_heads_are_saved_exactly_and_kept(fused, fused_model):
    loaded = Encoder.load(fused_model, CPU).with_heads(**ALL_HEADS)
    np.testing.assert_array_equal(loaded.embed(TEXTS), fused.embed(TEXTS))
    spaces = [space_of(loaded)]
    assert spaces == [space_of(fused)]
    for weight in loaded.network.own_heads.state_dict().values():
        weight.view(-1)[-1] += 1
        spaces.append(space_of(loaded))
    assert len(set(spaces)) == len(spaces)


def test_sentence_transformers_refuses_a_model_with_heads(fused_model):
    with pytest.raises((ImportError, ValueError), match="LoadThisModelWithIsotrope"):
        SentenceTransformer(str(fused_model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format": 2}, "heads in format 2"), ({"dimension_gate": False}, "cannot load the model")],
)
def test_heads_that_cannot_be_read_are_refused(fused, edit_json, tmp_path, changes, message):
    fused.save(tmp_path)
    edit_json(tmp_path / "isotrope_heads/config.json", **changes)
    with pytest.raises(ModelError, match=message):
        Encoder.load(tmp_path)


def test_prompts_are_laid_over_the_models_own_and_saved(base, tiny_model, reference, tmp_path):
    encoder = Encoder.load(base, CPU).with_prompts({"document": "entity: "})
    encoder.save(tmp_path)
    stored = json.loads((tmp_path / "config_sentence_transformers.json").read_bytes())
    assert stored["prompts"] == {"query": "", "document": "entity: ", "q": "ask: "}
    assert stored["default_prompt_name"] == "q"
    assert (
        Encoder.load(tiny_model, CPU).with_prompts({"document": "d: "}).tokenizer.prefix() == "d: "
    )
    expected = reference(tmp_path, TEXTS, prompt_name="document")
    np.testing.assert_allclose(encoder.embed(TEXTS, prompt="document"), expected, atol=1e-5)
    with pytest.raises(ValueError, match="no room after the prompt"):
        encoder.with_prompts({"query": "a " * 100})


def test_every_backend_serves_the_heads(fused, fused_model, awkward_texts, tmp_path):
    backends = ("python", "onnxruntime", "pytorch")
    for backend in backends:
        export(
            fused_model,
            out=tmp_path,
            name=backend,
            backend=backend,
            precision="fp32",
            execution_count=1,
        )
    expected = fused.embed(awkward_texts)
    with serve(tmp_path) as server:
        for backend in backends:
            with Client(server.url, backend) as client:
                np.testing.assert_allclose(client.embed(awkward_texts), expected, atol=1e-5)
