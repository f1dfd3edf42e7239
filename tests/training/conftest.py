import pytest
import torch
import transformers

from isotrope.corpus import Split, read
from isotrope.encoder.model import Encoder
from isotrope.training.config import TrainConfig
from isotrope.training.loop import fit


@pytest.fixture(scope="session")
def examples(graph_folder):
    return read(graph_folder).examples(Split())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def trained(tiny_model, examples):
    """Trains a few steps, and returns the encoder and the run."""

    def train(model=tiny_model, data=examples, device="cpu", fit_with=(), **settings):
        encoder = Encoder.load(model, torch.device(device))
        usual = {"batch_size": 32, "max_steps": 4, "learning_rate": 1e-3, "precision": "fp32"}
        return encoder, fit(encoder, data, TrainConfig(**usual | settings), **dict(fit_with))

    return train


@pytest.fixture(scope="session")
def make_masked_model(make_model):
    """A tiny model with a language-model head."""

    def make(kind):
        folder = make_model(kind)
        config = transformers.AutoConfig.from_pretrained(folder)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(folder, mask_token="~").save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def everything():
    """Settings that switch on every method with a state of its own."""
    return {
        "mined_negatives": 1,
        "grouping": 2,
        "curriculum": True,
        "inverse_frequency": True,
        "temperature_schedule": "learned",
        "queue_size": 48,
        "prototypes": 4,
        "matryoshka": [16],
        "dimension_gate": True,
    }
