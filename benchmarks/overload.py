"""A server at ten times its capacity, and beside a caller who sends huge texts."""

import argparse
import asyncio
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as triton
from clients import raw
from wordnet import read_nouns

from isotrope.client import AsyncClient, Client, ClientError
from isotrope.corpus import Texts
from isotrope.workflows.bench import bench
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

REQUEST_SIZE, SECONDS = 16, 90
HUGE = {
    "50 MB": "a " * 25_000_000,
    "16 MB of one word": "w" * 16_000_000,
    "16 MB of spaces": " " * 16_000_000,
}


def spread(seconds: list[float]) -> str:
    median, p99, longest = 1000 * np.percentile(seconds, [50, 99, 100])
    return (
        f"{len(seconds):,} calls, median {median:,.0f} ms, p99 {p99:,.0f}, longest {longest:,.0f}"
    )


def megabytes(pid: int) -> float:
    server = psutil.Process(pid)
    return sum(process.memory_info().rss for process in (server, *server.children())) / 1e6


def texts_a_second(url: str, texts: Iterator[str]) -> float:
    sample = Texts("WordNet", {str(n): next(texts) for n in range(10_000)})
    (own,) = bench(url=url, texts=sample, request_size=REQUEST_SIZE, concurrency=32, rounds=1)
    return own.texts_per_s


async def swamp(url: str, pid: int, texts: Iterator[str]) -> None:
    """At a fixed arrival rate, whatever becomes of earlier calls."""
    outcomes = defaultdict(list)

    async def call() -> None:
        started, outcome = time.perf_counter(), "answered"
        try:
            await client.embed(list(islice(texts, REQUEST_SIZE)))
        except ClientError as error:
            outcome = type(error).__name__
        outcomes[outcome].append(time.perf_counter() - started)

    async with AsyncClient(url) as client:
        capacity = texts_a_second(url, texts)
        rate, calls, memory = 10 * capacity / REQUEST_SIZE, [], [megabytes(pid)]
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < SECONDS:
            calls += [asyncio.create_task(call()) for _ in range(int(rate * elapsed) - len(calls))]
            if elapsed > len(memory) * SECONDS / 9:
                memory.append(megabytes(pid))
            await asyncio.sleep(0.002)
        await asyncio.gather(*calls)
        drained = time.perf_counter() - started - SECONDS
        after = texts_a_second(url, texts)
    print(f"Capacity {capacity:,.0f} texts/s; {len(calls) / SECONDS:,.0f} calls/s for {SECONDS} s")
    for outcome, seconds in outcomes.items():
        print(f"  {outcome}: {spread(seconds)}")
    print(f"  Server memory, before and during: {', '.join(f'{mb:,.0f}' for mb in memory)} MB")
    print(f"  Drained in {drained:.1f} s, then {after:,.0f} texts/s")


def beside_huge_texts(url: str, texts: Iterator[str]) -> None:
    """The huge ones go by plain tritonclient, which refuses nothing itself."""

    def send(text: str) -> None:
        for _ in range(5):
            with suppress(triton.InferenceServerException):
                raw(plain, [text])
            time.sleep(0.5)

    with (
        Client(url) as client,
        triton.InferenceServerClient(url) as plain,
        ThreadPoolExecutor() as pool,
    ):
        for name, text in {"a short text": "a", **HUGE}.items():
            sending, seconds = pool.submit(send, text), []
            while not sending.done():
                started = time.perf_counter()
                client.embed([next(texts)])
                seconds.append(time.perf_counter() - started)
            sending.result()
            print(f"Beside {name}: {spread(seconds)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path, help="the folder that holds data.noun")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    entities = np.random.default_rng(0).permutation([e.text for e in read_nouns(options.wordnet)])
    texts = cycle(entities.tolist())
    with tempfile.TemporaryDirectory() as repository:
        export(options.model, out=repository)
        with serve(repository) as server:
            asyncio.run(swamp(server.url, server.process.pid, texts))
            beside_huge_texts(server.url, texts)


if __name__ == "__main__":
    main()
