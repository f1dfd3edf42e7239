"""Which texts are known to belong together, and so are never each other's negatives."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from isotrope.corpus.base import match_key

Keys = NDArray[np.int64]


class Relatedness:
    def __init__(self, groups: Sequence[Sequence[str]]) -> None:
        self._numbers: dict[str, int] = {}
        texts = [
            self._numbers.setdefault(match_key(text), len(self._numbers))
            for group in groups
            for text in group
        ]
        owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        # [texts + 1, groups]. The last row is empty, and stands for any text in no group.
        self._membership = sparse.csr_array(
            (np.ones(len(texts), dtype=bool), (texts, owners)),
            shape=(len(self._numbers) + 1, len(groups)),
        )

    def keys(self, texts: Iterable[str]) -> Keys:
        unknown = len(self._numbers)
        return np.fromiter((self._numbers.get(match_key(t), unknown) for t in texts), np.int64)

    def between(self, rows: Keys, columns: Keys) -> NDArray[np.bool_]:
        """[rows, columns]"""
        related: NDArray[np.bool_] = (
            self._membership[rows] @ self._membership[columns].T
        ).toarray()
        return related

    def paired(self, left: Keys, right: Keys) -> NDArray[np.bool_]:
        """Element by element, for keys that broadcast to one shape."""
        left, right = np.broadcast_arrays(left, right)
        shared = self._membership[left.ravel()].multiply(self._membership[right.ravel()])
        return np.asarray(shared.sum(axis=1) > 0).reshape(left.shape)
