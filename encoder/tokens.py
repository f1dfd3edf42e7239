"""Texts to token ids, with the prompts and truncation that sentence-transformers applies."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain, pairwise
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from isotrope.encoder.compiled_tokenizer import FlatIds, compile_tokenizer

# A cut changes how the word at the cut is read, so no token is trusted this close to one.
_CUT_MARGIN_CHARACTERS = 512
_WINDOW_OVERLAP = 0.25
# Megabytes of spaces, or of one word, give few tokens and would hold a whole batch up for seconds.
_READ_CHARACTERS, _READ_CHARACTERS_A_TOKEN = 2**17, 32


@dataclass(frozen=True)
class TextRules:
    max_length: int
    prompts: dict[str, str]
    default_prompt: str | None
    include_prompt: bool = True  # in the pooling
    max_windows: int = 1  # more than one reads a long text in overlapping windows


@dataclass(frozen=True, eq=False)
class Tokens:
    """N texts as W windows of T tokens. A long text has several windows, if the rules allow."""

    token_ids: NDArray[np.int32]  # [T]: the windows end to end
    lengths: NDArray[np.int32]  # [W]
    skips: NDArray[np.int32]  # [W]: leading tokens that are not pooled
    windows: NDArray[np.int32]  # [N]: window count of each text
    truncated: NDArray[np.bool_]  # [N]

    @classmethod
    def from_lists(cls, ids: Sequence[Sequence[int]], skips: Sequence[int] = ()) -> "Tokens":
        """One window for each list in `ids`. Without `skips`, every token is pooled."""
        return cls(
            *_flatten_ids(ids),
            skips=np.array(skips or [0] * len(ids), dtype=np.int32),
            windows=np.ones(len(ids), dtype=np.int32),
            truncated=np.zeros(len(ids), dtype=bool),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Tokens"]) -> "Tokens":
        """Join one or more `parts` in order."""
        columns = ([getattr(part, column.name) for part in parts] for column in fields(cls))
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, columns))

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """[W + 1]: where each window starts in `token_ids`, and where the last one ends."""
        return np.concatenate([[0], self.lengths.cumsum()])

    @cached_property
    def ids(self) -> list[list[int]]:
        """The token ids of each window, as lists."""
        token_ids = self.token_ids.tolist()
        return [token_ids[start:end] for start, end in pairwise(self.offsets.tolist())]

    @property
    def counts(self) -> NDArray[np.int32]:
        """[N]: the token count of each text, over all its windows."""
        return np.asarray(self.windows * self.lengths[self.windows.cumsum() - 1])


def _flatten_ids(ids: Sequence[Sequence[int]]) -> FlatIds:
    lengths = np.fromiter(map(len, ids), np.int32, len(ids))
    return np.fromiter(chain.from_iterable(ids), np.int32, lengths.sum()), lengths


def merge_windows(vectors: NDArray[np.float32], windows: NDArray[np.int32]) -> NDArray[np.float32]:
    """One unit vector a text. A text's windows are equally long, so they weigh the same."""
    if len(vectors) == len(windows):
        return vectors
    sums = np.add.reduceat(vectors, np.cumsum(windows) - windows)
    merged: NDArray[np.float32] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return merged


class TextTokenizer:
    def __init__(self, tokenizer_json: str, rules: TextRules, *, compiled: bool = False) -> None:
        """With `compiled`, `tokenizers` 1.x encodes wherever it gives the same token ids."""
        self.tokenizer_json = tokenizer_json
        self.rules = rules
        self._limit = rules.max_length * rules.max_windows
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.compiled = compile_tokenizer(tokenizer_json, self._tokenizer) if compiled else None
        self._tokenizer.enable_truncation(self._limit + 1)  # the extra token reveals an overflow
        self._max_characters = max(_READ_CHARACTERS, _READ_CHARACTERS_A_TOKEN * self._limit)
        self._first_cut = 8 * self._limit + 2 * _CUT_MARGIN_CHARACTERS
        sample = self._tokenizer.encode("a").special_tokens_mask
        self._closing = sample[::-1].index(0)  # special tokens after the text
        self._openings = {"": sample.index(0)}  # tokens before it, by prompt
        for prefix in filter(None, rules.prompts.values()):
            self._openings[prefix] = len(self._tokenizer.encode(prefix)) - min(self._closing, 1)
        if max(self._openings.values()) + self._closing >= rules.max_length:
            raise ValueError(f"max_length={rules.max_length} leaves no room after the prompt")

    def with_rules(self, **changes: Any) -> "TextTokenizer":
        return TextTokenizer(self.tokenizer_json, replace(self.rules, **changes))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def prefix(self, prompt: str | None = None) -> str:
        """The text of the prompt with this name; with no name, of the model's default."""
        name = self.rules.default_prompt if prompt is None else prompt
        if name is None:
            return ""
        if name not in self.rules.prompts:
            known = ", ".join(self.rules.prompts)
            raise ValueError(f"this model has no prompt named {name[:60]!r}; it has {known}")
        return self.rules.prompts[name]

    def retrieval_prompts(self) -> tuple[str | None, str | None]:
        """The prompts' names for queries and for documents. With neither, both take the default."""
        prompted = self.rules.prompts.get("query") or self.rules.prompts.get("document")
        return ("query", "document") if prompted else (None, None)

    def __call__(self, texts: Sequence[str], prefixes: Sequence[str] | None = None) -> Tokens:
        """Tokenize each of `texts` after its prefix; by default, the default prompt's text."""
        prefixes = [self.prefix()] * len(texts) if prefixes is None else prefixes
        if len(prefixes) != len(texts):
            raise ValueError(f"{len(prefixes)} prefixes were given for {len(texts)} texts")
        inputs = list(map(add, prefixes, texts)) if any(prefixes) else list(texts)
        character_counts = np.fromiter(map(len, texts), np.int64, len(texts))
        for index in (character_counts > self._first_cut).nonzero()[0]:
            inputs[index] = self._head(prefixes[index] + texts[index][: self._max_characters])
        token_ids, lengths = self._encode(inputs)
        if not lengths.all():  # a tokenizer with no special tokens gives "" no tokens
            token_ids = np.insert(token_ids, lengths.cumsum()[lengths == 0], 0)
            lengths = np.maximum(lengths, 1)
        skips = np.zeros(len(texts), dtype=np.int32)
        if not self.rules.include_prompt:
            prompt_lengths = self._openings | {"": 0}
            skips[:] = np.minimum(list(map(prompt_lengths.__getitem__, prefixes)), lengths - 1)
        windows = np.ones(len(texts), dtype=np.int32)
        tokens = Tokens(token_ids, lengths, skips, windows, character_counts > self._max_characters)
        if (lengths > self.rules.max_length).any():
            return self._cut_long_texts(tokens, prefixes)
        return tokens

    def _encode(self, inputs: list[str]) -> FlatIds:
        if self.compiled and (encoded := self.compiled.encode(inputs)):
            return encoded
        return _flatten_ids([item.ids for item in self._tokenizer.encode_batch_fast(inputs)])

    def _cut_long_texts(self, tokens: Tokens, prefixes: Sequence[str]) -> Tokens:
        """Replace each text of over `max_length` tokens with its windows."""
        window_counts = tokens.windows.copy()
        truncated = tokens.truncated | (tokens.lengths > self._limit)
        parts = []
        copied_end = 0
        for index in (tokens.lengths > self.rules.max_length).nonzero()[0]:
            start, end = tokens.offsets[index : index + 2]
            content_end = min(end, start + self._limit) - self._closing
            ids = np.concatenate(
                [tokens.token_ids[start:content_end], tokens.token_ids[end - self._closing : end]]
            )
            windows, stops_early = self._windows(ids, self._openings[prefixes[index]])
            parts += [tokens.token_ids[copied_end:start], *windows]
            copied_end = end
            window_counts[index] = len(windows)
            truncated[index] |= stops_early
        return Tokens(
            np.concatenate([*parts, tokens.token_ids[copied_end:]]),
            np.minimum(tokens.lengths, self.rules.max_length).repeat(window_counts),
            tokens.skips.repeat(window_counts),
            window_counts,
            truncated,
        )

    def _windows(
        self, ids: NDArray[np.int32], opening: int
    ) -> tuple[list[NDArray[np.int32]], bool]:
        """Evenly spaced windows, each with the prompt; and whether they stop short of the end."""
        if len(ids) <= self.rules.max_length:
            return [ids], False
        end = len(ids) - self._closing
        room = self.rules.max_length - opening - self._closing
        stride = room - int(room * _WINDOW_OVERLAP)
        last_start = min(end - room, opening + stride * (self.rules.max_windows - 1))
        count = 1 + -(-(last_start - opening) // stride)
        starts = np.linspace(opening, last_start, count).round().astype(int)
        windows = [
            np.concatenate([ids[:opening], ids[start : start + room], ids[end:]])
            for start in starts
        ]
        return windows, last_start + room < end

    def _head(self, text: str) -> str:
        """A start of `text` with the same kept tokens, so that a book costs what a page does."""
        size = self._first_cut
        while 4 * size < len(text):
            encoding = self._tokenizer.encode(text[:size])
            kept_end = max((end for _, end in encoding.offsets), default=0)
            if encoding.overflowing and kept_end < size - _CUT_MARGIN_CHARACTERS:
                return text[:size]
            size *= 4
        return text
