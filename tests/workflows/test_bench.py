import json
import shutil
from pathlib import Path

import pytest

from isotrope.client import Client
from isotrope.client.harness import perf_analyzer
from isotrope.client.harness.load import Load
from isotrope.client.harness.target import open_target
from isotrope.workflows.bench import bench
from isotrope.workflows.serve import serve

QUICK = {"seconds": 0.1, "rounds": 1}
TEXTS = ["订单网关", 'a "quoted" \\ text', "pay"]


def test_a_sweep_gives_a_table_json_and_a_plot(run, server, graph_folder):
    grid = ["--sweep", "--request-size", 1, 4, "--concurrency", 1, 8, "--seconds", 0.1]
    metrics = ["--metrics-url", f"http://127.0.0.1:{server.metrics_port}/metrics"]
    files = ["--json", "b.json", "--plot", "b.svg", "--perf-input", "input.json", "--rounds", 2]
    status, printed, _ = run(
        "bench", "--url", server.url, "--texts", graph_folder, *grid, *metrics, *files
    )
    report = json.loads(Path("b.json").read_text())
    closed, paced = report["measurements"][:4], report["measurements"][4:]
    assert status == 0
    assert [(m["request_size"], m["concurrency"]) for m in closed] == [
        (1, 1),
        (1, 8),
        (4, 1),
        (4, 8),
    ]
    assert [(m["request_size"], bool(m["rate"])) for m in paced] == [(1, True)] * 2 + [
        (4, True)
    ] * 2
    for own in report["measurements"]:
        assert own["tokens_per_s"] == pytest.approx(23 * own["texts_per_s"])  # all are that long
        assert own["texts_per_s_range"][0] <= own["texts_per_s"] <= own["texts_per_s_range"][1]
        assert 0 < own["compute_ms"] < 1000 * own["seconds"]
        assert (own["gpu_utilisation"], own["cpu_utilisation"] is None) == (None, False)
    assert report["hardware"]["server_instances"] == "2 instances on the CPU"
    assert report["hardware"]["server_memory_gib"] > 0
    assert len(printed.splitlines()) == 9
    assert Path("b.svg").read_text().count("a request, ") == 4
    assert len(json.loads(Path("input.json").read_text())["data"]) == 300


def test_large_requests_go_in_parts_over_either_protocol(server, client):
    urls = f"{server.url},http://127.0.0.1:{server.http_port}"
    with open_target(urls, "embed", lambda: TEXTS) as target:
        results = []
        for size in (300, 3):
            target.send(size, results.append)
    assert sorted(results) == [
        int(client.embed_with_details(TEXTS).tokens.sum()) * n for n in (1, 100)
    ]


def test_an_ensembles_batches_are_those_of_its_graph(backends_server, graph_folder):
    options = {"url": backends_server.url, "model": "onnxruntime", "texts": graph_folder}
    (own,) = bench(**options, concurrency=64, seconds=0.5, rounds=1)
    assert own.mean_batch_size > 1
    assert own.queue_ms > 0


def test_refusals_are_counted_and_not_retried(tiny_repository, graph_folder, tmp_path):
    config = shutil.copytree(tiny_repository, tmp_path / "r") / "embed/config.pbtxt"
    config.write_text(config.read_text().replace("max_queue_size: 1024", "max_queue_size: 1"))
    with serve(tmp_path / "r") as small:
        (own,) = bench(url=small.url, texts=graph_folder, request_size=100, concurrency=32, **QUICK)
    assert own.errors["OverloadedError"] > 0
    assert own.texts_per_s * own.seconds == pytest.approx(100 * own.requests)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_real_perf_analyzer_sends_our_texts(server, protocol):
    url = server.url if protocol == "grpc" else f"http://127.0.0.1:{server.http_port}"
    load = Load(30, seconds=1, rate=10)
    with open_target(url, "embed", lambda: TEXTS) as target, Client(url) as client:
        before = client.statistics()
        program = perf_analyzer.find_program("perf_analyzer", target, [load])
        result = perf_analyzer.run(program, target, load, stability_percent=1e9)
        after = client.statistics()
    assert 30 < result.texts_per_s < 3000  # texts, of which 300 are sent, and not requests
    assert 0 < result.compute_ms < result.p99_ms  # the slowest of so few requests
    assert after.texts - before.texts == pytest.approx(
        30 * (after.requests - before.requests), abs=90
    )


@pytest.mark.parametrize(
    "load", [Load(1, 2, 0.1), Load(1, seconds=0.01, rate=1)], ids=["uneven", "empty windows"]
)
def test_an_unstable_run_of_perf_analyzer_is_a_failure(server, load):
    with open_target(server.url, "embed", lambda: TEXTS) as target:
        program = perf_analyzer.find_program("perf_analyzer", target, [load])
        with pytest.raises(perf_analyzer.PerfAnalyzerError, match=f"{load} unstable; raise"):
            perf_analyzer.run(program, target, load, stability_percent=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 0", "--rate 0.0 must be above 0"),
        ("--rate nan", "--rate nan"),
        ("--rounds 0", "--rounds 0"),
        ("--plot b.txt", "ends in .png or .svg"),
        ("--metrics-url file:///metrics", "--metrics-url"),
        ("--metrics-url http://127.0.0.1:{http}/absent", "cannot be read"),
        ("--metrics-url http://127.0.0.1:{grpc}/metrics", "cannot be read"),
        ("--perf-analyzer absent", "no program absent"),
        ("--perf-analyzer --header key=secret", "no TLS or headers"),
        ("--perf-analyzer --request-size 129", "the model takes 128"),
        ("--perf-analyzer false --concurrency 1 --seconds 0.01", "perf_analyzer failed"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(run, server, graph_folder, flags, message):
    words = flags.format(http=server.http_port, grpc=server.grpc_port).split()
    status, printed, said = run(
        "bench", "--url", server.url, "--texts", graph_folder, "--json", "b.json", *words
    )
    assert (status, printed, list(Path().iterdir())) == (1, "", [])
    assert message in said.splitlines()[-1]
