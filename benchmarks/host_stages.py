"""Runs inside Triton for `host_path.py`: omits the forward pass, and times the other stages."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from isotrope.encoder.fused import FusedNetwork
from isotrope.encoder.tokens import TextTokenizer
from isotrope.serving import backend
from isotrope.serving.fused_engine import FusedEngine

cpu_seconds: Counter[str] = Counter()


def time_stage(owner: object, attribute: str, stage: str) -> None:
    """Add the CPU time of every call of `owner.attribute` to `stage`."""
    function: Callable[..., Any] = getattr(owner, attribute)

    @wraps(function)
    def timed(*arguments: Any) -> Any:
        started = time.process_time()
        result = function(*arguments)
        cpu_seconds[stage] += time.process_time() - started
        return result

    setattr(owner, attribute, timed)


def return_constant(vectors: torch.Tensor, *_: object) -> torch.Tensor:
    return vectors


class HostOnlyModel(backend.EmbeddingModel):
    def initialize(self, args: dict[str, str]) -> None:
        torch.set_num_threads(1)
        super().initialize(args)
        vectors = torch.nn.functional.normalize(torch.randn(512, self._embedder.manifest.dimension))
        FusedNetwork.embed = partial(return_constant, vectors)
        time_stage(backend, "read_texts", "Request parsing")
        time_stage(TextTokenizer, "__call__", "Tokenization")
        time_stage(FusedEngine, "start", "Packing")
        time_stage(backend.EmbeddingModel, "execute", "execute")
        self._report = Path(os.environ["HOST_STAGES_DIRECTORY"], f"{os.getpid()}.json").open("wb")  # noqa: SIM115

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        responses = super().execute(requests)
        os.pwrite(self._report.fileno(), json.dumps(cpu_seconds).ljust(512).encode(), 0)
        return responses
