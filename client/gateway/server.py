"""Running the gateway on uvicorn."""

import asyncio
import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from isotrope.client import AsyncClient, ServedModel
from isotrope.client.gateway.app import create_app

log = logging.getLogger(__name__)

KEY_VARIABLE = "ISOTROPE_API_KEY"

_DRAIN_S = 30
_KEEP_ALIVE_S = 75  # longer than load balancers keep an idle connection


@dataclass(frozen=True)
class RunningGateway:
    url: str  # the base URL for OpenAI's clients
    thread: threading.Thread

    def wait(self) -> None:
        self.thread.join()
        raise OSError("the gateway stopped")


@contextmanager
def running_gateway(
    client: AsyncClient,
    host: str,
    port: int,
    api_key: str | None = None,
    allow_no_key: bool = False,
    hot_queries: str | Path | None = None,
) -> Iterator[RunningGateway]:
    """Serves on a thread of its own, and lets requests finish on exit. Port 0 is any free port."""
    api_key = (api_key or os.environ.get(KEY_VARIABLE, "")).strip()
    with _bound(host, port, anywhere=bool(api_key) or allow_no_key) as listener:
        app = create_app(client, asyncio.run(_prepare(client, hot_queries)), api_key)
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_DRAIN_S,
        )
        server = uvicorn.Server(config)
        listener.listen(config.backlog)
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        log.info("The gateway is ready at %s, %s an API key", url, "with" if api_key else "without")
        try:
            yield RunningGateway(url, thread)
        finally:
            server.should_exit = True
            thread.join()


async def _prepare(client: AsyncClient, hot_queries: str | Path | None) -> ServedModel:
    """The first vector pins the space."""
    served = await client.describe()
    await client.embed([""])
    if hot_queries is not None:
        for prompt in {None, "query"}:
            count = await client.precompute(hot_queries, prompt=prompt)
        log.info("Keeping %d hot queries", count)
    return served


@contextmanager
def _bound(host: str, port: int, anywhere: bool) -> Iterator[socket.socket]:
    """The address is judged as it is resolved, since a name says nothing."""
    if not 0 <= port < 2**16:
        raise ValueError(f"--port {port} must be from 0 to 65535")
    try:
        *kind, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (anywhere or ipaddress.ip_address(address[0]).is_loopback):
            raise ValueError(
                f"--host {host} is open to other machines; set {KEY_VARIABLE}, "
                "or pass --allow-no-key"
            )
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error}") from None
    with listener:
        yield listener
