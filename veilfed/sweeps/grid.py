"""Which runs a sweep consists of."""

import hashlib
import itertools
import json
import math
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from veilfed.errors import VeilfedError
from veilfed.plan.loading import load_plan, parse_value
from veilfed.plan.plan import Plan

MAX_COMBINATIONS = 2_000
MAX_SITES_ALONE = 20
VALIDATION_SHARE = 0.2
_OUTER_COMMA = re.compile(r",(?![^\[\]]*\])")

POOLED, POOLED_PRIVATE, ALONE = (
    "pooled, no privacy",
    "pooled, private",
    "each site alone, no privacy",
)

Choices = Mapping[str, Sequence[Any]]
Settings = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """One line of the table: a federation with some settings, or a baseline for it."""

    settings: Settings
    plan: Plan
    """The federation's plan, with the settings in it."""
    baseline: str | None = None

    @property
    def name(self) -> str:
        settings = describe(self.settings)
        if self.baseline:
            return f"{self.baseline} ({settings})" if settings else self.baseline
        return settings or "federated"


@dataclass(frozen=True)
class Run:
    """One simulation. A baseline pools the sites' records, or takes those of `site` alone."""

    plan_json: str
    seed: int
    baseline: str | None = None
    site: int | None = None

    @cached_property
    def key(self) -> str:
        parts = [self.plan_json, self.seed, self.baseline, self.site]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @property
    def first_release_key(self) -> str:
        """0.1.0 spelt out its one default clip in the private baseline's plan."""
        tables = json.loads(self.plan_json)
        if self.baseline != POOLED_PRIVATE or "clip" in tables["privacy"]:
            return self.key
        tables["privacy"]["clip"] = 1.0
        return replace(self, plan_json=plan_json(Plan.model_validate(tables))).key


def describe(settings: Settings) -> str:
    """Settings in short, with as little of each key as tells it from the others."""
    ends = [key.rpartition(".")[2] for key in settings]
    keys = [end if ends.count(end) == 1 else key for end, key in zip(ends, settings, strict=True)]
    values = [value if isinstance(value, str) else json.dumps(value) for value in settings.values()]
    return ", ".join(f"{key}={value}" for key, value in zip(keys, values, strict=True))


def parse_choices(texts: Iterable[str]) -> dict[str, list[Any]]:
    """Turn `section.key=a,b,c` texts into lists of values. A value may be a TOML list or table."""
    choices: dict[str, list[Any]] = {}
    for text in texts:
        key, equals, values = (part.strip() for part in text.partition("="))
        if not (key and equals and values):
            raise VeilfedError(f"{text!r} is not of the form section.key=a,b,c.")
        if key in choices:
            raise VeilfedError(f"{key} is given twice. List all its values once, as a,b,c.")
        try:
            choices[key] = tomllib.loads(f"values = [{values}]")["values"]
        except (ValueError, RecursionError):
            choices[key] = [parse_value(value.strip()) for value in _OUTER_COMMA.split(values)]
    return choices


def combinations(choices: Choices) -> list[Settings]:
    for key, values in choices.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise VeilfedError(f"{key} needs a list of one or more values to try.")
        if len(set(map(repr, values))) < len(values):
            raise VeilfedError(f"{key} lists a value twice. List each once.")
    if (count := math.prod(map(len, choices.values()))) > MAX_COMBINATIONS:
        raise VeilfedError(
            f"These values make {count:,} combinations, over the limit of {MAX_COMBINATIONS:,}. "
            "Try fewer at a time."
        )
    return [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]


def table_rows(plan: Plan, vary: Choices, baselines: bool) -> list[Row]:
    """A row for each combination, then each different baseline of theirs once."""
    federated = [Row(settings, load_plan(plan, settings)) for settings in combinations(vary)]
    rows = list(federated)
    for baseline in (POOLED, POOLED_PRIVATE, ALONE) if baselines else ():
        alike: dict[str, list[Row]] = {}
        for row in federated:
            if baseline != POOLED_PRIVATE or (row.plan.clips_units):
                alike.setdefault(plan_json(baseline_plan(row.plan, baseline)), []).append(row)
        for first, *others in alike.values():
            shared = {
                key: value
                for key, value in first.settings.items()
                if len(vary[key]) > 1 and all(other.settings[key] == value for other in others)
            }
            rows.append(Row(shared if len(alike) > 1 else {}, first.plan, baseline))
    return rows


def baseline_plan(plan: Plan, baseline: str) -> Plan:
    """The plan for one site that trains by itself, with the federation's model and training."""
    tables = plan.model_dump(exclude_unset=True)
    tables.pop("site_models", None)
    tables["aggregation"] = {"strategy": "fedavg", "protection": "none"}
    tables["privacy"] = {"enabled": False, "validation_share": 0.0}
    if baseline == POOLED_PRIVATE:
        budget = plan.privacy.model_dump(include={"epsilon", "delta"})
        budget |= plan.privacy.model_dump(include={"clip"}, exclude_unset=True)
        tables["privacy"] = budget | {"validation_share": 0.0}
    if plan.one_step_rounds and "learning_rate" in plan.training.model_fields_set:
        # That rate was chosen for one step a round.
        tables["training"] |= {"local_steps": 1, "local_epochs": None}
    for key in ("dropouts", "stragglers"):
        tables.get("simulation", {}).pop(key, None)
    return Plan.model_validate(tables | {"folder": plan.folder})


def runs_of(row: Row, tuned: Settings, seed: int, sites: int, validate: bool = False) -> list[Run]:
    """The runs behind one figure: one, or one for each site alone."""
    plan = load_plan(row.plan, tuned)
    if validate and not plan.simulation.validation:
        plan = load_plan(plan, {"simulation.validation": VALIDATION_SHARE})
    text = plan_json(baseline_plan(plan, row.baseline) if row.baseline else plan)
    if row.baseline != ALONE:
        return [Run(text, seed, row.baseline)]
    count = min(sites, MAX_SITES_ALONE)
    return [Run(text, seed, ALONE, at * sites // count) for at in range(count)]


def plan_json(plan: Plan) -> str:
    """Only what is stated, since defaults depend on what is left unsaid."""
    return plan.model_dump_json(exclude_unset=True)
