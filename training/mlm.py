"""The masked language model loss, through the base's own head, which stays frozen."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForMaskedLM
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING

from isotrope.encoder.model import Encoder, quiet_transformers
from isotrope.encoder.network import Network
from isotrope.encoder.packing import FILLER
from isotrope.encoder.settings import ModelError

_MASKED_SHARE = 0.15


class _GivenStates(nn.Module):
    """Takes the transformer's place, so that any architecture's head can be called alone."""

    def forward(self, *_: object, inputs_embeds: Any, **__: object) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=inputs_embeds)


class MaskedLanguageLoss:
    def __init__(self, encoder: Encoder) -> None:
        lack = ModelError(
            f"mlm_weight needs a language-model head, and {encoder.name} has none; use a base "
            "such as google-bert/bert-base-uncased, or orthogonal_weight"
        )
        source, kind = encoder.source_tokenizer, type(encoder.network.transformer.config)
        if source.mask_token_id is None or kind not in MODEL_FOR_MASKED_LM_MAPPING:
            raise lack
        with quiet_transformers():
            model, loading = AutoModelForMaskedLM.from_pretrained(
                encoder.name,
                subfolder=encoder.settings.subfolder,
                dtype=torch.float32,
                output_loading_info=True,
            )
        if loading["missing_keys"]:
            raise lack
        setattr(model, model.base_model_prefix, _GivenStates())
        self._head = model.eval().requires_grad_(False).to(encoder.device)
        self._mask_id: int = source.mask_token_id
        self._special_ids = torch.tensor(source.all_special_ids, device=encoder.device)

    def choose(self, token_ids: Tensor, segments: Tensor) -> Tensor:
        ordinary = (segments != FILLER) & ~torch.isin(token_ids, self._special_ids)
        return ordinary & (torch.rand(token_ids.shape, device=token_ids.device) < _MASKED_SHARE)

    def __call__(
        self, network: Network, token_ids: Tensor, segments: Tensor, chosen: Tensor
    ) -> Tensor:
        """The summed cross-entropy of the `chosen` tokens."""
        states = network.states(token_ids.masked_fill(chosen, self._mask_id), segments)
        logits = self._head(inputs_embeds=states[chosen][None]).logits[0]
        return functional.cross_entropy(logits.float(), token_ids[chosen], reduction="sum")
