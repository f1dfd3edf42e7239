"""The current model's vectors, for validation and mining. The ranks share the work."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from isotrope.encoder.model import Encoder
from isotrope.evaluation.geometry import Vectors
from isotrope.training.ranks import Ranks


@dataclass(frozen=True)
class Measuring:
    encoder: Encoder
    dtype: torch.dtype
    ranks: Ranks
    on_note: Callable[[str], object]

    def queries(self, texts: list[str]) -> Vectors:
        return self._embed(texts, self.encoder.tokenizer.retrieval_prompts()[0])

    def documents(self, texts: list[str]) -> Vectors:
        return self._embed(texts, self.encoder.tokenizer.retrieval_prompts()[1])

    def _embed(self, texts: list[str], prompt: str | None) -> Vectors:
        own, network, done = texts[self.ranks.share], self.encoder.network, 0

        def on_progress(more: int) -> None:
            nonlocal done
            done += more
            self.on_note(f"embedding {done:,} of {len(own):,}")

        was_training = network.training
        network.eval()
        vectors = self.encoder.embed(own, prompt=prompt, dtype=self.dtype, on_progress=on_progress)
        network.train(was_training)
        return self.ranks.gather(torch.from_numpy(vectors), len(texts)).numpy()
