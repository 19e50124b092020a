"""Made-up patients with follow-up, and the five built-in studies of them."""

import numpy as np
import pandas as pd

from veilfed.data.loading import load_records
from veilfed.workloads.unmasked import UnmaskedStudy

COLUMNS = {
    "age": {"range": [0, 120]},
    "marker": {"range": [0, 500]},
    "stage": {"categories": [1, 2, 3]},
    "arm": {"categories": ["control", "treated"]},
    "days": {"range": [0, 4000]},
    "died": {"categories": [0, 1]},
}
STUDIES = {
    "describe": {"columns": ["age", "marker", "stage"], "by": "arm"},
    "crosstab": {"row": "arm", "column": "stage"},
    "glm": {"formula": "died ~ age + arm", "family": "binomial"},
    "kaplan_meier": {"time": "days", "event": "died", "by": "arm"},
    "cox": {"formula": "age + arm", "time": "days", "event": "died"},
}


def cohort(count=2000, seed=0):
    """The treated live longer. A tenth lack their marker or their stage."""
    random = np.random.default_rng(seed)
    age, treated = random.normal(60, 11, count).round(), random.random(count) < 0.4
    lifetime = random.exponential(900 * np.exp(0.5 * treated - 0.02 * (age - 60)))
    censored = np.minimum(random.uniform(0, 3000, count), 1826)
    table = pd.DataFrame(
        {
            "age": age,
            "marker": np.exp(random.normal(1.5 + 0.1 * treated, 0.5, count)).round(3),
            "stage": random.choice([1, 2, 3], count, p=[0.5, 0.3, 0.2]),
            "arm": np.where(treated, "treated", "control"),
            "days": np.floor(np.minimum(lifetime, censored)),
            "died": (lifetime <= censored).astype(int),
            "person": np.arange(count) // 3,
        }
    )
    for name in ("marker", "stage"):
        table[name] = table[name].mask(random.random(count) < 0.1)
    return table


def dealt(table, sites=4):
    return [table.iloc[rows] for rows in np.array_split(np.arange(len(table)), sites)]


def study_plan(name, task_columns=COLUMNS, id=None, privacy=None, **keys):
    return {
        "task": {"columns": task_columns} | ({"id": id} if id else {}),
        "privacy": privacy or {"epsilon": 3},
        "study": {"name": name, **STUDIES[name], **keys},
    }


def unmasked(plan, table):
    """The study, and the table's records at four sites."""
    tables = dict(zip("abcd", dealt(table), strict=True))
    study = UnmaskedStudy(plan, {site: len(own) for site, own in tables.items()})
    return study, {site: load_records(own, study.plan.task) for site, own in tables.items()}
