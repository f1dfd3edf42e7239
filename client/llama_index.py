"""Isotrope as a LlamaIndex embedding model."""

from collections.abc import Sequence
from typing import Any

from llama_index.core.base.embeddings.base import BaseEmbedding
from pydantic import PrivateAttr

from isotrope.client.retrieval import DOCUMENT, QUERY, Retriever
from isotrope.contract.tensors import DEFAULT_MODEL

_TEXTS_A_CALL = 2048  # the most that LlamaIndex allows; the SDK splits them


class IsotropeEmbedding(BaseEmbedding):  # type: ignore[misc]
    """Takes the arguments of `Client`, `dimensions`, and the fields of `BaseEmbedding`."""

    _retriever: Retriever = PrivateAttr()

    def __init__(
        self, url: str | Sequence[str], model: str = DEFAULT_MODEL, **options: Any
    ) -> None:
        own = {name: options.pop(name) for name in BaseEmbedding.model_fields if name in options}
        super().__init__(**{"model_name": model, "embed_batch_size": _TEXTS_A_CALL, **own})
        self._retriever = Retriever(url, model, **options)

    @classmethod
    def class_name(cls) -> str:
        return cls.__name__

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._retriever.embed(QUERY, [query])[0]

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return (await self._retriever.aembed(QUERY, [query]))[0]

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    async def _aget_text_embedding(self, text: str) -> list[float]:
        return (await self._aget_text_embeddings([text]))[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return self._retriever.embed(DOCUMENT, texts)

    async def _aget_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return await self._retriever.aembed(DOCUMENT, texts)
