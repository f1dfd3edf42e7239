import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.encoder.model import Encoder


@pytest.fixture(scope="module")
def short_encoder(make_model):
    return Encoder.load(make_model(max_length=8, prompts={"q": "q:"}))


@given(st.lists(st.tuples(st.sampled_from([" ", "w", "a ", "网", "\0"]), st.integers(1, 6000))))
def test_cutting_a_long_text_early_keeps_its_tokens(short_encoder, runs):
    text = "".join(piece * count for piece, count in runs[:5])
    whole = short_encoder.source_tokenizer(text, verbose=False).input_ids
    tokens = short_encoder.tokenizer([text])
    assert tokens.ids == [whole[:-1][:7] + whole[-1:]]
    assert tokens.truncated.tolist() == [len(whole) > 8]


@given(st.integers(0, 60), st.integers(2, 9), st.sampled_from(["", "q:"]))
def test_windows_each_hold_the_prompt_and_cover_the_text(short_encoder, length, limit, prefix):
    letters = (string.ascii_lowercase + string.digits + "!#$%&()*+,-./;<=>?@^_{|}~")[:length]
    text = " ".join(letters)
    whole = short_encoder.source_tokenizer(prefix + text).input_ids
    opening = 1 + len(prefix)
    tokens = short_encoder.tokenizer.with_rules(max_windows=limit)([text], [prefix])
    assert 1 <= tokens.windows[0] == len(tokens.ids) <= limit
    for window in tokens.ids:
        assert len(window) == min(8, len(whole))
        assert (window[:opening], window[-1]) == (whole[:opening], whole[-1])
    read = list(dict.fromkeys(token for window in tokens.ids for token in window[opening:-1]))
    assert read == whole[opening:-1][: len(read)]
    assert tokens.truncated.tolist() == [len(read) < length]
    assert not tokens.truncated[0] or len(tokens.ids) == limit
