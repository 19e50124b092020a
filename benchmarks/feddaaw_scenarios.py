"""FedDAAW beside FedAvg when some sites have wrong labels or different features.

    python benchmarks/feddaaw_scenarios.py DATA --keep runs/feddaaw.jsonl

DATA holds mnist/ and cifar10/, each with train.npz and test.npz. The images are shrunk and the
model is small, so that a hundred simulations fit in minutes. Under one seed every strategy sees the
same sites and starts from the same model, so the differences are paired.
"""

import argparse
import itertools
import json
import logging
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import veilfed
from feddaaw.weights import AGAINST, LEAST_QUALITY
from veilfed.federation.weights import Weights
from veilfed.workloads.weighting import BySignals, BySize

TRAINING_RECORDS = 30_000
# By how much each side of an image shrinks: to 14 x 14 and to 8 x 8.
SHRINK = {"mnist": 2, "cifar10": 4}
# What black and white become. A small MLP learns photographs badly unless they are centred.
LEVELS = {"mnist": (0.0, 1.0), "cifar10": (-1.0, 1.0)}

# The training settings were chosen for FedAvg on clean sites, on validation records.
PLAN = {
    "rounds": 40,
    "task": {"classes": list(range(10))},
    "model": {"name": "mlp", "hidden": [32]},
    "training": {
        "local_steps": 5,
        "batch_size": 256,
        "learning_rate": 2.5,
        "averaging": 0.75,
        "calibration_rounds": 0,
    },
    "privacy": {"epsilon": 3.0},
    # Masks change no weight, and take longer.
    "aggregation": {"cohort": 10, "protection": "none"},
    "simulation": {"sites": 20, "partition": {"kind": "dirichlet", "alpha": 0.5}},
}
SHARED_NOISE = {
    "rounds": 80,
    "privacy.noise": "shared",
    "aggregation.protection": "masks",
    "training.local_steps": 1,
    "training.learning_rate": 5.0,
    "training.evaluate_every": 80,
}
DIFFERENT_SITES = 2
DIFFERENT = {"simulation.altered": {"kind": "transposed", "sites": DIFFERENT_SITES}}
SCENARIOS: dict[str, dict[str, Any]] = {
    "clean": {},
    "random": {"simulation.altered": {"kind": "random_labels", "sites": 6}},
    "shifted": {"simulation.altered": {"kind": "shifted_labels", "sites": 6}},
    # One random label in ten is right, so half of all are wrong.
    "half-wrong": {"simulation.altered": {"kind": "random_labels", "sites": 6, "share": 5 / 9}},
    "different": DIFFERENT,
    "different-shared": DIFFERENT | SHARED_NOISE,
    # Two hard cases: a run that ends before the model settles, and sites that hold few classes.
    "different-slow": DIFFERENT | {"training.learning_rate": 0.3, "training.batch_size": 64},
    "clean-few-classes": {"simulation.partition": {"kind": "dirichlet", "alpha": 0.05}},
    # The paper's shares, in percent.
    "clean-tiny-sites": {
        "simulation.partition.shares": [10] * 7
        + [5, 5, 5, 4, 4, 3, 2, 0.5, 0.5, 0.3, 0.3, 0.2, 0.2]
    },
}

FAULTY = [f"site-{number:02}" for number in range(1, 7)]
# Not in the product: a strategy, and the methods that are replaced in it.
VARIANTS: dict[str, tuple[str, list[tuple[type, str, Any]]]] = {
    "accuracy-alone": ("feddaaw", [(BySignals, "similarity", lambda *_: {})]),
    "cosine-alone": (
        "feddaaw",
        [
            (BySignals, "quality", lambda _, own, cohort: by_cosine(own.pull)),
            (BySignals, "lowered_by", BySize.lowered_by),
            (BySignals, "odds", BySize.odds),
        ],
    ),
    # The most that weights can win back: the faulty sites have the least from round 1.
    "known": (
        "fedavg",
        [
            (Weights, "_case", lambda _, site, signals: (site, None)),
            (BySize, "quality", lambda _, site, __: LEAST_QUALITY if site in FAULTY else 1.0),
        ],
    ),
}


def by_cosine(pull: float) -> float:
    return float(np.interp(pull, AGAINST[::-1], (LEAST_QUALITY, 1)))


class Run(NamedTuple):
    data: str
    scenario: str
    strategy: str
    seed: int
    validation: bool


# Accuracies in percent: "final", "own" (the first sites, on records like theirs) and "curve".
Figures = dict[str, Any]


@cache
def images(folder: Path, name: str, part: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(folder / name / f"{part}.npz", allow_pickle=False) as file:
        x, y = file["x"], file["y"]
    kept, block = np.random.default_rng(0).permutation(len(y))[:TRAINING_RECORDS], SHRINK[name]
    channels, side = x.shape[1], x.shape[2] // block
    blocks = x[kept].reshape(-1, channels, side, block, side, block)
    black, white = LEVELS[name]
    return black + (white - black) / 255 * blocks.mean(axis=(3, 5), dtype=np.float32), y[kept]


def simulate(folder: Path, run: Run) -> Figures:
    strategy, replaced = VARIANTS.get(run.strategy, (run.strategy, []))
    overrides = SCENARIOS[run.scenario] | {"aggregation.strategy": strategy}
    if run.validation:
        overrides["simulation.validation"] = 0.2
    attempts: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        for method in replaced:
            stack.enter_context(patch.object(*method))
        summary = veilfed.simulate(
            PLAN,
            Path(scratch) / "run",
            seed=run.seed,
            overrides=overrides,
            data=images(folder, run.data, "train"),
            test=images(folder, run.data, "test"),
            on_attempt=attempts.append,
        )
    first = list(summary["site_tests"]["sites"].values())[:DIFFERENT_SITES]
    return {
        "final": 100 * summary["test"]["accuracy"],
        "own": 100 * statistics.fmean(site["accuracy"] for site in first),
        "curve": [100 * attempt["test"]["accuracy"] for attempt in attempts if attempt.get("test")],
    }


def complete(folder: Path, runs: Sequence[Run], keep: Path) -> dict[Run, Figures]:
    """Run what `keep` does not hold yet, and add it there."""
    keep.parent.mkdir(parents=True, exist_ok=True)
    keep.touch()
    lines = map(json.loads, keep.read_text().splitlines())
    found = {Run(*run): figures for run, figures in lines}
    for run in runs:
        if run not in found:
            found[run] = simulate(folder, run)
            with keep.open("a") as file:
                print(json.dumps([run, found[run]]), file=file)
    return found


def spread(values: np.ndarray, sign: str = "") -> str:
    deviation = f" ± {values.std(ddof=1):.1f}" if len(values) > 1 else ""
    return f"{values.mean():{sign}.1f}{deviation}"


def row(scenario: str, ours: list[Figures], theirs: list[Figures], clean: list[Figures]) -> str:
    """`theirs` is FedAvg in this scenario, and `clean` is FedAvg with no site altered."""
    key = "own" if scenario.startswith("different") else "final"
    new, old, best = (np.array([run[key] for run in runs]) for runs in (ours, theirs, clean))
    won_back = speed_up = ""
    if scenario in ("random", "shifted", "half-wrong"):
        won_back = f"{(new - old).mean() / (best - old).mean():.0%}"
        curve = np.mean([run["curve"] for run in ours], axis=0)
        reached = np.flatnonzero(curve >= old.mean()) + 1
        speed_up = f"{reached[0]} ({len(curve) / reached[0]:.2f}x)" if len(reached) else "never"
    worst = f"{(new - old).min():+.1f}"
    cells = [spread(old), spread(new), spread(new - old, "+"), worst, won_back, speed_up]
    return " | ".join([scenario, *cells])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="DATA")
    parser.add_argument("--keep", type=Path, required=True, help="finished runs, for resuming")
    parser.add_argument("--data", nargs="+", choices=SHRINK, default=list(SHRINK))
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--strategy", default="feddaaw", help=f"or one of {', '.join(VARIANTS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--validation", action="store_true", help="score held-out training records")
    options = parser.parse_args()
    # Every run would warn that it has no masks.
    logging.getLogger("veilfed").setLevel(logging.ERROR)

    def figures(data: str, scenario: str, strategy: str) -> list[Figures]:
        runs = [Run(data, scenario, strategy, seed, options.validation) for seed in options.seeds]
        found = complete(options.folder, runs, options.keep)
        return [found[run] for run in runs]

    print(
        f"| Data | Sites | fedavg | {options.strategy} | Difference | Worst seed | Won back "
        "| Round that reaches FedAvg's last |\n" + "|---" * 8 + "|"
    )
    for data, scenario in itertools.product(options.data, options.scenarios):
        ours, theirs = (figures(data, scenario, name) for name in (options.strategy, "fedavg"))
        clean = figures(data, "clean", "fedavg")
        print(f"| {data} | {row(scenario, ours, theirs, clean)} |", flush=True)


if __name__ == "__main__":
    main()
