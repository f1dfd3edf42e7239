"""A liveness probe: `python3 liveness.py HTTP_PORT STUBS` fails if Triton has lost a Python stub.

Triton never restarts a stub, and goes on calling itself live. A test request would notice too,
but would also fail when the queue is merely full, and so kill the busiest replicas.
"""

import http.client
import sys
from contextlib import suppress
from pathlib import Path


def running_stubs(http_port: int) -> int:
    """Those of the Triton on this port."""
    stubs = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended meanwhile
            # A dead process has an empty command line.
            if b"triton_python_backend_stub" in (process / "cmdline").read_bytes():
                parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
                arguments = Path("/proc", parent, "cmdline").read_bytes().split(b"\0")
                stubs += f"--http-port={http_port}".encode() in arguments
    return stubs


def main(http_port: int, expected_stubs: int) -> str | None:
    connection = http.client.HTTPConnection("127.0.0.1", http_port, timeout=5)
    connection.request("GET", "/v2/health/live")
    if connection.getresponse().status != http.client.OK:
        return "Triton is not live"
    if (stubs := running_stubs(http_port)) < expected_stubs:
        return f"{stubs} of {expected_stubs} Python stubs are running"
    return None


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
