"""On a GPU: Isotrope through Triton and the SDK, beside sentence-transformers in fp16."""

import argparse
import math
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from timing import Calls, Result, compare, through_triton

from isotrope.client import Client
from isotrope.client.harness.table import format_measurements
from isotrope.contract.manifest import FUSED_FILE
from isotrope.corpus import Corpus, Texts, read
from isotrope.export.options import ExportError
from isotrope.serving.embedder import Embedder, open_proven
from isotrope.workflows.bench import bench
from isotrope.workflows.export import export

OURS, HALF, EXACT = "Isotrope", "sentence-transformers, fp16", "the same, fp32 weights on TF32"
TRIED_BATCH_SIZES = (128, 256, 512, 1024, 2048)
# Calls, texts a call, and the entity texts that are joined into one, in turn.
WORKLOADS = {
    "entities": (1, 32_768, (1,)),
    "50-tokens": (1, 16_384, (3, 3, 3, 2)),
    "passages": (1, 4096, (14,)),
    "calls-of-16": (64, 16, (1,)),
    "calls-of-1": (128, 1, (1,)),
}


@contextmanager
def served(python: str, repository: str) -> Iterator[str]:
    """Triton's address. It has a Python of its own, since its stub needs NumPy 1."""
    ports = [f"--{service}-port=0" for service in ("grpc", "http", "metrics")]
    start = "import sys; from isotrope.workflows.cli import main; sys.exit(main())"
    command = [python, "-c", start, "serve", repository, *ports]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            for line in server.stderr:
                if ready := re.search(r"gRPC (\S+),", line):
                    yield ready[1]
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("Triton did not start")
        finally:
            server.terminate()


def in_process(model: SentenceTransformer, batch_size: int, calls: Calls) -> Result:
    """Vectors stay on the GPU until the end of a call, which is its fastest way."""
    options = {"batch_size": batch_size, "normalize_embeddings": True, "convert_to_tensor": True}
    started = time.perf_counter()
    results = [model.encode(call, **options).float().cpu().numpy() for call in calls]
    seconds = time.perf_counter() - started
    vectors = np.concatenate(results)
    return seconds, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def draw(texts: list[str], name: str, number: int, share: float) -> Calls:
    calls, size, joined = WORKLOADS[name]
    calls, size = (1, round(size * share)) if calls == 1 else (math.ceil(calls * share), size)
    chance = random.Random(f"{name} {number}")
    wanted = [joined[place % len(joined)] for place in range(calls * size)]
    pool = cycle(chance.sample(texts, len(texts)))
    drawn = [". ".join(islice(pool, count)) for count in wanted]
    return [drawn[first : first + size] for first in range(0, len(drawn), size)]


def run_embedder(embedder: Embedder, calls: Calls) -> Result:
    """Time one instance's own work, without Triton or the SDK."""
    started = time.perf_counter()
    results = [embedder.embed(call) for call in calls]
    return time.perf_counter() - started, np.concatenate(results)


def open_embedder(version_directory: Path, device: str) -> Embedder:
    """Open the exported version as an instance does, and print what loading it cost."""
    started = time.perf_counter()
    reserved_before = torch.cuda.memory_reserved()
    embedder = open_proven(version_directory, device, 1)
    reserved_gib = (torch.cuda.memory_reserved() - reserved_before) / 2**30
    graph = "padding-free" if (version_directory / FUSED_FILE).exists() else "traced"
    print(
        f"{graph}, {embedder.precision}, {embedder.engine_name}: "
        f"loaded in {time.perf_counter() - started:.1f} s, with {reserved_gib:.2f} GiB on the GPU"
    )
    return embedder


def export_all(model: str, repository: str, data: Corpus, **options: object) -> dict[str, str]:
    """Each contender's name on Triton. fp8 takes part if it passes the gate."""
    export(model, out=repository, **options)
    try:
        export(model, out=repository, name="fp8", precision="fp8", calibration=data, **options)
    except ExportError as refusal:
        print("Without fp8:", refusal)
        return {OURS: "embed"}
    return {OURS: "embed", f"{OURS}, fp8": "fp8"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a graph")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--server-python", default=sys.executable)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, choices=range(3, 9), default=3)
    parser.add_argument("--rehearse", action="store_true", help="with few texts, on a CPU")
    options = parser.parse_args()
    data = read(options.data)
    texts = list(data.documents().values())
    device, share = ("cpu", 1 / 2048) if options.rehearse else ("cuda", 1.0)
    torch.set_float32_matmul_precision("high")
    exact = SentenceTransformer(options.model, device=device)
    half = SentenceTransformer(options.model, device=device).half()
    where = "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    print(where, "with torch", torch.__version__)
    with ExitStack() as stack:
        repository = stack.enter_context(tempfile.TemporaryDirectory())
        instances = {"execution_count": 2} if options.rehearse else {}
        names = export_all(options.model, repository, data, target=options.target, **instances)
        embedder = open_embedder(
            Path(repository, "embed/1"), "cpu" if options.rehearse else "cuda:0"
        )
        for config in Path(repository).glob("*/config.pbtxt") if options.rehearse else ():
            config.write_text(config.read_text().replace("KIND_GPU", "KIND_CPU"))
        url = stack.enter_context(served(options.server_python, repository))
        clients = {own: stack.enter_context(Client(url, name)) for own, name in names.items()}
        for name in options.workloads:
            tuning, *rounds = (draw(texts, name, n, share) for n in range(options.rounds + 2))
            sizes = [size for size in TRIED_BATCH_SIZES if size <= len(tuning[0])] or [16]
            in_process(half, sizes[-1], tuning)
            best = min(sizes, key=lambda size: in_process(half, size, tuning)[0])
            tokens = clients[OURS].embed_with_details(t for call in tuning for t in call).tokens
            print(f"{name}: {tokens.mean():.1f} tokens a text; the peer at batch size {best}")
            contenders = {
                **{own: partial(through_triton, client) for own, client in clients.items()},
                "one instance, without Triton": partial(run_embedder, embedder),
                HALF: partial(in_process, half, best),
                EXACT: partial(in_process, exact, best),
            }
            compare(contenders, rounds, exact=EXACT)
        print("isotrope bench, on texts of about 50 tokens")
        (longer,) = draw(texts, "50-tokens", 0, share)
        sample = Texts("50-tokens", {str(n): text for n, text in enumerate(longer)})
        for size, callers in ((2, 2),) if options.rehearse else ((256, 16), (1, 1)):
            load = {"request_size": size, "concurrency": callers, "seconds": 2}
            print(format_measurements(bench(url=url, texts=sample, **load)))


if __name__ == "__main__":
    main()
