"""How often the intervals of describe, crosstab and kaplan_meier hold the truth.

    python benchmarks/descriptive_coverage.py [--runs 500] [--seed 1] [--only SETTING] [--no-noise]

Each data set is drawn from a large made-up population, whose figures are known exactly. The
studies' own code, clipping and noise run on it, without masks. `arm` has no effect, so each test
that rejects is a false alarm. With --no-noise the bounds stay, and the bias is shown.
With --flchain FILE, the population is that file's, whose laboratory values have far outliers.
"""

import argparse
import logging
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from veilfed.data.loading import load_records
from veilfed.data.records import Records
from veilfed.workloads.unmasked import UnmaskedStudy

POPULATION = 100_000
STUDIES = {
    "describe": {"columns": ["age", "marker", "stage"], "by": "sex"},
    "crosstab": {"row": "arm", "column": "stage"},
    "kaplan_meier": {"time": "days", "event": "died", "by": "arm"},
}


@dataclass(frozen=True)
class Setting:
    units: int
    epsilon: float
    noise: str = "local"
    shares: tuple[float, ...] = (0.25, 0.25, 0.25, 0.25)
    unlike: float = 0.0  # how far the sites' patients differ
    skew: float = 0.2  # of the marker's logarithm
    looseness: float = 1.0  # of the public ranges
    missing: float = 0.0
    most_rows: int = 1
    rare: bool = False
    uneven_censoring: bool = False


SETTINGS = {
    "plain": Setting(5000, 1),
    "small": Setting(1000, 3, uneven_censoring=True),
    "large, low epsilon": Setting(50_000, 0.5),
    "unequal, unlike sites": Setting(5000, 1, "shared", (0.6, 0.25, 0.1, 0.05), unlike=1.0),
    "skewed, loose ranges": Setting(10_000, 1, skew=0.75, looseness=30),
    "missing values": Setting(5000, 2, missing=0.2, uneven_censoring=True),
    "several rows a person": Setting(4000, 3, "shared", most_rows=5),
    "rare outcome": Setting(10_000, 1, rare=True),
}


def task(setting):
    loose = setting.looseness
    columns = {
        "age": {"range": [0, 110 * loose]},
        "marker": {"range": [0, 30 * loose]},
        "stage": {"categories": [1, 2, 3]},
        "sex": {"categories": ["f", "m"]},
        "arm": {"categories": ["a", "b"]},
        "days": {"range": [0, 2000 * loose]},
        "died": {"categories": [0, 1]},
    }
    return {"columns": columns} | ({"id": "person"} if setting.most_rows > 1 else {})


def population(setting, site, random):
    """Everyone is there twice, once in each arm."""
    persons = round(POPULATION * setting.shares[site])
    person = np.arange(persons).repeat(random.integers(1, setting.most_rows + 1, persons))
    rows, shift = len(person), setting.unlike * (site - 1.5) / 2

    def normal():
        return (random.normal(size=persons)[person] + random.normal(size=rows)) / 2**0.5

    male = (random.random(persons) < 0.45)[person]
    table = pd.DataFrame(
        {
            "person": person,
            "age": (58 + 11 * (normal() + shift) + 3 * male).round().clip(18, 105),
            "marker": (4 * np.exp(setting.skew * (normal() + shift + 0.3 * male))).round(3),
            "stage": 1
            + np.searchsorted([0, 1.9 if setting.rare else 0.8], normal() + shift + 0.2 * male),
            "sex": np.where(male, "m", "f"),
        }
    )
    for name in ("age", "marker", "stage"):
        table[name] = table[name].mask(random.random(rows) < setting.missing)
    lifetime = np.exp((9.8 if setting.rare else 7) + 1.2 * (normal() - shift))
    leaving, arms = random.uniform(0, 2500, rows), []
    for at, arm in enumerate("ab"):
        # Follow-up ends for all after five years.
        censored = np.minimum(leaving * (0.7 if at and setting.uneven_censoring else 1), 1826)
        days, died = np.ceil(np.minimum(lifetime, censored)), (lifetime <= censored).astype(int)
        arms.append(table.assign(arm=arm, days=days, died=died, person=person + at * persons))
    table = pd.concat(arms, ignore_index=True)
    return table.assign(weight=1 / table.groupby("person")["person"].transform("size"))


def drawn(records, units, random):
    """With replacement."""
    chosen = random.integers(records.units, size=units)
    if records.persons is None:
        return records.select_rows(chosen)
    counts = np.bincount(records.owners)[chosen]
    persons = np.arange(units).repeat(counts)
    rows = records.unit_starts[chosen][persons] + np.arange(len(persons))
    rows -= (counts.cumsum() - counts)[persons]
    return Records(records.inputs[rows], records.targets[rows], persons)


def described_truth(table):
    truth, spreads = {}, {}
    for group, rows in [*table.groupby("sex"), ("(all)", table)]:
        for name in STUDIES["describe"]["columns"]:
            known = rows.dropna(subset=name).sort_values(name)
            values, weights = known[name].to_numpy(), (known.weight / known.weight.sum()).to_numpy()
            if len(known) < len(rows):
                missing = 100 * (1 - known.weight.sum() / rows.weight.sum())
                truth[name, None, "percent missing", group] = missing
            for level in (1, 2, 3) if name == "stage" else (None,):
                figures = values if level is None else values == level
                mean = weights @ figures
                spreads[name, level, group] = mean, weights @ (figures - mean) ** 2
                truth[name, level, "percent" if level else "mean", group] = mean * (
                    100 if level else 1
                )
            truth[name, None, "sd", group] = spreads[name, level, group][1] ** 0.5
            for statistic, share in {"25%": 0.25, "median": 0.5, "75%": 0.75}.items():
                truth[name, None, statistic, group] = values[
                    np.searchsorted(weights.cumsum(), share)
                ]
    for name, level, _ in spreads:
        (first, spread), (second, other) = spreads[name, level, "f"], spreads[name, level, "m"]
        truth[name, level, "smd", "m"] = (second - first) / ((spread + other) / 2) ** 0.5

    def judge(row):
        kind = row["statistic"]
        if kind in ("25%", "median", "75%"):
            kind = "whole quantile" if row["column"] == "age" else "quantile"
        key = row["column"], row["category"], row["statistic"], row["group"]
        return kind, row["estimate"], truth.get(key)

    return judge


def crossed_truth(table):
    cells = table.groupby(["arm", "stage"]).weight.sum().unstack()
    truth = (100 * cells.div(cells.sum(axis=1), axis=0)).stack().to_dict()
    return lambda row: ("percent", row["percent"], truth[row["row"], row["column"]])


def survival_truth(table):
    curves = {}
    for arm, rows in table.groupby("arm"):
        days = rows.days.astype(int)
        events, leaving = (np.bincount(days, rows.weight * flag) for flag in (rows.died, 1))
        curves[arm] = np.cumprod(1 - events / leaving[::-1].cumsum()[::-1])

    def judge(row):
        curve = curves[row["group"]]
        return "survival", row["survival"], curve[min(int(row["time"]), len(curve) - 1)]

    return judge


TRUTHS = {"describe": described_truth, "crosstab": crossed_truth, "kaplan_meier": survival_truth}


def laboratory_values(path, marker):
    table = pd.read_csv(path).assign(arm="a", days=1, died=0, weight=1.0)
    stage = 1 + table["flc.grp"] // 4
    return table.assign(marker=table[marker], stage=stage, sex=table.sex.str.lower())


def measure(setting, studies, runs, seed, noise, real=None):
    """Of a `real` population, only the marker's figures are judged."""
    random = np.random.default_rng(seed)
    sizes = {f"site-{at}": round(setting.units * share) for at, share in enumerate(setting.shares)}
    tables = [population(setting, at, random) if real is None else real for at in range(len(sizes))]
    privacy = {"epsilon": setting.epsilon, "noise": setting.noise}
    for name in studies:
        plan = {"task": task(setting), "privacy": privacy, "study": {"name": name, **STUDIES[name]}}
        study, judge = UnmaskedStudy(plan, sizes), TRUTHS[name](pd.concat(tables))
        pools = [load_records(table, study.plan.task) for table in tables]
        covered, errors, alarms, declined = defaultdict(list), defaultdict(list), [], 0
        for _ in range(runs):
            sites = {s: drawn(pool, sizes[s], random) for s, pool in zip(sizes, pools, strict=True)}
            result = study.result(sites, int(random.integers(2**62)), noise=noise)
            declined += result["declined"] is not None
            alarms += [result["test"]["p"] < 0.05] if result.get("test") else []
            for row in result["table"]:
                if real is not None and row["column"] != "marker":
                    continue
                kind, estimate, truth = judge(row)
                if truth is not None and estimate is None:
                    covered["withheld"].append(True)
                elif truth is not None:
                    covered["withheld"].append(False)
                    covered[kind].append(row["low"] <= truth <= row["high"])
                    errors[kind].append((estimate - truth) / max(row["high"] - row["low"], 1e-9))
        shown = {kind: f"{np.mean(flags):.1%}" for kind, flags in covered.items()}
        if not noise:
            shown = {
                kind: f"{np.mean(each):+.3f}"
                for kind, each in errors.items()
                if "whole" not in kind
            }
        shown |= {"false alarms": f"{np.mean(alarms):.1%}"} if alarms and noise else {}
        shown["declined"] = f"{declined / runs:.1%}"
        print(f"  {name}: " + ", ".join(f"{k} {v}" for k, v in shown.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", action="append", choices=SETTINGS)
    parser.add_argument("--study", action="append", choices=STUDIES)
    parser.add_argument("--no-noise", action="store_true")
    parser.add_argument("--flchain", metavar="FILE")
    asked = parser.parse_args()
    logging.getLogger("veilfed").setLevel(logging.ERROR)
    print(
        "Mean error, in widths of the interval" if asked.no_noise else "Coverage of 95% intervals"
    )
    for marker in ("kappa", "creatinine") if asked.flchain else ():
        print(f"{marker}: 8,000 at epsilon 1, with a range of 0 to 900")
        real, setting = laboratory_values(asked.flchain, marker), Setting(8000, 1, looseness=30)
        measure(setting, ["describe"], asked.runs, asked.seed, not asked.no_noise, real)
    for at, (name, setting) in enumerate({} if asked.flchain else SETTINGS.items()):
        if name in (asked.only or SETTINGS):
            print(
                f"{name}: {setting.units:,} at epsilon {setting.epsilon:g}, {setting.noise} noise"
            )
            measure(
                setting, asked.study or STUDIES, asked.runs, [asked.seed, at], not asked.no_noise
            )
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
