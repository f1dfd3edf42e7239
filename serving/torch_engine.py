"""An exported TorchScript module, on a GPU or a CPU."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from isotrope.encoder.packing import Pack

_Result = TypeVar("_Result")


def releasing_memory_on_oom(forward: Callable[[], _Result]) -> _Result:
    """Call `forward`. If the GPU runs out of memory, release the cache and raise MemoryError."""
    try:
        return forward()
    except RuntimeError as error:
        # TorchScript turns torch.OutOfMemoryError into a plain RuntimeError.
        if "out of memory" not in str(error):
            raise
    torch.cuda.empty_cache()  # only now has the traceback released the activations
    raise MemoryError("the GPU is out of memory")


class TorchEngine:
    def __init__(self, graph: Path, device: str) -> None:
        self._device = device
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript is deprecated, and is what Triton loads
            self.module = torch.jit.load(graph, map_location=device)

    def __call__(self, pack: Pack) -> NDArray[np.float32]:
        return releasing_memory_on_oom(partial(self.run, pack.inputs))

    def run(self, inputs: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
        # The optimising executor would compile again for every new shape.
        with torch.inference_mode(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            vectors = self.module(*(torch.tensor(array, device=self._device) for array in inputs))
        found: NDArray[np.float32] = vectors.cpu().numpy()
        return found
