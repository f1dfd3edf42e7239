"""What the SDK, the gateway and `isotrope embed` cost, beside tritonclient and perf_analyzer."""

import argparse
import base64
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import tritonclient.grpc as triton
import urllib3
from timing import Calls, Result, compare
from wordnet import read_nouns

from isotrope.client import Client
from isotrope.workflows.embed import embed
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

# Texts a request, requests in flight, and texts a round.
LOADS = ((64, 8, 4096), (1, 64, 2048), (1, 1, 400))


@contextmanager
def gateway_process(url: str) -> Iterator[tuple[str, int]]:
    """Yield the base URL and the process id of a gateway for the Triton at `url`."""
    command = [Path(sys.executable).with_name("isotrope"), "gateway", "--url", url, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.findall(r"http\S+/v1", process.stderr.readline())[0], process.pid
        finally:
            process.terminate()


def raw(plain: triton.InferenceServerClient, texts: list[str]) -> np.ndarray:
    given = triton.InferInput("text", [len(texts), 1], "BYTES")
    given.set_data_from_numpy(np.array([[text.encode()] for text in texts], dtype=object))
    wanted = [triton.InferRequestedOutput("embedding")]
    return plain.infer("embed", [given], outputs=wanted).as_numpy("embedding")


def posted(pool: urllib3.PoolManager, url: str, encoding: str, texts: list[str]) -> np.ndarray:
    answer = pool.request(
        "POST", f"{url}/embeddings", json={"input": texts, "encoding_format": encoding}
    )
    rows = [row["embedding"] for row in orjson.loads(answer.data)["data"]]
    if encoding == "base64":
        rows = [np.frombuffer(base64.b64decode(row), "<f4") for row in rows]
    return np.array(rows, dtype=np.float32)


def in_threads(call: Callable[[list[str]], np.ndarray], count: int, calls: Calls) -> Result:
    with ThreadPoolExecutor(count) as threads:
        started = time.perf_counter()
        results = list(threads.map(call, calls))
        return time.perf_counter() - started, np.concatenate(results)


def in_one_call(client: Client, calls: Calls) -> Result:
    return in_threads(client.embed, 1, [[text for call in calls for text in call]])


def busy(plain: triton.InferenceServerClient, work: Callable[[], object]) -> str:
    """The share of the time that the two instances compute, by Triton's own statistics."""

    def counts() -> np.ndarray:
        (model,) = plain.get_inference_statistics("embed").model_stats
        computing = sum(batch.compute_infer.ns for batch in model.batch_stats) / 2e9
        return np.array([time.perf_counter(), computing, model.inference_count])

    before = counts()
    work()
    seconds, computing, texts = counts() - before
    return f"{computing / seconds:6.1%} busy, {texts / seconds:,.0f} texts/s"


def against_perf_analyzer(
    program: str, url: str, plain: object, texts: list[str], folder: Path
) -> None:
    """perf_analyzer is watched once it is under way, and `embed` from its start to its end."""
    (folder / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
    entries = [{"text": [text]} for text in texts[:4096]]  # it cycles, and is slow to load more
    (folder / "input.json").write_text(json.dumps({"data": entries}))
    command = [program, "-m", "embed", "-i", "grpc", "-u", url, "-b", "64"]
    command += ["--concurrency-range", "16", "--input-data", folder / "input.json"]
    # It ends by itself, since a killed gRPC client can crash Triton.
    command += ["--request-count", "256"]
    for turn in range(2):
        work = partial(embed, folder / "texts.txt", url=url, out=folder / f"{turn}.parquet")
        print("  isotrope embed", busy(plain, work), flush=True)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            with Client(url) as client:
                under_way = client.statistics().texts + 2048
                while client.statistics().texts < under_way and process.poll() is None:
                    time.sleep(0.2)
            print("  perf_analyzer ", busy(plain, partial(time.sleep, 6)), flush=True)
            assert process.poll() is None, "perf_analyzer ended while it was being watched"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path, help="the folder that holds data.noun")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--perf-analyzer", help="the program, to compare `isotrope embed` with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share", type=float, default=1.0, help="of the usual texts in a round")
    options = parser.parse_args()
    texts, chance = (
        list(dict.fromkeys(e.text for e in read_nouns(options.wordnet))),
        random.Random(0),
    )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        export(options.model, out=folder / "repo")
        server = stack.enter_context(serve(folder / "repo"))
        plain = stack.enter_context(triton.InferenceServerClient(server.url))
        urls = {"SDK": server.url, "SDK over HTTP": f"http://127.0.0.1:{server.http_port}"}
        clients = {name: stack.enter_context(Client(url)) for name, url in urls.items()}
        post = partial(
            posted,
            urllib3.PoolManager(maxsize=64),
            stack.enter_context(gateway_process(server.url))[0],
        )
        callers = {name: client.embed for name, client in clients.items()} | {
            "tritonclient": partial(raw, plain),
            "Gateway, base64": partial(post, "base64"),
            "Gateway, float": partial(post, "float"),
        }
        for size, concurrency, default_count in LOADS if options.rounds else ():
            count = round(default_count * options.share)
            print(f"{size} texts × {concurrency} in flight")
            contenders = {
                name: partial(in_threads, call, concurrency) for name, call in callers.items()
            }
            if size > 1:  # the SDK splits a call by itself
                contenders |= {name: partial(in_one_call, each) for name, each in clients.items()}
            drawn = (chance.sample(texts, count) for _ in range(options.rounds + 1))
            rounds = [
                [own[first : first + size] for first in range(0, count, size)] for own in drawn
            ]
            compare(contenders, rounds, exact="tritonclient")
        if options.perf_analyzer:
            against_perf_analyzer(
                options.perf_analyzer, server.url, plain, chance.sample(texts, 30_000), folder
            )


if __name__ == "__main__":
    main()
