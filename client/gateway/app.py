"""The gateway as an ASGI application."""

import asyncio
import hmac
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson
import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from isotrope.client import AsyncClient, ClientError, InvalidInputError, ServedModel
from isotrope.client.gateway import api
from isotrope.client.gateway.api import ApiError
from isotrope.client.gateway.metrics import Metrics

log = logging.getLogger(__name__)

MAX_PENDING_REQUESTS = 1024
MAX_PENDING_TEXTS = 32_768  # each holds a vector until its request is answered
MAX_PENDING_BYTES = 256 * 2**20

_INTERACTIVE_INPUTS = 64  # a larger request lets the others go first
_UPLOAD_S, _READY_S = 60, 2
_JSON = "application/json"


def create_app(client: AsyncClient, served: ServedModel, api_key: str | None = None) -> Starlette:
    """`served` is what `client.describe()` gave."""
    gateway = _Gateway(client, served, api_key)
    routes = [
        Route("/v1/embeddings", gateway.embeddings, methods=["POST"]),
        Route("/v1/models", gateway.models),
        Route("/v1/models/{name:path}", gateway.models),
        Route("/health", gateway.health),
        Route("/ready", gateway.ready),
        Route("/metrics", gateway.scrape),
    ]
    failures = ApiError, ClientError, HTTPException, ClientDisconnect
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, gateway.refuse))


class _Allowance:
    """A limit on what all unanswered requests hold between them."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0

    def take(self, amount: int) -> None:
        if self.used + amount > self.limit:
            raise ApiError(429, "overloaded", "the gateway is overloaded; try again shortly")
        self.used += amount

    @contextmanager
    def held(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.used -= amount


class _Gateway:
    def __init__(self, client: AsyncClient, served: ServedModel, api_key: str | None) -> None:
        self._client, self._served, self._started = client, served, int(time.time())
        self._key = api_key.encode() if api_key else None
        named = {f"{client.model}:{prompt}": prompt for prompt in served.traits.prompts}
        self._prompts: dict[str, str | None] = {client.model: None, **named}
        self._requests, self._texts, self._bytes = map(
            _Allowance, (MAX_PENDING_REQUESTS, MAX_PENDING_TEXTS, MAX_PENDING_BYTES)
        )
        self._metrics = Metrics()
        self._metrics.pending.set_function(lambda: self._requests.used)

    async def embeddings(self, request: Request) -> Response:
        started = time.perf_counter()
        self._authorise(request)
        with self._requests.held(1):
            body = await self._body(request)
            asked = api.read_request(body, self._prompts)
            try:
                self._served.width(asked.dimensions)
            except InvalidInputError as error:
                raise api.invalid("dimensions", str(error)) from None
            with self._bytes.held(len(body)), self._texts.held(len(asked.texts)):
                result = await self._client.embed_with_details(
                    asked.texts,
                    prompt=self._prompts[asked.model],
                    priority="bulk" if len(asked.texts) > _INTERACTIVE_INPUTS else "interactive",
                    dimensions=asked.dimensions,
                )
        self._metrics.answered(asked.model, result, time.perf_counter() - started)
        headers = {
            "isotrope-space": str(self._client.space),
            "isotrope-truncated": str(result.truncated.sum()),
        }
        return Response(api.write_answer(asked, result), 200, headers, _JSON)

    async def models(self, request: Request) -> Response:
        self._authorise(request)
        common = {"object": "model", "created": self._started, "owned_by": "isotrope"}
        if name := request.path_params.get("name"):
            return _json({"id": api.known_model(name, self._prompts), **common})
        return _json({"object": "list", "data": [{"id": name, **common} for name in self._prompts]})

    async def health(self, _: Request) -> Response:
        return _json({"status": "ok"})

    async def ready(self, _: Request) -> Response:
        """It asks for the config, which waits in no queue, so a busy server is still ready."""
        try:
            await asyncio.wait_for(self._client.describe(), _READY_S)
        except (ClientError, asyncio.TimeoutError):
            raise ApiError(503, "unavailable", "the model's server cannot be reached") from None
        return _json({"status": "ok"})

    async def scrape(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, ClientError):
            cause, error = error, ApiError.of(error)
            log.log(logging.DEBUG if error.status == 429 else logging.WARNING, "%s", cause)
        elif isinstance(error, HTTPException):
            error = ApiError(error.status_code, "unknown_url", "the API is POST /v1/embeddings")
        elif not isinstance(error, ApiError):
            error = api.invalid(None, "the caller left before its body had arrived")
        if request.method == "POST":
            self._metrics.requests.labels(error.status).inc()
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
        return Response(error.body(), error.status, headers.get(error.status), _JSON)

    def _authorise(self, request: Request) -> None:
        if self._key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if (
            not hmac.compare_digest(key.strip().encode("latin-1"), self._key)
            or scheme.lower() != "bearer"
        ):
            raise ApiError(401, "invalid_api_key", "the API key is missing or wrong")

    async def _body(self, request: Request) -> bytearray:
        """Only bytes that have arrived are counted, so that idle callers cannot use up the room."""
        body, size = bytearray(), int(request.headers.get("content-length", 0))

        async def receive() -> int:
            async for chunk in request.stream():
                if len(body) + len(chunk) > api.MAX_BODY_BYTES:
                    return len(body) + len(chunk)
                self._bytes.take(len(chunk))
                body.extend(chunk)
            return len(body)

        try:
            if size <= api.MAX_BODY_BYTES:
                size = await asyncio.wait_for(receive(), _UPLOAD_S)
        except asyncio.TimeoutError:
            raise ApiError(408, "timeout", f"the body did not arrive in {_UPLOAD_S} s") from None
        finally:
            self._bytes.used -= len(body)
        if size > api.MAX_BODY_BYTES:
            message = f"the body is over the limit of {api.MAX_BODY_BYTES:,} bytes"
            raise ApiError(413, "request_too_large", message)
        return body


def _json(fields: dict[str, Any]) -> Response:
    return Response(orjson.dumps(fields), media_type=_JSON)
