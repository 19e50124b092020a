"""The survival task on public data: the C-index, and the mean risk against Kaplan-Meier's.

    python benchmarks/survival.py data [--seeds 5] [--validation] [--set KEY=VALUE]

The breast cancer patients stay in their six regions, with the published split. With --validation,
a quarter of the training records is scored in place of the test records, under other seeds.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from statistics import fmean

import pandas as pd

import veilfed
from veilfed.plan.loading import parse_overrides
from veilfed.sweeps.results import interval

FLCHAIN = Path(__file__).parents[1] / "examples" / "flchain.toml"
SETTINGS = {
    "no privacy": {"privacy.enabled": False},
    "epsilon 3, shared noise": {"privacy.noise": "shared"},
    "epsilon 3": {},
    "epsilon 1": {"privacy.epsilon": 1},
}


def brca(folder: Path) -> dict:
    table = pd.read_csv(folder / "brca.csv")
    flags = table.columns.drop(["pid", "age_at_index", "E", "T"])
    columns = {"age_at_index": {"range": [20, 100], "typical": [45, 70]}}
    # Most flags are rare. This range keeps them 0 and 1, so that a record's gradient stays short.
    columns |= {name: {"range": [-2, 2]} for name in flags}
    task = {"kind": "survival", "time": "T", "event": "E", "times": [730, 1825, 3650]}
    table = table.merge(pd.read_csv(folder / "brca_split.csv"), on="pid")
    data, test = (
        {f"region-{at}": table[table.fold2 == f"{fold}_{at}"] for at in range(6)}
        for fold in ("train", "test")
    )
    return {"plan": {"task": task | {"columns": columns}}, "data": data, "test": test}


def figures(job: dict, overrides: dict, seeds: range) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        runs = [
            veilfed.simulate(**job, out=f"{scratch}/{seed}", seed=seed, overrides=overrides)
            for seed in seeds
        ]
    tests = [run["test"] for run in runs]
    together = interval([test["c_index"] for test in tests])
    by_site = interval([run["site_tests"]["mean"] for run in runs])
    indices = (f"{each['mean']:.3f} ± {each['margin'] or 0:.3f}" for each in (together, by_site))
    risk, rate = (fmean(test[name] for test in tests) for name in ("mean_risk", "observed_rate"))
    return " | ".join([*indices, f"{risk:.3f}", f"{rate:.3f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    logging.getLogger("veilfed").setLevel(logging.ERROR)
    folder, changes = options.data / "survival", parse_overrides(options.set)
    first = 100 if options.validation else 0
    changes |= {"simulation.validation": 0.25} if options.validation else {}
    jobs = {"brca": brca(folder), "flchain": {"plan": FLCHAIN, "data": folder / "flchain.csv"}}
    print("| Data | Setting | C-index, all together | Mean over the sites | Mean risk | Observed |")
    print("|---" * 6 + "|")
    for name, job in jobs.items():
        for setting, overrides in SETTINGS.items():
            found = figures(job, overrides | changes, range(first, first + options.seeds))
            print(f"| {name} | {setting} | {found} |", flush=True)


if __name__ == "__main__":
    main()
