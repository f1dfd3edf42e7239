import numpy as np
import torch

from isotrope.encoder.model import Encoder
from isotrope.export.centring import centred_keys
from isotrope.export.probes import space_of

TEXTS = ["order gateway", "a ledger of all accounts", "x"]


def with_offset_keys(model):
    encoder = Encoder.load(model)
    generator = torch.Generator().manual_seed(0)
    for name, bias in encoder.network.named_parameters():
        if name.endswith("key.bias"):
            bias.data += 30 * torch.randn(bias.shape, generator=generator)
    return encoder


def test_centring_keeps_fp32_vectors_and_rescues_bf16(tiny_model):
    encoder = with_offset_keys(tiny_model)
    exact, space = encoder.embed(TEXTS), space_of(encoder)
    error_before = np.abs(encoder.embed(TEXTS, dtype=torch.bfloat16) - exact).mean()
    with centred_keys(encoder, TEXTS):
        np.testing.assert_allclose(encoder.embed(TEXTS), exact, atol=1e-5)
        assert np.abs(encoder.embed(TEXTS, dtype=torch.bfloat16) - exact).mean() < error_before / 2
    assert space_of(encoder) == space


def test_rotary_keys_are_left_alone(make_model):
    encoder = with_offset_keys(make_model("roformer"))
    exact = encoder.embed(TEXTS)
    with centred_keys(encoder, TEXTS):
        np.testing.assert_array_equal(encoder.embed(TEXTS), exact)
