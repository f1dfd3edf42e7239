"""How nearly one model's vectors stand in for another's."""

import numpy as np

from isotrope.evaluation.geometry import Vectors

NEIGHBOURS = 10


def neighbour_recall(exact: Vectors, served: Vectors) -> float:
    """The share of served neighbours that are as near in `exact` as the true ones, with ties."""
    true, found = exact @ exact.T, served @ served.T
    for cosines in (true, found):
        np.fill_diagonal(cosines, -np.inf)
    chosen = np.argsort(found, axis=1)[:, -NEIGHBOURS:]
    furthest_true = np.sort(true, axis=1)[:, -NEIGHBOURS, None]
    return float((np.take_along_axis(true, chosen, axis=1) >= furthest_true - 1e-6).mean())
