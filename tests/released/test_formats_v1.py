"""Every stored format of commit d038fbd opens completely, and current writers keep its keys."""

import json
import logging
from dataclasses import fields
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from isotrope.client import Client
from isotrope.client.harness.hardware import Hardware
from isotrope.client.harness.measurement import Measurement
from isotrope.contract.manifest import Manifest
from isotrope.contract.probes import Probes
from isotrope.contract.traits import Traits
from isotrope.encoder.model import Encoder
from isotrope.export.retuning import ActiveVersion, Tuning
from isotrope.serving.embedder import open_proven
from isotrope.training.prototypes import NamedPrototypes
from isotrope.training.record import recorded_holdout, recorded_matryoshka
from isotrope.workflows.activate import activate
from isotrope.workflows.distill import distill
from isotrope.workflows.embed import embed
from isotrope.workflows.evaluate import evaluate
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve
from isotrope.workflows.train import train
from isotrope.workflows.tune import Trial, Tuned
from isotrope.workflows.verify import verify

pytestmark = pytest.mark.usefixtures("released")


def read_json(path):
    return json.loads(Path(path).read_bytes())


def collect_key_paths(value, prefix=()):
    """Return the path of every key in nested dictionaries."""
    if not isinstance(value, dict):
        return {prefix}
    nested = (collect_key_paths(child, (*prefix, key)) for key, child in value.items())
    return {prefix}.union(*nested)


def assert_keys_kept(released_path, current_path):
    released_keys = collect_key_paths(read_json(released_path))
    assert released_keys - collect_key_paths(read_json(current_path)) == set()


@pytest.mark.parametrize("model", ["base", "trained", "student"])
def test_model_directory_gives_released_vectors(released, model):
    actual = Encoder.load(model).embed(released["texts"])
    np.testing.assert_allclose(actual, released["vectors"][model], atol=1e-5)


def test_run_metadata_and_prototypes_load(released):
    assert recorded_holdout("trained") == recorded_holdout("student") == 0.1
    assert recorded_matryoshka("trained") == [8]
    vectors = np.array(released["vectors"]["trained"], dtype=np.float32)
    assert NamedPrototypes.load("trained").name(vectors) == released["prototype_names"]


@pytest.mark.parametrize(
    ("model", "name", "options", "space"),
    [
        ("base", "fused", {}, "3198ff289818bfb1"),
        ("roberta", "fused-cls", {}, "89f049d7cf19feda"),
        ("trained", "traced", {}, "7d8f41fb891efb30"),
        ("trained", "windows", {"max_windows": 2}, "a6746681e3cecaff"),
    ],
)
def test_space_fingerprint_is_unchanged(model, name, options, space):
    exported = export(model, out="gpu", name=name, target="l4", precision="fp32", **options)
    assert exported.manifest.space == space


def test_checkpoint_resumes_to_released_loss(released, caplog):
    with caplog.at_level(logging.INFO, "isotrope"):
        run = train("graph", base="base", out="resumed", **released["checkpoint_settings"])
    assert "Resuming after step 2" in caplog.text
    assert run.final_loss == pytest.approx(released["final_loss"], rel=1e-3)


def test_train_distill_and_evaluate_write_released_keys(released):
    train("graph", base="dense", out="current", **released["checkpoint_settings"])
    for name in ("isotrope.json", "prototypes.json", "isotrope_heads/config.json"):
        assert_keys_kept(f"trained/{name}", f"current/{name}")
    assert read_json("current/modules.json") == read_json("trained/modules.json")
    distill("graph", teacher="base", out="current-student", layers=1, max_steps=2)
    assert_keys_kept("student/isotrope.json", "current-student/isotrope.json")
    evaluate("trained", "graph", against="base", json="current.json")
    assert_keys_kept("evaluate.json", "current.json")


def test_bench_and_tune_reports_keep_released_keys():
    bench_report = read_json("bench.json")
    tune_report = read_json("tune.json")
    for record_type, record in [
        (Hardware, bench_report["hardware"]),
        (Measurement, bench_report["measurements"][0]),
        (Tuned, tune_report),
        (Trial, tune_report["trials"][0]),
        (Tuning, tune_report["tuning"]),
    ]:
        assert set(record) <= {field.name for field in fields(record_type)}


@pytest.mark.parametrize(
    "model",
    ["cpu/embed", "cpu/heads", "gpu/traced", "gpu/fused", "gpu/fused-cls", "gpu/fused-fp8"],
)
def test_current_engines_load_released_graphs(model):
    version_directory = Path(model, "1")
    probes = Probes.read(version_directory)
    vectors = open_proven(version_directory, "cpu", 1).embed(probes.texts)
    assert probes.lowest_cosine(vectors) >= 0.999


def test_released_repository_serves_every_backend():
    with serve("cpu") as server:
        for name, version in {"embed": 2, "heads": 1, "onnx": 1, "torchscript": 1}.items():
            verified = verify("cpu", url=server.url, model=name)
            assert verified.version == version
            assert verified.space == Manifest.read(Path("cpu", name, "1")).space
        with Client(server.url, "heads") as client:
            assert client.describe().traits == Traits(matryoshka=(8,), holdout=0.1)


def test_released_version_can_be_tuned_and_rolled_back(tmp_path_factory, move_to_cpu):
    active = ActiveVersion(Path("cpu/embed"), tmp_path_factory.mktemp("scratch"))
    assert active.tuning == Tuning(2, 100, "onnxruntime", 512)
    assert active.install(Tuning(3, 0, "openvino", None)) == 3
    dockerfile = Path("cpu/embed/3/deploy/Dockerfile").read_text()
    assert "tritonserver:24.10" in dockerfile
    assert "-t team/embed:" in dockerfile
    assert Path("cpu/embed/3/deploy/gateway").is_dir()
    activate("cpu", version=1)
    assert ActiveVersion(Path("cpu/embed"), tmp_path_factory.mktemp("scratch")).version == 1

    fused = ActiveVersion(Path("gpu/fused"), tmp_path_factory.mktemp("scratch"))
    fused.write_trial(Path("trial/fused"), Tuning(2, 0, "openvino", 256))
    move_to_cpu(Path("trial"))
    with serve("trial") as server:
        assert verify("trial", url=server.url, model="fused").version == 1


def test_vector_files_and_resume_store_need_no_new_embedding():
    expected = np.load("vectors.npy")
    metadata = pq.read_schema("vectors.parquet").metadata
    with serve("cpu") as server, Client(server.url) as client:
        for name in ("vectors.npy", "vectors.parquet"):
            written = embed("graph", url=server.url, out=name, model="heads", prompt="document")
            assert (written.rows, written.embedded) == (120, 0)
        assert embed("graph", url=server.url, out="resumed.npy").embedded == 0
        rows = [line.split(",") for line in Path("graph/entities.csv").read_text().splitlines()]
        served = client.embed([f"{name}: {description}" for _, name, description, _ in rows[1:]])
    np.testing.assert_allclose(np.load("resumed.npy"), served, atol=1e-5)
    assert not Path("resumed.npy.unfinished").exists()
    np.testing.assert_array_equal(np.load("vectors.npy"), expected)
    table = pq.read_table("vectors.parquet")
    assert table["id"].to_pylist() == [str(index) for index in range(120)]
    np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=1e-5)
    assert metadata.items() <= table.schema.metadata.items()
    assert evaluate("vectors.parquet")["vectors.parquet"].geometry.uniformity < 0
