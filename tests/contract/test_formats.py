import numpy as np
import pytest

from isotrope.contract.manifest import Manifest
from isotrope.contract.probes import Probes
from isotrope.contract.space import fingerprint

MANIFEST = Manifest(
    "abc",
    4,
    "python",
    "cpu",
    True,
    {"prompts": {"query": "查："}},
    0.99,
    {"bf16": 0.999, "fp32": 0.9999},
)


def test_manifest_round_trips_with_its_order_of_precisions(tmp_path):
    MANIFEST.write(tmp_path)
    assert Manifest.read(tmp_path) == MANIFEST
    assert list(Manifest.read(tmp_path).precisions) == ["bf16", "fp32"]


def test_a_later_format_is_refused(tmp_path, edit_json):
    MANIFEST.write(tmp_path)
    edit_json(tmp_path / "manifest.json", format_version=99)
    with pytest.raises(ValueError, match="format version 99"):
        Manifest.read(tmp_path)


def test_a_nan_is_the_worst_cosine():
    probes = Probes(["a", "b"], np.eye(2, dtype=np.float32))
    assert probes.lowest_cosine(np.array([[1, 0], [0.6, 0.8]])) == pytest.approx(0.8)
    assert probes.lowest_cosine(np.array([[1, 0], [np.nan, 1]])) == -1


def test_fingerprint_follows_values_and_settings_but_not_order():
    a, b = np.ones(3, np.float32), np.zeros(3, np.float32)
    assert fingerprint([a, b], {"x": 1, "y": 2}) == fingerprint([b, a], {"y": 2, "x": 1})
    assert fingerprint([a, b], {}) != fingerprint([a, b + 1e-7], {})
    assert fingerprint([a], {"x": 1}) != fingerprint([a], {"x": 2})
