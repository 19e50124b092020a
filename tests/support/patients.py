"""A made-up table of patients, and a plan for it."""

import numpy as np
import pandas as pd


def patients(count=3000, seed=0):
    """The outcome follows age, and less closely among smokers. Some values are missing."""
    rng = np.random.default_rng(seed)
    age, smoker = rng.normal(55, 12, count).round().clip(20, 95), rng.random(count) < 0.3
    risk = (age - 55) / np.where(smoker, 15, 5)
    table = pd.DataFrame(
        {
            "age": age,
            "cost": np.exp(rng.normal(6, 1, count)).round(2),
            "smoker": np.where(smoker, "yes", "no"),
            "ward": rng.choice(["north", "south", "east"], count, p=[0.5, 0.3, 0.2]),
            "sex": rng.choice(["f", "m"], count),
            "ill": np.where(rng.logistic(size=count) < risk, "yes", "no"),
            "patient": rng.integers(count // 3, size=count),
        }
    )
    for name in ("cost", "ward"):
        table.loc[rng.random(count) < 0.1, name] = None
    return table


def patients_task(**changes):
    columns = {
        "age": {"range": [20, 100], "typical": [40, 70]},
        "cost": {"range": [1, 100_000], "log": True},
        "smoker": {"categories": ["no", "yes"]},
        "ward": {"categories": ["north", "south", "east"]},
    }
    return {"label": "ill", "classes": ["no", "yes"], "columns": columns, **changes}
