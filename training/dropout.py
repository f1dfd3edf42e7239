"""Dropout for the CPU, where torch draws its masks one element at a time on one thread."""

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16  # an element is decided by 16 random bits of its own


def drop(values: Tensor, probability: float) -> Tensor:
    """As `functional.dropout` in training, with the probability rounded to 1 in 65,536."""
    dropped_levels = min(round(probability * _LEVELS), _LEVELS - 1)
    if not dropped_levels:
        return values
    # Seeded from torch's generator, so that restoring its state replays the mask.
    bits = np.random.SFC64(int(torch.randint(2**62, ())))
    count = values.numel()
    draws = bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
    kept = torch.from_numpy((draws >= dropped_levels).view(np.uint8))  # bool converts slowly
    # The scale stays out of the mask, where bf16 would round it.
    scale = _LEVELS / (_LEVELS - dropped_levels)
    return (values * kept.view(values.shape).to(values.dtype)).mul_(scale)
