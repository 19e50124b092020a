"""The plan: everything that the parties to a run agree on."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, Field, field_validator

from veilfed.plan.descriptive import CrosstabPlan, DescribePlan, KaplanMeierPlan
from veilfed.plan.model import ModelPlan
from veilfed.plan.regression import CoxPlan, GlmPlan
from veilfed.plan.section import Section, optional
from veilfed.plan.settings import AggregationPlan, PrivacyPlan, TrainingPlan
from veilfed.plan.simulation import SimulationPlan
from veilfed.plan.studies import EvaluationPlan, OwnStudyPlan, StatisticsPlan, StudyTable
from veilfed.plan.task import MAX_COLUMNS, Column, TaskPlan
from veilfed.plan.where import check_where

MAX_ROUNDS = 1_000_000

AnyBuiltInStudy = DescribePlan | CrosstabPlan | GlmPlan | KaplanMeierPlan | CoxPlan
BUILT_IN_STUDIES = {
    get_args(table.model_fields["name"].annotation)[0]: table for table in get_args(AnyBuiltInStudy)
}


class FilterPlan(Section):
    """The rows that a run reads. `columns` are those that only `where` needs."""

    where: Annotated[str, AfterValidator(check_where)]
    columns: dict[str, Column] = Field(default={}, max_length=MAX_COLUMNS)


class Plan(Section):
    version: int = Field(default=1, ge=1, le=1)
    rounds: int = Field(default=40, ge=1, le=MAX_ROUNDS)
    task: TaskPlan
    filter: FilterPlan | None = optional()
    model: ModelPlan = Field(default_factory=ModelPlan)
    site_models: dict[str, ModelPlan] = Field(default_factory=dict)
    training: TrainingPlan = Field(default_factory=TrainingPlan)
    privacy: PrivacyPlan = Field(default_factory=PrivacyPlan)
    aggregation: AggregationPlan = Field(default_factory=AggregationPlan)
    simulation: SimulationPlan = Field(default_factory=SimulationPlan)
    statistics: StatisticsPlan | None = None
    evaluation: EvaluationPlan | None = None
    study: AnyBuiltInStudy | OwnStudyPlan | None = None
    # Where the plan's paths start. Each party has its own, so it is no part of the agreement.
    folder: Path = Field(default=Path(), exclude=True)

    @field_validator("study", mode="before")
    @classmethod
    def _name_chooses_the_keys(cls, table: Any) -> Any:
        """Left to itself, pydantic would report the faults of every kind of study."""
        if table is None or isinstance(table, StudyTable):
            return table
        name = table.get("name") if isinstance(table, dict) else None
        if not isinstance(name, str) or ":" in name:
            return OwnStudyPlan.model_validate(table)
        if name not in BUILT_IN_STUDIES:
            raise ValueError(
                f"there is no study {name!r:.80}. Choose from {', '.join(BUILT_IN_STUDIES)}, or "
                'name your own as "module:name"'
            )
        keys = BUILT_IN_STUDIES[name].model_fields
        for key in (str(key) for key in table if key not in keys):
            close = difflib.get_close_matches(key, keys, n=1)
            hint = f"Try {close[0]!r}" if close else f"Its keys are {', '.join(keys)}"
            raise ValueError(f"{name} has no key {key!r:.80}. {hint}")
        return BUILT_IN_STUDIES[name].model_validate(table)

    @property
    def own_study(self) -> OwnStudyPlan | None:
        """The [study] table, if it names the user's code."""
        return self.study if isinstance(self.study, OwnStudyPlan) else None

    @property
    def unit(self) -> str:
        """What the guarantee hides: one record, all rows of one person, or a whole site."""
        if self.privacy.unit == "site":
            return "site"
        return "person" if self.task.id else "record"

    @property
    def most_rows(self) -> int | None:
        """How many of a person's rows one computation reads, where that is limited."""
        return self.privacy.max_rows if self.task.id and self.privacy.enabled else None

    @property
    def study_table(self) -> StudyTable | None:
        """None for a plan that trains."""
        return self.statistics or self.evaluation or self.study

    @property
    def read_columns(self) -> list[str]:
        """All that the run reads of a table, but for the id."""
        task, more = self.task, self.filter.columns if self.filter else {}
        return list(dict.fromkeys([*task.columns, *task.label_columns, *more]))

    @property
    def own_code(self) -> list[str]:
        """The user's functions and classes that the plan names, each as "module:name"."""
        models = [self.model, *self.site_models.values()]
        names = [name for model in models for name in (model.factory, model.loss, model.metric)]
        names += [self.aggregation.strategy, self.study.name if self.study else None]
        return sorted({name for name in names if name and ":" in name})

    @property
    def clips_units(self) -> bool:
        """Whether each record's or person's own gradient is clipped and noised."""
        return self.privacy.enabled and self.unit != "site"

    @property
    def one_step_rounds(self) -> bool:
        """Whether sites send one gradient, and the optimizer runs on the sum."""
        return self.privacy.noise == "shared" and self.unit != "site"

    @property
    def shares_noise(self) -> bool:
        return self.privacy.enabled and self.privacy.noise == "shared"

    def with_values(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def for_site(self, site: str) -> Self:
        """The plan with the site's own model, where it has one."""
        return self.model_copy(update={"model": self.site_models.get(site, self.model)})
