"""Synchronous and asynchronous rounds at ten skewed sites, two of them ten times slower.

    python benchmarks/asynchronous.py DATA [--seeds 5] [--validation] [--set KEY=VALUE ...]

Both sides have MNIST, epsilon 3, masks and the default training settings, without calibration.
`--set` changes the asynchronous side alone. Times are simulated, in updates of a fast site.
"""

import argparse
import logging
import math
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import veilfed
from veilfed.cli.options import overrides

SLOW = ("site-01", "site-02")
MARGINS = (0, 0.25, 0.5)  # points below the synchronous accuracy


class Outcome(NamedTuple):
    curve: list[tuple[float, float]]  # simulated time, and test accuracy
    slow_sites: float  # the final model's accuracy on their own held-out records

    @property
    def accuracy(self) -> float:
        return self.curve[-1][1]

    def time_to(self, accuracy: float) -> float:
        return next((time for time, reached in self.curve if reached >= accuracy), math.inf)


def run(plan: dict, changes: dict, seed: int) -> Outcome:
    log: list[dict] = []
    with tempfile.TemporaryDirectory() as out:
        summary = veilfed.simulate(plan, out, seed=seed, overrides=changes, on_attempt=log.append)
    curve = [(e["simulated_time"], 100 * e["test"]["accuracy"]) for e in log if e.get("test")]
    own = [100 * summary["site_tests"]["sites"][site]["accuracy"] for site in SLOW]
    return Outcome(curve, statistics.fmean(own))


def spread(values: list[float], digits: int = 2) -> str:
    if math.inf in values:
        return f"never in {values.count(math.inf)} of {len(values)} seeds"
    return f"{statistics.fmean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--model", default="scattering")
    parser.add_argument("--alpha", type=float, default=0.5, help="of the Dirichlet label skew")
    parser.add_argument("--validation", action="store_true", help="read no test record")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    mnist = arguments.data.absolute() / "mnist"
    simulation = {
        "data": str(mnist / "train.npz"),
        "test": str(mnist / "test.npz"),
        "validation": 0.15 * arguments.validation,
        "sites": 10,
        "partition": {"kind": "dirichlet", "alpha": arguments.alpha},
        "speeds": [0.1] * len(SLOW) + [1] * (10 - len(SLOW)),
    }
    plan = {"task": {"classes": 10}, "model": {"name": arguments.model}, "simulation": simulation}
    plan |= {"privacy": {"epsilon": 3.0}, "training": {"calibration_rounds": 0}}
    changes = {"aggregation.asynchronous": True} | overrides(arguments.set)
    seeds = range(1, arguments.seeds + 1)
    in_step, ahead = ([run(plan, each, seed) for seed in seeds] for each in ({}, changes))
    pairs = list(zip(in_step, ahead, strict=True))
    for name, outcomes in ("Synchronous", in_step), ("Asynchronous", ahead):
        print(
            f"{name}: ends at time {spread([o.curve[-1][0] for o in outcomes], 0)} with "
            f"{spread([o.accuracy for o in outcomes])}%, and "
            f"{spread([o.slow_sites for o in outcomes])}% at the slow sites"
        )
    print(f"Difference in accuracy: {spread([b.accuracy - a.accuracy for a, b in pairs])}")
    print(
        f"Difference at the slow sites: {spread([b.slow_sites - a.slow_sites for a, b in pairs])}"
    )
    print(f"By seed: {[round(b.slow_sites - a.slow_sites, 2) for a, b in pairs]}")
    for margin in MARGINS:
        times = (
            [o.time_to(a.accuracy - margin) for a, o in zip(in_step, each, strict=True)]
            for each in (in_step, ahead)
        )
        print(f"Time to {margin} points below the synchronous end:", *map(spread, times), sep="  ")


if __name__ == "__main__":
    main()
