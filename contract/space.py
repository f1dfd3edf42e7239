"""The fingerprint of a vector space. Vectors are comparable only within one space."""

import hashlib
import json
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray


def fingerprint(weights: Iterable[NDArray[np.float32]], settings: Mapping[str, object]) -> str:
    """Hash the weights with the JSON-able settings that decide what a text's vector is.

    Tensor names and order are left out, because they change between releases of transformers.
    """
    digests = sorted(hashlib.sha256(np.ascontiguousarray(w).data).hexdigest() for w in weights)
    described = json.dumps([digests, settings], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:16]
