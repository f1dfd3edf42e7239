"""Whether vectors tell types or labels apart: by classifiers, and by clustering."""

import random
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import faiss
import igraph
import numpy as np
from scipy.special import entr
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from isotrope.corpus.base import match_key
from isotrope.evaluation.figures import Figure, Figures, LeftOutError, bootstrap, mean_of
from isotrope.evaluation.geometry import Vectors, sample_of, sample_places
from isotrope.evaluation.ranking import Places

_MOST_TYPES = 1000
_FEWEST_ASKED, _MOST_ASKED, _MOST_KNOWN = 20, 25_000, 5000
_VOTERS = 5
_SHOTS = 10
_LEIDEN_NEIGHBOURS = 15
# Density means little in hundreds of dimensions, and HDBSCAN's time is quadratic there.
_DENSITY_SAMPLE, _DENSITY_WIDTH = 5000, 16

Typed = tuple[str, str]  # a text and its type


@dataclass(frozen=True)
class Classes:
    """The first `known` texts teach the classifiers, and the rest are scored. All are clustered."""

    texts: list[str]
    types: Places
    known: int

    @classmethod
    def of(cls, known: Iterable[Typed], asked: Iterable[Typed]) -> "Classes":
        scored = dict(asked)
        taught = {text: name for text, name in known if text not in scored}
        parts = [
            [(text, match_key(name)) for text, name in sample_of(list(part.items()), most)]
            for part, most in ((taught, _MOST_KNOWN), (scored, _MOST_ASKED))
        ]
        commonest = Counter(name for _, name in parts[0]).most_common(_MOST_TYPES)
        numbers = {name: number for number, (name, _) in enumerate(commonest)}
        if len(numbers) < 2:
            raise LeftOutError("the data does not have two types or labels")
        first, second = ([each for each in part if each[1] in numbers] for part in parts)
        if len(second) < _FEWEST_ASKED:
            raise LeftOutError(f"fewer than {_FEWEST_ASKED} held-out texts have a known type")
        texts, names = zip(*first, *second, strict=True)
        return cls(list(texts), np.array([numbers[name] for name in names]), len(first))


def classify(vectors: Vectors, classes: Classes) -> Figures:
    known, asked = np.split(vectors, [classes.known])
    taught, truth = np.split(classes.types, [classes.known])
    # The probe's penalty would otherwise punish a narrow cone for its scale alone.
    centre = known.mean(axis=0)
    scale = max(float(np.linalg.norm(known - centre, axis=1).mean()), 1e-6)
    with _quietly():
        voters = KNeighborsClassifier(min(_VOTERS, len(known)), weights="distance")
        probe = LogisticRegression(C=10, max_iter=200).fit((known - centre) / scale, taught)
        guesses = {
            "knn": voters.fit(known, taught).predict(asked),
            "probe": probe.predict((asked - centre) / scale),
            "prototypes": (asked @ prototypes(known, taught).T).argmax(axis=1),
        }
    return {name: mean_of(guess == truth) for name, guess in guesses.items()}


def prototypes(vectors: Vectors, types: Places) -> Vectors:
    """[types, D]: the unit mean of a few examples of each type."""
    members = (vectors[types == number] for number in range(types.max() + 1))
    sums = np.array([own[sample_places(len(own), _SHOTS)].sum(axis=0) for own in members])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)  # type: ignore[no-any-return]


def cluster(vectors: Vectors, classes: Classes) -> Figures:
    truth = classes.types[classes.known :]
    dense = sample_places(len(truth), _DENSITY_SAMPLE)
    with _quietly():
        means = KMeans(classes.types.max() + 1, n_init=1, random_state=0).fit_predict(vectors)
        density = _hdbscan(vectors[classes.known :][dense])
    found = {
        "leiden": (leiden(vectors)[classes.known :], truth),
        "kmeans": (means[classes.known :], truth),
        "hdbscan": (density, truth[dense]),  # its noise counts as one cluster
    }
    figures = {
        f"{method}_{name}": figure
        for method, sides in found.items()
        for name, figure in agreement(*sides).items()
    }
    return figures | {"hdbscan_noise": Figure(float((density < 0).mean()))}


def leiden(vectors: Vectors) -> Places:
    """Communities of the kNN graph, by modularity at resolution 1.

    Edges have no weights, since cosines mean something else in each model.
    """
    k = min(_LEIDEN_NEIGHBOURS, len(vectors) // 4)
    _, nearest = faiss.knn(vectors, vectors, k + 1, faiss.METRIC_INNER_PRODUCT)
    pairs = np.column_stack([np.arange(len(vectors)).repeat(k + 1), nearest.ravel()])
    graph = igraph.Graph(len(vectors), pairs.tolist()).simplify()
    igraph.set_random_number_generator(random.Random(0))
    try:
        return np.array(graph.community_leiden("modularity", resolution=1.0).membership)
    finally:
        igraph.set_random_number_generator(random)


def agreement(clusters: Places, types: Places) -> Figures:
    """Purity and NMI (over the mean of the entropies), and the number of clusters."""
    _, clusters = np.unique(clusters, return_inverse=True)
    shape = clusters.max() + 1, types.max() + 1
    cells = np.ravel_multi_index((clusters, types), shape)

    def shares(places: Places) -> Vectors:
        counts = np.bincount(cells[places], minlength=shape[0] * shape[1])
        return counts.reshape(shape) / len(places)

    def nmi(places: Places) -> float:
        joint = shares(places)
        apart = entr(joint.sum(axis=0)).sum() + entr(joint.sum(axis=1)).sum()
        return float(2 - 2 * entr(joint[joint > 0]).sum() / apart) if apart > 1e-12 else 1.0

    return {
        "purity": _centred(bootstrap(len(cells), lambda at: shares(at).max(axis=1).sum())),
        "nmi": _centred(bootstrap(len(cells), nmi)),
        "count": Figure(int(shape[0])),
    }


def _centred(figure: Figure) -> Figure:
    """A resample repeats items, which makes any clustering look better than it is."""
    assert figure.draws is not None
    return replace(figure, draws=(figure.draws - figure.draws.mean() + figure.value).clip(0, 1))


def _hdbscan(vectors: Vectors) -> Places:
    reduced = PCA(min(_DENSITY_WIDTH, *vectors.shape), random_state=0).fit_transform(vectors)
    smallest = max(5, len(vectors) // 200)
    return HDBSCAN(smallest, min_samples=5, copy=True).fit_predict(reduced)  # type: ignore[no-any-return]


@contextmanager
def _quietly() -> Iterator[None]:
    """Collapsed vectors make scikit-learn warn, and the scores already say that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
