"""How right the default and the additive model's risks are, from drafted plans with no edits.

    python benchmarks/risks.py data [--sets adult,bank] [--models default] [--seeds 5]

Four sites add local noise. Each seed holds out another fifth. The mean risk is given against the
rate in all of the data, and is near it within 15% or the test set's 95% error. The Brier score is
given against that of pooled logistic regression without privacy, on the same split and encoding.
"""

import argparse
import logging
import statistics
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import veilfed
from veilfed.agreement.run_folder import RunFolder
from veilfed.data.records import join_records
from veilfed.simulation.simulation import Simulation

EXAMPLES = Path(__file__).parents[1] / "examples"
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
RARE = 0.03
MODELS = {
    "default": {},
    "additive": {"model.name": "additive"},
    "linear-curves": {"model.name": "linear", "model.pieces": 24},
}
SHOWN = ("auc", "risk/rate", "calibration_slope", "brier/pooled", "accuracy", "relative_mse")


def header(example: str) -> list[str]:
    return tomllib.loads((EXAMPLES / f"{example}.toml").read_text())["task"]["header"]


def adult(data: Path) -> pd.DataFrame:
    return pd.read_csv(data / "adult/adult.data.gz", names=header("adult"), skipinitialspace=True)


def thinned(data: Path) -> pd.DataFrame:
    table = adult(data)
    rich = table["income"] == ">50K"
    kept = table[rich].sample(round((~rich).sum() * RARE / (1 - RARE)), random_state=0)
    return pd.concat([table[~rich], kept]).sort_index()


def hospitals(data: Path) -> dict[str, pd.DataFrame]:
    files = {site: data / f"heart-disease/processed.{site}.data" for site in HOSPITALS}
    tables = {s: pd.read_csv(f, names=header("heart"), na_values="?") for s, f in files.items()}
    return {s: t.assign(disease=(t["disease"] > 0).astype(int)) for s, t in tables.items()}


SETS: dict[str, tuple[Callable[[Path], Any], str]] = {
    "adult": (adult, "income"),
    "adult-3%": (thinned, "income"),
    "bank": (lambda data: pd.read_csv(data / "bank/bank.csv", sep=";"), "y"),
    "hospitals": (hospitals, "disease"),
    "wine": (lambda data: pd.read_csv(data / "wine/red.csv", sep=";"), "quality"),
    "housing": (
        lambda data: pd.read_csv(data / "california-housing/housing.csv"),
        "median_house_value",
    ),
}


def one_run(plan: veilfed.Plan, data: Any, seed: int) -> dict[str, float]:
    simulation = Simulation(plan, seed=seed, data=data)
    with tempfile.TemporaryDirectory() as folder:
        figures = dict(simulation.run(RunFolder(Path(folder)))["test"])
    if len(plan.task.classes or ()) != 2:
        return figures
    train, test = join_records(list(simulation.data.sites.values())), simulation.data.test
    pooled = LogisticRegression(max_iter=1000).fit(train.inputs, train.targets)
    brier = np.mean((pooled.predict_proba(test.inputs)[:, 1] - test.targets) ** 2)
    rate = np.concatenate([train.targets, test.targets]).mean()
    error = 1.96 * np.sqrt(rate * (1 - rate) / len(test))
    near = abs(figures["mean_risk"] - rate) <= max(0.15 * rate, error)
    ratios = {"risk/rate": figures["mean_risk"] / rate, "brier/pooled": figures["brier"] / brier}
    return figures | ratios | {"near": near}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--models", default="default,additive", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in options.sets.split(","):
        read, label = SETS[name]
        data = read(options.data)
        text = veilfed.draft_plan(
            pd.concat(data.values()) if isinstance(data, dict) else data, label
        )
        for model in options.models.split(","):
            for epsilon in (1, 3):
                plan = veilfed.load_plan(text, MODELS[model] | {"privacy.epsilon": epsilon})
                runs = [one_run(plan, data, seed) for seed in range(options.seeds)]
                each = {key: [run[key] for run in runs] for key in SHOWN if key in runs[0]}
                parts = [
                    f"{key} {statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"
                    for key, values in each.items()
                ]
                if "near" in runs[0]:
                    parts.append(f"mean risk near in {sum(run['near'] for run in runs)}")
                print(f"{name}, {model}, epsilon {epsilon}:", ", ".join(parts), flush=True)


if __name__ == "__main__":
    main()
