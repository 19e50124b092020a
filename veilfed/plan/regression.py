"""The [study] tables of the regressions."""

from typing import Literal

from veilfed.plan.studies import BuiltInStudyPlan

QUERIES = 12


class GlmPlan(BuiltInStudyPlan):
    name: Literal["glm"]
    formula: str
    family: Literal["gaussian", "binomial", "poisson"] = "gaussian"
    offset: str | None = None
    site_effects: bool = False

    @property
    def queries(self) -> int:
        return QUERIES

    def in_words(self) -> str:
        kind = {"gaussian": "linear", "binomial": "logistic", "poisson": "Poisson"}[self.family]
        return f"fit the {kind} regression {self.formula!r}"


class CoxPlan(BuiltInStudyPlan):
    name: Literal["cox"]
    formula: str
    time: str
    event: str
    site_effects: bool = False

    @property
    def queries(self) -> int:
        return QUERIES

    def in_words(self) -> str:
        return f"estimate how {self.formula!r} changes the hazard of {self.event!r}"
