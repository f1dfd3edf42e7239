"""Isotrope through Triton and the SDK, beside the Infinity server on each of its CPU engines."""

import argparse
import asyncio
import base64
import os
import random
import socket
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import aiohttp
import numpy as np
import orjson
import urllib3
from timing import Calls, Result, compare
from wordnet import read_nouns

from isotrope.client import AsyncClient
from isotrope.corpus import Graph
from isotrope.encoder.model import Encoder
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

# Texts a request, requests in flight, and requests a round.
LOADS = ((32, 16, 64), (1, 64, 1024), (1, 1, 128))
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
_IN_FLOAT = "--onnx-do-not-prefer-quantized"
ENGINES = {
    "torch-bf16": ("--engine=torch", "--dtype=bfloat16", "--no-bettertransformer"),
    "onnx-fp32": ("--engine=optimum", _IN_FLOAT),
    "onnx-int8": ("--engine=optimum",),
    # OpenVINO fuses the graph itself, and lacks some of the operators that ONNX Runtime would add.
    "openvino-float": ("--engine=optimum", "--onnx-disable-optimize", _IN_FLOAT),
    "openvino-int8": ("--engine=optimum", "--onnx-disable-optimize"),
}

Call = Callable[[list[str]], Awaitable[np.ndarray]]


@contextmanager
def infinity(python: Path, model: str, cache: str, engine: str, batch_size: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    local = Path(model).is_dir()  # it finds a folder's graph only from inside that folder
    command = [python.absolute().with_name("infinity_emb"), "v2", *ENGINES[engine]]
    command += ["--model-id", "." if local else model, f"--batch-size={batch_size}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--device=cpu", "--log-level=error"]
    command += ["--no-model-warmup", "--served-model-name=peer", "--pooling-method=mean"]
    url, own = f"http://127.0.0.1:{port}", os.environ | QUIET | {"INFINITY_HOME": cache}
    if "--engine=optimum" in ENGINES[engine]:
        own["HF_HUB_CACHE"] = cache  # or it would reuse another model's optimised graph
    if engine.startswith("openvino"):
        own["PYTHONPATH"] = str(python.absolute().parents[1] / "openvino")
    with subprocess.Popen(
        command, env=own, cwd=model if local else None, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with suppress(urllib3.exceptions.HTTPError):
                    urllib3.request("GET", f"{url}/health", retries=False)
                    break
                time.sleep(0.5)
            else:
                raise SystemExit("Infinity did not start")
            yield url
        finally:
            server.terminate()


async def posted(session: aiohttp.ClientSession, url: str, texts: list[str]) -> np.ndarray:
    asked = {"model": "peer", "input": texts, "encoding_format": "base64"}
    async with session.post(f"{url}/embeddings", json=asked, raise_for_status=True) as answer:
        rows = orjson.loads(await answer.read())["data"]
    return np.stack([np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in rows])


async def in_flight(call: Call, callers: int, calls: Calls, latencies_s: list[float]) -> Result:
    waiting, results = enumerate(calls), [np.empty(0)] * len(calls)

    async def caller() -> None:
        for place, texts in waiting:
            sent = time.perf_counter()
            results[place] = await call(texts)
            latencies_s.append(time.perf_counter() - sent)

    started = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(callers)))
    seconds, vectors = time.perf_counter() - started, np.concatenate(results)
    return seconds, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compare_under_load(
    loop: asyncio.AbstractEventLoop,
    calls: dict[str, Call],
    callers: int,
    rounds: list[Calls],
    exact: Callable[[list[str]], np.ndarray],
) -> None:
    latencies_s: dict[str, list[float]] = defaultdict(list)

    def run(name: str, own: Calls) -> Result:
        return loop.run_until_complete(in_flight(calls[name], callers, own, latencies_s[name]))

    compare({name: partial(run, name) for name in calls}, rounds, exact)
    warm_up = len(rounds[0])
    for name, own in latencies_s.items():
        print(f"  {name:32}median {1000 * statistics.median(own[warm_up:]):.1f} ms")


async def new_session() -> aiohttp.ClientSession:
    """Idle connections expire before Infinity closes them, which it does after 5 s."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path, help="the folder that holds data.noun")
    parser.add_argument("--peer-python", type=Path, required=True, help="with Infinity installed")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16], help="Infinity's")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--share", type=float, default=1.0, help="of the usual texts in a round")
    parser.add_argument("--rounds", type=int, choices=range(1, 9), default=3)
    options = parser.parse_args()
    nouns = read_nouns(options.wordnet)
    random.Random("servers").shuffle(nouns)
    calibration, texts = Graph("WordNet", nouns[:5000], []), (e.text for e in nouns[5000:])
    with ExitStack() as stack:
        scratch, loop = stack.enter_context(tempfile.TemporaryDirectory()), asyncio.new_event_loop()
        repository, onnx = f"{scratch}/repository", f"{scratch}/onnx"
        for precision in ("auto", "int8"):
            chosen = {"name": precision, "precision": precision, "calibration": calibration}
            export(options.model, out=repository, **chosen)
        command = [
            options.peer_python,
            Path(__file__).with_name("infinity_onnx.py"),
            options.model,
            onnx,
        ]
        subprocess.run(command, env=os.environ | QUIET, check=True, capture_output=True)
        url, session = (
            stack.enter_context(serve(repository)).url,
            loop.run_until_complete(new_session()),
        )
        stack.callback(lambda: loop.run_until_complete(session.close()))
        calls: dict[str, Call] = {
            "Isotrope": AsyncClient(url, "auto").embed,
            "Isotrope, int8": AsyncClient(url, "int8").embed,
        }
        exact = Encoder.load(options.model).embed
        for batch_size in options.batch_sizes:  # in turn, since each server holds its own memory
            print(f"Infinity at batch size {batch_size}")
            with ExitStack() as peers:
                for name in options.engines:
                    model = options.model if name == "torch-bf16" else onnx
                    cache = tempfile.mkdtemp(dir=scratch)
                    peer = infinity(options.peer_python, model, cache, name, batch_size)
                    calls[f"Infinity, {name}"] = partial(posted, session, peers.enter_context(peer))
                for size, callers, requests in LOADS:
                    print(f"{size} texts × {callers} in flight")
                    count = max(callers, round(requests * options.share))
                    rounds = [
                        [[*islice(texts, size)] for _ in range(count)]
                        for _ in range(options.rounds + 1)
                    ]
                    compare_under_load(loop, calls, callers, rounds, exact)


if __name__ == "__main__":
    main()
