"""Batch tokenization on `tokenizers` 1.x, with the token ids of the 0.x release.

transformers requires 0.x, so 1.x is an optional second copy, installed as `tokenizers_v1`.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

_VERIFIED_VERSION = "1.0.1"
REQUIREMENT = f"tokenizers=={_VERIFIED_VERSION}"
PACKAGE_DIRECTORY = "tokenizers_v1"

# 1.x has newer Unicode tables, which normalize or split some recent code points differently.
# A test compares the two releases on every code point outside this class.
UNVERIFIED_CHARACTER = re.compile(
    "[^\x00-\u061c\u061e-\u07fc\u0900-\u09fc\u0a00-\u0a75\u0a80-\u0c3b\u0c3d-\u0c76\u0c85-\u0d3a"
    "\u0d3d-\u0eb9\u0ebb-\u166c\u1780-\u1abe\u1d00-\u1df5\u1e00-\u2e42\u2e80-\u32fe\u3300-\ua7dc"
    "\uac00-\ud7ff\ue000-\uffff\U0001d000-\U0001d7ff\U0001f000-\U0001f16b\U0001f16d-\U0001faff"
    "\U00020000-\U0002fa1f\U000e0000-\U000e01ef]"
)
_SEPARATOR = "\U0010fffd"  # an unverified character, so no accepted text contains it
_PARITY_TEXTS = (
    *("", " ", "a", "", "Two words", " leading", "trailing ", "a  b \t\r\n\n c\n", "\0a\x0b\x7fb"),
    *(
        "It's 12345.6% (x_y)",
        "Café cafe\u0301 İ ΣΑΣ ﬁ ｆｕｌｌ\u3000½",
        "订单网关：支付。",
        "👩‍🔬 🙂",
    ),
    "w" * 150,
)

FlatIds = tuple[NDArray[np.int32], NDArray[np.int32]]  # all token ids [T], and lengths [N]


def import_tokenizers_v1() -> Any:
    """Return the 1.x module, or None unless the verified release is installed."""
    with suppress(ImportError):
        module = import_module(f"{PACKAGE_DIRECTORY}.tokenizers")
        if module.__version__ == _VERIFIED_VERSION:
            return module
    return None


class CompiledTokenizer:
    """Encodes a batch as one string, so that no Python object is created for each text."""

    def __init__(self, tokenizer: Any, leading_ids: list[int], trailing_ids: list[int]) -> None:
        """`tokenizer` is a 1.x `Tokenizer`. The ids are the special tokens around each text."""
        tokenizer.padding = None
        tokenizer.truncation = None
        tokenizer.add_special_tokens([_SEPARATOR])
        self._compiled = tokenizer.compile()
        self._separator_id = self._compiled.token_to_id(_SEPARATOR)
        self._special_ids = np.array([*leading_ids, *trailing_ids], dtype=np.int32)
        self._leading_offsets = np.arange(len(leading_ids))
        self._trailing_offsets = np.arange(-len(trailing_ids), 0)

    def encode(self, texts: Sequence[str]) -> FlatIds | None:
        """Return the untruncated ids of `texts`, or None if one has an unverified character."""
        non_ascii = "" if all(map(str.isascii, texts)) else "".join(texts)
        if not texts or UNVERIFIED_CHARACTER.search(non_ascii):
            return None
        joined = _SEPARATOR.join([*texts, ""])
        joined_ids = np.from_dlpack(
            self._compiled.encode(joined, add_special_tokens=False).ids_dlpack
        )
        is_separator = joined_ids == self._separator_id
        added_per_text = len(self._special_ids) - 1
        ends = is_separator.nonzero()[0] + 1 + added_per_text * np.arange(1, len(texts) + 1)
        starts = np.concatenate([[0], ends[:-1]])
        special_indices = np.concatenate(
            [starts[:, None] + self._leading_offsets, ends[:, None] + self._trailing_offsets], 1
        )
        token_ids = np.empty(ends[-1], dtype=np.int32)
        is_content = np.ones(ends[-1], dtype=bool)
        is_content[special_indices] = False
        token_ids[special_indices] = self._special_ids
        token_ids[is_content] = joined_ids[~is_separator]
        return token_ids, (ends - starts).astype(np.int32)


def compile_tokenizer(tokenizer_json: str, reference: Any) -> CompiledTokenizer | None:
    """Compile `tokenizer_json`, if 1.x is installed and reproduces `reference`.

    `reference` is the same tokenizer in 0.x, without padding or truncation.
    """
    if (tokenizers_v1 := import_tokenizers_v1()) is None:
        return None
    sample = reference.encode("a")
    leading_ids = sample.ids[: sample.special_tokens_mask.index(0)]
    trailing_ids = sample.ids[len(sample) - sample.special_tokens_mask[::-1].index(0) :]
    try:
        tokenizer = tokenizers_v1.Tokenizer.from_str(tokenizer_json)
        compiled = CompiledTokenizer(tokenizer, leading_ids, trailing_ids)
    except ValueError as error:
        log.debug("%s cannot load this tokenizer: %s", REQUIREMENT, error)
        return None
    texts = list(_PARITY_TEXTS)
    for token in reference.get_added_tokens_decoder().values():
        if not UNVERIFIED_CHARACTER.search(token.content):
            texts += [token.content, f"a {token.content} b{token.content}c"]
    expected = [encoding.ids for encoding in reference.encode_batch_fast(texts)]
    encoded = compiled.encode(texts)
    assert encoded is not None
    token_ids, lengths = encoded
    actual = [ids.tolist() for ids in np.split(token_ids, lengths.cumsum()[:-1])]
    return compiled if actual == expected else None
