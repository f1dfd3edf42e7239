"""The exported ONNX graph on a CPU: choosing a runtime, and dividing a batch among the threads."""

import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from isotrope.contract.engine import UnsupportedPrecisionError
from isotrope.contract.manifest import IN_BF16, graph_size
from isotrope.encoder.packing import Forward, Pack, Packer
from isotrope.encoder.tokens import Tokens

_CPU_INFO_FILE = Path("/proc/cpuinfo")
_MAX_STREAMS = 4  # each keeps its own kernels for every shape
_MAX_BUDGETS_PER_PASS = 8  # a pass holds one token budget for each of its threads
# With fewer tokens, a pass is spent on reading the weights. bf16 multiplies four times as fast.
_MIN_TOKENS_PER_STREAM = 192
_MIN_TOKENS_PER_STREAM_IN_BF16 = 320
_SLACK, _ROW = 1.03, 64  # for padding and whole rows, so that no sliver of a pass is left over
_MAX_SHORT_TOKENS = 96
# Up to these sizes of graph, short inputs get another copy of the weights.
_MAX_BYTES_FOR_SHORT_SESSION = 2**29
_MAX_BYTES_FOR_FIXED_SHAPE = 2**28


def has_fast_openvino_int8() -> bool:
    """Whether this CPU has AVX-512 or VNNI. With AVX2 alone, OpenVINO's int8 is as slow as fp32."""
    flags = _CPU_INFO_FILE.read_text()
    return "avx512" in flags or "vnni" in flags


def select_runtimes(engine: str, precision: str) -> tuple[str, str]:
    """Return the runtimes for batches and for short inputs. `engine` is one of CPU_ENGINES."""
    if engine != "auto":
        return engine, engine
    if precision == "int8" and not has_fast_openvino_int8():
        return "onnxruntime", "onnxruntime"
    # ONNX Runtime changes shape at no cost, so a short input needs no padding there. In int8 the
    # two runtimes round differently, and a vector would then depend on its batch.
    return "openvino", "onnxruntime" if precision == "fp32" else "openvino"


def _open_onnx_runtime(graph: Path, threads: int, streams: int) -> Forward:
    from isotrope.serving.onnx_engine import OnnxEngine

    return OnnxEngine(graph, threads // streams)


class CpuEngine:
    """A small batch is one pass on all the threads. A large one is cut into parallel passes.

    Threads that share a pass wait for each other at every layer, and spin as they wait.
    """

    texts_a_block = sys.maxsize

    def __init__(
        self,
        graph: Path,
        precision: str,
        threads: int,
        runtimes: tuple[str, str],
        packer: Packer,
        dimension: int,
    ) -> None:
        """`runtimes` are from `select_runtimes`."""
        batch_runtime, short_runtime = runtimes
        in_bf16 = precision in IN_BF16
        if in_bf16 and "onnxruntime" in runtimes:
            raise UnsupportedPrecisionError("ONNX Runtime has no bf16")
        self._threads = threads
        self._dimension = dimension
        self._streams = max(count for count in range(1, _MAX_STREAMS + 1) if threads % count == 0)
        self._min_stream_tokens = (
            _MIN_TOKENS_PER_STREAM_IN_BF16 if in_bf16 else _MIN_TOKENS_PER_STREAM
        )
        self._pool = ThreadPoolExecutor(self._streams)
        self._packer = replace(packer, few_shapes=batch_runtime == "openvino")
        graph_bytes = graph_size(graph.parent)
        open_runtime: Callable[[int], Forward] = partial(_open_onnx_runtime, graph, threads)
        if batch_runtime == "openvino":
            from isotrope.serving.openvino_engine import OpenVinoModel

            fixes_shape = short_runtime == "openvino" and graph_bytes <= _MAX_BYTES_FOR_FIXED_SHAPE
            model = OpenVinoModel(graph, precision, threads, packer.max_length, fixes_shape)
            open_runtime = model.compile
        self._shared_forward = open_runtime(1)
        self._stream_forward = (
            open_runtime(self._streams) if self._streams > 1 else self._shared_forward
        )
        self._short_forward = None
        if batch_runtime == "onnxruntime":
            self._short_forward = self._shared_forward
        elif short_runtime == "onnxruntime" and graph_bytes <= _MAX_BYTES_FOR_SHORT_SESSION:
            self._short_forward = _open_onnx_runtime(graph, threads, streams=1)

    def start(self, tokens: Tokens) -> Callable[[], NDArray[np.float32]]:
        """Run `tokens`. Returns a function that returns the vector of each window."""
        token_count = len(tokens.token_ids)
        streams = self._streams
        fits_one_row = self._packer.shares_rows or len(tokens.lengths) == 1
        is_short = 0 < token_count <= min(_MAX_SHORT_TOKENS, self._packer.max_length)
        if self._short_forward and is_short and fits_one_row:
            vectors = self._short_forward(Pack.from_single_row(tokens))
            return lambda: vectors
        if token_count < streams * self._min_stream_tokens or len(tokens.lengths) < streams:
            streams = 1
        budget = self._packer.token_budget * min(self._threads // streams, _MAX_BUDGETS_PER_PASS)
        if streams == 1:
            packer = replace(self._packer, token_budget=budget)
            vectors = packer.map(self._shared_forward, tokens, self._dimension)
        else:
            pass_count = streams * math.ceil(token_count / (streams * budget))
            budget = round(_SLACK * token_count / pass_count) + _ROW
            packer = replace(self._packer, token_budget=budget)
            vectors = packer.map(self._stream_forward, tokens, self._dimension, self._pool.map)
        return lambda: vectors
