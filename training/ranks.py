"""The processes that train together under `torchrun`. A lone process is a world of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    own: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.own == 0

    @property
    def share(self) -> slice:
        """This rank's part of any list."""
        return slice(self.own, None, self.count)

    def gather(self, own_rows: Tensor, total: int) -> Tensor:
        """Every rank's `share` of `total` rows, in their first order. No gradient passes."""
        if self.count == 1:
            return own_rows.detach()
        padded = own_rows.new_zeros(-(-total // self.count), own_rows.shape[1])
        padded[: len(own_rows)] = own_rows.detach()
        parts = [torch.empty_like(padded) for _ in range(self.count)]
        distributed.all_gather(parts, padded)
        return torch.stack(parts, dim=1).flatten(0, 1)[:total]

    def agree(self, value: T) -> T:
        """The leader's value."""
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """Uses the caller's process group, or starts the one that `torchrun` describes."""
    starts = (
        "WORLD_SIZE" in os.environ and "RANK" in os.environ and not distributed.is_initialized()
    )
    if starts:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        )
    try:
        joined = distributed.is_initialized()
        yield Ranks(distributed.get_rank(), distributed.get_world_size()) if joined else Ranks()
    finally:
        if starts:
            distributed.destroy_process_group()
