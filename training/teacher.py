"""Distillation: a student cut from its teacher's layers, and the vectors that it learns to give."""

import copy
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from isotrope.encoder.model import Encoder
from isotrope.encoder.settings import ModelError
from isotrope.training import losses

_CACHE_BYTES = 2**30
_PAIR_WEIGHT, _PAIR_TEMPERATURE = 0.03, 0.05
_PER_LAYER_SETTINGS = ("layer_types",)


def kept_layers(depth: int, layers: int) -> list[int]:
    """Evenly spaced, from the first to the last. The last turns states into the teacher's space."""
    return [round(place) for place in np.linspace(depth - 1, 0, layers)[::-1]]


def cut_student(teacher: Encoder, layers: int) -> Encoder:
    """A copy with fewer layers, as it will be when it is loaded from a folder."""
    depth = teacher.depth
    fewest = teacher.network.own_heads.switches["layer_fusion"] or 1
    if not fewest <= layers < depth:
        raise ModelError(
            f"--layers {layers} must be {fewest} or more, and under the {depth} of {teacher.name}"
        )
    student, kept = (
        replace(teacher, network=copy.deepcopy(teacher.network)),
        kept_layers(depth, layers),
    )
    transformer = student.network.transformer
    stacks = [
        name
        for name, module in transformer.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    unsupported = f"{teacher.name} is a {transformer.config.model_type}, whose layers cannot be cut"
    if not stacks:
        raise ModelError(unsupported)
    whole = transformer.get_submodule(stacks[0])
    transformer.set_submodule(stacks[0], nn.ModuleList([*whole.children()][n] for n in kept))
    transformer.config.num_hidden_layers = layers
    for name in _PER_LAYER_SETTINGS:
        if stated := getattr(transformer.config, name, None):
            setattr(transformer.config, name, [stated[n] for n in kept])
    # Built anew, since a layer may know its place.
    rebuilt = type(transformer)(transformer.config)
    try:
        if rebuilt.load_state_dict(transformer.state_dict(), strict=False).missing_keys:
            raise ModelError(f"{unsupported} to {layers}")
    except RuntimeError as error:  # its layers differ in shape
        raise ModelError(f"{unsupported} to {layers}") from error
    student.network.transformer = rebuilt.to(teacher.device).eval()
    return student


def imitation(vectors: Tensor, wanted: Tensor, related: Tensor) -> dict[str, Tensor]:
    """A student's loss. The vectors are B queries' and B documents', and `related` is [B, B].

    Distance weighs all directions alike. The rows that are pairs show which of them link.
    """
    queries, documents = vectors.chunk(2)
    each = losses.info_nce(queries, documents, related, _PAIR_TEMPERATURE, symmetric=False)
    paired = related.diagonal()
    return {
        "imitation": losses.alignment(vectors, wanted),
        "pairs": _PAIR_WEIGHT * (each * paired).sum() / paired.sum().clamp(min=1),
    }


class Teacher:
    """It embeds a text once, for as long as its cache has room."""

    def __init__(self, encoder: Encoder, max_length: int, dtype: torch.dtype) -> None:
        tokenizer = encoder.tokenizer.with_rules(max_length=max_length)
        self._encoder, self._dtype = replace(encoder, tokenizer=tokenizer), dtype
        self._known: dict[tuple[str | None, str], NDArray[np.float16]] = {}
        self._room = _CACHE_BYTES // (2 * encoder.dimension)

    def vectors(self, queries: Sequence[str], documents: Sequence[str]) -> Tensor:
        """[Q + D, dimension], on the teacher's device."""
        prompts = self._encoder.tokenizer.retrieval_prompts()
        rows = [self._rows(*side) for side in zip(prompts, (queries, documents), strict=True)]
        return torch.from_numpy(np.concatenate(rows)).to(self._encoder.device, torch.float32)

    def _rows(self, prompt: str | None, texts: Sequence[str]) -> NDArray[np.float16]:
        missing = [text for text in dict.fromkeys(texts) if (prompt, text) not in self._known]
        found = self._encoder.embed(missing, prompt=prompt, dtype=self._dtype).astype(np.float16)
        new = {(prompt, text): row for text, row in zip(missing, found, strict=True)}
        held = ChainMap(new, self._known)
        rows: NDArray[np.float16] = np.stack([held[prompt, text] for text in texts])
        if len(self._known) < self._room:
            self._known |= new
        return rows
