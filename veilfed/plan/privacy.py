"""The [privacy] table: the guarantee that each site gets."""

from typing import Literal

from pydantic import Field

from veilfed.plan.section import Section


class PrivacyPlan(Section):
    enabled: bool = True
    epsilon: float = Field(default=3.0, gt=0, le=1000)
    delta: float = Field(default=1e-5, gt=0, lt=1)
    clip: float = Field(default=1.0, ge=1e-12, le=1e12)
    noise: Literal["local", "shared"] = "local"
    unit: Literal["record", "site"] = "record"
    max_releases: int | None = Field(default=None, ge=1, le=10**7)
    validation_share: float = Field(default=0.1, ge=0, le=0.5)
    validate_every: int | None = Field(default=None, ge=1, le=10**7)
