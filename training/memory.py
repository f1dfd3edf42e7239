"""How many tokens' activations fit in the memory that is free."""

from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from isotrope.encoder.network import Network
from isotrope.encoder.packing import Pack, Packer
from isotrope.encoder.tokens import Tokens

_USABLE_SHARE = 0.5  # the rest is for the backward pass and for what allocators hold on to
_COPIES_OF_WEIGHTS = 5  # still to come: two of gradients, AdamW's two, and the best so far
# A container's limit is often far below what its host has free.
_MOST_ON_A_CPU = 4 * 2**30


def tokens_that_fit(network: Network, forward: Callable[[Pack], Tensor], length: int) -> int:
    """A power of two, so that small changes in free memory do not change a run."""
    one, two = (_saved_bytes(forward, probe(length, rows)) for rows in (1, 2))
    weights = sum(weight.nbytes for weight in network.parameters())
    device = network.transformer.device
    if device.type == "cuda":
        torch.cuda.empty_cache()
        usable = _USABLE_SHARE * (torch.cuda.mem_get_info(device)[0] - _COPIES_OF_WEIGHTS * weights)
    else:
        free = psutil.virtual_memory().available - _COPIES_OF_WEIGHTS * weights
        usable = min(_MOST_ON_A_CPU, _USABLE_SHARE * free)
    tokens = max(1, int(usable * length / max(1, two - one)))
    return max(length, 1 << tokens.bit_length() - 1)


def probe(length: int, rows: int) -> Pack:
    return next(Packer(length, length * rows)(Tokens.from_lists([[3] * length] * rows)))


def _saved_bytes(forward: Callable[[Pack], Tensor], pack: Pack) -> int:
    """What autograd keeps for the backward pass."""
    kept = {}

    def note(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        forward(pack)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
