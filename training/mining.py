"""What the current model finds hard: near misses, similar positives and difficult examples."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from isotrope.evaluation.geometry import Vectors
from isotrope.evaluation.scores import Embed
from isotrope.training.batches import NONE, Batches, Rows
from isotrope.training.config import TrainConfig

_LARGEST_EXACT_INDEX = 20_000
_PROBED_LISTS = 16
_TRAINING_VECTORS_A_LIST = 40
_ANCHORS_AT_ONCE = 16_384
_NEIGHBOURS_FOR_EACH_MEMBER = 4  # of a group: most will already belong to another


def index_of(vectors: Vectors) -> Any:
    """A faiss index by inner product, which builds the same way every time."""
    import faiss  # slow to import, and most runs do not mine

    count, width = vectors.shape
    lists = int(count**0.5)
    layout = "Flat" if count <= _LARGEST_EXACT_INDEX else f"IVF{lists},SQ8"
    index: Any = faiss.index_factory(width, layout, faiss.METRIC_INNER_PRODUCT)
    if not index.is_trained:
        index.train(vectors[:: max(1, lists // _TRAINING_VECTORS_A_LIST)])
        index.nprobe = _PROBED_LISTS
    index.add(vectors)
    return index


def similar_positives(pool: Vectors, group_size: int) -> Rows:
    """[pool, K], nearest first."""
    found: Rows = index_of(pool).search(pool, _NEIGHBOURS_FOR_EACH_MEMBER * group_size)[1]
    return found


def hard_negatives(
    batches: Batches, pool: Vectors, embed_anchors: Embed, config: TrainConfig, step: int
) -> Rows:
    """[examples, K]: a random few from the rank window that trail the positive by the margin."""
    index, keys = index_of(pool), batches.relatedness.keys
    pool_keys, random = keys(batches.pool), np.random.default_rng([config.seed, step])
    mined = []
    for texts, anchors, own_cosines in _anchor_blocks(batches, pool, embed_anchors):
        cosines, found = index.search(anchors, config.mining_skip + config.mining_window)
        cosines, found = cosines[:, config.mining_skip :], found[:, config.mining_skip :]
        unfit = (found == NONE) | (cosines > own_cosines[:, None] - config.mining_margin)
        unfit |= batches.relatedness.paired(keys(texts)[:, None], pool_keys[found])
        picks = (random.random(found.shape) + unfit).argsort(axis=1)[:, : config.mined_negatives]
        mined.append(np.take_along_axis(np.where(unfit, NONE, found), picks, axis=1))
    return np.concatenate(mined)


def easiest(batches: Batches, pool: Vectors, embed_anchors: Embed, share: float) -> Rows:
    """The examples whose anchors are nearest to their positives, and at least a batch of them."""
    cosines = np.concatenate([own for *_, own in _anchor_blocks(batches, pool, embed_anchors)])
    return np.argsort(-cosines, kind="stable")[: max(batches.size, round(share * len(cosines)))]


def _anchor_blocks(
    batches: Batches, pool: Vectors, embed_anchors: Embed
) -> Iterator[tuple[list[str], Vectors, Vectors]]:
    """Anchors, their vectors, and their cosines to their positives."""
    for first in range(0, len(batches.examples), _ANCHORS_AT_ONCE):
        block = slice(first, first + _ANCHORS_AT_ONCE)
        texts = batches.examples.anchors[block]
        anchors = embed_anchors(texts)
        yield texts, anchors, (anchors * pool[batches.positives[block]]).sum(axis=1)
