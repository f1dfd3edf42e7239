"""The exported graphs on their own, at shapes that they were not traced with."""

import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from isotrope.client import Client
from isotrope.contract.probes import Probes
from isotrope.encoder.model import Encoder
from isotrope.encoder.packing import ragged_inputs
from isotrope.encoder.ragged import RaggedNetwork
from isotrope.encoder.tokens import Tokens
from isotrope.export import onnx_graph
from isotrope.export.artifact import Artifact
from isotrope.export.options import ExportOptions
from isotrope.export.probes import space_of
from isotrope.serving.embedder import load_tokenizer, open_proven
from isotrope.serving.torch_engine import TorchEngine
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("distilbert", {"pooling": "max+weightedmean", "dense": (24, 16)}),
        ("roberta", {}),
        ("xlm-roberta", {"pooling": "cls"}),
        ("mpnet", {"include_prompt": False, "prompts": {"q": "ask: "}, "default_prompt": "q"}),
        ("modernbert", {}),
        ("qwen3", {"pooling": "lasttoken"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_architecture_on_every_backend(
    make_model, reference, awkward_texts, tmp_path, backend, kind, settings
):
    model = make_model(kind, **settings)
    encoder = Encoder.load(model, torch.device("cpu"))
    artifact = Artifact(encoder, ExportOptions(backend=backend), tmp_path / "graph")
    artifact.write(encoder.network)
    embed = artifact.open("fp32")
    for texts in (awkward_texts, [""]):
        np.testing.assert_allclose(embed(texts), reference(model, texts), atol=1e-5)


def test_the_python_backends_graph_is_plain_onnx(tiny_model, tiny_repository, reference):
    encoder, texts = Encoder.load(tiny_model), ["pay", "", "order gateway"]
    session = onnxruntime.InferenceSession(tiny_repository / "embed/1/model.onnx")
    (pack,) = encoder.packer(512)(encoder.tokenizer(texts))
    inputs = dict(zip(["token_ids", "segments", "starts", "skips"], pack.inputs, strict=True))
    (vectors,) = session.run(["vectors"], inputs)
    np.testing.assert_allclose(vectors, reference(tiny_model, texts)[pack.order], atol=1e-5)


def test_behind_ragged_inputs_the_linear_layers_see_no_padding(tiny_model):
    network = Encoder.load(tiny_model, torch.device("cpu")).network
    rows = set()
    for layer in network.transformer.encoder.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, given: rows.add(given[0].shape[:-1].numel()))
    token_ids, lengths, skips = ragged_inputs(Tokens.from_lists([[5] * 90, [5] * 2, [5] * 3]))
    ragged = RaggedNetwork(network, flat=True)
    with ragged.ready():
        ragged(*map(torch.from_numpy, (token_ids.ravel(), lengths, skips)))
    assert rows == {95}


@pytest.mark.parametrize("model", ["python", "onnxruntime_v1_encoder"])
def test_onnx_graphs_suit_triton_24_10(backends_repository, model):
    graph = onnx.load(backends_repository / model / "1/model.onnx")
    assert graph.ir_version <= 10
    assert [(opset.domain, opset.version <= 21) for opset in graph.opset_import] == [("", True)]


def test_torchscript_names_no_device(backends_repository):
    with zipfile.ZipFile(backends_repository / "pytorch_v1_encoder/1/model.pt") as archive:
        code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    assert b"prim.device(token_ids)" in code
    assert b"torch.device(" not in code


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_torchscript_exported_on_a_cpu_runs_on_a_gpu(make_model, tmp_path, precision):
    tiny_model = make_model("mpnet")
    own = export(tiny_model, out=tmp_path, target="t4", precision=precision).folder
    probes = Probes.read(own)
    assert probes.lowest_cosine(open_proven(own, "cuda:0", 1).embed(probes.texts)) >= 0.999
    export(tiny_model, out=tmp_path, target="t4", precision=precision, backend="pytorch")
    tokens = load_tokenizer(own)(probes.texts)
    token_ids, lengths, skips = ragged_inputs(tokens)
    engine = TorchEngine(tmp_path / "embed_v2_encoder/2/model.pt", "cuda:0")
    assert probes.lowest_cosine(engine.run([token_ids.ravel(), lengths, skips])) >= 0.999


def test_a_repository_holds_no_path_of_this_machine(backends_repository, tiny_model):
    for file in filter(lambda path: path.is_file(), backends_repository.rglob("*")):
        for path in (sys.prefix, tiny_model, backends_repository):
            assert str(path).encode() not in file.read_bytes(), file


def test_large_weights_go_beside_the_graph_where_triton_expects_them(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(onnx_graph, "LARGEST_SINGLE_FILE", 0)
    export(tiny_model, out=tmp_path, name="a")
    export(tiny_model, out=tmp_path, name="b", backend="onnxruntime")
    assert (tmp_path / "a/1/model.onnx.data").is_file()
    assert (tmp_path / "b_v1_encoder/1/model.onnx/model.onnx.data").is_file()
    with serve(tmp_path) as server, Client(server.url, "a") as a, Client(server.url, "b") as b:
        assert a.embed(["pay"])[0] @ b.embed(["pay"])[0] >= 0.999


def test_the_space_follows_all_that_changes_a_vector(make_model):
    changes = [
        {},
        {"seed": 1},
        {"pooling": "cls"},
        {"dense": [32]},
        {"include_prompt": False},
        {"max_length": 50},
        {"prompts": {"query": "q: "}},
        {"tokenizer_lower_case": False},
    ]
    spaces = [space_of(Encoder.load(make_model(**c), torch.device("cpu"))) for c in changes]
    assert len(set(spaces)) == len(changes)
    assert space_of(Encoder.load(make_model(), torch.device("cpu"))) == spaces[0]
