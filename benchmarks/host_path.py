"""CPU time per text in each host stage of a GPU deployment, measured without a GPU.

The real Triton serves an `h100` export of 768-wide vectors, with the forward pass left out.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import orjson
import psutil
import urllib3
from clients import gateway_process
from transformers import AutoTokenizer, BertConfig, BertModel
from tritonclient.grpc import service_pb2, service_pb2_grpc
from wordnet import read_nouns

from isotrope.client import Client
from isotrope.client.protocol import framed
from isotrope.workflows.embed import embed
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

REQUEST_SIZE = 512
REQUESTS_IN_FLIGHT = 8
TIMED_STAGES = ("Request parsing", "Tokenization", "Packing")


def export_host_only_model(tokenizer_name: str, directory: Path) -> Path:
    """Return a repository whose model is `host_stages.HostOnlyModel`, on CPU instances."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(directory / "model")
    config = BertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, intermediate_size=64)
    BertModel(config).save_pretrained(directory / "model")
    repository = directory / "repository"
    options = {"target": "h100", "precision": "fp32", "execution_count": 2}
    version_directory = export(directory / "model", out=repository, **options).folder
    config_path = repository / "embed/config.pbtxt"
    config_path.write_text(config_path.read_text().replace("KIND_GPU", "KIND_CPU"))
    shutil.copy(Path(__file__).with_name("host_stages.py"), version_directory / "runtime")
    with (version_directory / "model.py").open("a") as entry:
        entry.write("from host_stages import HostOnlyModel as TritonPythonModel\n")
    return repository


def get_cpu_seconds(process: psutil.Process) -> float:
    """Return the user and system time of `process` and its running descendants."""
    return sum(sum(item.cpu_times()[:2]) for item in (process, *process.children(recursive=True)))


def read_server_stages(server: psutil.Process, directory: Path) -> Counter[str]:
    """Return cumulative CPU seconds. "Triton" is its own process and the stubs' own code."""
    stages: Counter[str] = Counter()
    for report in directory.glob("*.json"):
        stages.update(json.loads(report.read_bytes() or "{}"))
    execute_seconds = stages.pop("execute", 0)
    stages["Response"] = execute_seconds - sum(stages[name] for name in TIMED_STAGES)
    stages["Server, total"] = get_cpu_seconds(server)
    stages["Triton"] = stages["Server, total"] - execute_seconds
    return stages


def split_into_requests(texts: list[str]) -> list[list[str]]:
    return [texts[first : first + REQUEST_SIZE] for first in range(0, len(texts), REQUEST_SIZE)]


def call_bare_grpc(stub: Any, texts: list[str]) -> None:
    """Encode, send and read each request with the generated stub. The vectors are discarded."""
    pending: deque[Any] = deque()
    for request_texts in split_into_requests(texts):
        request = service_pb2.ModelInferRequest(model_name="embed")
        request.inputs.add(name="text", datatype="BYTES", shape=(len(request_texts), 1))
        request.outputs.add(name="embedding")
        request.raw_input_contents.append(framed(map(str.encode, request_texts)))
        pending.append(stub.ModelInfer.future(request))
        if len(pending) == REQUESTS_IN_FLIGHT:
            np.frombuffer(pending.popleft().result().raw_output_contents[0], "<f4")
    while pending:
        np.frombuffer(pending.popleft().result().raw_output_contents[0], "<f4")


def call_gateway(url: str, texts: list[str]) -> None:
    pool = urllib3.PoolManager(maxsize=REQUESTS_IN_FLIGHT)

    def post(request_texts: list[str]) -> None:
        body = orjson.dumps({"input": request_texts, "encoding_format": "base64"})
        response = pool.request("POST", f"{url}/embeddings", body=body)
        if response.status != 200:
            raise RuntimeError(response.data)

    with pool, ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as threads:
        list(threads.map(post, split_into_requests(texts)))


def time_call(clock: Callable[[], float], call: Callable[[], object]) -> float:
    started = clock()
    call()
    return clock() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path, help="the directory that holds data.noun")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--rounds", type=int, default=5, help="after one of warm-up (default: 5)")
    options = parser.parse_args()
    texts = list(dict.fromkeys(entity.text for entity in read_nouns(options.wordnet)))
    samples: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["HOST_STAGES_DIRECTORY"] = str(directory)
        server = stack.enter_context(serve(export_host_only_model(options.tokenizer, directory)))
        read_stages = partial(read_server_stages, psutil.Process(server.process.pid), directory)
        client = stack.enter_context(Client(server.url))
        unlimited = [("grpc.max_receive_message_length", -1)]
        channel = stack.enter_context(grpc.insecure_channel(server.url, unlimited))
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        gateway_url, gateway_pid = stack.enter_context(gateway_process(server.url))
        gateway_clock = partial(get_cpu_seconds, psutil.Process(gateway_pid))
        print(
            f"{len(texts):,} texts of {client.embed_with_details(texts).tokens.mean():.1f} tokens"
        )
        for round_index in range(options.rounds + 1):
            random.Random(round_index).shuffle(texts)
            before = read_stages()
            sdk_seconds = time_call(time.process_time, partial(client.embed, texts))
            seconds = {name: value - before[name] for name, value in read_stages().items()}
            seconds["SDK"] = sdk_seconds
            seconds["Bare gRPC"] = time_call(
                time.process_time, partial(call_bare_grpc, stub, texts)
            )
            call = partial(call_gateway, gateway_url, texts)
            seconds["Gateway, base64"] = time_call(gateway_clock, call)
            (directory / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
            for suffix in (".npy", ".parquet"):
                output_path = directory / f"vectors{suffix}"
                call = partial(embed, directory / "texts.txt", url=server.url, out=output_path)
                seconds[f"isotrope embed, {suffix}"] = time_call(time.process_time, call)
                output_path.unlink()
            for name, value in seconds.items() if round_index else ():
                samples[name].append(1e6 * value / len(texts))
    print("CPU microseconds per text: the median, with the range")
    for name, values in samples.items():
        print(
            f"  {name:26}{statistics.median(values):6.1f} ({min(values):.1f} to {max(values):.1f})"
        )
    ratios = [sdk / bare for sdk, bare in zip(samples["SDK"], samples["Bare gRPC"], strict=True)]
    print(f"The SDK takes {statistics.median(ratios):.2f} times the CPU time of bare gRPC")


if __name__ == "__main__":
    main()
