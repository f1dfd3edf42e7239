import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import dynamic_module_utils

from isotrope.encoder.model import Encoder
from isotrope.encoder.pooling import MODES, Head
from isotrope.encoder.ragged import runs_flat
from isotrope.encoder.settings import ModelError


@pytest.mark.parametrize(
    ("kind", "masking", "flat"),
    [
        ("bert", "bidirectional", True),
        ("distilbert", "bidirectional", True),
        ("roberta", "bidirectional", True),
        ("xlm-roberta", "bidirectional", True),
        ("mpnet", "bidirectional", False),
        ("modernbert", "bidirectional", True),
        ("qwen3", "causal", True),
        ("deberta-v2", "own", False),
    ],
)
def test_vectors_match_sentence_transformers(
    make_model, reference, awkward_texts, kind, masking, flat
):
    model = make_model(kind)
    encoder = Encoder.load(model)
    assert (encoder.network.masking, runs_flat(encoder.network, encoder.max_length)) == (
        masking,
        flat,
    )
    expected = reference(model, awkward_texts)
    np.testing.assert_allclose(encoder.embed(awkward_texts), expected, atol=1e-5)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling", [*MODES, "cls+mean_sqrt_len_tokens+max"])
@pytest.mark.parametrize(("kind", "side"), [("bert", "right"), ("qwen3", "left")])
def test_every_pooling_mode_in_both_spellings(
    make_model, edit_json, reference, kind, side, pooling, include_prompt
):
    model = make_model(
        kind,
        pooling=pooling,
        include_prompt=include_prompt,
        prompts={"q": "ask: "},
        default_prompt="q",
    )
    edit_json(model / "tokenizer_config.json", padding_side=side)
    texts = ["", "pay", "a longer text beside it " * 9]
    expected = reference(model, texts)
    np.testing.assert_allclose(Encoder.load(model).embed(texts), expected, atol=1e-5)
    newer = {
        "embedding_dimension": 32,
        "pooling_mode": pooling.split("+"),
        "include_prompt": include_prompt,
    }
    (model / "1_Pooling/config.json").write_text(json.dumps(newer))
    np.testing.assert_allclose(Encoder.load(model).embed(texts), expected, atol=1e-5)


@pytest.mark.parametrize("size", [0.0, 1e-7, 6e4])
def test_fp16_states_of_any_size_pool_to_finite_vectors(size):
    states, zero = torch.full((8, 4), size, dtype=torch.float16), torch.zeros(8, dtype=torch.long)
    vector = Head(["mean"])(states, zero, zero[:1], zero[:1], torch.arange(8))
    assert vector.tolist() == [pytest.approx([0.5 if size else 0.0] * 4)]


def test_a_plain_decoder_is_pooled_at_its_last_token(make_model, edit_json, reference):
    model = make_model("qwen3")
    (model / "modules.json").unlink()
    edit_json(model / "config.json", architectures=["Qwen3ForCausalLM"])
    encoder = Encoder.load(model)
    assert encoder.network.head.modes == ("lasttoken",)
    np.testing.assert_allclose(encoder.embed(["pay"]), reference(model, ["pay"]), atol=1e-5)


def test_a_models_own_code_runs_only_on_request(
    make_model, edit_json, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    model, ran = make_model(), tmp_path / "ran"
    expected = reference(model, ["pay"])
    (model / "own.py").write_text(
        "from transformers import BertConfig, BertModel\n"
        f"open({str(ran)!r}, 'w').close()\n"
        "class OwnConfig(BertConfig):\n    model_type = 'own'\n"
        "class OwnModel(BertModel):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    edit_json(model / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(ModelError, match="pass --trust-remote-code"):
        Encoder.load(model)
    assert not ran.exists()
    vectors = Encoder.load(model, trust_remote_code=True).embed(["pay"])
    assert ran.exists()
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@pytest.mark.parametrize("in_tokenizer", [False, True])
@pytest.mark.parametrize("in_settings", [False, True])
def test_either_flag_lowers_the_case(make_model, reference, in_tokenizer, in_settings):
    model = make_model(tokenizer_lower_case=in_tokenizer, lower_case=in_settings)
    vectors = Encoder.load(model).embed(["ABC", "abc"])
    np.testing.assert_allclose(vectors, reference(model, ["ABC", "abc"]), atol=1e-5)
    assert np.allclose(*vectors, atol=1e-5) == (in_tokenizer or in_settings)


def test_a_plain_transformers_folder_is_mean_pooled(make_model, reference, awkward_texts):
    model = make_model(pooling="cls")
    (model / "modules.json").unlink()
    expected = reference(model, awkward_texts)
    np.testing.assert_allclose(Encoder.load(model).embed(awkward_texts), expected, atol=1e-5)


def test_folders_pass_both_ways_with_sentence_transformers(make_model, reference, tmp_path):
    model = make_model(
        pooling="mean+cls",
        dense=(24, 16),
        include_prompt=False,
        prompts={"q": "ask: "},
        default_prompt="q",
        max_length=20,
    )
    texts = ["short", "long " * 50]
    SentenceTransformer(str(model)).save(str(tmp_path / "theirs"))
    encoder = Encoder.load(tmp_path / "theirs")
    encoder.save(tmp_path / "ours")
    for vectors in (encoder.embed(texts), reference(tmp_path / "ours", texts)):
        np.testing.assert_allclose(vectors, reference(model, texts), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median pooling"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "the activation os.system"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncates on the right"),
        ("config.json", {"model_type": "unheard-of"}, "cannot load the model"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(make_model, edit_json, file, changes, message):
    model = make_model(dense=[16])
    edit_json(model / file, **changes)
    with pytest.raises(ModelError, match=message):
        Encoder.load(model)


def test_a_further_module_is_refused_by_name(make_model):
    path = make_model() / "modules.json"
    lstm = {"path": "3_LSTM", "type": "sentence_transformers.models.LSTM"}
    path.write_text(json.dumps([*json.loads(path.read_text()), lstm]))
    with pytest.raises(ModelError, match="LSTM"):
        Encoder.load(path.parent)


def test_a_model_whose_vectors_depend_on_padding_is_refused(make_model):
    with pytest.raises(ModelError, match="convbert, whose vectors change with padding"):
        Encoder.load(make_model("convbert"))


def test_missing_weights_are_refused_and_not_made_up(make_model):
    path = make_model() / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(path).items() if "layer.1" not in k}, path)
    with pytest.raises(ModelError, match="lacks 16 of its weights"):
        Encoder.load(path.parent)
