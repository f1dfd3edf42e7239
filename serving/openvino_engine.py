"""The exported graph on a CPU, through OpenVINO."""

import sys
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrope.contract.engine import UnsupportedPrecisionError
from isotrope.contract.manifest import IN_BF16
from isotrope.encoder.packing import Forward, Pack

# Importing openvino reports to an analytics service, unless this package cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402

# Pooling has kernels for each number of texts in each shape, and they would fill a gigabyte.
_TEXTS_STEP = 16
# Most single texts come in this shape. A graph that is fixed to it answers a small model's a fifth
# sooner, for one more copy of the weights.
_FIXED_SHAPE = (1, 32)


def has_bf16() -> bool:
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoModel:
    def __init__(
        self, graph: Path, precision: str, threads: int, max_length: int, fixes_shape: bool
    ) -> None:
        """With `fixes_shape`, the shape of a single short text is compiled separately."""
        if precision in IN_BF16 and not has_bf16():
            raise UnsupportedPrecisionError("this CPU has no bf16")
        self._core = openvino.Core()
        self._model = self._core.read_model(graph)
        _leave_keys_in_rows(self._model)
        self._fixes_shape = fixes_shape and max_length >= _FIXED_SHAPE[1]
        self._options = {
            # fp16 and int8 are written into the graph. This is for what lies between.
            "INFERENCE_PRECISION_HINT": "bf16" if precision in IN_BF16 else "f32",
            "INFERENCE_NUM_THREADS": threads,
            # Instances are separate processes, and would all pin themselves to the same cores.
            "ENABLE_CPU_PINNING": False,
        }
        # OpenVINO fuses more of a fixed graph, and in int8 a vector would then depend on its batch.
        if self._fixes_shape and "int8" in precision:
            self._options["SNIPPETS_MODE"] = "DISABLE"

    def compile(self, streams: int) -> Forward:
        """Return a forward pass that `streams` threads may call concurrently."""
        requests = self._create_requests(self._model, streams)
        if streams > 1 or not self._fixes_shape:
            return partial(_infer, requests)
        fixed_model = self._model.clone()
        fixed_model.reshape(dict(enumerate(2 * [_FIXED_SHAPE] + 2 * [(_TEXTS_STEP,)])))
        fixed_requests = self._create_requests(fixed_model, streams)

        def forward(pack: Pack) -> NDArray[np.float32]:
            fits = pack.token_ids.shape == _FIXED_SHAPE and len(pack.order) <= _TEXTS_STEP
            return _infer(fixed_requests if fits else requests, pack)

        return forward

    def _create_requests(self, model: Any, streams: int) -> "SimpleQueue[Any]":
        compiled = self._core.compile_model(model, "CPU", self._options | {"NUM_STREAMS": streams})
        requests = SimpleQueue[Any]()
        for _ in range(streams):
            requests.put(compiled.create_infer_request())
        return requests


def _infer(free: "SimpleQueue[Any]", pack: Pack) -> NDArray[np.float32]:
    count = len(pack.order)
    spare = np.zeros(-count % _TEXTS_STEP, dtype=np.int64)  # the first text again
    starts, skips = (np.concatenate([column, spare]) for column in (pack.starts, pack.skips))
    request = free.get()
    try:
        inputs = pack.token_ids, pack.segments, starts, skips
        vectors: NDArray[np.float32] = request.infer(inputs, share_inputs=True)[0][:count]
    finally:
        free.put(request)
    # bf16 leaves the norm off by up to half a percent.
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def _leave_keys_in_rows(model: Any) -> None:
    """Attention's product can turn the keys as it reads them, which ONNX has no way to say.

    Moving the last axis beforehand takes OpenVINO five times as long as moving any other.
    """
    for product in model.get_ops():
        if product.get_type_name() != "MatMul" or product.get_transpose_b():
            continue
        turn = product.input_value(1).get_node()
        if turn.get_type_name() != "Transpose":
            continue
        order = turn.input_value(1).get_node()
        if order.get_type_name() == "Constant" and order.get_vector().tolist() == [0, 2, 3, 1]:
            in_rows = openvino.opset13.transpose(turn.input_value(0), np.array([0, 2, 1, 3]))
            product.input(1).replace_source_output(in_rows.output(0))
            product.set_transpose_b(True)
