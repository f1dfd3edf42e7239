"""Forward and backward passes as CUDA graphs. A small batch otherwise waits on kernel launches."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from isotrope.encoder.packing import FILLER, Pack

log = logging.getLogger(__name__)

_SIZES_AN_OCTAVE = 8


def padded(pack: Pack) -> list[NDArray[np.int64]]:
    """Its inputs in one of few shapes, with rows of filler and repeats of the first slot's text."""

    def grown(array: NDArray[np.int64], filler: int) -> NDArray[np.int64]:
        step = max(1, (1 << len(array).bit_length() - 1) // _SIZES_AN_OCTAVE)
        more = np.full((-len(array) % step, *array.shape[1:]), filler)
        return np.concatenate([array, more])

    return list(map(grown, pack.inputs, (0, FILLER, 0, 0)))


@dataclass(frozen=True)
class _Captured:
    inputs: list[Tensor]
    vectors: Tensor
    gradient: Tensor  # of the vectors
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph


class GraphedPasses:
    """All shapes share one pool of memory, so each forward must be followed by its backward."""

    def __init__(self, forward: Callable[..., Tensor], weights: Sequence[nn.Parameter]) -> None:
        self._forward = forward
        self._weights = list(weights)
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._captured: dict[tuple[int, ...], _Captured] = {}

    def can_capture(self, pack: Pack) -> bool:
        """Not if the architecture reads a value back from the GPU on its way."""
        inputs = [torch.from_numpy(array).cuda() for array in pack.inputs]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it calls itself a prototype
            torch.cuda.set_sync_debug_mode("error")
            try:
                torch.autograd.grad(self._forward(*inputs).sum(), self._weights)
            except RuntimeError as error:
                log.info("Training without CUDA graphs: %s", str(error).partition("\n")[0])
                return False
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return True

    def __call__(self, pack: Pack) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The pack's vectors, and a function that adds their gradient's effect to the weights'."""
        arrays, count = padded(pack), len(pack.order)
        shape = (*arrays[0].shape, len(arrays[2]))
        if shape not in self._captured:
            self._captured[shape] = self._capture([torch.from_numpy(a).cuda() for a in arrays])
        own = self._captured[shape]
        for static, array in zip(own.inputs, arrays, strict=True):
            static.copy_(torch.from_numpy(array), non_blocking=True)
        own.forward.replay()

        def backward(gradient: Tensor) -> None:
            own.gradient[:count], own.gradient[count:] = gradient, 0
            own.backward.replay()

        return own.vectors[:count].clone(), backward

    def _capture(self, inputs: list[Tensor]) -> _Captured:
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        sums = [weight.grad for weight in self._weights if weight.grad is not None]
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # Libraries choose their kernels in a first run, which must not use up random numbers.
        with torch.random.fork_rng([torch.cuda.current_device()]), torch.cuda.stream(self._stream):
            gradient = torch.zeros_like(warm := self._forward(*inputs))
            torch.autograd.grad(warm, self._weights, gradient)
            del warm
            with torch.cuda.graph(forward, self._pool, self._stream):
                vectors = self._forward(*inputs)
            with torch.cuda.graph(backward, self._pool, self._stream):
                torch._foreach_add_(sums, torch.autograd.grad(vectors, self._weights, gradient))
        torch.cuda.synchronize()
        return _Captured(inputs, vectors.detach(), gradient, forward, backward)
