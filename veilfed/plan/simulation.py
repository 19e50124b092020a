"""The plan's [simulation] table: which data the simulated sites hold, and how they misbehave."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from protocol.roster import MAX_SITES
from veilfed.plan.section import Section

DEFAULT_SITES = 4

Paths = str | Annotated[list[str], Field(min_length=1, max_length=MAX_SITES)]
Speed = Annotated[float, Field(ge=1e-6, le=1e6)]


class Partition(Section):
    """How one file is split over the sites."""

    kind: Literal["iid", "dirichlet", "quantity", "features", "column"] = "iid"
    alpha: float = Field(default=0.5, ge=1e-3, le=1e6)
    shares: Annotated[list[Annotated[float, Field(gt=0, le=1e12)]], Field(min_length=1)] | None = (
        None
    )
    column: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _column_means_kind(cls, value: Any) -> Any:
        named = isinstance(value, dict) and value.get("column") is not None
        return {"kind": "column", **value} if named else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.kind == "column") != (self.column is not None):
            raise ValueError('kind = "column" and column = "NAME" go together')
        if self.shares is not None and self.kind in ("quantity", "column"):
            raise ValueError(f'kind = "{self.kind}" decides the sizes itself; remove shares')
        return self


class Altered(Section):
    """What is changed in the records of the first sites."""

    kind: Literal["random_labels", "shifted_labels", "transposed", "inverted", "offset"]
    sites: int = Field(ge=0, le=MAX_SITES)
    share: float = Field(default=1.0, gt=0, le=1)


class SimulationPlan(Section):
    data: Paths | None = None
    test: Paths | None = None
    validation: float = Field(default=0.0, ge=0, le=0.5)
    sites: Annotated[int, Field(ge=1, le=MAX_SITES)] | None = None
    partition: Partition = Partition()
    altered: Altered | None = None
    dropouts: float = Field(default=0.0, ge=0, lt=1)
    stragglers: float = Field(default=0.0, ge=0, lt=1)
    speeds: Annotated[list[Speed], Field(min_length=1, max_length=MAX_SITES)] | None = None

    @field_validator("partition", mode="before")
    @classmethod
    def _word_means_kind(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.data, list):
            if self.partition != Partition():
                raise ValueError(
                    "data lists one file per site, so partition does not apply: "
                    'remove it, or set it to "iid"'
                )
            if self.sites not in (None, len(self.data)):
                raise ValueError(f"sites is {self.sites}, but data lists {len(self.data)} files")
        if self.partition.shares and self.sites not in (None, len(self.partition.shares)):
            raise ValueError(
                f"sites is {self.sites}, but partition lists {len(self.partition.shares)} shares"
            )
        return self

    @property
    def site_count(self) -> int:
        """The number of sites, unless a partition by column finds it in the data."""
        if isinstance(self.data, list):
            return len(self.data)
        return self.sites or len(self.partition.shares or []) or DEFAULT_SITES
