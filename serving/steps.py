"""The Python steps before and after a native backend in an ensemble."""

from collections.abc import Sequence
from typing import Any

from isotrope.contract import tensors
from isotrope.contract.manifest import Manifest
from isotrope.encoder.packing import ragged_inputs
from isotrope.encoder.tokens import merge_windows
from isotrope.serving.embedder import load_tokenizer
from isotrope.serving.requests import Instance, answer, array, read_texts, refusal, text_details


class TokenizerStep:
    def initialize(self, args: dict[str, str]) -> None:
        own = Instance(args)
        own.limit_tokenizer_threads()
        self._tokenizer = load_tokenizer(own.folder)
        self._space = Manifest.read(own.folder).space

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return [self._tokenise(request) for request in requests]

    def _tokenise(self, request: Any) -> Any:
        try:
            tokens = self._tokenizer(*read_texts(request, self._tokenizer))
        except ValueError as error:
            return refusal(error)
        token_ids, lengths, skips = ragged_inputs(tokens)
        outputs = {
            tensors.TOKEN_IDS: token_ids,
            tensors.LENGTHS: lengths,
            tensors.SKIPS: skips,
            tensors.WINDOWS: tokens.windows[:, None],
        }
        return answer(request, outputs | text_details(tokens, self._space))


class MergeStep:
    """Only in a model that reads long texts in windows."""

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return [self._merge(request) for request in requests]

    def _merge(self, request: Any) -> Any:
        windows = array(request, tensors.WINDOWS).ravel()
        vectors = merge_windows(array(request, tensors.VECTORS), windows)
        return answer(request, {tensors.EMBEDDING: vectors})
