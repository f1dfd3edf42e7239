"""The settings that follow from the model, the data, a hardware preset and the scaling rules."""

import math

from isotrope.corpus import Examples
from isotrope.encoder.devices import DTYPES, fast_dtype
from isotrope.encoder.model import Encoder
from isotrope.training.config import TrainConfig

PRESETS = {
    "v100": {"batch_size": 1024, "chunk_size": 1024, "learning_rate": 5e-5},
    "t4": {"batch_size": 1024, "chunk_size": 512, "learning_rate": 4e-5},
    "2080ti": {"batch_size": 1024, "chunk_size": 256, "learning_rate": 3e-5},
}
_USUAL_BATCH = 128
_USUAL_TEMPERATURES = 0.02, 0.1


class Resolved(TrainConfig):
    batch_size: int
    max_length: int
    learning_rate: float
    dropout: float


def resolve(config: TrainConfig, encoder: Encoder, examples: Examples) -> Resolved:
    stated = {**PRESETS.get(config.preset or "", {}), **config.model_dump(exclude_none=True)}
    # A text with only itself to meet learns from nothing but the difference that dropout makes.
    rows = zip(examples.anchors, examples.positives, examples.negatives, strict=True)
    views = sum(a == p and not negatives for a, p, negatives in rows) > len(examples) / 2
    _refuse_the_impossible(config, encoder, examples, views)
    stated["batch_size"] = min(int(stated.get("batch_size", _USUAL_BATCH)), len(examples))
    scale = stated["batch_size"] / _USUAL_BATCH
    if config.scale_temperature:
        low, high = _USUAL_TEMPERATURES
        stated["temperature"] = min(high, max(low, config.temperature / scale))
    automatic = {
        "max_length": min(128, encoder.max_length),
        # A higher rate links entities better, and retrieves passages worse.
        "learning_rate": (1e-4 if encoder.width <= 512 else 2e-5) * math.sqrt(scale),
        "dropout": 0.1 if views else 0.0,
        "temperature_schedule": "linear" if config.curriculum else "fixed",
    }
    settings: dict[str, object] = {**automatic, **stated}
    if config.precision == "auto":
        settings["precision"] = {v: k for k, v in DTYPES.items()}[fast_dtype(encoder.device)]
    return Resolved.model_validate(settings)


def _refuse_the_impossible(
    config: TrainConfig, encoder: Encoder, examples: Examples, views: bool
) -> None:
    limit = encoder.max_length
    if config.max_length is not None and config.max_length > limit:
        raise ValueError(
            f"max_length={config.max_length} exceeds the {limit} tokens that {encoder.name} "
            f"reads; use {limit} or less"
        )
    if views and config.dropout == 0:
        raise ValueError("dropout=0 leaves bare texts with nothing to learn from; use 0.1")
    if (widest := max(config.matryoshka, default=0)) > encoder.dimension:
        raise ValueError(
            f"matryoshka has {widest}, but {encoder.name} gives {encoder.dimension} dimensions"
        )
    if config.negatives == "explicit" and not (config.mined_negatives or any(examples.negatives)):
        raise ValueError(
            'negatives="explicit" needs negatives in the data, siblings or mined_negatives'
        )
    if config.type_weight and len(set(examples.types) - {""}) < 2:
        raise ValueError("type_weight needs a graph whose entities have two or more types")
    if config.prototypes > (distinct := len(set(examples.positives)) if config.prototypes else 0):
        raise ValueError(
            f"prototypes={config.prototypes} exceeds the {distinct} distinct positives"
        )
