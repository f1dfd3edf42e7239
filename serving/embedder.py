"""One exported version of a model for the `python` backend, from strings to vectors."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from isotrope.contract.engine import TOKEN_BUDGETS, EngineSettings, UnsupportedPrecisionError
from isotrope.contract.manifest import (
    FUSED_FILE,
    ONNX_FILE,
    TOKENIZER_FILE,
    TORCHSCRIPT_FILE,
    Manifest,
)
from isotrope.contract.probes import Probes
from isotrope.encoder.packing import Forward, Packer
from isotrope.encoder.tokens import TextRules, TextTokenizer, Tokens, merge_windows
from isotrope.serving.cpu_engine import CpuEngine, select_runtimes

log = logging.getLogger(__name__)


class Engine(Protocol):
    texts_a_block: int  # the next block is tokenised while the engine works on one

    def start(self, tokens: Tokens) -> Callable[[], NDArray[np.float32]]:
        """Returns a function that waits for each window's vector."""


@dataclass
class RowEngine:
    """A traced graph, which takes texts in rows and answers before it returns."""

    forward: Forward
    packer: Packer
    dimension: int
    texts_a_block: int = sys.maxsize

    def start(self, tokens: Tokens) -> Callable[[], NDArray[np.float32]]:
        vectors = self.packer.map(self.forward, tokens, self.dimension)
        return lambda: vectors


def load_tokenizer(folder: Path) -> TextTokenizer:
    rules = TextRules(**Manifest.read(folder).text_rules)
    tokenizer_json = (folder / TOKENIZER_FILE).read_text(encoding="utf-8")
    return TextTokenizer(tokenizer_json, rules, compiled=True)


def list_engines(
    folder: Path,
    precision: str,
    device: str,
    threads: int,
    settings: EngineSettings = EngineSettings(),
    *,
    max_length: int,
    packs: bool,
    dimension: int,
) -> Mapping[str, Callable[[], Engine]]:
    """Return the constructors of the engines for this graph by description, fastest first.

    Imports are deferred, because an image holds only the library that its own graph needs.
    """
    budget = settings.token_budget or TOKEN_BUDGETS[device.partition(":")[0]]
    if (folder / FUSED_FILE).exists():
        from isotrope.serving.fused_engine import list_fused_engines

        return list_fused_engines(folder / FUSED_FILE, max_length, device, budget)
    packer = Packer(max_length, budget, packs)
    if (folder / TORCHSCRIPT_FILE).exists():
        from isotrope.serving.torch_engine import TorchEngine

        graph = folder / TORCHSCRIPT_FILE
        return {"TorchScript": lambda: RowEngine(TorchEngine(graph, device), packer, dimension)}
    if device != "cpu":
        raise RuntimeError(f"{folder} was exported for CPUs; export it with a GPU's --target")
    runtimes = select_runtimes(settings.engine, precision)
    arguments = folder / ONNX_FILE, precision, threads, runtimes, packer, dimension
    return {" and ".join(dict.fromkeys(runtimes)): partial(CpuEngine, *arguments)}


@dataclass(frozen=True)
class Blank:
    """The text with no tokens of its own, whose fp32 vector stands in for its int8 one.

    In BERT a separator's last state swings with the least rounding, and here it is half the vector.
    """

    tokens: Tokens
    vector: NDArray[np.float32]

    @classmethod
    def of(cls, probes: Probes, tokenizer: TextTokenizer) -> "Blank":
        return cls(tokenizer([""]), probes.vectors[probes.texts.index("")])

    def among(self, tokens: Tokens) -> NDArray[np.bool_]:
        """Which of these windows it is."""
        blank_ids = self.tokens.token_ids
        matches = (tokens.lengths == len(blank_ids)) & (tokens.skips == self.tokens.skips[0])
        indices = tokens.offsets[:-1][matches, None] + np.arange(len(blank_ids))
        matches[matches.nonzero()] = (tokens.token_ids[indices] == blank_ids).all(axis=1)
        return np.asarray(matches)


@dataclass(frozen=True)
class Embedder:
    manifest: Manifest
    tokenizer: TextTokenizer
    precision: str
    engine_name: str
    engine: Engine
    blank: Blank | None

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return self.embed_with_tokens(texts, [self.tokenizer.prefix()] * len(texts))[0]

    def embed_with_tokens(
        self, texts: Sequence[str], prefixes: Sequence[str]
    ) -> tuple[NDArray[np.float32], Tokens]:
        chunks = []
        pending = []
        size = self.engine.texts_a_block
        for first in range(0, max(1, len(texts)), size):
            chunks.append(
                self.tokenizer(texts[first : first + size], prefixes[first : first + size])
            )
            pending.append(self.engine.start(chunks[-1]))
        parts = [wait() for wait in pending]
        vectors = parts[0] if len(parts) == 1 else np.concatenate(parts)
        tokens = Tokens.concatenate(chunks)
        if self.blank:
            vectors[self.blank.among(tokens)] = self.blank.vector
        return merge_windows(vectors, tokens.windows), tokens


def open_proven(
    folder: Path,
    device: str,
    threads: int,
    settings: EngineSettings = EngineSettings(),
    warn: Callable[[str], object] = log.warning,
) -> Embedder:
    """Open the fastest precision and engine that reproduce the probes on `device`.

    `warn` is told of each engine that should have worked here and failed.
    """
    manifest = Manifest.read(folder)
    probes = Probes.read(folder)
    tokenizer = load_tokenizer(folder)
    failures = []
    for precision, threshold in manifest.precisions.items():
        blank = Blank.of(probes, tokenizer) if "int8" in precision else None
        engines = list_engines(
            folder,
            precision,
            device,
            threads,
            settings,
            max_length=tokenizer.rules.max_length,
            packs=manifest.packs,
            dimension=manifest.dimension,
        )
        for name, construct in engines.items():
            try:
                return _check_probes(
                    Embedder(manifest, tokenizer, precision, name, construct(), blank),
                    probes,
                    threshold,
                )
            except UnsupportedPrecisionError as error:
                failures.append(str(error))
            except Exception as error:  # a private operator or a driver can raise any type
                reason = str(error).strip().partition("\n")[0]
                failures.append(f"{name} in {precision} failed: {reason}")
                warn(failures[-1])
    raise RuntimeError(f"{folder} does not give its exported vectors: {'; '.join(failures)}")


def _check_probes(embedder: Embedder, probes: Probes, threshold: float) -> Embedder:
    cosine = probes.lowest_cosine(embedder.embed(probes.texts))
    if cosine < threshold:
        raise ValueError(f"a probe has cosine {cosine:.5f}, below {threshold}")
    return embedder
