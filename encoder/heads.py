"""The optional heads that only Isotrope has. Each starts at or next to the base's vectors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from isotrope.encoder.characters import CharacterFusion

_FIRST_SHARE_OF_EARLIER_LAYERS = 0.02
# Adam moves a weight by about the learning rate a step, and a logit has several units to go.
_LOGIT_SCALE = 10.0


class LayerFusion(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = layers
        share = _FIRST_SHARE_OF_EARLIER_LAYERS
        logits = [math.log(share / (layers - 1))] * (layers - 1) + [math.log(1 - share)]
        self.scores = nn.Parameter(torch.tensor(logits) / _LOGIT_SCALE)

    def shares(self) -> Tensor:
        return (self.scores * _LOGIT_SCALE).softmax(dim=0)

    def forward(self, layers: Sequence[Tensor]) -> Tensor:
        """The last layers' states, each [S, H], to their mix in fp32.

        A token's earlier states are brought to the length of its last. A pre-norm architecture
        normalises only that one, and the others can be hundreds of times longer.
        """
        shares, last = self.shares(), layers[-1].float()
        length = torch.linalg.vector_norm(last, dim=-1, keepdim=True)
        mixed = shares[-1] * last
        for place, states in enumerate(layers[:-1]):
            mixed = mixed + shares[place] * length * functional.normalize(states.float(), dim=-1)
        return mixed


class DimensionGate(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.projection = nn.Linear(dimension, dimension)
        # Every gate starts at a half, which normalising undoes.
        nn.init.zeros_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)

    def forward(self, vectors: Tensor) -> Tensor:
        """Unit vectors [N, D] to unit vectors."""
        with torch.autocast(vectors.device.type, enabled=False):
            return functional.normalize(vectors * self.projection(vectors).sigmoid(), dim=-1)


class OwnHeads(nn.Module):
    """Those that are switched on, in the order in which they act."""

    def __init__(self) -> None:
        super().__init__()
        self.layer_fusion: LayerFusion | None = None
        self.character_fusion: CharacterFusion | None = None
        self.dimension_gate: DimensionGate | None = None

    @property
    def switches(self) -> dict[str, int]:
        """The arguments of `Encoder.with_heads` that give these heads."""
        return {
            "layer_fusion": self.layer_fusion.layers if self.layer_fusion else 0,
            "character_fusion": self.character_fusion is not None,
            "dimension_gate": self.dimension_gate is not None,
        }

    def mix_layers(self, layers: Sequence[Tensor]) -> Tensor:
        """Return the states [S, H] to pool, from those of the last `layers`."""
        states: Tensor = self.layer_fusion(layers) if self.layer_fusion else layers[-1]
        return states

    def refine(
        self, vectors: Tensor, token_ids: Tensor, segments: Tensor, starts: Tensor, skips: Tensor
    ) -> Tensor:
        """Apply the heads that follow pooling. The arguments are those of `CharacterFusion`."""
        if self.character_fusion:
            vectors = self.character_fusion(vectors, token_ids, segments, starts, skips)
        if self.dimension_gate:
            vectors = self.dimension_gate(vectors)
        return vectors
