import pytest
import torch

from isotrope.corpus import Pair, Pairs, Split
from isotrope.encoder.model import Encoder
from isotrope.training.config import TrainConfig, load_config
from isotrope.training.defaults import resolve
from isotrope.training.schedule import Schedule


def test_the_schedule_follows_steps_or_time_whichever_is_further():
    schedule = Schedule(steps=100, warmup=0.1, limit_s=75, reserved_s=5)
    schedule.tick(10)
    assert schedule.rate_factor == pytest.approx(0.05)
    schedule.steps_done = 54
    schedule.tick(11)
    assert schedule.rate_factor == pytest.approx(0.455 / 0.9)
    assert [schedule.begins_part("thirds", 3) for _ in range(2)] == [True, False]
    schedule.tick(64.6)
    assert schedule.rate_factor == pytest.approx(0.1)
    assert schedule.begins_part("thirds", 3)
    schedule.tick(70)
    assert (schedule.progress, schedule.rate_factor) == (1, 0)
    assert not schedule.begins_part("thirds", 3)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {"batch_size": 128, "learning_rate": 1e-4, "temperature": 0.05, "dropout": 0}),
        ({"batch_size": 512}, {"learning_rate": 2e-4, "temperature": 0.05}),
        ({"batch_size": 256, "scale_temperature": True}, {"temperature": 0.025}),
        ({"batch_size": 1024, "scale_temperature": True}, {"temperature": 0.02}),
        ({"batch_size": 16, "scale_temperature": True}, {"temperature": 0.1}),
        ({"preset": "t4"}, {"batch_size": 1024, "chunk_size": 512, "learning_rate": 4e-5}),
        ({"preset": "2080ti", "learning_rate": 1e-3}, {"chunk_size": 256, "learning_rate": 1e-3}),
    ],
)
def test_presets_and_scaling_rules(tiny_model, stated, expected):
    examples = Pairs("p", [Pair(f"a{n}", f"p{n}") for n in range(1100)]).examples(Split(0.0))
    encoder = Encoder.load(tiny_model, torch.device("cpu"))
    resolved = resolve(TrainConfig(**stated), encoder, examples)
    assert resolved.model_dump(include=set(expected)) == pytest.approx(expected)


def test_flags_win_over_the_file(tmp_path):
    (tmp_path / "c.toml").write_text("\ufeffepochs = 2\nbatch_size = 8\nmax_minutes = 1\n")
    config = load_config(tmp_path / "c.toml", batch_size=16, epochs=None)
    assert (config.epochs, config.batch_size, config.max_minutes) == (2, 16, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch = 2", "c.toml: unknown setting 'epoch'"),
        (
            "temperature = 0.005",
            "temperature is 0.005, but should be greater than or equal to 0.01",
        ),
        ("epochs = true", "c.toml: epochs is True"),
        ("learning_rate = nan", "learning_rate is nan"),
        ("matryoshka = [64, 0]", "matryoshka is 0"),
        ("holdout = 0.6\nvalidation = 0.4", "leave nothing to train on"),
        ("epochs: 2", "c.toml is not TOML"),
    ],
)
def test_bad_settings_are_named(tmp_path, content, message):
    (tmp_path / "c.toml").write_text(content)
    with pytest.raises(ValueError, match=message):
        load_config(tmp_path / "c.toml")
