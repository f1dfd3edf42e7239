"""The record that a trained model's folder keeps of its run."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from isotrope.encoder.settings import ModelError, read_json
from isotrope.training.loop import TrainingRun

FORMAT_VERSION = 1
RECORD_FILE = "isotrope.json"


def write_record(folder: Path, base: str, holdout: float, run: TrainingRun, **more: object) -> None:
    figures = asdict(replace(run, prototypes=None))
    del figures["prototypes"]  # they have a file of their own
    record = {
        "format_version": FORMAT_VERSION,
        "base": base,
        "holdout": holdout,
        "run": figures | {"config": run.config.model_dump()},
        **more,
    }
    (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def recorded_holdout(model: str) -> float | None:
    """The share of the data that `model` has never seen, or None if Isotrope did not train it."""
    record = _read_record(model)
    return None if record is None else float(record["holdout"])


def recorded_matryoshka(model: str) -> list[int]:
    """The widths that the last run trained its vectors to be cut to."""
    return list((_read_record(model) or {}).get("run", {}).get("config", {}).get("matryoshka", ()))


def _read_record(model: str) -> Any:
    record = read_json(model, RECORD_FILE)
    if record is not None and record.get("format_version") != FORMAT_VERSION:
        raise ModelError(
            f"{model} has format version {record.get('format_version')}, and this Isotrope "
            f"reads {FORMAT_VERSION}; upgrade Isotrope"
        )
    return record
