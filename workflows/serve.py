"""`isotrope serve`"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isotrope.serving.local import HOST, LocalTriton, local_triton

log = logging.getLogger(__name__)


@contextmanager
def serve(
    repository: str | Path,
    *,
    grpc_port: int = 0,
    http_port: int = 0,
    metrics_port: int = 0,
    watch: bool = False,
) -> Iterator[LocalTriton]:
    """Run Triton on loopback for the length of a `with` block. Port 0 is any free port.

    With `watch`, versions that are exported or activated meanwhile take over without a restart.
    """
    log.info("Starting Triton on %s", repository)
    with local_triton(Path(repository), grpc_port, http_port, metrics_port, watch) as server:
        log.info(
            f"Triton is ready: gRPC {server.url}, HTTP {HOST}:{server.http_port}, "
            f"metrics {HOST}:{server.metrics_port}, log {server.log_file}"
        )
        yield server
        log.info("Stopping Triton")
