"""Attention and linear layers on flat tokens: two sets for CUDA, and a portable one."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from isotrope.encoder.flat_batch import FlatBatch
from isotrope.encoder.packing import FILLER

FP8 = torch.float8_e4m3fn
FP8_GAIN = 32  # fp8 weights are stored multiplied by this, to keep them out of the subnormal range

_QUERY_BLOCK_SIZE = 64
_EFFICIENT_NO_MASK, _EFFICIENT_CAUSAL_MASK = 0, 1


class AttentionRule(NamedTuple):
    """Which keys of its own text a query attends to."""

    causal: bool = False
    window: int | None = None  # the maximum distance from query to key, inclusive
    scale: float | None = None  # None: 1 / sqrt(head dimension)


def to_fp8(values: Tensor) -> Tensor:
    """Cast `values` with saturation. A plain cast turns an overflow into NaN."""
    largest = torch.finfo(FP8).max
    return values.clamp(-largest, largest).to(FP8)


class PortableKernels:
    """Public PyTorch operators only, on any device. They cannot be captured in a CUDA graph."""

    name = "portable kernels"
    capturable = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[T, I] `inputs` by an [O, I] `weight`. An fp8 weight also rounds the inputs to fp8."""
        # A CPU multiplies far faster in fp32, which is also what a GPU accumulates in.
        dtype = inputs.dtype if inputs.is_cuda else torch.float32
        bias = None if bias is None else bias.to(dtype)
        if weight.dtype == FP8:
            outputs = functional.linear(to_fp8(inputs).to(dtype), weight.to(dtype) / FP8_GAIN, bias)
        else:
            outputs = functional.linear(inputs.to(dtype), weight.to(dtype), bias)
        return outputs.to(inputs.dtype)

    def linear_gelu(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """GELU of `linear`. Half precision takes the tanh form, as cuBLAS does."""
        approximate = "none" if inputs.dtype == torch.float32 else "tanh"
        return functional.gelu(self.linear(inputs, weight, bias), approximate=approximate)

    def add_linear(self, residual: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        """Add `linear(inputs, weight)` to `residual` in place."""
        return residual.add_(self.linear(inputs, weight))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, batch: FlatBatch, rule: AttentionRule
    ) -> Tensor:
        """`query` [T, heads, d], with `key` and `value` [T, key heads, d], to [T, heads * d].

        The rows of padding tokens are undefined.
        """
        if (group_size := query.shape[1] // key.shape[1]) > 1:
            key = key.repeat_interleave(group_size, dim=1)
            value = value.repeat_interleave(group_size, dim=1)
        if rule.window is not None and rule.window < batch.max_length - 1:
            return _attend_in_window(query, key, value, batch.segments, rule).flatten(1)
        return self._attend_in_texts(query, key, value, batch, rule).flatten(1)

    def _attend_in_texts(
        self, query: Tensor, key: Tensor, value: Tensor, batch: FlatBatch, rule: AttentionRule
    ) -> Tensor:
        context = torch.zeros_like(query)
        for start, end in pairwise(batch.offsets.unique().tolist()):
            parts = [part[None, start:end].transpose(1, 2) for part in (query, key, value)]
            context[start:end] = functional.scaled_dot_product_attention(
                parts[0], parts[1], parts[2], is_causal=rule.causal, scale=rule.scale
            )[0].transpose(0, 1)
        return context


class EfficientKernels(PortableKernels):
    """cuBLAS epilogues and memory-efficient attention, for any CUDA device and precision."""

    name = "memory-efficient attention"
    capturable = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._input_scale = torch.ones((), device=device)
        self._weight_scale = self._input_scale / FP8_GAIN

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dtype != FP8:
            return functional.linear(inputs, weight, bias)
        scales = self._input_scale, self._weight_scale
        return torch._scaled_mm(to_fp8(inputs), weight.t(), *scales, bias, out_dtype=inputs.dtype)

    def linear_gelu(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if weight.dtype in (FP8, torch.float32):
            return super().linear_gelu(inputs, weight, bias)
        return torch._addmm_activation(bias, inputs, weight.t(), use_gelu=True)

    def add_linear(self, residual: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype == FP8:
            return super().add_linear(residual, inputs, weight)
        return residual.addmm_(inputs, weight.t())

    def _attend_in_texts(
        self, query: Tensor, key: Tensor, value: Tensor, batch: FlatBatch, rule: AttentionRule
    ) -> Tensor:
        context: Tensor = torch.ops.aten._efficient_attention_forward(
            query.unsqueeze(0),
            key.unsqueeze(0),
            value.unsqueeze(0),
            bias=None,
            cu_seqlens_q=batch.offsets,
            cu_seqlens_k=batch.offsets,
            max_seqlen_q=batch.max_length,
            max_seqlen_k=batch.max_length,
            dropout_p=0.0,
            custom_mask_type=_EFFICIENT_CAUSAL_MASK if rule.causal else _EFFICIENT_NO_MASK,
            scale=rule.scale,
        )[0]
        return context.squeeze(0)


class FlashKernels(EfficientKernels):
    """Flash attention, which needs half precision and compute capability 8.0."""

    name = "flash attention"

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, batch: FlatBatch, rule: AttentionRule
    ) -> Tensor:
        context: Tensor = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            cum_seq_q=batch.offsets,
            cum_seq_k=batch.offsets,
            max_q=batch.max_length,
            max_k=batch.max_length,
            dropout_p=0.0,
            is_causal=rule.causal,
            return_debug_mask=False,
            scale=rule.scale,
            window_size_left=rule.window,
            window_size_right=0 if rule.causal and rule.window is not None else rule.window,
        )[0]
        return context.flatten(1)


def list_kernels(device: torch.device, dtype: torch.dtype) -> list[type[PortableKernels]]:
    """Return the kernel sets that `device` has for activations of `dtype`, fastest first."""
    if device.type != "cuda":
        return [PortableKernels]
    if dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0):
        return [FlashKernels, EfficientKernels, PortableKernels]
    return [EfficientKernels, PortableKernels]


def _attend_in_window(
    query: Tensor, key: Tensor, value: Tensor, segments: Tensor, rule: AttentionRule
) -> Tensor:
    """Each block of queries attends to the band of keys around it, so cost is linear in T."""
    assert rule.window is not None
    token_count = query.shape[0]
    left = rule.window
    right = 0 if rule.causal else rule.window
    tail = -token_count % _QUERY_BLOCK_SIZE
    band_size = left + _QUERY_BLOCK_SIZE + right

    def split_into_bands(values: Tensor) -> Tensor:
        # A band spans several texts, and a masked NaN would still reach all of them.
        padded = functional.pad(values.nan_to_num(0, 0, 0), (0, 0, 0, 0, left, tail + right))
        return padded.unfold(0, band_size, _QUERY_BLOCK_SIZE).transpose(2, 3)

    query_segments = functional.pad(segments, (0, tail), value=FILLER)
    key_segments = functional.pad(query_segments, (left, right), value=FILLER)
    band_segments = key_segments.unfold(0, band_size, _QUERY_BLOCK_SIZE).unsqueeze(1)
    band_indices = torch.arange(band_size, device=query.device)
    distances = band_indices - torch.arange(_QUERY_BLOCK_SIZE, device=query.device).unsqueeze(1)
    in_window = (distances >= 0) & (distances <= left + right)
    visible = in_window & (query_segments.view(-1, _QUERY_BLOCK_SIZE, 1) == band_segments)
    blocks = functional.pad(query, (0, 0, 0, 0, 0, tail)).unflatten(0, (-1, _QUERY_BLOCK_SIZE))
    context = functional.scaled_dot_product_attention(
        blocks.transpose(1, 2),
        split_into_bands(key),
        split_into_bands(value),
        visible.unsqueeze(1),
        scale=rule.scale,
    )
    context = context.transpose(1, 2).flatten(0, 1).narrow(0, 0, token_count)
    return context + (key * 0 + value * 0)  # returns each NaN to the token that it came from
