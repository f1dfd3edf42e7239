"""Every operation of a client, for both shells. Nothing here does I/O."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2

from isotrope.client import protocol
from isotrope.client.cache import Cache
from isotrope.client.dispatch import Dispatcher, Exchange, Operation
from isotrope.client.errors import InvalidInputError, TooManyTextsError
from isotrope.client.protocol import Embeddings, ServedModel, SpacePin, Statistics
from isotrope.contract import tensors

_RESULTS_CACHED = 1024


class Hit(NamedTuple):
    place: int  # among the documents
    cosine: float


class Core:
    def __init__(
        self,
        dispatcher: Dispatcher,
        model: str,
        space: str | None,
        cache_size: int,
        deduplicate: bool,
    ) -> None:
        self.dispatcher, self.pin = dispatcher, SpacePin(space)
        self.vectors: Cache[tuple[NDArray[np.float32], int, bool]] = Cache(cache_size)
        self.results: Cache[tuple[Hit, ...]] = Cache(_RESULTS_CACHED)
        self._model, self._deduplicate = model, deduplicate
        self._served: ServedModel | None = None
        self._max_request_size = sys.maxsize  # lowered when a server rejects a request's size

    def describe(self) -> Operation[ServedModel]:
        reply = yield from self._ask("ModelConfig", service_pb2.ModelConfigRequest)
        self._served = ServedModel.of(reply.config)
        return self._served

    def served(self) -> Operation[ServedModel]:
        return self._served or (yield from self.describe())

    def statistics(self) -> Operation[Statistics]:
        reply = yield from self._ask("ModelStatistics", service_pb2.ModelStatisticsRequest)
        return protocol.read_statistics(reply)

    def embed(
        self,
        texts: Iterable[str],
        prompt: str | None,
        priority: str = "interactive",
        dimensions: int | None = None,
        keep: bool = False,  # in the cache, for good
    ) -> Operation[Embeddings]:
        if priority not in tensors.PRIORITIES:
            raise InvalidInputError(f"priority={priority!r} must be 'interactive' or 'bulk'")
        encoded = protocol.encode_texts(texts)
        served = yield from self.served()
        width = served.width(dimensions)
        distinct = list(dict.fromkeys(encoded)) if self._deduplicate else encoded
        result = Embeddings.empty(len(distinct), served.dimension)
        caching = self.vectors.size or self.vectors.pinned or keep
        digests = list(map(_digest, distinct)) if caching else []
        missing = self._recall(prompt, digests, result) if caching else range(len(distinct))
        yield from self._infer(served, distinct, missing, prompt, priority, result)
        if caching:
            store = self.vectors.pinned.__setitem__ if keep else self.vectors.put
            for row in range(len(distinct)) if keep else missing:
                entry = result.vectors[row].copy(), result.tokens[row], result.truncated[row]
                store((self.pin.space, prompt, digests[row]), entry)
        if len(distinct) < len(encoded):
            rows = {text: row for row, text in enumerate(distinct)}
            result = result.take([rows[text] for text in encoded])
        return result.shortened(width)

    def top_k(self, query: str, documents: Iterable[str], k: int) -> Operation[list[Hit]]:
        if k < 1:
            raise InvalidInputError(f"k={k} must be 1 or more")
        documents = documents if isinstance(documents, str) else list(documents)
        encoded = [*protocol.encode_texts([query]), *protocol.encode_texts(documents)]
        served = yield from self.served()
        prompts = served.traits.retrieval_prompts
        asked = prompts, k, _digest(protocol.framed(encoded))
        if (hits := self.results.get((self.pin.space, asked))) is None:
            left = yield from self.embed([query], prompts[0])
            right = yield from self.embed(documents, prompts[1])
            cosines = right.vectors @ left.vectors[0]
            best = np.argsort(-cosines, kind="stable")[:k]
            hits = tuple(map(Hit, best.tolist(), cosines[best].tolist()))
            self.results.put((self.pin.space, asked), hits)
        return list(hits)

    def _ask(self, method: str, message: Any) -> Operation[Any]:
        replies: list[Any] = []
        yield from self.dispatcher.run(method, [(message(name=self._model), replies.append)])
        return replies[0]

    def _recall(self, prompt: str | None, digests: list[bytes], result: Embeddings) -> list[int]:
        """Fills the rows that are cached, and returns the others."""
        missing = []
        for row, digest in enumerate(digests):
            if entry := self.vectors.get((self.pin.space, prompt, digest)):
                result.vectors[row], result.tokens[row], result.truncated[row] = entry
            else:
                missing.append(row)
        return missing

    def _infer(
        self,
        served: ServedModel,
        texts: list[bytes],
        rows: Sequence[int],
        prompt: str | None,
        priority: str,
        result: Embeddings,
    ) -> Operation[None]:
        def generate_exchanges(max_texts: int) -> Iterator[Exchange]:
            for request_rows, request_texts in served.split_rows(texts, rows, max_texts):
                request = protocol.infer_request(
                    self._model, request_texts, prompt, priority, self.dispatcher.timeout_s
                )
                yield request, partial(protocol.store, result, request_rows, self.pin)

        while True:
            size = min(served.traits.request_size, served.max_texts, self._max_request_size)
            try:
                yield from self.dispatcher.run(
                    "ModelInfer",
                    generate_exchanges(size),
                    priority == "bulk",
                    served.requests_in_flight,
                )
                return
            except TooManyTextsError:
                if size == 1:
                    raise
                self._max_request_size = size // 2


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
