import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from isotrope.client import Client
from isotrope.contract.manifest import Manifest
from isotrope.contract.probes import Probes
from isotrope.corpus import read
from isotrope.evaluation.likeness import neighbour_recall
from isotrope.export import gate, precision
from isotrope.export.gate import Fidelity, Gate
from isotrope.export.options import ExportError
from isotrope.workflows.demo import ONTOLOGY
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve
from isotrope.workflows.verify import verify

REDUCED = [
    ("python", "t4", "fp16"),
    ("python", "h100", "bf16"),
    ("python", "h100", "fp8"),
    ("onnxruntime", "l4", "fp16"),
    ("pytorch", "v100", "fp16"),
    ("python", "cpu", "int8"),
    ("onnxruntime", "cpu", "int8"),
]


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(spread=0.2)


@pytest.fixture(scope="module")
def reduced(model, graph_folder, move_to_cpu, tmp_path_factory):
    repository = tmp_path_factory.mktemp("reduced")
    for choice in REDUCED:
        options = dict(zip(("backend", "target", "precision"), choice, strict=True))
        data = graph_folder if choice[2].endswith("8") else None
        export(
            model,
            out=repository,
            name="-".join(choice),
            calibration=data,
            execution_count=1,
            **options,
        )
    move_to_cpu(repository)
    with serve(repository) as server:
        yield repository, server.url


@pytest.mark.parametrize("choice", REDUCED, ids="-".join)
def test_a_vector_is_faithful_and_the_same_in_any_company(reduced, model, reference, choice):
    (repository, url), name = reduced, "-".join(choice)
    texts = [f"text {n} " + "of some length " * (n % 7) for n in range(32)]
    with Client(url, name) as client:
        together = client.embed(texts)
        alone = np.concatenate([client.embed([text]) for text in texts])
    floor = 0.975 if choice[2].endswith("8") else 0.999
    cosines = (together * reference(model, texts)).sum(axis=1)
    assert floor <= cosines.min() < 1 - 1e-7  # so the precision really is reduced
    assert (together * alone).sum(axis=1).min() >= (0.9999 if "bf16" not in choice else 0.999)
    assert verify(repository, url=url, model=name).floor == floor


def test_in_int8_a_blank_text_gets_its_fp32_vector(reduced, model, reference):
    texts = ["a", "", " \t", "b"]
    with Client(reduced[1], "python-cpu-int8") as client:
        errors = np.abs(client.embed(texts) - reference(model, texts)).max(axis=1)
    assert (errors < 1e-6).tolist() == [False, True, True, False]


@pytest.fixture(scope="module")
def overflowing(make_model):
    path = make_model() / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    for layer in ("intermediate", "output"):
        weights[f"encoder.layer.0.{layer}.dense.weight"] *= 3000
    save_file(weights, path)
    return path.parent


def test_fp16_that_overflows_is_refused(overflowing, backend, tmp_path):
    with pytest.raises(ExportError, match="fp16 is refused: it overflows"):
        export(overflowing, out=tmp_path / "repository", backend=backend, precision="fp16")
    assert not list(tmp_path.iterdir())


def test_auto_passes_over_what_fails(overflowing, make_model, tmp_path):
    on_gpu = export(overflowing, out=tmp_path, name="a", target="t4")
    sensitive = export(make_model(spread=1.0, pooling="cls"), out=tmp_path, name="b")
    assert list(on_gpu.manifest.precisions) == list(sensitive.manifest.precisions) == ["fp32"]


def test_a_cpu_without_bf16_exports_what_one_with_it_would(
    tiny_model, tiny_repository, tmp_path, monkeypatch
):
    monkeypatch.setattr(precision, "_openvino_has_bf16", lambda: False)
    assert export(tiny_model, out=tmp_path).manifest == Manifest.read(tiny_repository / "embed/1")


def test_int8_that_falls_short_is_refused(make_model, graph_folder, tmp_path):
    model = make_model(spread=3.0, pooling="cls")
    with pytest.raises(ExportError, match=r"6 of 12 layers in float is refused: .* below 0\.9"):
        export(model, out=tmp_path / "repository", precision="int8", calibration=graph_folder)
    assert not list(tmp_path.iterdir())


def test_int8_of_a_real_model_is_judged_on_other_texts_and_on_the_task(
    tmp_path, monkeypatch, reference
):
    calibrated, measured = [], []
    calibrate, measure = precision.Calibration, Gate.measure

    def spy_calibration(encoder, texts):
        calibrated.extend(texts)
        return calibrate(encoder, texts)

    def spy_measure(self, embed, **options):
        measured.append((self._expected.texts[self._own], measure(self, embed, **options)))
        return measured[-1][1]

    monkeypatch.setattr(precision, "Calibration", spy_calibration)
    monkeypatch.setattr(Gate, "measure", spy_measure)
    name, graph = "sentence-transformers/all-MiniLM-L6-v2", read(ONTOLOGY)
    part = type(graph)("part", graph.entities[:400], [])
    export(name, out=tmp_path, precision="int8", eval=part)
    judged_on, fidelity = measured[-1]
    assert len(judged_on) > 200
    assert not set(judged_on) & set(calibrated)
    assert fidelity.task_score_kept >= 0.98
    unseen = [entity.text for entity in graph.entities[400::100]]
    with serve(tmp_path) as server, Client(server.url) as client:
        cosines = (client.embed(unseen) * reference(name, unseen)).sum(axis=1)
    assert cosines.min() >= 0.975
    assert cosines.mean() >= 0.99


@pytest.mark.parametrize(
    ("fidelity", "shortfall"),
    [
        (Fidelity(9, 0.975, 0.99, 0.8, 0.98), None),
        (Fidelity(9, 0.974, 0.999, None, None), "the lowest cosine"),
        (Fidelity(9, 0.98, 0.989, None, None), "the mean cosine"),
        (Fidelity(9, 0.99, 0.999, 0.79, None), "neighbour recall"),
        (Fidelity(9, 0.99, 0.999, 1, 0.979), "the share of the task score"),
    ],
)
def test_each_floor_of_int8_counts(fidelity, shortfall):
    found = fidelity.shortfall(gate.EIGHT_BITS)
    assert found is None if shortfall is None else found.startswith(shortfall)


def test_recall_catches_a_narrow_cone_that_cosine_passes():
    random = np.random.default_rng(0)

    def cone():
        vectors = (np.eye(1, 16) + 0.003 * random.normal(size=(200, 16))).astype(np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    exact, reshuffled = cone(), cone()
    assert neighbour_recall(exact, exact) == 1
    checks = Gate(lambda _: exact, Probes([], exact[:0]), list(map(str, range(200))))
    assert checks.measure(lambda _: reshuffled).shortfall(gate.FLOAT).startswith("neighbour recall")
