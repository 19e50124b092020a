"""The report's estimate of each site's contribution, beside training again without that site.

    python benchmarks/contributions.py DATA [--seeds 5] [--first-seed 1]

DATA holds mnist/train.npz and mnist/test.npz. Ten sites of mixed sizes and faults train with the
default settings. Each seed deals other records, and the loss from leaving a site out is a mean over
the seeds. Each run's own statement is then ranked against those means.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from feddaaw_scenarios import images, spread
from scipy.stats import spearmanr

import veilfed
from veilfed.reports.contribution import contributions_of

# The records, how their labels are wrong, and the share that is.
SITES = {
    "large": (2400, "", 0.0),
    "medium": (1200, "", 0.0),
    "small": (600, "", 0.0),
    "tiny": (150, "", 0.0),
    "few-wrong": (900, "random", 0.15),
    "half-wrong": (700, "random", 5 / 9),
    "random-large": (1500, "random", 1.0),
    "random-small": (300, "random", 1.0),
    "shifted-large": (1000, "shifted", 1.0),
    "shifted-small": (400, "shifted", 1.0),
}
PLAN = {
    "task": {"classes": 10},
    "model": {"name": "mlp"},
    "training": {"evaluate_every": 1000, "calibration_rounds": 0},
}

Arrays = tuple[np.ndarray, np.ndarray]


def dealt(train: Arrays, seed: int) -> dict[str, Arrays]:
    rng, sites, start = np.random.default_rng(seed), {}, 0
    order = rng.permutation(len(train[1]))
    for name, (size, fault, share) in SITES.items():
        x, y = (array[order[start : start + size]] for array in train)
        wrong = (y + 1) % 10 if fault == "shifted" else rng.integers(10, size=size)
        sites[name], start = (x, np.where(rng.random(size) < share, wrong, y)), start + size
    return sites


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--strategy", default="feddaaw")
    options = parser.parse_args()
    logging.getLogger("veilfed").setLevel(logging.ERROR)
    train, test = (images(options.data, "mnist", part) for part in ("train", "test"))

    def run(sites: dict[str, Arrays], seed: int, folder: Path, **tables: Any) -> float:
        plan = PLAN | {"aggregation": {"strategy": options.strategy}} | tables
        return (
            100
            * veilfed.simulate(plan, folder, seed=seed, data=sites, test=test)["test"]["accuracy"]
        )

    effects, losses = [], []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        sites = dealt(train, seed)
        with tempfile.TemporaryDirectory() as scratch:
            whole = run(sites, seed, Path(scratch, "all"))
            audit = veilfed.audit_folder(Path(scratch, "all"))
            stated = contributions_of(audit)
            effects.append([100 * stated[site]["effect"] for site in SITES])
            # Defaults follow the sites' sizes, and only the site itself is to differ.
            same = audit.agreement.plan.model_dump(include={"training", "privacy"})
            others = {site: {name: sites[name] for name in sites if name != site} for site in sites}
            losses.append([whole - run(others[s], seed, Path(scratch, s), **same) for s in SITES])
    print("| Site | Records | Stated effect, % | Points lost without it |\n" + "|---" * 4 + "|")
    for name, effect, loss in zip(SITES, np.transpose(effects), np.transpose(losses), strict=True):
        print(f"| {name} | {SITES[name][0]:,} | {spread(effect, '+')} | {spread(loss, '+')} |")
    usual, sizes = np.mean(losses, axis=0), [size for size, _, _ in SITES.values()]
    for title, ranks in {
        "each statement against the mean loss": [spearmanr(e, usual)[0] for e in effects],
        "against its own seed's": [
            spearmanr(*pair)[0] for pair in zip(effects, losses, strict=True)
        ],
        "size alone against the mean loss": [spearmanr(sizes, usual)[0]],
    }.items():
        print(f"Rank correlation, {title}: {np.mean(ranks):.2f}, least {min(ranks):.2f}")


if __name__ == "__main__":
    main()
