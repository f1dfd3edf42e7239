"""Reading and answering the requests of Triton's Python backend."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from isotrope.contract import tensors
from isotrope.contract.engine import EngineSettings
from isotrope.encoder.compiled_tokenizer import import_tokenizers_v1
from isotrope.encoder.tokens import TextTokenizer, Tokens
from isotrope.serving.cores import usual_threads


class Instance:
    """What Triton tells a model instance about itself."""

    def __init__(self, args: Mapping[str, str]) -> None:
        self.name = args["model_instance_name"]
        self.folder = Path(triton.get_model_dir())  # of the version
        self.config = json.loads(args["model_config"])
        self.count = sum(group["count"] for group in self.config["instance_group"])
        on_gpu = args["model_instance_kind"] == "GPU"
        self.device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
        stated = self.config.get("parameters", {})
        self.parameters = {key: value["string_value"] for key, value in stated.items()}
        self.settings = EngineSettings.of(self.parameters)
        self.threads = usual_threads(self.count)

    def limit_tokenizer_threads(self) -> None:
        os.environ["RAYON_NUM_THREADS"] = str(self.threads)
        os.environ["TOKENIZERS_PARALLELISM"] = str(self.threads > 1).lower()
        if tokenizers_v1 := import_tokenizers_v1():
            tokenizers_v1.set_max_threads(1)  # a batch takes milliseconds, and a pool adds CPU time


def array(request: Any, name: str) -> NDArray[Any]:
    found: NDArray[Any] = triton.get_input_tensor_by_name(request, name).as_numpy()
    return found


def read_texts(request: Any, tokenizer: TextTokenizer) -> tuple[list[str], list[str]]:
    """Its texts and the prefix of each. A request at fault raises ValueError."""
    texts = _strings(request, tensors.TEXT)
    if triton.get_input_tensor_by_name(request, tensors.PROMPT) is None:
        return texts, [tokenizer.prefix()] * len(texts)
    names = _strings(request, tensors.PROMPT)
    prefixes = {name: tokenizer.prefix(name) for name in dict.fromkeys(names)}
    return texts, list(map(prefixes.__getitem__, names))


def text_details(tokens: Tokens, space: str) -> dict[str, NDArray[Any]]:
    return {
        tensors.TOKENS: tokens.counts[:, None],
        tensors.TRUNCATED: tokens.truncated[:, None],
        tensors.SPACE: np.full((len(tokens.windows), 1), space.encode(), dtype=object),
    }


def answer(request: Any, outputs: Mapping[str, NDArray[Any]], rows: slice = slice(None)) -> Any:
    names = request.requested_output_names()
    return triton.InferenceResponse([triton.Tensor(name, outputs[name][rows]) for name in names])


def refusal(error: ValueError) -> Any:
    refused = triton.TritonError(str(error), triton.TritonError.INVALID_ARG)
    return triton.InferenceResponse(error=refused)


def create_failure(message: str) -> Any:
    """Return a response that fails its request with the internal error `message`."""
    return triton.InferenceResponse(error=triton.TritonError(message))


def _strings(request: Any, name: str) -> list[str]:
    rows = array(request, name).ravel().tolist()
    if (size := max(map(len, rows), default=0)) > tensors.MAX_TEXT_BYTES:
        index = list(map(len, rows)).index(size)
        raise ValueError(
            f"{name} {index} has {size:,} bytes; the limit is {tensors.MAX_TEXT_BYTES:,}"
        )
    try:
        return list(map(bytes.decode, rows))
    except UnicodeDecodeError as error:
        index = rows.index(error.object)
        raise ValueError(f"{name} {index} is not valid UTF-8 at byte {error.start}") from None
