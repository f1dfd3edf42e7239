"""A slowly following copy of the network, and the queue of its vectors that serve as negatives."""

import copy

import torch
from torch import Tensor, nn

from isotrope.encoder.network import Network

STEADIER_MOMENTUM = 0.999


class MomentumEncoder(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).eval().requires_grad_(False)

    @torch.no_grad()
    def follow(self, network: Network, momentum: float) -> None:
        """key = m·key + (1 − m)·query"""
        keys: list[Tensor] = list(self.network.parameters())
        torch._foreach_lerp_(keys, list(network.parameters()), 1 - momentum)


class Queue(nn.Module):
    """The newest vectors, each with the key by which its false negatives are known."""

    vectors: Tensor
    keys: Tensor
    count: Tensor

    def __init__(self, size: int, dimension: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(size, dimension))
        self.register_buffer("keys", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("count", torch.tensor(0))

    def held(self) -> tuple[Tensor, Tensor]:
        count = int(self.count)
        return self.vectors[:count], self.keys[:count]

    def push(self, vectors: Tensor, keys: Tensor) -> None:
        size = len(self.keys)
        self.vectors = torch.cat([vectors, self.vectors])[:size]
        self.keys = torch.cat([keys, self.keys])[:size]
        self.count = (self.count + len(keys)).clamp(max=size)
