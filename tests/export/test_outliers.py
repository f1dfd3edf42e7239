from dataclasses import replace

import numpy as np
import pytest
import torch

from isotrope.encoder.model import Encoder
from isotrope.export.int8 import Calibration
from isotrope.export.outliers import with_outliers_apart

TEXTS = [f"text {n}, " + "of some length " * (n % 5) for n in range(40)]
NARROWING = {"bert": "encoder.layer.1.output.dense", "distilbert": "transformer.layer.1.ffn.lin2"}


@pytest.mark.parametrize("kind", NARROWING)
def test_only_a_layer_with_outliers_is_split_and_vectors_stay(make_model, kind):
    encoder = Encoder.load(make_model(kind), torch.device("cpu"))
    encoder.network.transformer.get_submodule(NARROWING[kind]).weight.data[3, 7] = 100
    before = encoder.embed(TEXTS)
    split = with_outliers_apart(encoder, TEXTS)
    apart = [name for name, _ in split.network.named_parameters() if name.endswith("out_of")]
    assert apart == [f"transformer.{NARROWING[kind]}.out_of"]
    np.testing.assert_allclose(split.embed(TEXTS), before, atol=1e-5)
    np.testing.assert_array_equal(encoder.embed(TEXTS), before)


def test_a_real_model_needs_no_layer_in_float(awkward_texts):
    encoder = Encoder.load("sentence-transformers/all-MiniLM-L6-v2", torch.device("cpu"))
    texts = [*awkward_texts[:13], *TEXTS[:10]]

    def error(own):
        rounded = replace(own, network=Calibration(own, texts).network(in_float=[]))
        return 1 - (rounded.embed(texts) * encoder.embed(texts)).sum(axis=1).min()

    assert error(with_outliers_apart(encoder, texts)) < min(0.01, error(encoder) / 2)
