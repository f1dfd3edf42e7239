"""Where the vectors under evaluation come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from sklearn.covariance import ledoit_wolf

from isotrope.corpus import Linking
from isotrope.evaluation.geometry import ROUNDING_VARIANCE, Vectors
from isotrope.evaluation.ranking import Fetch, Ranking, rank
from isotrope.evaluation.scores import Embed

_FAINTEST_WHITENED = 0.01  # of the mean variance. Scaling up a fainter direction adds only noise


class Source(ABC):
    """Either method raises `LeftOutError` for a text that it has no vector for."""

    embeds = True  # whether it can make a vector for any text

    @abstractmethod
    def queries(self, texts: Sequence[str]) -> Vectors: ...

    @abstractmethod
    def documents(self, texts: Sequence[str]) -> Vectors: ...

    def expect(self, documents: Sequence[str]) -> None:  # noqa: B027
        """These are about to be asked for, a block at a time."""

    def fetch(self, candidates: Sequence[str]) -> Fetch:
        self.expect(candidates)
        return lambda places: self.documents([candidates[place] for place in places.tolist()])

    def rank(self, task: Linking, depth: int = 0) -> Ranking:
        queries, fetch = self.queries(task.queries), self.fetch(task.candidates)
        return rank(queries, fetch, len(task.candidates), task.answers, depth=depth)


class Embedder(Source):
    """Embeds each text once."""

    def __init__(self, embed: Embed, embed_queries: Embed | None = None) -> None:
        self._documents = _Remembered(embed)
        self._queries = _Remembered(embed_queries) if embed_queries else self._documents

    def queries(self, texts: Sequence[str]) -> Vectors:
        return self._queries(texts)

    def documents(self, texts: Sequence[str]) -> Vectors:
        return self._documents(texts)

    def expect(self, documents: Sequence[str]) -> None:
        self._documents.learn(documents)


class _Remembered:
    def __init__(self, embed: Embed) -> None:
        self._embed = embed
        self._vectors: dict[str, Vectors] = {}

    def learn(self, texts: Sequence[str]) -> None:
        if new := [text for text in dict.fromkeys(texts) if text not in self._vectors]:
            self._vectors.update(zip(new, self._embed(new), strict=True))

    def __call__(self, texts: Sequence[str]) -> Vectors:
        self.learn(texts)
        return np.array([self._vectors[text] for text in texts])


class Whitened(Source):
    """Another source, centred and scaled to equal variance in every direction of `sample`."""

    def __init__(self, inner: Source, sample: Sequence[str]) -> None:
        self._inner, self.embeds = inner, inner.embeds
        self._whiten = _whitening(inner.documents(sample))

    def queries(self, texts: Sequence[str]) -> Vectors:
        return self._whiten(self._inner.queries(texts))

    def documents(self, texts: Sequence[str]) -> Vectors:
        return self._whiten(self._inner.documents(texts))

    def expect(self, documents: Sequence[str]) -> None:
        self._inner.expect(documents)


def _whitening(sample: Vectors) -> Callable[[Vectors], Vectors]:
    """The covariance is shrunk, or directions that a small sample lacks would be blown up."""
    variances, directions = np.linalg.eigh(ledoit_wolf(sample.astype(np.float64))[0])
    if variances.sum() < ROUNDING_VARIANCE:  # a point stays one
        return lambda vectors: vectors
    variances = variances.clip(min=_FAINTEST_WHITENED * variances.mean())
    mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    matrix = (directions / np.sqrt(variances)).astype(np.float32)

    def whiten(vectors: Vectors) -> Vectors:
        spread: Vectors = (vectors - mean) @ matrix
        spread /= np.linalg.norm(spread, axis=1, keepdims=True).clip(min=1e-12)
        return spread

    return whiten
