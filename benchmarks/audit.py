"""Time `veilfed audit` and `veilfed report` on a long run, and `veilfed --help`.

    python benchmarks/audit.py --run DIR [--sites 20] [--rounds 2000]

The run is simulated into DIR the first time, which takes a few minutes, and reused after that. It
has no masks, since they add time to the simulation and nothing to the ledgers.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import veilfed

RECORDS_A_SITE = 500


def simulate(folder, sites, rounds):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(sites + 1, RECORDS_A_SITE, 5)).astype(np.float32)
    *data, test = ((part, (part[:, 0] > 0).astype(np.int64)) for part in x)
    plan = {
        "rounds": rounds,
        "task": {"classes": 2},
        "model": {"name": "linear"},
        "training": {"local_steps": 1, "batch_size": 16, "learning_rate": 0.05},
        "aggregation": {"protection": "none"},
    }
    veilfed.simulate(plan, folder, seed=0, data=data, test=test)


def seconds(*arguments):
    """Wall time of the whole command, start-up included. It must exit 0."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "veilfed", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--sites", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2000)
    options = parser.parse_args()
    if not options.run.exists():
        simulate(options.run, options.sites, options.rounds)
    ledgers = list((options.run / "ledgers").iterdir())
    lines = sum(path.read_bytes().count(b"\n") for path in ledgers)
    print(f"{len(ledgers)} ledgers, {lines:,} signed lines")
    for name in ("audit", "report"):
        print(f"veilfed {name}: {seconds(name, options.run):.1f} s")
    print(
        f"veilfed --help: {statistics.median(seconds('--help') for _ in range(9)):.2f} s (median)"
    )


if __name__ == "__main__":
    main()
