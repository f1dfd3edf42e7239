import numpy as np
import pytest


@pytest.fixture(scope="session")
def unit():
    def normalised(rows):
        rows = np.asarray(rows, dtype=np.float32)
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    return normalised


@pytest.fixture(scope="session")
def scattered(unit):
    return lambda seed, count, width=8: unit(
        np.random.default_rng(seed).normal(size=(count, width))
    )
