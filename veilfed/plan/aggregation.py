"""The [aggregation] table: who takes part in a round, and how their vectors are combined."""

from typing import Literal

from pydantic import Field

from veilfed.plan.section import Section


class AggregationPlan(Section):
    strategy: str = "feddaaw"
    options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    weights: Literal["size", "feddaaw", "feddaaw-paper"] | None = None
    private_steps: int | None = Field(default=None, ge=1, le=10**7)
    public_data: str | None = None
    protection: Literal["masks", "masks+he", "none"] = "masks"
    key_holder: str | None = None
    cohort: int | None = Field(default=None, ge=1)
    min_sites: int | None = Field(default=None, ge=1)
    colluders: int | None = Field(default=None, ge=0)
    compression: Literal["none", "sign", "random-k", "top-k", "low-rank"] = "none"
    bits: Literal[32, 16, 8] = 32
    keep: float = Field(default=0.1, gt=0, le=1)
    rank: int = Field(default=4, ge=1)
    sign_step: float = Field(default=0.01, gt=0)

    @property
    def own_strategy(self) -> bool:
        """Whether the strategy is the user's code, named as "module:Class"."""
        return ":" in self.strategy
