"""The graph that a backend runs: writing it, and running it here as the server will."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from isotrope.contract.manifest import FUSED_FILE, ONNX_FILE, TORCHSCRIPT_FILE
from isotrope.encoder.model import Encoder
from isotrope.encoder.network import Network, attention_named
from isotrope.encoder.packing import FILLER, Pack, Packer, ragged_inputs
from isotrope.encoder.ragged import RaggedNetwork, runs_flat
from isotrope.encoder.tokens import Tokens, merge_windows
from isotrope.export import traceable
from isotrope.export.fusing import fuse_network, quantize_feed_forwards, supports_fused_forward
from isotrope.export.gate import Embed, Vectors
from isotrope.export.onnx_graph import write_onnx
from isotrope.export.options import ExportError, ExportOptions
from isotrope.export.torchscript import write_torchscript
from isotrope.serving.cores import usable_cores
from isotrope.serving.embedder import Engine, RowEngine, list_engines
from isotrope.serving.onnx_engine import OnnxEngine
from isotrope.serving.torch_engine import TorchEngine


class Artifact:
    def __init__(self, encoder: Encoder, options: ExportOptions, folder: Path) -> None:
        self._encoder = encoder
        self._native = options.backend != "python"
        self.runtime = options.runtime
        self.folder = folder
        self._written: Network | None = None
        network = encoder.network
        self.packs = runs_flat(network, encoder.max_length) if self._native else network.packs
        self.fused = options.hardware.gpu and not self._native and supports_fused_forward(encoder)
        self._in_fp8 = options.precision == "fp8"
        if self._in_fp8 and not self.fused:
            raise ExportError(
                f"--precision fp8 needs the padding-free engine, which cannot run {encoder.name}"
            )

    def write(self, network: Network) -> None:
        """Replace what the folder holds with the graph of `network`."""
        if network is self._written:  # OpenVINO's bf16 and fp32 are one graph
            return
        self._written = network
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        if self.fused:
            fused = fuse_network(network)
            (quantize_feed_forwards(fused) if self._in_fp8 else fused).save(
                self.folder / FUSED_FILE
            )
            return
        # Runtimes fuse the textbook form better than what the exporter makes of PyTorch's kernel.
        textbook = attention_named(network.transformer, "eager")
        ragged = RaggedNetwork(network, flat=self.packs)
        with (
            nullcontext() if self.runtime == "torch" else textbook,
            ragged.ready() if self._native else nullcontext(),
        ):
            source = traceable.ragged(ragged) if self._native else traceable.packed(network)
            if self.runtime == "torch":
                write_torchscript(source, self.folder)
            else:
                write_onnx(source, self.folder, nested=self._native)

    def open(self, precision: str) -> Embed:
        encoder = self._encoder
        engine: Engine
        if self._native:
            packer = Packer(encoder.max_length, token_budget=2048, shares_rows=False)
            engine = RowEngine(self._open_native(), packer, encoder.dimension)
        else:
            engines = list_engines(
                *(self.folder, precision, "cpu", usable_cores()),
                max_length=encoder.max_length,
                packs=self.packs,
                dimension=encoder.dimension,
            )
            engine = next(iter(engines.values()))()

        def embed(texts: Sequence[str]) -> Vectors:
            tokens = encoder.tokenizer(texts)
            return merge_windows(engine.start(tokens)(), tokens.windows)

        return embed

    def _open_native(self) -> Callable[[Pack], Vectors]:
        """Takes packs with one text a row, and gives the graph what the tokenizer step would."""
        engine = (
            TorchEngine(self.folder / TORCHSCRIPT_FILE, "cpu")
            if self.runtime == "torch"
            else OnnxEngine(self.folder / ONNX_FILE, usable_cores())
        )

        def forward(pack: Pack) -> Vectors:
            real = pack.segments != FILLER
            texts = [row[own].tolist() for row, own in zip(pack.token_ids, real, strict=True)]
            token_ids, lengths, skips = ragged_inputs(Tokens.from_lists(texts, pack.skips.tolist()))
            return engine.run([token_ids.ravel(), lengths, skips])

        return forward
