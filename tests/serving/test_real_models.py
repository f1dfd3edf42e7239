"""Published models, from Hugging Face, at default precision on the real Triton."""

import queue
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

from isotrope.client import Client
from isotrope.corpus import read
from isotrope.encoder.readability import MULTILINGUAL_BASE
from isotrope.workflows.cli import main
from isotrope.workflows.demo import ONTOLOGY
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

ENGLISH_BASE = "sentence-transformers/all-MiniLM-L6-v2"
BACKENDS = {"embed": "python", "onnx": "onnxruntime", "torch": "pytorch"}
MODELS = {**dict.fromkeys(BACKENDS, ENGLISH_BASE), "multilingual": MULTILINGUAL_BASE}
CHINESE = [
    "订单网关：接收订单并转交给支付服务",
    "库存服务负责预留和释放商品",
    "麻醉前需要评估患者的气道",
    "劳动合同期满后可以续订",
    "Kafka 集群保存订单事件",
]


@pytest.fixture(scope="module")
def chinese_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "chinese.txt"
    path.write_text("\n".join(CHINESE), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def repository(tmp_path_factory, chinese_file):
    folder = tmp_path_factory.mktemp("real")
    for name, backend in BACKENDS.items():
        export(ENGLISH_BASE, out=folder, name=name, backend=backend)
    export(MULTILINGUAL_BASE, out=folder, name="multilingual", calibration=chinese_file)
    return folder


@pytest.fixture(scope="module")
def url(repository):
    with serve(repository) as running:
        yield running.url


@pytest.mark.parametrize("name", MODELS)
def test_every_text_matches_alone_and_in_any_batch(url, reference, awkward_texts, name):
    texts = awkward_texts + CHINESE + list(read(ONTOLOGY).documents().values())[::200]
    expected = reference(MODELS[name], texts)
    shuffled = np.random.default_rng(0).permutation(len(texts))
    with Client(url, name) as client:
        alone = np.concatenate([client.embed([text]) for text in texts])
        mixed = client.embed([texts[place] for place in shuffled])[shuffled.argsort()]
        for served in (alone, mixed, client.embed(texts)):
            np.testing.assert_allclose(np.linalg.norm(served, axis=1), 1, atol=1e-6)
            assert (served * expected).sum(axis=1).min() >= 0.999


@pytest.mark.parametrize("name", BACKENDS)
def test_concurrent_requests_share_forward_passes_and_a_bad_one_fails_alone(url, reference, name):
    texts = [f"text {n} " + "word " * n for n in range(64)]
    payloads = [text.encode() for text in texts]
    payloads.insert(40, b"bad \xff\xfe")
    replies = queue.Queue()
    runs_graph = name if name == "embed" else f"{name}_v1_encoder"
    with Client(url, runs_graph) as client, triton.InferenceServerClient(url) as plain:
        before = client.statistics()
        for place, payload in enumerate(payloads):
            text = triton.InferInput("text", [1, 1], "BYTES")
            text.set_data_from_numpy(np.array([[payload]], dtype=object))
            plain.async_infer(
                name, [text], lambda result, error, at=place: replies.put((at, result, error))
            )
        outcomes = sorted(replies.get(timeout=60) for _ in payloads)
        after = client.statistics()
    _, _, error = outcomes.pop(40)
    assert error.status() == "StatusCode.INVALID_ARGUMENT"
    assert "text 0 is not valid UTF-8 at byte 4" in error.message()
    served = np.concatenate([result.as_numpy("embedding") for _, result, _ in outcomes])
    assert (served * reference(ENGLISH_BASE, texts)).sum(axis=1).min() >= 0.999
    assert after.batches - before.batches <= 32


@pytest.mark.parametrize(
    "command",
    [
        "train {data} --base {model} --out {out}",
        "evaluate {model} {data} --json {out}",
        "export {model} --calibration {data} --out {out}",
    ],
)
def test_an_english_vocabulary_is_refused_chinese_data(chinese_file, tmp_path, capsys, command):
    values = {"data": chinese_file, "model": ENGLISH_BASE, "out": tmp_path / "out"}
    assert main([word.format(**values) for word in command.split()]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "cannot read" in last_line
    assert MULTILINGUAL_BASE in last_line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "file",
    [
        "config.pbtxt",
        "warmup/text",
        "1/config.pbtxt",
        "1/manifest.json",
        "1/model.py",
        "1/deploy/Dockerfile",
        "1/deploy/requirements.txt",
        "1/deploy/compose.yaml",
        "1/deploy/kubernetes.yaml",
        "1/deploy/kserve.yaml",
    ],
)
def test_the_reference_repository_is_current(repository, file):
    checked_in = Path(__file__).parents[2] / "model_repository/embed" / file
    exported = repository / "embed" / file
    assert checked_in.read_bytes() == exported.read_bytes(), "run `make reference`"
