import shutil

import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from isotrope.serving.load_checks import LoadError, check_onnx
from isotrope.serving.onnx_engine import OnnxEngine
from isotrope.serving.wheel import ServerError
from isotrope.workflows.serve import serve

ACCELERATOR = (
    "optimization { execution_accelerators { gpu_execution_accelerator { %s } } } output {"
)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dims: 32", "dims: -1", r"'vectors' has the shape \[-1, 32\], not \[-1, -1\]"),
        ("allow_ragged_batch: true", "", r"'token_ids' has the shape \[-1\], not \[-1, -1\]"),
        ("allow_ragged_batch", "optional", "cannot be batched"),
        ("TYPE_INT32", "TYPE_INT64", "not TYPE_INT64"),
        ('name: "skips"', 'name: "other"', "no input 'other'"),
        ("output {", 'input { name: "more" } output {', "expects 4 inputs"),
        ("output {", ACCELERATOR % 'name: "fast"', "unknown accelerator"),
        ("output {", ACCELERATOR % 'name: "tensorrt" parameters { key: "k" }', "parameter 'k'"),
    ],
)
def test_onnx_configs_that_the_native_backend_refuses(backends_repository, old, new, message):
    step = backends_repository / "onnxruntime_v1_encoder"
    config = text_format.Parse((step / "config.pbtxt").read_text().replace(old, new), ModelConfig())
    fields = json_format.MessageToDict(config, preserving_proto_field_name=True)
    session = OnnxEngine(step / "1/model.onnx", 1).session
    with pytest.raises(LoadError, match=message):
        check_onnx(fields, session.get_inputs(), session.get_outputs())


@pytest.mark.parametrize("native", ["onnxruntime", "pytorch"])
def test_triton_applies_the_checks_at_load(backends_repository, tmp_path, native):
    step = shutil.copytree(backends_repository / f"{native}_v1_encoder", tmp_path / "graph")
    config = text_format.Parse((step / "config.pbtxt").read_text(), ModelConfig())
    config.name = "graph"
    config.input.pop()
    (step / "config.pbtxt").write_text(text_format.MessageToString(config))
    with pytest.raises(ServerError, match="expects 2 inputs; the graph takes 3"), serve(tmp_path):
        pass
