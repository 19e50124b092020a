"""How often the regressions' 95% intervals cover, and how wide they are.

    python benchmarks/coverage.py [--sets 500] [--models cox] [--settings rare] [--flchain FILE]

It drives the studies' own code, clipping and noise, without masks or run folders. The settings are
in coverage_data.py. It ends with an error if a figure misses its target.
"""

import argparse
import logging
import sys
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from coverage_data import MODELS, SETTINGS, Setting, draw, plain_fit, plan_for

from veilfed.data.loading import load_records
from veilfed.workloads.unmasked import UnmaskedStudy

# This many of the data sets are also fitted without privacy, and without noise.
COMPARED = 40
MOST_WIDTH = {"plain": 1.8, "shared noise": 1.45}
FLCHAIN = {
    "age": {"range": [50, 110]},
    "sex": {"categories": ["F", "M"]},
    "kappa": {"range": [0, 30]},
    "lambda": {"range": [0, 30]},
    "creatinine": {"range": [0, 15]},
    "flc.grp": {"range": [1, 10]},
    "mgus": {"categories": [0, 1]},
    "futime": {"range": [0, 5500]},
    "death": {"categories": [0, 1]},
}
FLCHAIN_FORMULAS = (
    "age + sex + flc.grp",
    "age + sex + log(kappa) + log(lambda) + log(creatinine)",
    "age + sex + kappa + lambda",
    "age + sex + kappa + lambda + creatinine + mgus",
)


def at_sites(study: UnmaskedStudy, frame: pd.DataFrame) -> dict:
    records, sites = load_records(frame, study.plan.task), frame["site"].to_numpy()
    return {name: records.select_rows(sites == at) for at, name in enumerate(study.terms.sizes)}


def table_of(result: dict) -> pd.DataFrame:
    return pd.DataFrame(result["table"]).set_index("term").astype(float)


def widths(table: pd.DataFrame, plain: pd.DataFrame) -> pd.Series:
    return ((table["high"] - table["low"]) / (2 * 1.96 * plain["error"])).fillna(np.inf)


def measure(model: str, name: str, setting: Setting, sets: int, seed: int) -> dict:
    sizes = {f"site{at}": size for at, size in enumerate(setting.sizes)}
    study, rows, ratios, shifts, declines = (
        UnmaskedStudy(plan_for(model, setting), sizes),
        [],
        [],
        [],
        0,
    )
    random = np.random.default_rng([seed, zlib.crc32(f"{model} {name}".encode())])
    for number in range(sets):
        frame, design, truth = draw(model, setting, random)
        sites = at_sites(study, frame)
        result = study.result(sites, int(random.integers(2**31)))
        declines += bool(result["declined"])
        rows += [row | {"truth": truth[row["term"]]} for row in result["table"]]
        if number < COMPARED:
            plain = plain_fit(model, frame, design, setting.most_rows > 1 or setting.skewed)
            if not result["declined"]:
                ratios += list(widths(table_of(result), plain))
            # The bounds are those for the noise, and the result is told that there was none.
            sums = study.sums(sites, number, noise=False)
            quiet = study.study.result([replace(each, noise=each.noise / 1e4) for each in sums])
            if not quiet["declined"]:
                shifts.append((table_of(quiet)["estimate"] - plain["estimate"]) / plain["error"])
    found = pd.DataFrame(rows, columns=["term", "low", "high", "p", "truth"]).dropna()
    covers = (found["low"] <= found["truth"]) & (found["truth"] <= found["high"])
    by_term = covers.groupby(found["term"]).mean()
    return {
        "model": model,
        "setting": name,
        "declined": 100 * declines / sets,
        "no figure": 100 * (1 - len(found) / max(len(rows), 1)),
        "cover": 100 * covers.mean(),
        "least": 100 * by_term.min(),
        "most": 100 * by_term.max(),
        "size": 100 * (found["p"][found["truth"] == 0] < 0.05).mean(),
        "width": np.median(ratios),
        "bias": pd.DataFrame(shifts).mean().abs().max(),
    }


def misses(row: dict) -> list[str]:
    setting = SETTINGS[row["setting"]]
    must_answer = sum(setting.sizes) * setting.epsilon >= 5000
    targets = {
        "cover": 93 <= row["cover"] <= 98,
        "size": row["size"] <= 7,
        "declined": row["declined"] <= 5 or not must_answer,
        "width": row["width"] <= MOST_WIDTH.get(row["setting"], np.inf),
    }
    return [f"{row['model']}, {row['setting']}: {key}" for key, met in targets.items() if not met]


def flchain(path: Path, formula: str, runs: int, seed: int) -> dict:
    """Hazard ratios at epsilon 3, with the people dealt at random to four sites."""
    random, frame = np.random.default_rng(seed), pd.read_csv(path)
    plan = {
        "study": {"name": "cox", "formula": formula, "time": "futime", "event": "death"},
        "task": {"columns": FLCHAIN},
        "privacy": {"epsilon": 3},
    }
    study = UnmaskedStudy(plan, {f"site{at}": 2000 for at in range(4)})
    sites = at_sites(study, frame.assign(site=random.integers(4, size=len(frame))))
    results = [study.result(sites, int(random.integers(2**31))) for _ in range(runs)]
    tables = [table_of(result) for result in results if not result["declined"]]
    known = frame.assign(**{"sex[T.M]": frame["sex"] == "M", "mgus[T.1]": frame["mgus"]})
    known = known.assign(
        **{f"log({n})": np.log(frame[n]) for n in ("kappa", "lambda", "creatinine")}
    )
    design = known[tables[0].index].astype(float)
    rows = design.assign(time=frame["futime"], y=frame["death"], person=frame.index)
    plain, robust = (plain_fit("cox", rows, design, sandwich) for sandwich in (False, True))
    holds = [(t["low"] <= plain["estimate"]) & (plain["estimate"] <= t["high"]) for t in tables]
    return {
        "formula": formula,
        "declined": 100 * (1 - len(tables) / runs),
        "width": np.median([widths(table, plain) for table in tables]),
        "against its sandwich": np.median([widths(table, robust) for table in tables]),
        "holds Cox's estimate": 100 * np.mean(holds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sets", type=int, default=500)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--settings", nargs="*", choices=list(SETTINGS), default=list(SETTINGS))
    parser.add_argument("--flchain", type=Path, help="flchain.csv, from R's survival package")
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    logging.disable(logging.WARNING)

    print(LEGEND)
    missed = []
    for model in asked.models:
        rows = [
            measure(model, name, SETTINGS[name], asked.sets, asked.seed) for name in asked.settings
        ]
        print(pd.DataFrame(rows).round(2).to_string(index=False), flush=True)
        missed += [miss for row in rows for miss in misses(row)]
    if asked.flchain:
        rows = [
            flchain(asked.flchain, each, min(asked.sets, 100), asked.seed)
            for each in FLCHAIN_FORMULAS
        ]
        print(pd.DataFrame(rows).round(2).to_string(index=False))
        missed += [f"flchain, {row['formula']}: width" for row in rows if row["width"] > 1.5]
    print(f"{time.process_time():.0f} seconds of processor time")
    if missed:
        sys.exit("Missed: " + "; ".join(missed))


LEGEND = """\
In percent: fits declined, terms with no figure in the other fits, intervals that cover (all, and
for the least and the most covered term), and true nulls rejected at 5%. Width is the median against
the fit without privacy. Bias is the largest mean shift of a term from that fit, with bounds but no
noise, in that fit's standard errors."""

if __name__ == "__main__":
    main()
