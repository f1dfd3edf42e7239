import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA

from isotrope.evaluation import alignment, measure_geometry
from isotrope.evaluation.sources import Embedder, Whitened

SQUARE = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]], dtype=np.float32)


def test_geometry_of_a_square():
    geometry = measure_geometry(SQUARE)
    assert geometry.uniformity == pytest.approx(math.log((4 * math.exp(-4) + 2 * math.exp(-8)) / 6))
    assert (geometry.cosine_low, geometry.cosine_median, geometry.cosine_high) == (-1, 0, 0)
    assert (geometry.effective_rank, geometry.isotropy) == pytest.approx((2, 1))
    assert (geometry.top_variance, geometry.directions_for_90) == (0.5, 2)
    assert alignment(SQUARE[[1, 2]] @ SQUARE[0]) == (2 + 4) / 2


@given(st.integers(0, 1000), st.integers(2, 50))
def test_uniformity_matches_its_definition(scattered, seed, count):
    vectors = scattered(seed, count)
    expected = np.log(np.exp(-2 * pdist(vectors, "sqeuclidean")).mean())
    assert measure_geometry(vectors).uniformity == pytest.approx(expected, abs=1e-5)


@given(st.integers(0, 1000))
def test_isotropy_matches_a_pca(scattered, unit, seed):
    vectors = unit(scattered(seed, 60) * np.arange(1, 9) + 1)
    shares, geometry = PCA().fit(vectors).explained_variance_ratio_, measure_geometry(vectors)
    assert geometry.effective_rank == pytest.approx(np.exp(stats.entropy(shares)), rel=1e-4)
    assert geometry.isotropy == pytest.approx(shares[-1] / shares[0], rel=1e-3)
    assert geometry.top_variance == pytest.approx(shares[0], rel=1e-4)
    assert geometry.directions_for_90 == PCA(0.9).fit(vectors).n_components_


def test_a_point_has_one_direction():
    geometry = measure_geometry(np.tile(SQUARE[0], (20, 1)))
    assert (geometry.uniformity, geometry.effective_rank, geometry.isotropy) == (0, 1, 0)


def test_whitening_agrees_with_a_pca_on_a_large_sample(scattered, unit):
    vectors = unit(scattered(0, 5000) * np.linspace(1, 3, 8) + [0, 0, 0, 0, 0, 0, 0, 4])
    names = list(map(str, range(len(vectors))))
    whitened = Whitened(Embedder(lambda texts: vectors[list(map(int, texts))]), names)
    ours, expected = (
        whitened.queries(names[:50]),
        unit(PCA(whiten=True).fit_transform(vectors)[:50]),
    )
    np.testing.assert_allclose(ours @ ours.T, expected @ expected.T, atol=0.05)
    assert measure_geometry(vectors).cosine_median > 0.7
