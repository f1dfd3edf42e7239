"""The CUDA branches without a GPU: on fake tensors, and with injected failures."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from isotrope.client import Client, ClientError
from isotrope.contract.engine import EngineSettings
from isotrope.contract.probes import Probes
from isotrope.encoder import kernels
from isotrope.encoder.flat import Bucket, FlatPacker
from isotrope.encoder.flat_batch import FlatBatch
from isotrope.encoder.kernels import AttentionRule, EfficientKernels, FlashKernels, PortableKernels
from isotrope.encoder.tokens import Tokens
from isotrope.export.fusing import fuse_network, quantize_feed_forwards
from isotrope.export.traceable import in_half
from isotrope.serving import fused_engine
from isotrope.serving.embedder import open_proven
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

BUCKET = Bucket(token_count=256, text_count=8, max_length=64)
SMALL_BUDGET = EngineSettings(token_budget=128)
ATTENTION_OPERATORS = {
    FlashKernels: "_flash_attention_forward",
    EfficientKernels: "_efficient_attention_forward",
}


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*arguments, **keywords or {})


def run_on_fake_tensors(network, kernels_type, device):
    """Return the operators of one pass. One that reads a value raises, as it would in a capture."""
    modules = torch.nn.ModuleList([network.head, network.own_heads])
    real_state = modules.state_dict()
    with FakeTensorMode(), OperatorLog() as log:

        def create_fake(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

        weights = tree_map_only(torch.Tensor, create_fake, network.weights)
        state = {name: create_fake(tensor) for name, tensor in real_state.items()}
        inputs = torch.empty(BUCKET.input_size, dtype=torch.int32, device=device)
        with torch.nn.utils.stateless._reparametrize_module(modules, state):
            vectors = replace(network, weights=weights).embed(BUCKET, inputs, kernels_type(device))
    assert (vectors.shape, vectors.dtype) == ((BUCKET.text_count, network.dimension), torch.float32)
    assert vectors.device == device
    return log.names


@pytest.fixture
def fake_device(monkeypatch):
    """A CPU build of PyTorch cannot index a fake CUDA tensor. A meta one has the same checks."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it rejects meta
    return torch.device("cuda:0" if torch.cuda.is_available() else "meta")


@pytest.mark.parametrize(
    ("kernels_type", "precision"),
    [
        (FlashKernels, "fp16"),
        (FlashKernels, "bf16"),
        (EfficientKernels, "fp16"),
        (EfficientKernels, "fp32"),
    ],
)
def test_cuda_kernels_accept_every_architecture(
    fused_encoder, fake_device, kernels_type, precision
):
    network = fuse_network(in_half(fused_encoder.network, precision))
    operators = run_on_fake_tensors(network, kernels_type, fake_device)
    if kernels_type is FlashKernels or fused_encoder.network.window is None:
        assert ATTENTION_OPERATORS[kernels_type] in operators


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_cuda_kernels_accept_fp8_and_every_head(encoder_with_every_head, fake_device, model_type):
    network = fuse_network(in_half(encoder_with_every_head(model_type).network, "fp16"))
    assert "_scaled_mm" in run_on_fake_tensors(
        quantize_feed_forwards(network), FlashKernels, fake_device
    )


def attend_as_flash_documents(query, key, value, **options):
    """Key j is visible to query i if i - window_size_left <= j <= i + window_size_right."""
    indices = torch.arange(len(query))
    segments = torch.searchsorted(options["cum_seq_q"], indices, right=True)
    distances = indices - indices[:, None]
    left = options["window_size_left"]
    right = 0 if options["is_causal"] else options["window_size_right"]
    visible = segments == segments[:, None]
    visible &= distances >= (-len(query) if left is None else -left)
    visible &= distances <= (len(query) if right is None else right)
    heads_first = (part.transpose(0, 1) for part in (query, key, value))
    context = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, visible, scale=options["scale"], enable_gqa=True
    )
    return (context.transpose(0, 1),)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 0, 5, 63])
def test_flash_arguments_describe_the_portable_mask(monkeypatch, causal, window):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", attend_as_flash_documents)
    tokens = Tokens.from_lists([[1] * length for length in (64, 3, 1, 40)])
    pack = FlatPacker(64, 256, None).pack(BUCKET, tokens, 0, 4)
    batch = FlatBatch(BUCKET, torch.from_numpy(pack.inputs))
    torch.manual_seed(0)
    arguments = torch.randn(256, 4, 8), *torch.randn(2, 256, 2, 8), batch
    rule = AttentionRule(causal, window, scale=0.2)
    actual, expected = (
        kernels_type(torch.device("cpu")).attend(*arguments, rule)[:108]
        for kernels_type in (FlashKernels, PortableKernels)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((9, 0), torch.float16, FlashKernels),
        ((9, 0), torch.float32, EfficientKernels),
        ((7, 5), torch.float16, EfficientKernels),
    ],
)
def test_kernels_follow_the_device_and_end_with_portable(monkeypatch, capability, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    available = kernels.list_kernels(torch.device("cuda:0"), dtype)
    assert (available[0], available[-1]) == (expected, PortableKernels)


@pytest.fixture(scope="module")
def gpu_version(make_model, tmp_path_factory):
    model = make_model("qwen3", pooling="lasttoken")
    repository = tmp_path_factory.mktemp("gpu")
    return export(model, out=repository, target="l4", precision="fp32", execution_count=1).folder


class CapturableKernels(PortableKernels):
    name = "capturable"
    capturable = True


class WrongKernels(PortableKernels):
    name = "wrong"

    def attend(self, query, *_):
        return query.flatten(1)


@pytest.fixture
def graph_type(monkeypatch):
    """Replace CUDA's streams and graphs, so that the capture code runs on a CPU."""
    for name in ("graph_pool_handle", "Stream", "synchronize", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    return torch.cuda.CUDAGraph


def test_a_failed_engine_is_logged_and_the_next_one_serves(
    gpu_version, graph_type, monkeypatch, caplog
):
    # Flash attention has no CPU kernel, so it really fails here.
    candidates = [FlashKernels, WrongKernels, CapturableKernels]
    monkeypatch.setattr(fused_engine, "list_kernels", lambda *_: candidates)
    graph_type.return_value.capture_end.side_effect = RuntimeError("capture invalidated")
    embedder = open_proven(gpu_version, "cpu", 1, SMALL_BUDGET)
    assert embedder.engine_name == "capturable"
    expected_starts = [
        "flash attention in CUDA graphs in fp32 failed",
        "flash attention in fp32 failed",
        "wrong in fp32 failed: a probe has cosine",
        "capturable in CUDA graphs in fp32 failed: capture invalidated",
    ]
    for message, start in zip(caplog.messages, expected_starts, strict=True):
        assert message.startswith(start)
    probes = Probes.read(gpu_version)
    assert probes.lowest_cosine(embedder.embed(probes.texts)) > 0.99999


def test_graphs_that_replay_nothing_fail_the_probes(gpu_version, graph_type, monkeypatch):
    monkeypatch.setattr(fused_engine, "list_kernels", lambda *_: [CapturableKernels])
    assert open_proven(gpu_version, "cpu", 1, SMALL_BUDGET).engine_name == "capturable"
    assert graph_type.return_value.replay.called


def test_load_fails_if_no_engine_passes_the_probes(gpu_version, monkeypatch):
    monkeypatch.setattr(fused_engine, "list_kernels", lambda *_: [WrongKernels])
    with pytest.raises(RuntimeError, match="wrong in fp32 failed: a probe has cosine"):
        open_proven(gpu_version, "cpu", 1)


def test_capture_is_bounded_for_a_large_32k_model(graph_type):
    network = mock.MagicMock(device=torch.device("cpu"), dimension=8, padding_id=None)
    network.feed_forward_parameter_count = 36 * 3 * 4096 * 12_288  # Qwen3-Embedding-8B
    network.embed.return_value = torch.zeros(8)
    engine = fused_engine.FusedEngine(network, 32_768, 16_384, cuda_graphs=True)
    assert max(bucket.token_count for bucket in engine.graphs) == 512
    assert graph_type.return_value.capture_end.call_count == len(engine.graphs) == 9


OUT_OF_MEMORY_ON_LONG_BATCHES = """
import torch
from isotrope.encoder.fused import FusedNetwork

def embed(self, bucket, inputs, kernels, real_embed=FusedNetwork.embed):
    if bucket.token_count > 2048:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    return real_embed(self, bucket, inputs, kernels)

FusedNetwork.embed = embed
"""


def test_out_of_memory_fails_one_batch_and_not_the_instance(gpu_version, move_to_cpu, tmp_path):
    repository = shutil.copytree(gpu_version.parents[1], tmp_path / "repository")
    move_to_cpu(repository)
    config = repository / "embed/config.pbtxt"
    budget = 'parameters { key: "isotrope.token_budget" value { string_value: "16384" } }'
    config.write_text(config.read_text().replace("batch_size: 32", "batch_size: 2") + budget)
    entry = repository / "embed/1/model.py"
    entry.write_text(entry.read_text() + OUT_OF_MEMORY_ON_LONG_BATCHES)
    with serve(repository) as server, Client(server.url) as client:
        expected = client.embed(["pay"])
        with pytest.raises(ClientError, match="batch of 60 texts failed: the GPU is out of memory"):
            client.embed([f"{index} " * 90 for index in range(60)])
        np.testing.assert_array_equal(client.embed(["pay"]), expected)
