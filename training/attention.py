"""Attention over short rows on the CPU, as two batched products in the autocast type.

torch's own falls back to fp32 under dropout, and without it has a slow backward pass in bf16.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from isotrope.training.dropout import drop

ATTENTION = "isotrope_products"

# The weights grow with the square of the width. Without dropout, torch's kernel never holds them.
_WIDEST_ROW = 512


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[R, heads, W, d] queries, keys and values and an additive mask, to [R, W, heads, d]."""
    if (
        attention_mask is None
        or not attention_mask.is_floating_point()
        or options.get("position_bias") is not None
        or (key.shape[2] > _WIDEST_ROW and not dropout)
    ):
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **options
        )
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (part.repeat_interleave(groups, dim=1) for part in (key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scores = query.contiguous() @ key.contiguous().mT  # [R, heads, W, W]
    weights = torch.add(attention_mask.to(scores.dtype), scores, alpha=scale).softmax(dim=-1)
    return (drop(weights, dropout) @ value).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attention)
# Without this, transformers would silently discard a caller's plain padding mask.
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
