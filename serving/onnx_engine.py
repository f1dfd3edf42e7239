"""An exported ONNX graph on ONNX Runtime's CPU provider."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrope.contract.manifest import ONNX_FILE
from isotrope.encoder.packing import Pack

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


class OnnxEngine:
    def __init__(self, graph: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # cores are shared
        options.log_severity_level = 3  # errors
        # Triton's layout for a graph in several files is a folder in the file's place.
        file = graph / ONNX_FILE if graph.is_dir() else graph
        self.session = onnxruntime.InferenceSession(
            str(file),
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=["SkipLayerNormFusion"],  # on a CPU, slower than its two parts
        )
        self._names = [tensor.name for tensor in self.session.get_inputs()]

    def __call__(self, pack: Pack) -> NDArray[np.float32]:
        return self.run(pack.inputs)

    def run(self, inputs: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
        found: NDArray[np.float32]
        (found,) = self.session.run(None, dict(zip(self._names, inputs, strict=True)))
        return found
