"""Packed tokens to unit vectors: the module that is trained and exported."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from isotrope.encoder.heads import OwnHeads
from isotrope.encoder.packing import FILLER, Pack, Packer
from isotrope.encoder.pooling import Head
from isotrope.encoder.tokens import Tokens

# Who attends to whom within a text. With "own" the transformer decides, so rows cannot be shared.
Masking = Literal["bidirectional", "causal", "own"]

# Low enough to vanish in a softmax, and finite in fp16.
_MASKED = -30_000.0
_LONGEST_PROOF = 2048


class Network(nn.Module):
    def __init__(self, transformer: PreTrainedModel, head: Head, masking: Masking = "own") -> None:
        super().__init__()
        self.transformer = transformer
        self.head = head
        self.own_heads = OwnHeads()
        self.masking = masking
        # RoBERTa's family counts positions from after the padding token's id, and skips that token.
        embeddings = getattr(transformer, "embeddings", None)
        self._padding_id: int | None = getattr(embeddings, "padding_idx", None)
        self.window: int | None = getattr(transformer.config, "sliding_window", None)

    @property
    def packs(self) -> bool:
        return self.masking != "own"

    @property
    def has_own_heads(self) -> bool:
        return any(self.own_heads.switches.values())

    @property
    def first_position(self) -> int:
        return 0 if self._padding_id is None else self._padding_id + 1

    def forward(self, token_ids: Tensor, segments: Tensor, starts: Tensor, skips: Tensor) -> Tensor:
        """[R, W], [R, W], [N] and [N], as in `Pack`, to [N, D] in fp32."""
        steps = torch.arange(token_ids.shape[1], device=token_ids.device)
        layers = self.layers(**self._transformer_inputs(token_ids, segments))
        return self.pool(layers, token_ids.flatten(), segments.flatten(), starts, skips, steps)

    def states(self, token_ids: Tensor, segments: Tensor) -> Tensor:
        """[R, W] and [R, W] to the transformer's last states, [R, W, H]."""
        return self.layers(**self._transformer_inputs(token_ids, segments))[-1]

    def layers(self, **transformer_inputs: object) -> list[Tensor]:
        """The states [R, W, H] that are pooled: the last layer's, after any that are fused in."""
        if (fusion := self.own_heads.layer_fusion) is None:
            return [self.transformer(**transformer_inputs)[0]]
        output = self.transformer(**transformer_inputs, output_hidden_states=True)
        # In some architectures the last of `hidden_states` lacks the final norm.
        return [*output.hidden_states[-fusion.layers : -1], output[0]]

    def pool(
        self,
        layers: Sequence[Tensor],
        token_ids: Tensor,
        segments: Tensor,
        starts: Tensor,
        skips: Tensor,
        steps: Tensor,
    ) -> Tensor:
        """What `layers` gives, with its slots' tokens [R * W] and the rest as for `Head`."""
        states = self.own_heads.mix_layers([layer.flatten(0, 1) for layer in layers])
        vectors = self.head(states, segments, starts, skips, steps)
        return self.own_heads.refine(vectors, token_ids, segments, starts, skips)

    def run(self, pack: Pack) -> Tensor:
        device = self.transformer.device
        vectors: Tensor = self(*(torch.from_numpy(array).to(device) for array in pack.inputs))
        return vectors

    def counted(self, token_ids: Tensor, real: Tensor) -> Tensor:
        """The tokens that take up a position."""
        return real if self._padding_id is None else real & (token_ids != self._padding_id)

    def positions(self, counted_earlier: Tensor, counted: Tensor) -> Tensor:
        return torch.where(counted, counted_earlier + self.first_position, self._padding_id or 0)

    def masks(self, allowed: Tensor, steps: Tensor) -> Tensor | dict[str, Tensor]:
        """Additive masks for the transformer, from the [R, W or 1, W] keys that queries may see."""

        def additive(visible: Tensor) -> Tensor:
            return ((~visible).to(self.transformer.dtype) * _MASKED)[:, None]

        behind = steps[:, None] - steps  # [W, W]: how far a key lies before a query
        if self.masking == "causal":
            allowed = allowed & (behind >= 0)
        if not self.window:
            return additive(allowed)
        near = behind < self.window if self.masking == "causal" else behind.abs() <= self.window
        if not hasattr(self.transformer.config, "layer_types"):
            return additive(allowed & near)
        return {"full_attention": additive(allowed), "sliding_attention": additive(allowed & near)}

    def _transformer_inputs(self, token_ids: Tensor, segments: Tensor) -> dict[str, object]:
        real = segments != FILLER
        if not self.packs:
            return {"input_ids": token_ids, "attention_mask": real.long()}
        steps = torch.arange(token_ids.shape[1], device=token_ids.device)
        same_text = segments[:, :, None] == segments[:, None, :]  # [R, W, W]
        counted = self.counted(token_ids, real)
        earlier = (same_text & (steps < steps[:, None]) & counted[:, None, :]).long().sum(dim=2)
        return {
            "input_ids": token_ids,
            "attention_mask": self.masks(same_text, steps),
            "position_ids": self.positions(earlier, counted),
        }


@contextmanager
def attention_named(transformer: PreTrainedModel, name: str) -> Iterator[None]:
    previous = transformer.config._attn_implementation
    transformer.config._attn_implementation = name
    try:
        yield
    finally:
        transformer.config._attn_implementation = previous


class Proof:
    """Whether another layout of tokens gives each text the vector that it has alone.

    Some architectures ignore or lose what a layout tells them, and do so without an error.
    """

    def __init__(self, transformer: PreTrainedModel, max_length: int) -> None:
        self._transformer = transformer
        self._max_length = max_length
        past_window = (getattr(transformer.config, "sliding_window", None) or 0) + 16
        longest = min(max(70, past_window), max_length)
        self._covers_window = longest <= _LONGEST_PROOF
        random = np.random.default_rng(0)
        lengths = [min(n, max_length, _LONGEST_PROOF) for n in (longest, 19, 9, 4, 3, 2)]
        ids = [random.integers(transformer.config.vocab_size, size=n).tolist() for n in lengths]
        self.tokens = Tokens.from_lists(ids)
        with torch.no_grad():
            alone = [transformer(input_ids=torch.tensor([text]))[0].mean(dim=1) for text in ids]
        self._expected = nn.functional.normalize(torch.cat(alone)).numpy()

    def network(self, masking: Masking) -> Network:
        """Pooled by the mean, so that every token counts."""
        return Network(self._transformer, Head(["mean"]), masking)

    @torch.no_grad()
    def holds(self, embed: Callable[[], NDArray[np.float32]]) -> bool:
        try:
            return np.allclose(embed(), self._expected, rtol=0, atol=1e-5)
        except Exception:  # the architecture takes no such mask or positions, and says so its way
            return False

    def masking(self) -> Masking | None:
        """The first that holds. None if even plain padding changes a text's vector."""
        shared: tuple[Masking, ...] = ("bidirectional", "causal") if self._covers_window else ()
        tried: tuple[Masking, ...] = (*shared, "own")
        return next((each for each in tried if self.holds(partial(self._in_rows, each))), None)

    def _in_rows(self, masking: Masking) -> NDArray[np.float32]:
        network = self.network(masking)
        packer = Packer(self._max_length, token_budget=256, shares_rows=network.packs)
        width = self._transformer.config.hidden_size
        return packer.map(lambda pack: network.run(pack).numpy(), self.tokens, width)
