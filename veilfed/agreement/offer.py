"""What a site publishes of a data set. Its operator states all of it, and no run can change it."""

from typing import Annotated, Literal

from pydantic import Field

from protocol.roster import MAX_DECLARED_SIZE
from veilfed.plan.plan import Plan
from veilfed.plan.section import Section
from veilfed.plan.task import MAX_CATEGORIES, MAX_COLUMNS, Shape, Value

Kind = Literal["study", "training", "evaluation"]
KINDS: tuple[Kind, ...] = ("study", "training", "evaluation")
MAX_TEST_SHARE = 0.5

Codes = Annotated[list[Value], Field(min_length=1, max_length=MAX_CATEGORIES)]


def kind_of(plan: Plan) -> Kind:
    return "evaluation" if plan.evaluation else "study" if plan.study_table else "training"


class Offer(Section):
    """`size` counts units of privacy. With an `id`, `rows` is the most that they have in all."""

    size: int = Field(ge=1, le=MAX_DECLARED_SIZE)
    rows: int = Field(ge=1)
    id: str | None = None
    test_share: float = Field(default=0.0, ge=0, le=MAX_TEST_SHARE)
    columns: list[str] = Field(default=[], max_length=MAX_COLUMNS)
    codes: dict[str, Codes] = Field(default_factory=dict)
    shape: Shape | None = None  # of a record, where that is an image or an array

    def held_out(self, plan: Plan) -> bool | None:
        """Whether the run reads the test share alone, or all but that. A study reads both."""
        if not self.test_share or kind_of(plan) == "study":
            return None
        return kind_of(plan) == "evaluation"

    def encoded_bytes(self, plan: Plan) -> int:
        """Of a table of the declared size, and of the few more rows that any size allows."""
        more = plan.filter.columns.values() if plan.filter else ()
        return 4 * (plan.task.encoded_width + sum(c.width for c in more)) * (self.rows + 10)

    def size_for(self, plan: Plan) -> int:
        share = {None: 1, True: self.test_share, False: 1 - self.test_share}[self.held_out(plan)]
        return max(1, round(self.size * share))
