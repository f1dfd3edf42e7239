"""A batch through the network and back, in chunks that fit memory (GradCache), across ranks.

The loss is taken over every rank's vectors, detached. Its gradient then goes back through each
chunk, which is run a second time if its activations were not kept.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from isotrope.encoder.devices import autocast
from isotrope.encoder.network import Network
from isotrope.encoder.packing import Pack, Packer
from isotrope.encoder.tokens import Tokens
from isotrope.training.cuda_graphs import GraphedPasses
from isotrope.training.memory import probe, tokens_that_fit
from isotrope.training.ranks import Ranks

_TOKENS_A_PASS = {"cpu": 8192, "cuda": 16_384}

Chunk = Sequence[tuple[int, Pack]]  # packs, each with the seed of its dropout


def seed_of(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0])


class _ChunkRunner(nn.Module):
    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network
        self.autocast = partial(autocast, network.transformer.device, dtype)

    def forward(self, chunk: Chunk) -> Tensor:
        vectors = []
        with self.autocast():
            for seed, pack in chunk:
                torch.manual_seed(seed)
                vectors.append(self.network.run(pack))
        return torch.cat(vectors)

    def on_tensors(self, *inputs: Tensor) -> Tensor:
        with self.autocast():
            vectors: Tensor = self.network(*inputs)
        return vectors


class Passes:
    def __init__(
        self,
        network: Network,
        dtype: torch.dtype,
        max_length: int,
        ranks: Ranks,
        *,
        fewest_chunks: int = 1,
        cuda_graphs: bool = False,
    ) -> None:
        """The network is in training mode. Weights that no vector depends on are frozen."""
        self._runner = _ChunkRunner(network, dtype)
        self._ranks = ranks
        self._fewest_chunks = fewest_chunks
        device = network.transformer.device
        weights = self._freeze_unused(probe(4, 1))
        self.chunk_tokens = tokens_that_fit(network, lambda p: self._runner([(0, p)]), max_length)
        self.pass_tokens = _TOKENS_A_PASS[device.type]
        self._graphs: GraphedPasses | None = None
        if cuda_graphs and device.type == "cuda" and ranks.count == 1 and network.packs:
            graphs = GraphedPasses(self._runner.on_tensors, weights)
            self._graphs = graphs if graphs.can_capture(probe(max_length, 2)) else None
        # One width keeps the graphs few.
        width = max_length if self._graphs else None
        self._packer = partial(Packer, max_length, shares_rows=network.packs, width=width)
        self._synced: Any = self._runner
        if ranks.count > 1:
            with warnings.catch_warnings():
                # torch 2.11 lacks the name that 2.13 asks for.
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                self._synced = DistributedDataParallel(self._runner, broadcast_buffers=False)

    def plan(self, own: Tokens, seed: int) -> list[Chunk]:
        """This rank's share of a batch, cut into chunks."""
        limit = self.chunk_tokens
        if self._fewest_chunks > 1:
            limit = min(limit, len(own.token_ids) // self._fewest_chunks)
        chunks: list[list[tuple[int, Pack]]] = []
        room = 0
        for number, pack in enumerate(self._packer(min(limit, self.pass_tokens))(own)):
            if pack.token_ids.size > room:
                chunks.append([])
                room = limit
            chunks[-1].append((seed_of(seed, self._ranks.own, number), pack))
            room -= pack.token_ids.size
        return list(chunks)

    def backward(
        self, chunks: list[Chunk], total: int, loss_of: Callable[[Tensor], Tensor]
    ) -> None:
        """Add the gradient of `loss_of(the vectors of all the batch's texts)` to the weights'."""
        first, *others = chunks
        with torch.no_grad():
            cached = [self._runner(chunk) for chunk in others]
        kept, backward = self._forward(first, alone=not others, last=not others)
        order = torch.tensor([place for chunk in chunks for _, p in chunk for place in p.order])
        order, inverse = (
            each.to(kept.device, non_blocking=True) for each in (order, order.argsort())
        )
        vectors = self._ranks.gather(torch.cat([kept, *cached])[inverse], total).requires_grad_()
        loss_of(vectors).backward()
        assert vectors.grad is not None
        # DDP takes the mean over ranks of what should be a sum.
        gradient = vectors.grad[self._ranks.share][order] * self._ranks.count
        own, *rest = gradient.split([len(part) for part in (kept, *cached)])
        backward(own)
        for chunk, part in zip(others, rest, strict=True):
            self._forward(chunk, alone=False, last=chunk is others[-1])[1](part)

    def _forward(
        self, chunk: Chunk, *, alone: bool, last: bool
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        if self._graphs is not None and alone and len(chunk) == 1:
            ((seed, pack),) = chunk
            torch.manual_seed(seed)
            return self._graphs(pack)
        with nullcontext() if last or self._ranks.count == 1 else self._synced.no_sync():
            vectors = self._synced(chunk)
        return vectors.detach(), vectors.backward

    def _freeze_unused(self, pack: Pack) -> list[nn.Parameter]:
        """Such as BERT's pooler, whose gradient DDP would wait for. Returns the others."""
        weights = [weight for weight in self._runner.parameters() if weight.requires_grad]
        found = torch.autograd.grad(self._runner([(0, pack)]).sum(), weights, allow_unused=True)
        for weight, gradient in zip(weights, found, strict=True):
            weight.requires_grad_(gradient is not None)
        return [weight for weight in weights if weight.requires_grad]
