"""How rare a text's terms are among the anchors, and the example weights that follow."""

from collections import Counter
from collections.abc import Sequence
from math import log

import numpy as np
from numpy.typing import NDArray

from isotrope.encoder.tokens import TextTokenizer
from isotrope.training.batches import Batches

_MOST_TEXTS_COUNTED = 20_000
_TEXTS_AT_ONCE = 8192


def rarity(
    tokenizer: TextTokenizer, texts: Sequence[str], among: Sequence[str]
) -> NDArray[np.float64]:
    """The mean inverse document frequency of each text's tokens."""
    counted = among[:: -(-len(among) // _MOST_TEXTS_COUNTED)]
    counts = Counter(token for ids in tokenizer(counted).ids for token in set(ids))
    return np.array(
        [
            sum(log(1 + len(counted) / (1 + counts[token])) for token in ids) / len(ids)
            for first in range(0, len(texts), _TEXTS_AT_ONCE)
            for ids in tokenizer(texts[first : first + _TEXTS_AT_ONCE]).ids
        ]
    )


def example_weights(tokenizer: TextTokenizer, batches: Batches) -> NDArray[np.float32]:
    """With mean 1: the anchor's rarity, over the root of how many examples share its positive."""
    anchors = batches.examples.anchors
    sharing = np.bincount(batches.positives)[batches.positives]
    weights = rarity(tokenizer, anchors, anchors) / np.sqrt(sharing)
    return np.asarray(weights / weights.mean(), dtype=np.float32)
