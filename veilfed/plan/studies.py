"""The [statistics], [evaluation] and [study] tables. A plan with one of them trains nothing."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from veilfed.plan.section import Section
from veilfed.plan.task import Value
from veilfed.plan.user_code import check_reference
from veilfed.plan.where import check_where

MAX_BINS = 1000
MAX_GROUPS = 100
MAX_QUERIES = 1000
# Finer towards 0 and 1, where the scores of rare and of common outcomes crowd together.
PROBABILITY_EDGES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99)

Share = Annotated[float, Field(gt=0, lt=1)]


class StudyTable(Section):
    # The noise is calibrated for asking everything this often, so each spare attempt adds to it.
    attempts: int = Field(default=1, ge=1, le=100)


class StudyPlan(StudyTable):
    """What every [study] table has."""

    name: str
    where: Annotated[str, AfterValidator(check_where)] | None = None


class BuiltInStudyPlan(StudyPlan, ABC):
    @property
    @abstractmethod
    def queries(self) -> int:
        """The most that the study asks."""

    @abstractmethod
    def in_words(self) -> str:
        """What completes "The sites together ...", for whoever approves the plan."""

    def named_columns(self) -> list[str] | None:
        """Those that the study reads, apart from its filter's. None stands for all."""
        return None


class OwnStudyPlan(StudyPlan):
    """A subclass of `veilfed.Study`, in a file beside the plan."""

    name: Annotated[str, AfterValidator(check_reference)]
    queries: int = Field(default=1, ge=1, le=MAX_QUERIES)
    options: dict[str, Value | list[Value]] = Field(default_factory=dict)


class StatisticsPlan(StudyTable):
    """Counts, histograms, means and quantiles of the task's columns and its label."""

    columns: list[str] | None = Field(default=None, min_length=1)
    bins: int = Field(default=10, ge=1, le=MAX_BINS)
    quantiles: tuple[Share, ...] = Field((0.25, 0.5, 0.75), max_length=MAX_BINS)


class EvaluationPlan(StudyTable):
    """How well the model in `model.weights` does on the sites' records."""

    by: str | None = None
    # Only for a `by` column that the model does not read, and [task.columns] therefore lacks.
    categories: list[Value] | None = Field(default=None, min_length=1, max_length=MAX_GROUPS)
    edges: tuple[Share, ...] = Field(PROBABILITY_EDGES, min_length=1, max_length=MAX_BINS)
    layout: Literal[1, 2] = 2  # of the noised tables. Plans that 0.1.0 stored have the first.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.categories and not self.by:
            raise ValueError('categories belong to a subgroup column: add by = "NAME"')
        if not all(low < high for low, high in pairwise(self.edges)):
            raise ValueError("edges must rise")
        return self
