"""NVIDIA's perf_analyzer, on the same texts and under the same load."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from isotrope.client.errors import ClientError
from isotrope.client.harness.load import Load
from isotrope.client.harness.target import Target
from isotrope.contract import tensors

PROGRAM = "perf_analyzer"

_MOST_TEXTS = 4096  # it cycles through them, and takes a minute to load 30,000
# It says the second in place of the first if one of its last windows had no answer.
_UNSTABLE = "Failed to obtain stable measurement", "No valid requests recorded"
_COMPUTE_COLUMNS = ("Server Compute Input", "Server Compute Infer", "Server Compute Output")


class PerfAnalyzerError(ClientError):
    """perf_analyzer failed, or found no stable figure."""


@dataclass(frozen=True)
class PerfResult:
    texts_per_s: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    queue_ms: float
    compute_ms: float


def input_data(texts: Sequence[str]) -> str:
    """For `--input-data`. An entry is one row, so `-b` is the texts in a request."""
    return json.dumps({"data": [{tensors.TEXT: [text]} for text in texts[:_MOST_TEXTS]]})


def find_program(name: str, target: Target, loads: Sequence[Load]) -> str:
    """Also refuses, before any long work, what perf_analyzer would not be given."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if (program := shutil.which(name, path=folders)) is None:
        raise FileNotFoundError(
            f"there is no program {name}; docs/benchmarking.md says how to get it"
        )
    first, *others = target.endpoints
    if others or first.tls or first.headers:  # headers would show in the list of processes
        raise ValueError("--perf-analyzer needs one URL, with no TLS or headers")
    if (largest := max(load.request_size for load in loads)) > target.served.max_texts:
        raise ValueError(
            f"--perf-analyzer cannot send {largest} texts a request: "
            f"the model takes {target.served.max_texts}"
        )
    return program


def run(program: str, target: Target, load: Load, stability_percent: float = 10) -> PerfResult:
    """It measures until three windows of the load's time agree, and gives up after ten."""
    (endpoint,) = target.endpoints
    with tempfile.TemporaryDirectory(prefix="isotrope-") as scratch:
        data, report = Path(scratch, "input.json"), Path(scratch, "report.csv")
        data.write_text(input_data(target.texts), encoding="ascii")
        options = {
            "-m": target.model,
            "-i": endpoint.protocol,
            "-u": endpoint.address + endpoint.path,
            "-b": load.request_size,
            "-f": report,
            "--input-data": data,
            "--measurement-interval": max(1, round(1000 * load.seconds)),
            "--stability-percentage": stability_percent,
            **({"--request-rate-range": load.rate} if load.rate else {}),
            **({"--concurrency-range": load.concurrency} if load.concurrency else {}),
        }
        words = [str(word) for pair in options.items() for word in pair]
        status, said = _run_to_its_end([program, "--async", *words])
        if any(sign in said for sign in _UNSTABLE):
            raise PerfAnalyzerError(
                f"perf_analyzer found {load} unstable; raise --seconds, or use a quieter machine"
            )
        if status or not report.exists():
            last = " ".join(said.strip().splitlines()[-2:])
            raise PerfAnalyzerError(f"perf_analyzer failed on {load}: {last[:500]}")
        return _read_report(report)


def _run_to_its_end(command: list[str]) -> tuple[int, str]:
    """It drains its requests when interrupted. Killed, it would cancel them and crash Triton."""
    direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with subprocess.Popen(
        command,
        env=direct,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # a second interrupt would end it at once
    ) as process:
        try:
            said = process.communicate()[0]
        except BaseException:
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    return process.returncode, said


def _read_report(report: Path) -> PerfResult:
    with report.open(newline="", encoding="utf-8") as lines:
        (row,) = csv.DictReader(lines)

    def ms(*columns: str) -> float:
        return sum(float(row[column]) for column in columns) / 1000

    return PerfResult(
        float(row["Inferences/Second"]),
        ms("p50 latency"),
        ms("p95 latency"),
        ms("p99 latency"),
        ms("Server Queue"),
        ms(*_COMPUTE_COLUMNS),
    )
