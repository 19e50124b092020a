"""The [training], [privacy] and [aggregation] tables."""

import math
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from veilfed.plan.section import Section, optional

MAX_LOCAL_STEPS = 1_000_000
MAX_VIEWS = 64
Augmentation = Literal["flip", "flip_vertical", "rotate", "shift", "brightness"]


class TrainingPlan(Section):
    local_steps: int = Field(default=5, ge=1, le=MAX_LOCAL_STEPS)
    local_epochs: float | None = Field(default=None, gt=0, le=1000)
    batch_size: int = Field(default=64, ge=1, le=10**9)
    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: float = Field(default=0.5, gt=0, le=1e6)
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    averaging: float = Field(default=0.0, ge=0, lt=1)
    calibration_rounds: int | None = Field(default=None, ge=0)
    augment: tuple[Augmentation, ...] = optional((), max_length=5)
    views: int = optional(1, ge=1, le=MAX_VIEWS)  # of each record, averaged before it is clipped
    evaluate_every: int = Field(default=1, ge=1)
    engine: Literal["auto", "opacus", "tuned"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @model_validator(mode="after")
    def _momentum_is_for_sgd(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError('momentum goes with optimizer = "sgd"; Adam has its own')
        if self.views > 1 and not self.augment:
            raise ValueError('views need augment, such as ["flip", "shift"]')
        return self

    def sampling_rate(self, declared_size: float) -> float:
        return min(1.0, self.batch_size / declared_size)

    def steps_for(self, declared_size: int) -> int:
        if self.local_epochs is None:
            return self.local_steps
        return max(1, round(self.local_epochs / self.sampling_rate(declared_size)))

    def learning_rate_at(self, round_number: int, rounds: int) -> float:
        done = min((round_number - 1) / (rounds - (self.calibration_rounds or 0)), 1)
        factor = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * factor[self.schedule]


class PrivacyPlan(Section):
    enabled: bool = True
    epsilon: float = Field(default=3.0, gt=0, le=1000)
    delta: float = Field(default=1e-5, gt=0, lt=1)
    clip: float = Field(default=1.0, ge=1e-12, le=1e12)
    noise: Literal["local", "shared"] = "local"
    unit: Literal["record", "site"] = "record"
    max_releases: int | None = Field(default=None, ge=1, le=10**7)
    max_rows: int = Field(default=16, ge=1, le=10_000)
    score_share: float | None = Field(default=None, ge=0.001, le=0.5)
    validation_share: float | None = Field(default=None, ge=0, le=0.5)
    validate_every: int | None = Field(default=None, ge=1, le=10**7)

    @model_validator(mode="after")
    def _one_way_to_score(self) -> Self:
        if None not in (self.score_share, self.validation_share):
            raise ValueError(
                "score_share is for scoring all records, and validation_share for holding some "
                "out. Keep one"
            )
        return self

    @field_validator("epsilon", mode="before")
    @classmethod
    def _infinity_is_no_budget(cls, value: Any) -> Any:
        if value == math.inf:
            raise ValueError("it must be finite. For no privacy, set privacy.enabled = false")
        return value

    @field_validator("unit", mode="before")
    @classmethod
    def _persons_follow_from_ids(cls, value: Any) -> Any:
        if value in ("person", "user", "patient"):
            raise ValueError("for privacy per person, leave it out and name an id column: task.id")
        return value


class AggregationPlan(Section):
    strategy: str = "feddaaw"
    options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    weights: Literal["size", "feddaaw", "feddaaw-paper"] | None = None
    private_steps: int | None = Field(default=None, ge=1, le=10**7)
    public_data: str | None = None
    protection: Literal["masks", "masks+he", "none"] = "masks"
    key_holder: str | None = None
    cohort: int | None = Field(default=None, ge=1)
    draw: Literal["rotation", "independent"] | None = None
    min_sites: int | None = Field(default=None, ge=1)
    colluders: int | None = Field(default=None, ge=0)
    asynchronous: bool = False
    max_age: int = Field(default=2, ge=0, le=99)
    compression: Literal["none", "sign", "random-k", "top-k", "low-rank"] = "none"
    bits: Literal[32, 16, 8] = 32
    keep: float = Field(default=0.1, gt=0, le=1)
    rank: int = Field(default=4, ge=1)
    sign_step: float = Field(default=0.01, gt=0)

    @property
    def own_strategy(self) -> bool:
        """Whether the strategy is the user's code, named as "module:Class"."""
        return ":" in self.strategy
