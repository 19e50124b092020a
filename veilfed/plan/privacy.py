"""The [privacy] table: the guarantee that each site gets."""

import math
from typing import Any, Literal

from pydantic import Field, field_validator

from veilfed.plan.section import Section


class PrivacyPlan(Section):
    enabled: bool = True
    epsilon: float = Field(default=3.0, gt=0, le=1000)
    delta: float = Field(default=1e-5, gt=0, lt=1)
    clip: float = Field(default=1.0, ge=1e-12, le=1e12)
    noise: Literal["local", "shared"] = "local"
    unit: Literal["record", "site"] = "record"
    max_releases: int | None = Field(default=None, ge=1, le=10**7)
    max_rows: int = Field(default=16, ge=1, le=10_000)
    validation_share: float = Field(default=0.1, ge=0, le=0.5)
    validate_every: int | None = Field(default=None, ge=1, le=10**7)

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
