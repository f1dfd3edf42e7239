"""`isotrope gateway`"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isotrope.client import AsyncClient
from isotrope.contract.tensors import DEFAULT_MODEL
from isotrope.workflows.extras import needs_extra

with needs_extra("gateway"):
    from isotrope.client.gateway.server import RunningGateway, running_gateway


@contextmanager
def gateway(
    *,
    url: str | Sequence[str],
    model: str = DEFAULT_MODEL,
    host: str = "127.0.0.1",
    port: int = 0,
    api_key: str | None = None,
    allow_no_key: bool = False,
    hot_queries: str | Path | None = None,
    **connection: Any,
) -> Iterator[RunningGateway]:
    """Serve OpenAI's embeddings API for the length of a `with` block. Port 0 is any free port.

    The key is `api_key`, or else ISOTROPE_API_KEY. `connection` holds options of `Client`.
    """
    client = AsyncClient(url, model, **connection)
    try:
        with running_gateway(client, host, port, api_key, allow_no_key, hot_queries) as running:
            yield running
    finally:
        asyncio.run(client.close())
