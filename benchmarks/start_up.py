"""The waits around the work: help, imports, export, and Triton's start."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from isotrope.client import Client
from isotrope.workflows.serve import serve


def report(label: str, work: Callable[[ExitStack], object], rounds: int) -> None:
    """What `work` leaves to the stack is not timed."""
    seconds = []
    for _ in range(rounds):
        with ExitStack() as stack:
            started = time.perf_counter()
            work(stack)
            seconds.append(time.perf_counter() - started)
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(f"{label:32}{statistics.median(seconds):6.2f} s ({spread})", flush=True)


def running(*command: object) -> Callable[[ExitStack], object]:
    return lambda _: subprocess.run(list(map(str, command)), check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    model, isotrope = parser.parse_args().model, Path(sys.executable).with_name("isotrope")
    report("isotrope --help", running(isotrope, "--help"), 9)
    report("import isotrope.client", running(sys.executable, "-c", "import isotrope.client"), 9)
    with tempfile.TemporaryDirectory() as repository:

        def first_vector(stack: ExitStack) -> None:
            url = stack.enter_context(serve(repository)).url
            stack.enter_context(Client(url)).embed(["payment service"])

        report("isotrope export", running(isotrope, "export", model, "--out", repository), 3)
        report("Triton, to its first vector", first_vector, 3)


if __name__ == "__main__":
    main()
