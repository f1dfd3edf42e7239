"""Queries and documents, each with its own prompt, as lists: what RAG frameworks ask for."""

from collections.abc import Sequence
from typing import Any

from isotrope.client.clients import run_async, run_blocking
from isotrope.client.connection import Connection
from isotrope.client.dispatch import Operation
from isotrope.contract.tensors import DEFAULT_MODEL

QUERY, DOCUMENT = 0, 1


class Retriever:
    """Blocking and awaited calls share one connection, and so one space."""

    def __init__(
        self,
        url: str | Sequence[str],
        model: str = DEFAULT_MODEL,
        *,
        dimensions: int | None = None,
        **options: Any,
    ) -> None:
        self._connection, self._dimensions = Connection(url, model, **options), dimensions

    @property
    def space(self) -> str | None:
        return self._connection.space

    def embed(self, side: int, texts: list[str]) -> list[list[float]]:
        return run_blocking(self._connection, self._operation(side, texts))

    async def aembed(self, side: int, texts: list[str]) -> list[list[float]]:
        return await run_async(self._connection, self._operation(side, texts))

    def close(self) -> None:
        self._connection.disconnect()

    def _operation(self, side: int, texts: list[str]) -> Operation[list[list[float]]]:
        core = self._connection.core
        prompt = (yield from core.served()).traits.retrieval_prompts[side]
        priority = "bulk" if side == DOCUMENT else "interactive"
        result = yield from core.embed(texts, prompt, priority, self._dimensions)
        return result.vectors.tolist()  # type: ignore[no-any-return]
