import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrope.contract.engine import CPU_ENGINES, EngineSettings
from isotrope.encoder.packing import Packer
from isotrope.encoder.tokens import Tokens
from isotrope.serving import cpu_engine, openvino_engine
from isotrope.serving.embedder import open_proven
from isotrope.serving.onnx_engine import OnnxEngine
from isotrope.workflows.export import export


@pytest.fixture(autouse=True)
def _use_fp32(monkeypatch):
    monkeypatch.setattr(openvino_engine, "has_bf16", lambda: False)


@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("count", [0, 1, 3, 9, 400])
def test_passes_side_by_side_give_each_text_its_own_vector(
    tiny_repository, tiny_model, reference, count, engine
):
    embedder = open_proven(tiny_repository / "embed/1", "cpu", 3, EngineSettings(engine, 200))
    texts = [f"text {n} " * (n % 12) for n in range(count)]
    expected = reference(tiny_model, texts).reshape(-1, 32)
    np.testing.assert_allclose(embedder.embed(texts), expected, atol=1e-5)


def test_the_graph_sees_few_numbers_of_texts(tiny_repository, tiny_model, reference, monkeypatch):
    def infer(request, inputs, **options):
        counts.add(len(inputs[2]))
        return real(request, inputs, **options)

    counts, real = set(), openvino_engine.openvino.InferRequest.infer
    embedder = open_proven(tiny_repository / "embed/1", "cpu", 1, EngineSettings("openvino"))
    monkeypatch.setattr(openvino_engine.openvino.InferRequest, "infer", infer)
    for count in range(1, 33):
        texts = [str(n) for n in range(count)]
        np.testing.assert_allclose(embedder.embed(texts), reference(tiny_model, texts), atol=1e-5)
    assert counts == {16, 32}


def test_keys_are_turned_within_the_product(tiny_repository):
    model = openvino_engine.openvino.Core().read_model(tiny_repository / "embed/1/model.onnx")
    openvino_engine._leave_keys_in_rows(model)
    products = [node for node in model.get_ops() if node.get_type_name() == "MatMul"]
    assert sum(node.get_transpose_b() for node in products) == 2


@given(st.lists(st.integers(1, 128), min_size=1, max_size=60))
def test_short_texts_come_in_four_widths(lengths):
    tokens = Tokens.from_lists([[1] * length for length in lengths])
    packs = list(Packer(256, 1024, few_shapes=True)(tokens))
    assert {pack.token_ids.shape[1] for pack in packs} <= {32, 64, 96, 128}
    assert sorted(place for pack in packs for place in pack.order) == list(range(len(lengths)))


@pytest.mark.parametrize(
    "stated",
    [{"isotrope.engine": '"x"'}, {"isotrope.token_budget": "0"}, {"isotrope.engine": "bare"}],
)
def test_a_wrong_setting_is_refused(stated):
    with pytest.raises(ValueError, match=r"engine|token_budget"):
        EngineSettings.of(stated)


@pytest.mark.parametrize(
    ("precision", "cpu_flags", "expected_shapes"),
    [
        ("fp32", "avx2", [(1, 5)]),
        ("int8", "avx2 avx_vnni", []),
        ("int8", "avx2 avx512f avx512bw", []),
        ("int8", "avx2", [(1, 5), (1, 96), (1, 96)]),
    ],
)
def test_auto_uses_onnx_runtime_where_it_is_faster(
    tiny_model, graph_folder, tmp_path, monkeypatch, precision, cpu_flags, expected_shapes
):
    def run(self, inputs):
        shapes.append(inputs[0].shape)
        return real_run(self, inputs)

    shapes = []
    real_run = OnnxEngine.run
    (tmp_path / "cpuinfo").write_text(f"flags: {cpu_flags}")
    monkeypatch.setattr(cpu_engine, "_CPU_INFO_FILE", tmp_path / "cpuinfo")
    exported = export(
        tiny_model, out=tmp_path / "repository", precision=precision, calibration=graph_folder
    )
    embedder = open_proven(exported.folder, "cpu", 1, EngineSettings(token_budget=96))
    monkeypatch.setattr(OnnxEngine, "run", run)
    single = embedder.embed(["pay"])
    assert single[0] @ embedder.embed(["pay", "a " * 99, "b " * 85])[0] > 0.9999
    assert shapes == expected_shapes
