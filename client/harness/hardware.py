"""The machines on both ends: this one, and what Triton's metrics say of the server's."""

import os
import platform
import re
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from statistics import fmean
from threading import Event

from isotrope.client.endpoints import Endpoint

_SAMPLING_S = 0.5
_LARGEST_PAGE_BYTES = 2**24
_GAUGE = re.compile(r"^nv_([cg]pu_\w+)(?:\{.*\})? ([\d.e+-]+)$", re.MULTILINE)
_USUAL_PORTS, _USUAL_METRICS_PORT = ("8000", "8001"), 8002

Gauges = dict[str, list[float]]  # by name, with a value for each device


@dataclass(frozen=True)
class Hardware:
    client_cpu: str
    client_cores: int | None
    server_instances: str
    server_memory_gib: float | None
    server_gpu_memory_gib: list[float]  # of each GPU

    @classmethod
    def of(cls, instances: str, metrics_url: str | None) -> "Hardware":
        gauges: Gauges = {}
        with suppress(OSError):  # measurements are worth keeping without it
            gauges = read_gauges(metrics_url)
        memory, gpus = (
            [round(size / 2**30, 1) for size in gauges.get(f"{kind}_memory_total_bytes", ())]
            for kind in ("cpu", "gpu")
        )
        return cls(_cpu_name(), os.cpu_count(), instances, max(memory, default=None), gpus)

    def __str__(self) -> str:
        server = [self.server_instances]
        server += [f"{self.server_memory_gib} GiB"] if self.server_memory_gib else []
        server += [f"a GPU with {size} GiB" for size in self.server_gpu_memory_gib]
        return f"Client: {self.client_cpu}, {self.client_cores} cores. Server: {', '.join(server)}."


def find_metrics(stated: str | None, endpoint: Endpoint) -> str | None:
    """The URL of Triton's metrics: the stated one, or the usual one beside its usual ports."""
    if stated is not None:
        if not stated.startswith(("http://", "https://")):
            raise ValueError(f"--metrics-url {stated} must be as in http://127.0.0.1:8002/metrics")
        try:
            read_gauges(stated)
        except OSError as error:
            raise OSError(f"--metrics-url {stated} cannot be read: {error}") from None
        return stated
    host, _, port = endpoint.address.rpartition(":")
    if port in _USUAL_PORTS and not endpoint.tls:
        with suppress(OSError):
            return find_metrics(f"http://{host}:{_USUAL_METRICS_PORT}/metrics", endpoint)
    return None


def read_gauges(url: str | None) -> Gauges:
    if url is None:
        return {}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=2) as page:
            return parse_gauges(page.read(_LARGEST_PAGE_BYTES).decode(errors="replace"))
    except HTTPException:
        raise OSError("it does not answer in HTTP") from None


def parse_gauges(page: str) -> Gauges:
    gauges: Gauges = {}
    for name, value in _GAUGE.findall(page):
        gauges.setdefault(name, []).append(float(value))
    return gauges


@contextmanager
def sampled(url: str | None) -> Iterator[Gauges]:
    """Fills with samples of each gauge's mean over the devices, the last as the block ends."""
    samples: Gauges = {}
    ended = Event()

    def sample() -> None:
        while url:
            last = ended.wait(_SAMPLING_S)
            with suppress(OSError):  # a busy server may miss one
                for name, values in read_gauges(url).items():
                    samples.setdefault(name, []).append(fmean(values))
            if last:
                return

    with ThreadPoolExecutor(1) as thread:
        thread.submit(sample)
        try:
            yield samples
        finally:
            ended.set()


def _cpu_name() -> str:
    described = Path("/proc/cpuinfo")
    found = described.exists() and re.search(r"model name\s*: (.+)", described.read_text())
    return found[1] if found else platform.machine()
