"""The settings of `coverage.py`: simulated sites with known coefficients, and the plain fits."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

MODELS = ("linear", "logistic", "poisson", "cox")
FAMILIES = {"linear": "gaussian", "logistic": "binomial", "poisson": "poisson"}
# For one deviation of a number, or for a category. The zeros are the true nulls.
EFFECTS = (0.4, 0.0, -0.3, 0.0, 0.25, -0.2, 0.15, 0.3, 0.0, -0.4)
SITE_EFFECTS = (0.0, 0.4, -0.3, 0.0)


@dataclass(frozen=True)
class Setting:
    sizes: tuple[int, ...]  # in records, or in persons
    epsilon: float
    numbers: int
    flags: int
    noise: str = "local"
    looseness: float = 1.0  # a number's range is 5 deviations each way, times this
    unlike: bool = (
        False  # sites differ in their columns and outcomes, and the model has an interaction
    )
    skewed: bool = False  # columns are log-normal, errors exponential and counts overdispersed
    missing: float = 0.0  # the share of rows that lack a value, more often where x0 is large
    most_rows: int = 1  # a person has up to this many, whose outcomes go together
    rare: bool = False  # 3% have an event. A linear model has rare large errors


SETTINGS = {
    "plain": Setting((1250,) * 4, 1, 7, 3),
    "shared noise": Setting((1250,) * 4, 1, 7, 3, noise="shared"),
    "small": Setting((250,) * 4, 2, 2, 2),
    "large, loose ranges": Setting((12_500,) * 4, 0.5, 2, 1, looseness=100),
    "unlike sites": Setting((3200, 1600, 800, 400), 1, 2, 1, unlike=True),
    "skewed, missing": Setting((1500,) * 4, 1, 3, 2, skewed=True, missing=0.15),
    "persons": Setting((500,) * 4, 3, 3, 1, most_rows=5),
    "rare": Setting((2500,) * 4, 1, 3, 1, rare=True),
}


def plan_for(model: str, setting: Setting) -> dict:
    half = 5 * setting.looseness
    low, high = (0, 400) if setting.skewed else (50 - 10 * half, 50 + 10 * half)
    columns = {f"x{at}": {"range": [low, high]} for at in range(setting.numbers)}
    columns |= {f"g{at}": {"categories": [0, 1]} for at in range(setting.flags)}
    formula = " + ".join([*columns, *["x0:g0"] * setting.unlike])
    study = {"name": "glm", "formula": f"y ~ {formula}", "family": FAMILIES.get(model)}
    if model == "linear":
        columns["y"] = {"range": [-10 * half, 10 * half]}
    elif model == "poisson":
        columns |= {"y": {"range": [0, 40 * half]}, "years": {"range": [0.1, 2 * half]}}
        study["offset"] = "log(years)"
    else:
        columns["y"] = {"categories": [0, 1]}
    if model == "cox":
        columns["time"] = {"range": [0, 2 * half]}
        study = {"name": "cox", "formula": formula, "time": "time", "event": "y"}
    return {
        "study": study | {"site_effects": setting.unlike},
        "task": {"columns": columns} | ({"id": "person"} if setting.most_rows > 1 else {}),
        "privacy": {"epsilon": setting.epsilon, "noise": setting.noise},
    }


def draw(
    model: str, setting: Setting, random: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    """All sites' rows, their design matrix, and the true coefficients."""
    units = sum(setting.sizes)
    person = np.arange(units).repeat(random.integers(1, setting.most_rows + 1, units))
    site = np.arange(len(setting.sizes)).repeat(setting.sizes)[person]
    rows, count = len(person), setting.numbers + setting.flags
    normal = 0.3**0.5 * random.normal(size=units)[person] + 0.7**0.5 * random.normal(
        size=(count, rows)
    )
    normal += setting.unlike * np.array([0, 0.8, -0.6, 0.4])[site]

    columns, truth, predictor = {}, {}, np.zeros(rows)
    for at, effect in enumerate(EFFECTS[:count]):
        if at < setting.numbers:
            name, term = f"x{at}", f"x{at}"
            values = 10 * np.exp(0.7 * normal[at]) if setting.skewed else 50 + 10 * normal[at]
            values, middle, truth[term] = (
                values.clip(0, 400) if setting.skewed else values,
                13 if setting.skewed else 50,
                effect / (20 if setting.skewed else 10),
            )
        else:
            name, term = f"g{at - setting.numbers}", f"g{at - setting.numbers}[T.1]"
            values, middle, truth[term] = (normal[at] > 0.4 * (at - setting.numbers)) * 1, 0, effect
        columns[name] = values
        predictor += truth[term] * (values - middle)
    design = dict(zip(truth, columns.values(), strict=True))
    if setting.unlike:
        design["x0:g0[T.1]"], truth["x0:g0[T.1]"] = columns["x0"] * columns["g0"], 0.015
        predictor += 0.015 * (columns["x0"] - 50) * columns["g0"]
        truth["g0[T.1]"] -= 0.015 * 50
        for at, effect in enumerate(SITE_EFFECTS[1:], 1):
            design[f"site[site{at}]"], truth[f"site[site{at}]"] = (site == at) * 1, effect
        predictor += np.array(SITE_EFFECTS)[site]
    predictor += {"linear": 0, "logistic": -0.6, "poisson": 0.2, "cox": 0}[model]
    predictor -= setting.rare * {"linear": 0, "logistic": 3.1, "poisson": 3.9, "cox": 3.6}[model]
    if model != "cox":
        truth["Intercept"] = predictor[0] - sum(
            truth[t] * values[0] for t, values in design.items()
        )
        design["Intercept"] = np.ones(rows)

    together = 0.4 * (setting.most_rows > 1)
    luck = together**0.5 * random.normal(size=units)[person] + (
        1 - together
    ) ** 0.5 * random.normal(size=rows)
    frame = pd.DataFrame(columns | _outcome(model, setting, predictor, luck, random))
    if setting.missing:
        gaps = random.random(rows) < 2 * setting.missing * ndtr(normal[0])
        frame["x1"] = frame["x1"].mask(gaps)
    return frame.assign(person=person, site=site), pd.DataFrame(design), pd.Series(truth)


def _outcome(
    model: str,
    setting: Setting,
    predictor: np.ndarray,
    luck: np.ndarray,
    random: np.random.Generator,
) -> dict:
    """Each row follows the model, however its `luck` goes with that of other rows."""
    rows, uniform = len(luck), ndtr(luck)
    if model == "linear":
        errors = -np.log(uniform) - 1 if setting.skewed else luck
        return {
            "y": predictor + errors * np.where(setting.rare & (random.random(rows) < 0.03), 5, 1)
        }
    if model == "logistic":
        return {"y": (uniform < expit(predictor)) * 1}
    if model == "cox":  # a Weibull baseline, so the hazard is not constant in any interval
        time = 2 * (-np.log(uniform) * np.exp(-predictor)) ** (1 / 1.5)
        end = random.uniform(0.5, 4, rows)
        return {"time": np.minimum(time, end), "y": (time <= end) * 1}
    years = random.uniform(0.5, 1.5, rows)
    mean = years * np.exp(predictor) * (random.gamma(2, 0.5, rows) if setting.skewed else 1)
    if setting.most_rows == 1:
        return {"y": random.poisson(mean), "years": years}
    counts, chance = np.zeros(rows, int), np.exp(-mean)
    below = chance.copy()
    for count in range(1, 60):
        counts += uniform > below
        chance *= mean / count
        below += chance
    return {"y": counts, "years": years}


def plain_fit(model: str, frame: pd.DataFrame, design: pd.DataFrame, robust: bool) -> pd.DataFrame:
    """Maximum likelihood on the pooled complete rows; for "cox", of the partial likelihood.

    `robust` gives errors by a sandwich over persons.
    """
    complete = frame.notna().all(axis=1)
    frame, design = frame[complete], design[complete]
    if model == "cox":
        frame = frame.sort_values("time", ascending=False)
        design = design.loc[frame.index] - design.mean()
    x, y = design.to_numpy(float), frame["y"].to_numpy(float)
    offset, estimate = (
        np.log(frame["years"].to_numpy()) if "years" in frame else 0,
        np.zeros(x.shape[1]),
    )
    for _ in range(50):
        predictor = x @ estimate + offset
        if model == "cox":
            scores, information = _partial_likelihood(
                x, y, np.exp(predictor), frame["time"].to_numpy()
            )
        else:
            mean = {"linear": np.positive, "logistic": expit, "poisson": np.exp}[model](predictor)
            slope = {"linear": 1, "logistic": mean * (1 - mean), "poisson": mean}[model]
            scores, information = x * (y - mean)[:, None], (x.T * slope) @ x
        move = np.linalg.solve(information, scores.sum(axis=0))
        estimate += move / max(1, np.abs(x @ move).max() / 3 * (model != "linear"))
        if move @ information @ move < 1e-8:
            break
    covariance = np.linalg.inv(information)
    if robust:
        persons = pd.DataFrame(scores).groupby(frame["person"].to_numpy()).sum().to_numpy()
        covariance = covariance @ persons.T @ persons @ covariance
    elif model == "linear":
        covariance *= np.var(y - x @ estimate)
    return pd.DataFrame({"estimate": estimate, "error": np.diag(covariance) ** 0.5}, design.columns)


def _partial_likelihood(
    x: np.ndarray, events: np.ndarray, risks: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's score, and the information, with Breslow's ties. The longest time comes first."""
    last, first = np.searchsorted(-times, -times, "right") - 1, np.searchsorted(-times, -times)
    at_risk = risks.cumsum()[last]
    means = (risks[:, None] * x).cumsum(axis=0)[last] / at_risk[:, None]
    jumps = events / at_risk
    hazards = risks * jumps[::-1].cumsum()[::-1][first]
    passed = risks[:, None] * (jumps[:, None] * means)[::-1].cumsum(axis=0)[::-1][first]
    scores = events[:, None] * (x - means) - hazards[:, None] * x + passed
    return scores, (x.T * hazards) @ x - (means.T * events) @ means
