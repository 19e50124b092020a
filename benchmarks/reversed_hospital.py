"""The four heart-disease hospitals, with the outcome of one of them coded in reverse.

    python benchmarks/reversed_hospital.py DATA [--seeds 20] [--noise local shared] [--validation]

The settings are the defaults, at epsilon 3. Each seed holds out another fifth of each hospital,
with its true outcomes, and all runs of one seed share that split.
"""

import argparse
import logging
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import numpy as np

import veilfed

SITES = ("cleveland", "hungarian", "switzerland", "va")


def accuracy(options: argparse.Namespace, seed: int, wrong: str, settings: dict[str, Any]) -> float:
    plan = tomllib.loads((Path(__file__).parents[1] / "examples/heart.toml").read_text())
    del plan["simulation"]
    with tempfile.TemporaryDirectory() as scratch:
        files, held_out = {site: Path(scratch, f"{site}.csv") for site in (*SITES, "test")}, []
        for site in SITES:
            text = (options.data / "heart-disease" / f"processed.{site}.data").read_text()
            lines = list(np.random.default_rng(seed).permutation(text.splitlines()))
            lines = lines[len(lines) // 5 :] if options.validation else lines
            held_out += lines[: len(lines) // 5]
            kept = lines[len(lines) // 5 :]
            files[site].write_text("\n".join(map(in_reverse, kept) if site == wrong else kept))
        (test := files.pop("test")).write_text("\n".join(held_out))
        summary = veilfed.simulate(
            plan, Path(scratch, "run"), seed=seed, overrides=settings, data=files, test=test
        )
    return 100 * summary["test"]["accuracy"]


def in_reverse(line: str) -> str:
    inputs, _, grade = line.rpartition(",")
    return f"{inputs},{int(float(grade) == 0)}"


def spread(values: np.ndarray, sign: str = "") -> str:
    return f"{values.mean():{sign}.1f} ± {values.std(ddof=1):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--noise", nargs="+", default=["local", "shared"])
    parser.add_argument("--reversed", nargs="*", choices=SITES, default=SITES)
    parser.add_argument("--validation", action="store_true", help="for tuning: read no test record")
    options = parser.parse_args()
    logging.getLogger("veilfed").setLevel(logging.ERROR)
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    def runs(wrong: str, noise: str, strategy: str) -> np.ndarray:
        settings = {"privacy.noise": noise, "aggregation.strategy": strategy}
        settings |= {"training.evaluate_every": 1000}
        return np.array([accuracy(options, seed, wrong, settings) for seed in seeds])

    print("| Noise | Reversed | FedAvg | FedDAAW | Against its clean run | Worst seed |")
    print("|---" * 6 + "|")
    for noise in options.noise:
        for wrong in ("none", *options.reversed):
            theirs, ours = (runs(wrong, noise, strategy) for strategy in ("fedavg", "feddaaw"))
            if wrong == "none":
                clean, against = ours, f"{(ours - theirs).mean():+.2f} on FedAvg | "
            else:
                against = f"{spread(ours - clean, '+')} | {(ours - clean).min():+.1f}"
            print(
                f"| {noise} | {wrong} | {spread(theirs)} | {spread(ours)} | {against} |", flush=True
            )


if __name__ == "__main__":
    main()
