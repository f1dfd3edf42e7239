"""The architectures of the padding-free engine, by transformers' `model_type`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from isotrope.encoder.architectures import bert, gemma3, llama, modernbert, pre_norm
from isotrope.encoder.flat_batch import FlatBatch
from isotrope.encoder.kernels import PortableKernels


class Architecture(NamedTuple):
    """The weights are a dictionary, which `fused.pt` stores as it is.

    It has `words`, the token embeddings, and `layers`, each with `up_proj` and `down_proj`.
    """

    convert_weights: Callable[[Any], Any]  # raises NotImplementedError for a variant that it lacks
    run_layers: Callable[[Any, FlatBatch, PortableKernels, int], list[Tensor]]


ARCHITECTURES = {
    "bert": Architecture(bert.convert_bert, bert.run_layers),
    "camembert": Architecture(bert.convert_bert, bert.run_layers),
    "distilbert": Architecture(bert.convert_distilbert, bert.run_layers),
    "gemma3_text": Architecture(gemma3.convert_gemma3, pre_norm.run_layers),
    "llama": Architecture(llama.convert_llama, pre_norm.run_layers),
    "mistral": Architecture(llama.convert_llama, pre_norm.run_layers),
    "modernbert": Architecture(modernbert.convert_modernbert, pre_norm.run_layers),
    "qwen2": Architecture(llama.convert_llama, pre_norm.run_layers),
    "qwen3": Architecture(llama.convert_llama, pre_norm.run_layers),
    "roberta": Architecture(bert.convert_bert, bert.run_layers),
    "xlm-roberta": Architecture(bert.convert_bert, bert.run_layers),
}
