"""The [study] tables of the studies that describe: a first table, a cross-table, survival."""

from typing import Literal

from pydantic import Field

from veilfed.plan.studies import MAX_BINS, BuiltInStudyPlan, Share
from veilfed.text import listed

MAX_DESCRIBED = 200
MOST_ZOOMS = 4


class DescribePlan(BuiltInStudyPlan):
    name: Literal["describe"]
    columns: list[str] | None = Field(default=None, min_length=1, max_length=MAX_DESCRIBED)
    by: str | None = None
    quantiles: tuple[Share, ...] = Field((0.25, 0.5, 0.75), max_length=99)
    narrow: bool = True

    @property
    def queries(self) -> int:
        return MOST_ZOOMS + 2

    def in_words(self) -> str:
        columns = listed(map(repr, self.columns)) if self.columns else "their columns"
        return f"describe {columns} with counts, means and quantiles{_for_each(self.by)}"

    def named_columns(self) -> list[str] | None:
        return self.columns and [*self.columns, *filter(None, [self.by])]


class CrosstabPlan(BuiltInStudyPlan):
    name: Literal["crosstab"]
    row: str
    column: str

    @property
    def queries(self) -> int:
        return 2

    def in_words(self) -> str:
        return f"count each pair of {self.row!r} and {self.column!r}, and test for a link"

    def named_columns(self) -> list[str]:
        return [self.row, self.column]


class KaplanMeierPlan(BuiltInStudyPlan):
    name: Literal["kaplan_meier"]
    time: str
    event: str
    by: str | None = None
    times: list[float] | None = Field(default=None, min_length=1, max_length=MAX_BINS)

    @property
    def queries(self) -> int:
        return 4

    def in_words(self) -> str:
        return (
            f"estimate the share that is free of {self.event!r} as {self.time!r} goes on (a "
            f"Kaplan-Meier curve){_for_each(self.by)}"
        )

    def named_columns(self) -> list[str]:
        return [self.time, self.event, *filter(None, [self.by])]


def _for_each(by: str | None) -> str:
    return f", for each value of {by!r}" if by else ""
