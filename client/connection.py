"""What both clients share: their settings, their transports, and surviving a fork or a pickle."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from isotrope.client.core import Core
from isotrope.client.dispatch import Dispatcher, Operation, Outcome, Replica, Send
from isotrope.client.endpoints import Tls, parse_endpoints
from isotrope.client.errors import ClientError, InvalidInputError
from isotrope.client.transports import Transport, connect, let_requests_end
from isotrope.contract.tensors import DEFAULT_MODEL

_LONGEST_TIMEOUT_S = 10**6

_live: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_inherited: list[object] = []  # a parent's transports: even freeing one would disturb the parent


class Connection:
    def __init__(
        self,
        url: str | Sequence[str],
        model: str = DEFAULT_MODEL,
        *,
        timeout_s: float = 120.0,
        connect_timeout_s: float = 3.0,
        space: str | None = None,
        tls: Tls | None = None,
        headers: Mapping[str, str] | None = None,
        cache_size: int = 0,
        deduplicate: bool = True,
    ) -> None:
        """`url` is Triton's gRPC `host:port` or its `http://` URL, or a list of replicas' URLs.

        `timeout_s` bounds each request with its retries, and a call may make many requests.
        Until a server has answered once, retries end after `connect_timeout_s`. `space` is the
        vector space to insist on; by default, it is the first one that a server answers in.
        """
        if not 0 < timeout_s <= _LONGEST_TIMEOUT_S:
            raise InvalidInputError(f"timeout_s={timeout_s} must be above 0, and at most 1e6")
        if not (connect_timeout_s >= 0 and cache_size >= 0):
            raise InvalidInputError("connect_timeout_s and cache_size cannot be negative")
        self.url, self.model = url, model
        self._options = {
            "timeout_s": timeout_s,
            "connect_timeout_s": connect_timeout_s,
            "tls": tls,
            "headers": dict(headers or {}),
            "cache_size": cache_size,
            "deduplicate": deduplicate,
        }
        self.endpoints = parse_endpoints(url, tls, headers or {})
        self._replicas = list(map(Replica, self.endpoints))
        dispatcher = Dispatcher(self._replicas, timeout_s, connect_timeout_s)
        self.core = Core(dispatcher, model, space, cache_size, deduplicate)
        self._transports: dict[Replica, Transport] = {}
        self._lock, self._closed = threading.Lock(), False
        _live.add(self)

    @property
    def space(self) -> str | None:
        """The fingerprint to store beside the vectors. None until the first vector arrives."""
        return self.core.pin.space

    def __reduce__(self) -> tuple[Callable[..., "Connection"], tuple[object, ...]]:
        """A copy holds to the same space, with connections and a cache of its own."""
        return partial(type(self), space=self.space, **self._options), (self.url, self.model)  # type: ignore[arg-type]

    def advance(
        self,
        operation: Operation[Any],
        outcome: Outcome | None,
        deliver: Callable[[Outcome], object],
    ) -> float:
        """Send what it asks for, and return how long it then waits. Its end is StopIteration."""
        step = operation.send(outcome)
        while isinstance(step, Send):
            transport, done = self._transport(step.replica), partial(_finish, step, deliver)
            step.replica.pending.add(step)
            transport.send(step.method, step.job.request, step.timeout_s, done)
            step = next(operation)
        return step

    def _transport(self, replica: Replica) -> Transport:
        with self._lock:
            if self._closed:
                raise ClientError("the client is closed")
            if replica not in self._transports:
                self._transports[replica] = connect(replica.endpoint)
            return self._transports[replica]

    def disconnect(self) -> None:
        with self._lock:
            self._closed, transports, self._transports = True, self._transports, {}
        let_requests_end(lambda: any(r.pending for r in transports), self.core.dispatcher.timeout_s)
        for transport in transports.values():
            transport.close()

    def _forget_parent(self) -> None:
        _inherited.append(self._transports)
        self._transports, self._lock = {}, threading.Lock()
        self.core.vectors.lock, self.core.results.lock = threading.Lock(), threading.Lock()
        for replica in self._replicas:
            replica.pending.clear()


def _finish(send: Send, deliver: Callable[[Outcome], object], reply: Any) -> None:
    send.replica.pending.discard(send)
    deliver(Outcome(send, reply))


def _after_fork() -> None:
    for connection in _live:
        connection._forget_parent()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_after_fork)
