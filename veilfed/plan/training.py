"""The [training] table: what a site does with its records in a round."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from veilfed.plan.section import Section

MAX_LOCAL_STEPS = 1_000_000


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
    evaluate_every: int = Field(default=1, ge=1)
    engine: Literal["auto", "opacus", "tuned"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @model_validator(mode="after")
    def _momentum_is_for_sgd(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError('momentum goes with optimizer = "sgd"; Adam has its own')
        return self

    def sampling_rate(self, declared_size: float) -> float:
        return min(1.0, self.batch_size / declared_size)

    def steps_for(self, declared_size: int) -> int:
        if self.local_epochs is None:
            return self.local_steps
        return max(1, round(self.local_epochs / self.sampling_rate(declared_size)))

    def learning_rate_at(self, round_number: int, rounds: int) -> float:
        done = (round_number - 1) / rounds
        factor = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * factor[self.schedule]
