"""The server under test: sending it real texts, and reading its own account of the work."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

from isotrope.client import protocol
from isotrope.client.clients import Client
from isotrope.client.errors import ClientError
from isotrope.client.harness.load import MAX_CONCURRENCY
from isotrope.client.protocol import Statistics
from isotrope.client.transports import Transport, connect, let_requests_end
from isotrope.contract import tensors


@dataclass(frozen=True)
class Work:
    """What Triton counted over some time, for every caller."""

    requests: int = 0
    rows: int = 0  # that the graph was given
    batches: int = 0
    cache_hits: int = 0
    queue_s: float = 0.0  # summed over requests
    compute_s: float = 0.0

    def plus(self, other: "Work", sign: int = 1) -> "Work":
        return Work(**{name: own + sign * getattr(other, name) for name, own in vars(self).items()})


class Target:
    def __init__(
        self,
        client: Client,
        transports: Sequence[Transport],
        watchers: Sequence[Sequence[Client]],
        texts: Sequence[str],
    ) -> None:
        """`watchers` has, for each replica, a client of the model and then of each of its steps."""
        self.model, self.served = client.model, client.describe()
        self.endpoints, self.timeout_s = client.endpoints, client.core.dispatcher.timeout_s
        self.texts, self.in_flight = texts, 0
        self._transports, self._watchers = cycle(transports), watchers
        self._texts, self._lock = cycle(protocol.encode_texts(texts)), threading.Lock()

    def send(self, size: int, done: Callable[[int | ClientError], object]) -> None:
        """A request that is larger than the model takes goes in parts, side by side."""
        most = self.served.max_texts
        with self._lock:
            texts, transport = list(islice(self._texts, size)), next(self._transports)
            self.in_flight += 1
        parts = [texts[first : first + most] for first in range(0, size, most)]
        results: list[int | ClientError] = []

        def answered(reply: Any) -> None:
            with self._lock:
                results.append(reply if isinstance(reply, ClientError) else _tokens(reply))
                if len(results) < len(parts):
                    return
                self.in_flight -= 1
            errors = [each for each in results if isinstance(each, ClientError)]
            done(errors[0] if errors else sum(each for each in results if isinstance(each, int)))

        for part in parts:
            request = protocol.infer_request(self.model, part, None, "interactive", self.timeout_s)
            transport.send("ModelInfer", request, self.timeout_s, answered)

    def work(self) -> Work:
        """So far, over all replicas."""
        total = Work()
        for watchers in self._watchers:
            total = total.plus(_work_of(*(watcher.statistics() for watcher in watchers)))
        return total


@contextmanager
def open_target(
    url: str, model: str, read_texts: Callable[[], Sequence[str]], **connection: Any
) -> Iterator[Target]:
    """`connection` holds `Client`'s options. The server is checked before the texts are read."""
    with ExitStack() as stack:
        client = stack.enter_context(Client(url, model, **connection))
        client.embed(["check"])
        names = model, *client.describe().steps
        watchers = [
            [stack.enter_context(Client(each.url, name, **connection)) for name in names]
            for each in client.endpoints
        ]
        transports = [connect(each, MAX_CONCURRENCY) for each in client.endpoints]
        for transport in transports:
            stack.callback(transport.close)
        target = Target(client, transports, watchers, read_texts())
        try:
            yield target
        finally:
            let_requests_end(lambda: target.in_flight)


def _tokens(reply: Any) -> int:
    return int(np.frombuffer(reply[tensors.TOKENS], dtype="<i4").sum())


def _work_of(front: Statistics, *steps: Statistics) -> Work:
    """In an ensemble, requests wait at every step, and the second runs the graph."""
    graph, timed = (steps[1], steps) if steps else (front, (front,))
    return Work(
        requests=front.requests,
        rows=graph.texts,
        batches=graph.batches,
        cache_hits=front.cache_hits,
        queue_s=sum(step.queue_s for step in timed),
        compute_s=sum(step.compute_s for step in timed),
    )
