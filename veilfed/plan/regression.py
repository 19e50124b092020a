"""The [study] tables of the regressions."""

from typing import Literal

from pydantic import field_validator

from veilfed.plan.formula import parse_factor, parse_formula
from veilfed.plan.studies import BuiltInStudyPlan

# A private fit asks about seven. One without privacy goes on until it has converged.
QUERIES = 32


class RegressionPlan(BuiltInStudyPlan):
    formula: str
    site_effects: bool = False

    @property
    def queries(self) -> int:
        return QUERIES

    def named_columns(self) -> list[str]:
        formula = parse_formula(self.formula)
        factors = [formula.outcome, *(factor for term in formula.terms for factor in term)]
        return [factor.column for factor in factors if factor]


class GlmPlan(RegressionPlan):
    name: Literal["glm"]
    family: Literal["gaussian", "binomial", "poisson"] = "gaussian"
    offset: str | None = None

    @field_validator("formula")
    @classmethod
    def _has_an_outcome(cls, text: str) -> str:
        if parse_formula(text).outcome is None:
            raise ValueError('it needs an outcome, as in "died ~ age + sex"')
        return text

    @field_validator("offset")
    @classmethod
    def _is_a_column(cls, text: str | None) -> str | None:
        if text is not None:
            parse_factor(text)
        return text

    def named_columns(self) -> list[str]:
        offset = [] if self.offset is None else [parse_factor(self.offset).column]
        return [*super().named_columns(), *offset]

    def in_words(self) -> str:
        kind = {"gaussian": "linear", "binomial": "logistic", "poisson": "Poisson"}[self.family]
        return f"fit the {kind} regression {self.formula!r}{_with_sites(self)}"


class CoxPlan(RegressionPlan):
    name: Literal["cox"]
    time: str
    event: str

    @field_validator("formula")
    @classmethod
    def _has_only_inputs(cls, text: str) -> str:
        formula = parse_formula(text)
        if formula.outcome or not formula.terms:
            raise ValueError(
                'list only the inputs, as in "age + sex". The outcome is time and event'
            )
        return text

    def named_columns(self) -> list[str]:
        return [*super().named_columns(), self.time, self.event]

    def in_words(self) -> str:
        change = f"how {self.formula!r} changes the hazard of {self.event!r}"
        return f"estimate {change}{_with_sites(self)}"


def _with_sites(plan: RegressionPlan) -> str:
    return ", with an effect for each site" * plan.site_effects
