"""Accuracy against epsilon for one site alone, local noise, shared noise and pooled DP-SGD.

    python benchmarks/modes.py DATA OUT [--seeds N]

DATA holds mnist/train.npz and mnist/test.npz. Ten sites have 500 random training images each.
Every mode uses the default model and training settings. OUT gets modes.svg and modes.json; runs
that modes.json already holds are not done again.
"""

import argparse
import json
import logging
import statistics
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import veilfed

SITES, SITE_RECORDS = 10, 500
EPSILONS = (0.3, 1, 3, 8)
MODES = {
    "Pooled DP-SGD": {"protection": "none"},
    "Shared noise": {"min_sites": SITES - 1},
    "Local noise": {},
    "One site alone": {"protection": "none"},
}
MARKERS = "os^D"

Arrays = tuple[np.ndarray, np.ndarray]


def accuracy(mode: str, epsilon: float, seed: int, train: Arrays, test: Arrays) -> float:
    chosen = np.random.default_rng(seed).permutation(len(train[1]))[: SITES * SITE_RECORDS]
    parts = np.split(chosen, SITES)
    parts = {"Pooled DP-SGD": [chosen], "One site alone": parts[:1]}.get(mode, parts)
    noise = "shared" if mode == "Shared noise" else "local"
    plan = {
        "task": {"classes": 10},
        "training": {"evaluate_every": 1000, "calibration_rounds": 0},
        "privacy": {"epsilon": epsilon, "noise": noise, "validation_share": 0},
        "aggregation": {"strategy": "fedavg", **MODES[mode]},
    }
    data = [(train[0][part], train[1][part]) for part in parts]
    with tempfile.TemporaryDirectory() as folder:
        return veilfed.simulate(plan, folder, seed=seed, data=data, test=test)["test"]["accuracy"]


def plot(percents: dict[str, list[list[float]]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for (mode, runs), marker in zip(percents.items(), MARKERS, strict=True):
        axes.plot(EPSILONS, np.mean(runs, axis=1), marker=marker, label=mode)
        axes.fill_between(EPSILONS, np.min(runs, axis=1), np.max(runs, axis=1), alpha=0.15)
    axes.set(xscale="log", xlabel="Epsilon (delta 1e-5)", ylabel="Test accuracy, %")
    axes.set_title(f"MNIST, {SITES} sites with {SITE_RECORDS} images each")
    axes.set_xticks(EPSILONS, map(str, EPSILONS))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("veilfed").setLevel(logging.ERROR)  # the same advice for every run
    files = (np.load(options.data / "mnist" / f"{name}.npz") for name in ("train", "test"))
    train, test = ((arrays["x"], arrays["y"]) for arrays in files)
    options.out.mkdir(parents=True, exist_ok=True)
    store = options.out / "modes.json"
    done = json.loads(store.read_text()) if store.exists() else {}

    def percent(mode: str, epsilon: float, seed: int) -> float:
        key = f"{mode}, epsilon {epsilon}, seed {seed}"
        if key not in done:
            done[key] = accuracy(mode, epsilon, seed, train, test)
            store.write_text(json.dumps(done, indent=2))
        return 100 * done[key]

    percents = {}
    print(f"{'epsilon':16}" + "".join(f"{epsilon:>14}" for epsilon in EPSILONS))
    for mode in MODES:
        percents[mode] = [[percent(mode, e, s) for s in range(options.seeds)] for e in EPSILONS]
        cells = (
            f"{statistics.fmean(runs):.1f}"
            + (f" ± {statistics.stdev(runs):.1f}" if len(runs) > 1 else "")
            for runs in percents[mode]
        )
        print(f"{mode:16}" + "".join(f"{cell:>14}" for cell in cells), flush=True)
    plot(percents, options.out / "modes.svg")


if __name__ == "__main__":
    main()
