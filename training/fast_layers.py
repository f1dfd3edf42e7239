"""Lending a network the dropout of a training run and, on the CPU, faster layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from isotrope.encoder.network import Network, attention_named
from isotrope.training.attention import ATTENTION
from isotrope.training.dropout import drop


@contextmanager
def fast_layers(network: Network, dropout: float, dtype: torch.dtype) -> Iterator[None]:
    """Set every dropout of the transformer, for passes under autocast to `dtype`.

    Backward passes belong inside too, because gradient checkpointing runs layers again.
    """
    transformer = network.transformer
    on_cpu = transformer.device.type == "cpu"
    # transformers' mark for a model that takes its attention from the registry.
    takes_ours = transformer.is_backend_compatible()
    torch_is_faster = dtype == torch.float32 and not dropout
    with ExitStack() as undo:
        for module in transformer.modules():
            for name in _dropout_attributes(module):
                undo.enter_context(_replaced(module, name, dropout))
            if on_cpu and type(module) is nn.Dropout:
                undo.enter_context(_replaced(module, "forward", partial(_dropout, module)))
        uses_sdpa = transformer.config._attn_implementation == "sdpa"
        if on_cpu and uses_sdpa and takes_ours and not torch_is_faster:
            undo.enter_context(attention_named(transformer, ATTENTION))
        yield


def _dropout_attributes(module: nn.Module) -> list[str]:
    """Some architectures, such as ModernBERT and Qwen3, keep a probability as a bare number."""
    if isinstance(module, nn.Dropout):
        return ["p"]
    numbers = (name for name, value in vars(module).items() if type(value) in (int, float))
    return [name for name in numbers if name.endswith(("dropout", "dropout_prob"))]


def _dropout(module: nn.Dropout, values: Tensor) -> Tensor:
    return drop(values, module.p) if module.training else values


@contextmanager
def _replaced(module: nn.Module, name: str, value: object) -> Iterator[None]:
    own = vars(module)
    previous = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(previous)
