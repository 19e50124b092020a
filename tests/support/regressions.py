"""A made-up cohort with known coefficients, and regressions on it without masks or files."""

import numpy as np
import pandas as pd

from veilfed.data.loading import load_records
from veilfed.workloads.unmasked import UnmaskedStudy

COLUMNS = {
    "age": {"range": [0, 120]},
    "dose": {"range": [0, 5000]},
    "sex": {"categories": ["f", "m"]},
    "ward": {"categories": ["north", "south", "east"]},
    "pressure": {"range": [0, 300]},
    "ill": {"categories": [0, 1]},
    "visits": {"range": [0, 500]},
    "years": {"range": [0, 10]},
    "days": {"range": [0, 10_000]},
    "died": {"range": [0, 1]},
}
# On the link's scale. For the pressure they are ten times as large.
EFFECTS = {"age": 0.04, "sex[T.m]": -0.5}


def cohort(rows, seed=0, rows_a_person=3):
    """Only age and sex matter. A tenth of the doses are missing."""
    random = np.random.default_rng(seed)
    age, is_male = random.normal(55, 12, rows).clip(18, 100).round(), random.random(rows) < 0.5
    predictor = EFFECTS["age"] * (age - 55) + EFFECTS["sex[T.m]"] * is_male
    years, person = random.uniform(0.5, 2, rows).round(2), np.arange(rows) // rows_a_person
    life = 1500 * random.weibull(1.5, rows) * np.exp(-predictor / 1.5)
    end = random.uniform(500, 3000, rows)
    dose = np.exp(random.normal(3, 0.6, rows)).round(1)
    return pd.DataFrame(
        {
            "age": age,
            "dose": np.where(random.random(rows) < 0.1, np.nan, dose),
            "sex": np.where(is_male, "m", "f"),
            "ward": random.choice(["north", "south", "east"], rows, p=[0.5, 0.3, 0.2]),
            "pressure": (120 + 10 * predictor + random.normal(0, 10, rows)).round(2),
            "ill": (random.logistic(size=rows) < predictor) * 1,
            "visits": random.poisson(years * np.exp(predictor)),
            "years": years,
            "days": np.ceil(np.minimum(life, end)),
            "died": (life <= end) * 1,
            "person": person,
            "site": np.array(list("abcd"))[person % 4],
        }
    )


def study_of(table, privacy, id=None, columns=COLUMNS, **study):
    """The study, and each site's records."""
    task = {"columns": columns} | ({"id": id} if id else {})
    frames = dict(list(table.groupby("site")))
    sizes = {site: frame[id].nunique() if id else len(frame) for site, frame in frames.items()}
    study = {key: value for key, value in study.items() if value is not None}
    run = UnmaskedStudy({"task": task, "study": study, "privacy": privacy}, sizes)
    return run, {site: load_records(frame, run.plan.task) for site, frame in frames.items()}


def fit(table, privacy, seed=0, **keys):
    run, sites = study_of(table, privacy, **keys)
    return run.result(sites, seed)


def table_of(result):
    assert result["declined"] is None, result["declined"]
    return pd.DataFrame(result["table"]).set_index("term").astype(float)
