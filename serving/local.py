"""A real Triton on this machine, listening on loopback only."""

import http.client
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from isotrope.contract.layout import CONFIG_FILE, RESPONSE_CACHE_BYTES, is_step, steps_named_in
from isotrope.serving import wheel
from isotrope.serving.scheduling import UNDER_BATCH_POLICY
from isotrope.serving.wheel import ServerError

log = logging.getLogger(__name__)

HOST = "127.0.0.1"

_START_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 40  # Triton drains requests for up to 30
_WATCH_S = 0.5
_MOST_RESTARTS, _RESTART_SPAN_S = 5, 120
_SHARED_MEMORY = Path("/dev/shm")
# Triton's process id and its regions are $0 and $1. A dead process has an empty command line.
_WATCHDOG = f"""
read _
kill "$0"
for _ in $(seq {_STOP_TIMEOUT_S}); do grep -qs . "/proc/$0/cmdline" && sleep 1; done
kill -9 "-$0"
rm -f "$1"*
"""


class LocalTriton:
    process: "subprocess.Popen[bytes]"  # a new one after each restart

    def __init__(self, arguments: list[str], ports: dict[str, int], log_file: Path) -> None:
        self.grpc_port, self.http_port, self.metrics_port = ports.values()
        self.log_file = log_file
        self._regions = f"isotrope_{secrets.token_hex(8)}_"  # of shared memory, by this prefix
        self._arguments = [
            *arguments,
            f"--backend-config=python,shm-region-prefix-name={self._regions}",
            *(f"--{service}-address={HOST}" for service in ports),
            *(f"--{service}-port={port}" for service, port in ports.items()),
        ]
        self._running, self._closed = ExitStack(), False

    @property
    def url(self) -> str:
        return f"{HOST}:{self.grpc_port}"

    def start(self) -> None:
        """Returns once every model is ready."""
        self._running.callback(self._free_shared_memory)
        with self.log_file.open("ab") as output:
            self.process = subprocess.Popen(
                [*UNDER_BATCH_POLICY, wheel.binary(), *self._arguments],
                env=wheel.environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C must not reach the stubs before Triton has drained
            )
        self._running.callback(_stop, self.process)
        watchdog = self._running.enter_context(_watchdog(self.process, self._regions))
        self._running.callback(watchdog.kill)
        _wait_until_ready(self)

    def close(self) -> None:
        self._closed = True
        self._running.close()

    def wait(self) -> None:
        """Block while Triton runs. If it or a Python stub dies, restart it on the same ports."""
        restarts: deque[float] = deque(maxlen=_MOST_RESTARTS)
        while (fault := self._next_fault()) and not self._closed:
            if len(restarts) == _MOST_RESTARTS and time.monotonic() - restarts[0] < _RESTART_SPAN_S:
                raise ServerError(f"Triton keeps failing: {fault}")
            log.warning("Restarting Triton: %s", fault)
            restarts.append(time.monotonic())
            self.process.kill()  # a drain would wait for requests that no stub will answer
            self._running.close()
            self.start()
            log.info("Triton is ready again")

    def _next_fault(self) -> str | None:
        """None if Triton was told to stop. A stub that is unloaded is dead only for a moment."""
        dead: set[int] = set()
        while self.process.poll() is None:
            before, dead = dead, _dead_children(self.process.pid)
            if before & dead:
                return "a Python stub has died"
            time.sleep(_WATCH_S)
        return _cause(self) if self.process.returncode else None

    def _free_shared_memory(self) -> None:
        for region in _SHARED_MEMORY.glob(f"{self._regions}*"):
            region.unlink(missing_ok=True)


@contextmanager
def local_triton(
    repository: Path,
    grpc_port: int = 0,
    http_port: int = 0,
    metrics_port: int = 0,
    watch: bool = False,
    flags: Sequence[str] = (),
) -> Iterator[LocalTriton]:
    """Yields once every model is ready, and stops Triton on any exit. Port 0 is any free port.

    With `watch`, Triton follows changes to the repository. Its load API is off either way.
    `flags` are further ones of tritonserver's.
    """
    if not any(repository.glob(f"*/{CONFIG_FILE}")):
        raise ServerError(f"{repository} is not a model repository; `isotrope export` writes one")
    wheel.check_usable()
    ports = _free_ports({"grpc": grpc_port, "http": http_port, "metrics": metrics_port})
    with ExitStack() as cleanup:
        for port in ports.values():
            cleanup.enter_context(_reserved(port))
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="isotrope-")))
        wheel.assemble_backends(scratch / "backends")
        # The stub is started through a shell, with the model's path in the command unquoted.
        _link_models(repository.resolve(), scratch / "models", watch)
        arguments = [
            f"--model-repository={scratch / 'models'}",
            f"--backend-directory={scratch / 'backends'}",
            f"--cache-directory={wheel.caches()}",
            f"--cache-config=local,size={RESPONSE_CACHE_BYTES}",
            "--disable-auto-complete-config",
            *(["--model-control-mode=poll", "--repository-poll-secs=1"] if watch else []),
            *flags,
        ]
        server = LocalTriton(arguments, ports, scratch / "triton.log")
        cleanup.callback(server.close)
        server.start()
        yield server


def _dead_children(parent: int) -> set[int]:
    """Triton collects a stub's exit status only when it unloads the model."""
    dead = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has ended meanwhile
            state, own_parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
            if state == b"Z" and int(own_parent) == parent:
                dead.add(int(stat.parent.name))
    return dead


def _link_models(repository: Path, link: Path, everything: bool) -> None:
    """Triton loads every folder that it sees, so hide the steps of versions that are not active."""
    if everything:
        link.symlink_to(repository)
        return
    models = [c.parent for c in repository.glob(f"*/{CONFIG_FILE}") if not is_step(c.parent.name)]
    steps = {repository / step for model in models for step in steps_named_in(model / CONFIG_FILE)}
    link.mkdir()
    for model in (*models, *steps):
        (link / model.name).symlink_to(model)


def _free_ports(wanted: dict[str, int]) -> dict[str, int]:
    ports = {}
    with ExitStack() as held:
        for service, port in wanted.items():
            try:
                listener = held.enter_context(socket.create_server((HOST, port)))
            except (OSError, OverflowError) as error:
                raise ServerError(f"cannot use --{service}-port {port}: {error}") from None
            ports[service] = listener.getsockname()[1]
    return ports


@contextmanager
def _reserved(port: int) -> Iterator[None]:
    """Triton listens only once its models are loaded. Till then, others could be given the port."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, port))
        yield


def _wait_until_ready(server: LocalTriton) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not _is_ready(server):
        if server.process.poll() is not None:
            raise ServerError(f"Triton could not start: {_cause(server)}")
        if time.monotonic() > deadline:
            raise ServerError(f"Triton was not ready after {_START_TIMEOUT_S} s")
        time.sleep(0.05)


def _is_ready(server: LocalTriton) -> bool:
    connection = http.client.HTTPConnection(HOST, server.http_port, timeout=2)
    try:
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == http.client.OK
    except OSError:
        return False
    finally:
        connection.close()


def _cause(server: LocalTriton) -> str:
    """Why a model did not load, from Triton's log; otherwise the log's last line."""
    output = server.log_file.read_text(encoding="utf-8", errors="replace")
    if failure := re.search(r"""\] "((?:failed to load '|Poll failed).*?)(?:\\n|"\n)""", output):
        return failure[1]
    last_line = output.strip().rpartition("\n")[2]
    return f"exit status {server.process.returncode}, after {last_line!r}"


def _watchdog(process: "subprocess.Popen[bytes]", regions: str) -> "subprocess.Popen[bytes]":
    """Does what `_stop` does when its pipe closes, which happens if this process is killed."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, str(process.pid), _SHARED_MEMORY / regions],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _stop(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a hung server, or stubs that outlived it
        process.wait()
