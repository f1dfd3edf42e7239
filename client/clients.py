"""The blocking and the asyncio client. They differ only in how they wait."""

import asyncio
import queue
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from isotrope.client.connection import Connection
from isotrope.client.core import Hit
from isotrope.client.dispatch import Operation, Outcome
from isotrope.client.errors import InvalidInputError
from isotrope.client.protocol import Embeddings, ServedModel, Statistics

_Result = TypeVar("_Result")


class Client(Connection):
    """Threads may share one client, and it may be forked or pickled."""

    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        priority: str = "interactive",
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        """[N, D] unit rows, in order.

        `prompt` names one of the model's prompts. With `priority="bulk"`, other callers go first.
        `dimensions` shortens the vectors of a Matryoshka model.
        """
        return run_blocking(self, self.core.embed(texts, prompt, priority, dimensions)).vectors

    def embed_with_details(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        priority: str = "interactive",
        dimensions: int | None = None,
    ) -> Embeddings:
        """The vectors, with each text's token count and whether it was truncated."""
        return run_blocking(self, self.core.embed(texts, prompt, priority, dimensions))

    def similarity(self, query: str, document: str) -> float:
        """Their cosine, each with its own prompt if the model has them."""
        return self.top_k(query, [document])[0].cosine

    def top_k(self, query: str, documents: Iterable[str], k: int = 10) -> list[Hit]:
        """The nearest documents, nearest first."""
        return run_blocking(self, self.core.top_k(query, documents, k))

    def precompute(self, path: str | Path, *, prompt: str | None = None) -> int:
        """Keep the vector of each line of a text file for good. Returns how many there are."""
        return len(
            run_blocking(self, self.core.embed(_lines(path), prompt, "bulk", keep=True)).tokens
        )

    def describe(self) -> ServedModel:
        """Asks the server every time."""
        return run_blocking(self, self.core.describe())

    def statistics(self) -> Statistics:
        """Of one replica."""
        return run_blocking(self, self.core.statistics())

    def close(self) -> None:
        self.disconnect()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(Connection):
    """`Client` for asyncio. It belongs to no one event loop."""

    async def embed(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        priority: str = "interactive",
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        return (await run_async(self, self.core.embed(texts, prompt, priority, dimensions))).vectors

    async def embed_with_details(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        priority: str = "interactive",
        dimensions: int | None = None,
    ) -> Embeddings:
        return await run_async(self, self.core.embed(texts, prompt, priority, dimensions))

    async def similarity(self, query: str, document: str) -> float:
        return (await self.top_k(query, [document]))[0].cosine

    async def top_k(self, query: str, documents: Iterable[str], k: int = 10) -> list[Hit]:
        return await run_async(self, self.core.top_k(query, documents, k))

    async def precompute(self, path: str | Path, *, prompt: str | None = None) -> int:
        texts = await asyncio.to_thread(_lines, path)
        return len(
            (await run_async(self, self.core.embed(texts, prompt, "bulk", keep=True))).tokens
        )

    async def describe(self) -> ServedModel:
        return await run_async(self, self.core.describe())

    async def statistics(self) -> Statistics:
        return await run_async(self, self.core.statistics())

    async def close(self) -> None:
        await asyncio.to_thread(self.disconnect)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def run_blocking(connection: Connection, operation: Operation[_Result]) -> _Result:
    inbox: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
    outcome = None
    while True:
        try:
            wait_s = connection.advance(operation, outcome, inbox.put)
            outcome = inbox.get(timeout=wait_s)
        except queue.Empty:
            outcome = None
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


async def run_async(connection: Connection, operation: Operation[_Result]) -> _Result:
    loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Outcome | None]()

    def deliver(outcome: Outcome) -> None:
        with suppress(RuntimeError):  # the loop has ended meanwhile
            loop.call_soon_threadsafe(inbox.put_nowait, outcome)

    outcome = None
    while True:
        try:
            wait_s = connection.advance(operation, outcome, deliver)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        alarm = loop.call_later(wait_s, inbox.put_nowait, None)
        try:
            outcome = await inbox.get()
        finally:
            alarm.cancel()


def _lines(path: str | Path) -> list[str]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text") from None
    return list(dict.fromkeys(filter(None, map(str.strip, lines))))
