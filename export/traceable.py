"""A network as a tracer needs it: in its precision, with example inputs and their free axes."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from isotrope.contract import tensors
from isotrope.encoder.devices import DTYPES
from isotrope.encoder.model import quiet_transformers
from isotrope.encoder.network import Network
from isotrope.encoder.packing import Packer, ragged_inputs
from isotrope.encoder.ragged import RaggedNetwork
from isotrope.encoder.tokens import Tokens

# Sizes that differ from each other and from 1, or a tracer ties or fixes them.
_EXAMPLE = Tokens.from_lists([[3] * length for length in (7, 5, 3, 2, 2)])


@dataclass(frozen=True)
class Traceable:
    module: nn.Module
    inputs: tuple[Tensor, ...]
    free_axes: dict[str, dict[int, str]]  # by the names of the inputs


def packed(network: Network) -> Traceable:
    """For our own backend, which packs the texts itself."""
    pack = next(Packer(8, 64, network.packs)(_EXAMPLE))
    grid, texts = {0: "rows", 1: "width"}, {0: "texts"}
    axes = {"token_ids": grid, "segments": grid, "starts": texts, "skips": texts}
    return Traceable(network, tuple(map(torch.from_numpy, pack.inputs)), axes)


def ragged(network: RaggedNetwork) -> Traceable:
    """For a native backend."""
    token_ids, lengths, skips = map(torch.from_numpy, ragged_inputs(_EXAMPLE))
    texts = {0: "texts"}
    axes = {tensors.TOKEN_IDS: {0: "slots"}, tensors.LENGTHS: texts, tensors.SKIPS: texts}
    return Traceable(network, (token_ids.flatten(), lengths, skips), axes)


def in_half(network: Network, precision: str) -> Network:
    """A copy with the transformer's weights halved. The heads and rotary tables stay in fp32."""
    halved = {
        id(weight): nn.Parameter(weight.detach().to(DTYPES[precision]))
        for weight in network.transformer.parameters()
    }
    return copy.deepcopy(network, halved)


@contextmanager
def quiet_tracer() -> Iterator[None]:
    """Tracers warn of their own internals. Whether a graph is right is measured afterwards."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), quiet_transformers():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
