"""How much of its epsilon a site spends, and what the records buy, with default settings.

    python benchmarks/whole_budget.py DATA [--seeds 10] [--cases cohort small]

DATA holds mnist/train.npz and mnist/test.npz. Every site has 500 random training images.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path

import numpy as np

import veilfed

SITE_RECORDS = 500
# Sites, and what differs from the defaults.
CASES = {
    "cohort": (100, {"aggregation.cohort": 10}),
    "dropouts": (100, {"aggregation.cohort": 10, "simulation.dropouts": 0.2}),
    "small": (10, {"privacy.epsilon": 1.0}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    logging.getLogger("veilfed").setLevel(logging.ERROR)
    files = (np.load(options.data / "mnist" / f"{name}.npz") for name in ("train", "test"))
    (x, y), test = ((arrays["x"], arrays["y"]) for arrays in files)
    plan = {"task": {"classes": 10}, "training": {"evaluate_every": 1000, "calibration_rounds": 0}}
    for case in options.cases:
        (sites, settings), accuracies, medians, rounds = CASES[case], [], [], []
        for seed in range(1, options.seeds + 1):
            chosen = np.random.default_rng(seed).permutation(len(y))[: sites * SITE_RECORDS]
            data = [(x[part], y[part]) for part in np.split(chosen, sites)]
            with tempfile.TemporaryDirectory() as folder:
                summary = veilfed.simulate(
                    plan, folder, seed=seed, overrides=settings, data=data, test=test
                )
            accuracies.append(100 * summary["test"]["accuracy"])
            medians.append(statistics.median(s["epsilon"] for s in summary["sites"].values()))
            rounds.append(summary["rounds"])
        print(
            f"{case}: {statistics.fmean(accuracies):.2f} ± {statistics.stdev(accuracies):.2f}%; "
            f"the median site spent {min(medians):.3f} to {max(medians):.3f}; rounds {rounds}",
            flush=True,
        )


if __name__ == "__main__":
    main()
