"""Encoder, pooling and normalisation as one ONNX graph."""

import math
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import opset18

from isotrope.contract.manifest import ONNX_FILE
from isotrope.contract.tensors import VECTORS
from isotrope.export.options import ExportError
from isotrope.export.traceable import Traceable, quiet_tracer

# ONNX Runtime 1.19, in Triton 24.10, reads up to IR 10 and opset 21, but past opset 18 it lacks
# CUDA kernels and would run those operators on the CPU.
OPSET = 18
IR_VERSION = 10

LARGEST_SINGLE_FILE = 1536 * 2**20  # protobuf stops at 2 GiB


def _translate_gelu(inputs: Any, approximate: str = "none") -> Any:
    """Halve last, because ONNX Runtime fuses that order of operations and not the exporter's."""
    ops: Any = opset18

    def multiply(values: Any, factor: float) -> Any:
        return ops.Mul(values, ops.CastLike(factor, inputs))

    if approximate == "tanh":
        cubic = ops.Add(inputs, multiply(ops.Pow(inputs, ops.CastLike(3.0, inputs)), 0.044715))
        sigmoidal = ops.Tanh(multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        sigmoidal = ops.Erf(ops.Div(inputs, ops.CastLike(math.sqrt(2), inputs)))
    return multiply(ops.Mul(inputs, ops.Add(sigmoidal, ops.CastLike(1.0, inputs))), 0.5)


def write_onnx(traceable: Traceable, folder: Path, nested: bool) -> None:
    """Large weights get a file of their own. A native backend then wants both `nested`."""
    try:
        with quiet_tracer():
            program = torch.onnx.export(
                traceable.module.eval(),
                traceable.inputs,
                output_names=[VECTORS],
                dynamic_shapes=traceable.free_axes,
                opset_version=OPSET,
                dynamo=True,
                custom_translation_table={torch.ops.aten.gelu.default: _translate_gelu},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(f"this architecture cannot be traced to ONNX: {reason}") from error
    assert program is not None
    program.model.ir_version = IR_VERSION
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    weights = traceable.module.state_dict().values()
    large = sum(weight.nbytes for weight in weights) > LARGEST_SINGLE_FILE
    path = folder / ONNX_FILE / ONNX_FILE if large and nested else folder / ONNX_FILE
    path.parent.mkdir(exist_ok=True)
    program.save(path, external_data=large)
    onnx.checker.check_model(path)  # OpenVINO accepts some graphs that other runtimes refuse
