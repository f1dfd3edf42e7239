"""The settings of a training run. `None` leaves a setting to `defaults.resolve`."""

from pathlib import Path
from typing import Annotated, Literal

import tomli
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

LOWEST_TEMPERATURE = 0.01

Count = Annotated[int, Field(ge=1, le=2**24)]
Share = Annotated[float, Field(ge=0, lt=1)]
Temperature = Annotated[float, Field(ge=LOWEST_TEMPERATURE)]
Weight = Annotated[float, Field(ge=0)]


class TrainConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    # The run
    epochs: int = Field(default=3, ge=1)
    max_steps: int | None = Field(default=None, ge=1)
    max_minutes: float | None = Field(default=None, gt=0)
    batch_size: int | None = Field(default=None, ge=2, le=2**16)
    max_length: int | None = Field(default=None, ge=4)
    learning_rate: float | None = Field(default=None, gt=0, lt=1)
    warmup: Share = 0.1
    weight_decay: Weight = 0.01
    dropout: Share | None = None
    holdout: Share = 0.1
    validation: Share | None = None
    validations: Count = 3
    checkpoint_minutes: float = Field(default=5.0, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    query_prompt: str | None = None
    document_prompt: str | None = None

    # Examples
    positives: list[str] | None = None
    siblings: int = Field(default=0, ge=0, le=64)
    grouping: int = Field(default=0, ge=0, le=64)
    mined_negatives: int = Field(default=0, ge=0, le=64)
    mining_skip: int = Field(default=0, ge=0, le=512)
    mining_window: int = Field(default=30, ge=1, le=512)
    mining_margin: float = Field(default=0.0, ge=-2, le=2)
    mining_rounds: Count = 2
    inverse_frequency: bool = False
    curriculum: bool = False

    # The loss
    loss: Literal["infonce", "triplet"] = "infonce"
    negatives: Literal["both", "batch", "explicit"] = "both"
    symmetric: bool = True
    temperature: Temperature = 0.05
    temperature_schedule: Literal["fixed", "linear", "learned"] | None = None
    final_temperature: Temperature = 0.02
    scale_temperature: bool = False
    triplet_margin: float = Field(default=0.2, gt=0, le=2)
    alignment_weight: Weight = 0.0
    uniformity_weight: Weight = 0.0
    orthogonal_weight: Weight = 0.0
    type_weight: Weight = 0.0
    mlm_weight: Weight = 0.0
    matryoshka: list[Count] = Field(default_factory=list)
    queue_size: int = Field(default=0, ge=0, le=2**20)
    momentum: Share = 0.99
    prototypes: int = Field(default=0, ge=0, le=2**16)
    prototype_weight: Weight = 0.1
    gumbel_temperature: float = Field(default=0.5, gt=0)

    # Heads
    layer_fusion: int = Field(default=0, ge=0)
    dimension_gate: bool = False
    character_fusion: bool = False

    # Hardware
    preset: Literal["v100", "t4", "2080ti"] | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    chunk_size: Count | None = None
    gradient_checkpointing: bool = False
    cuda_graphs: bool = False

    @model_validator(mode="after")
    def _check_combinations(self) -> "TrainConfig":
        if self.holdout + (self.validation or 0) >= 1:
            raise ValueError("holdout and validation together leave nothing to train on")
        if self.mined_negatives > self.mining_window:
            raise ValueError("mined_negatives cannot exceed mining_window")
        if self.negatives == "batch" and (self.mined_negatives or self.siblings):
            raise ValueError('negatives="batch" would ignore mined_negatives and siblings')
        if self.loss == "triplet" and self.temperature_schedule == "learned":
            raise ValueError('loss="triplet" has no temperature to learn')
        if self.prototypes == 1:
            raise ValueError("prototypes must be 0, or 2 or more")
        return self


def load_config(path: Path | None = None, **overrides: object) -> TrainConfig:
    """The settings of a TOML file, with each override that is not None laid over them."""
    stated: dict[str, object] = {}
    if path is not None:
        try:
            stated = tomli.loads(path.read_text(encoding="utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None
    overrides = {name: value for name, value in overrides.items() if value is not None}
    try:
        return TrainConfig.model_validate(stated | overrides)
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        if not problem["loc"]:
            raise problem["ctx"]["error"] from None
        name = str(problem["loc"][0])
        where = "" if name in overrides else f"{path}: "
        if problem["type"] == "extra_forbidden":
            known = ", ".join(TrainConfig.model_fields)
            raise ValueError(f"{where}unknown setting {name!r}; the settings are {known}") from None
        reason = problem["msg"].removeprefix("Input ")
        raise ValueError(f"{where}{name} is {problem['input']!r}, but {reason}") from None
