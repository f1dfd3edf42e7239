"""The padding-free engine: one CUDA graph for each bucket, enqueued without waiting for the GPU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrope.encoder.flat import MAX_TEXTS_PER_PASS, Bucket, FlatPack, FlatPacker
from isotrope.encoder.fused import FusedNetwork
from isotrope.encoder.kernels import PortableKernels, list_kernels
from isotrope.encoder.tokens import Tokens
from isotrope.serving.torch_engine import releasing_memory_on_oom

# Tokens × feed-forward parameters. A larger pass takes far longer than its kernel launches, so a
# graph would only cost capture time and memory. BERT-base reaches this at 77,000 tokens.
_MAX_CAPTURED_WORK = 2**42


class FusedEngine:
    """It also runs on a CPU, without graphs, which is how export checks it."""

    texts_a_block = MAX_TEXTS_PER_PASS

    def __init__(
        self,
        network: FusedNetwork,
        max_length: int,
        token_budget: int,
        kernels_type: type[PortableKernels] = PortableKernels,
        cuda_graphs: bool = False,
    ) -> None:
        """A pass holds up to `token_budget` tokens, or one longer text of up to `max_length`."""
        self._network = network
        self._device = network.device
        self._on_gpu = self._device.type == "cuda"
        self._kernels = kernels_type(self._device)
        self._packer = FlatPacker(max_length, token_budget, network.padding_id)
        # Passes run in order on one stream, so all graphs share these two buffers.
        input_size = max(bucket.input_size for bucket in self._packer.buckets)
        self._graph_inputs = torch.zeros(input_size, dtype=torch.int32, device=self._device)
        self._graph_vectors = torch.zeros(
            MAX_TEXTS_PER_PASS, network.dimension, device=self._device
        )
        self.graphs = self._capture_graphs() if cuda_graphs else {}

    def start(self, tokens: Tokens) -> Callable[[], NDArray[np.float32]]:
        """Enqueue `tokens`. Returns a function that waits for the vector of each window."""
        shape = len(tokens.lengths), self._graph_vectors.shape[1]
        vectors = torch.empty(shape, pin_memory=self._on_gpu)
        first = 0
        for pack in self._packer(tokens):
            result = releasing_memory_on_oom(partial(self._run_pack, pack))
            end = first + pack.text_count
            vectors[first:end].copy_(result[: pack.text_count], non_blocking=True)
            first = end
        if not self._on_gpu:
            return vectors.numpy
        finished = torch.cuda.Event(blocking=True)  # waiting for it sleeps, and does not spin
        finished.record()

        def wait_for_vectors() -> NDArray[np.float32]:
            finished.synchronize()
            return vectors.numpy()

        return wait_for_vectors

    def _run_pack(self, pack: FlatPack) -> Tensor:
        inputs = torch.from_numpy(pack.inputs)
        if self._on_gpu:
            inputs = inputs.pin_memory()
        if (graph := self.graphs.get(pack.bucket)) is None:
            inputs = inputs.to(self._device, non_blocking=True)
            return self._network.embed(pack.bucket, inputs, self._kernels)
        self._graph_inputs[: len(inputs)].copy_(inputs, non_blocking=True)
        graph.replay()
        return self._graph_vectors

    def _run_on_graph_buffers(self, bucket: Bucket) -> None:
        vectors = self._network.embed(
            bucket, self._graph_inputs[: bucket.input_size], self._kernels
        )
        self._graph_vectors[: bucket.text_count].copy_(vectors)

    def _capture_graphs(self) -> dict[Bucket, torch.cuda.CUDAGraph]:
        """Largest first, so that the others reuse its memory in the shared pool."""
        max_token_count = _MAX_CAPTURED_WORK // self._network.feed_forward_parameter_count
        buckets = [item for item in self._packer.buckets if item.token_count <= max_token_count]
        graphs = {}
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream(self._device)
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(stream):
            for bucket in reversed(buckets):
                pack = self._packer.pack(bucket, Tokens.from_lists([[0]]), 0, 1)
                self._graph_inputs[: bucket.input_size].copy_(torch.from_numpy(pack.inputs))
                self._run_on_graph_buffers(bucket)  # libraries initialize outside the capture
                graphs[bucket] = torch.cuda.CUDAGraph()
                graphs[bucket].capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._run_on_graph_buffers(bucket)
                finally:
                    graphs[bucket].capture_end()  # or the next engine could not use the device
        stream.synchronize()
        torch.cuda.empty_cache()
        return graphs


def list_fused_engines(
    path: Path, max_length: int, device: str, token_budget: int
) -> dict[str, Callable[[], FusedEngine]]:
    """Load `path` onto `device`. Returns engine constructors by description, fastest first."""
    if device != "cpu":
        torch.cuda.set_device(device)
    network = FusedNetwork.load(path, device)
    constructors: dict[str, Callable[[], FusedEngine]] = {}
    for kernels_type in list_kernels(network.device, network.dtype):
        construct = partial(FusedEngine, network, max_length, token_budget, kernels_type)
        if kernels_type.capturable:
            constructors[f"{kernels_type.name} in CUDA graphs"] = partial(construct, True)
        constructors[kernels_type.name] = construct
    return constructors
