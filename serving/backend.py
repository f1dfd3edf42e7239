"""The whole model on Triton's Python backend: one forward call for a dynamic batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from isotrope.contract import tensors
from isotrope.serving.embedder import open_proven
from isotrope.serving.requests import (
    Instance,
    answer,
    create_failure,
    read_texts,
    refusal,
    text_details,
)


class EmbeddingModel:
    def initialize(self, args: dict[str, str]) -> None:
        own = Instance(args)
        own.limit_tokenizer_threads()
        stated = own.parameters.get("EXECUTION_COUNT")
        if stated not in (None, str(own.count)):
            triton.Logger.log_warn(
                f"{own.name}: the parameter EXECUTION_COUNT is {stated}, but Triton ignores it; "
                f"what counts is instance_group.count, which is {own.count}"
            )
        self._embedder = embedder = open_proven(
            own.folder,
            own.device,
            own.threads,
            own.settings,
            warn=lambda failure: triton.Logger.log_warn(f"{own.name}: {failure}"),
        )
        triton.Logger.log_info(
            f"{own.name}: {embedder.precision} on {own.device}, by {embedder.engine_name}, "
            f"with tokenizers {'1.x' if embedder.tokenizer.compiled else '0.x'}"
        )

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        """A request that is at fault gets its own error, and the others their vectors."""
        embedder = self._embedder
        responses: list[Any] = [None] * len(requests)
        texts: list[str] = []
        prefixes: list[str] = []
        rows: dict[int, slice] = {}
        for place, request in enumerate(requests):
            try:
                own_texts, own_prefixes = read_texts(request, embedder.tokenizer)
            except ValueError as error:
                responses[place] = refusal(error)
                continue
            rows[place] = slice(len(texts), len(texts) + len(own_texts))
            texts += own_texts
            prefixes += own_prefixes
        try:
            vectors, tokens = embedder.embed_with_tokens(texts, prefixes)
        except MemoryError as error:
            message = (
                f"a batch of {len(texts)} texts failed: {error}; "
                "lower isotrope.token_budget or the instance count in config.pbtxt"
            )
            triton.Logger.log_error(message)
            return [response or create_failure(message) for response in responses]
        outputs = {tensors.EMBEDDING: vectors, **text_details(tokens, embedder.manifest.space)}
        finite = np.isfinite(np.einsum("nd->n", vectors))
        for place, own in rows.items():
            if finite[own].all():
                responses[place] = answer(requests[place], outputs, own)
            else:
                responses[place] = create_failure("the model gave a vector that is not finite")
        return responses
