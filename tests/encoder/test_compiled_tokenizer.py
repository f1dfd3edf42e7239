"""`tokenizers` 1.x gives exactly the token ids of 0.x, or is not used."""

import json
import sys
from dataclasses import asdict
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from isotrope.encoder.compiled_tokenizer import UNVERIFIED_CHARACTER
from isotrope.encoder.tokens import TextRules, TextTokenizer

WORDPIECE = "sentence-transformers/all-MiniLM-L6-v2"
BYTE_LEVEL = "FacebookAI/roberta-base"
UNIGRAM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
BYTE_FALLBACK = "trained in this file"
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_MAPPING = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
# A byte-level vocabulary has no unknown token, so it shows any change to the normalized text.
PIPELINES = {
    "bert": (WORDPIECE, {}),
    "gemma": (BYTE_FALLBACK, {}),
    "xlm-roberta": (UNIGRAM, {}),
    "nfkc-lowercase": (
        BYTE_LEVEL,
        {
            "normalizer": {
                "type": "Sequence",
                "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}],
            }
        },
    ),
    "qwen": (
        BYTE_LEVEL,
        {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [
                    {
                        "type": "Split",
                        "pattern": {"Regex": QWEN_SPLIT},
                        "behavior": "Isolated",
                        "invert": False,
                    },
                    BYTE_MAPPING | {"use_regex": False},
                ],
            },
            "post_processor": None,
        },
    ),
}
FRAGMENTS = [" ", "  ", "\n", "\t", "a", "Word", "'s", "42", "网", "é", "\u0301", "\0", "▁", "🙂"]
FRAGMENTS += ["<mask>", "[SEP]", "</s>", "long text " * 9]


def train_gemma_style_tokenizer():
    """BPE over the whole text, with byte fallback and runs of newlines as added tokens."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1000, special_tokens=tokens, show_progress=False)
    tokenizer.train_from_iterator(topics["types"].splitlines(), trainer)
    tokenizer.add_tokens(["\n", "\n\n"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


def build_pair(model, changes, rules):
    """Return the tokenizer on 0.x alone, and with 1.x."""
    if model == BYTE_FALLBACK:
        source = train_gemma_style_tokenizer()
    else:
        source = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
    tokenizer_json = Tokenizer.from_str(json.dumps(json.loads(source.to_str()) | changes)).to_str()
    return [TextTokenizer(tokenizer_json, rules, compiled=compiled) for compiled in (False, True)]


@cache
def load_pair(name):
    rules = TextRules(32, {"query": "q: "}, None, include_prompt=False, max_windows=2)
    return build_pair(*PIPELINES[name], rules)


def assert_same_tokens(pair, texts, prefix=""):
    expected, actual = (tokenizer(texts, [prefix] * len(texts)) for tokenizer in pair)
    different = [a for a, b, c in zip(texts, expected.ids, actual.ids, strict=False) if b != c]
    assert not different, ascii(different[:20])
    np.testing.assert_equal(asdict(actual), asdict(expected))


@pytest.mark.parametrize("name", PIPELINES)
def test_every_verified_code_point_gives_the_same_ids(name):
    pair = load_pair(name)
    assert pair[1].compiled
    characters = UNVERIFIED_CHARACTER.sub("", "".join(map(chr, range(sys.maxunicode + 1))))
    for first in range(0, len(characters), 8192):
        texts = [f"A{c}b {c}\u0323 e\u0345{c}1" for c in characters[first : first + 8192]]
        assert_same_tokens(pair, texts)


@pytest.mark.parametrize("name", PIPELINES)
@settings(max_examples=300)
@given(
    texts=st.lists(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)).map("".join)),
    prefix=st.sampled_from(["", "q: "]),
)
def test_any_batch_gives_the_same_tokens(name, texts, prefix):
    assert_same_tokens(load_pair(name), texts, prefix)


@pytest.mark.parametrize("name", PIPELINES)
def test_long_texts_and_recent_code_points_give_the_same_tokens(name, awkward_texts):
    assert_same_tokens(load_pair(name), awkward_texts)
    assert_same_tokens(load_pair(name), ["plain", "ab\u2e43d \u32ff", "a\U0010fffdb"])


def test_a_tokenizer_that_treats_the_first_text_differently_is_not_compiled():
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    pair = build_pair(UNIGRAM, {"pre_tokenizer": metaspace}, TextRules(32, {}, None))
    assert pair[1].compiled is None
    assert_same_tokens(pair, ["first text", "second text"])


def test_a_tokenizer_that_1_x_cannot_load_is_not_compiled():
    changes = {"pre_tokenizer": BYTE_MAPPING | {"use_regex": True}}
    assert build_pair(WORDPIECE, changes, TextRules(32, {}, None))[1].compiled is None
