"""Memory, round by round, of a private, masked simulation with many sites.

python benchmarks/many_sites.py data [--sites 1000 --cohort 50 --rounds 100 --jobs 2]
"""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

import veilfed

LINES = 10


def resident_mib() -> float:
    """This process and its workers."""
    own = psutil.Process()
    return sum(each.memory_info().rss for each in [own, *own.children()]) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds mnist/")
    parser.add_argument("--sites", type=int, default=1000)
    parser.add_argument("--cohort", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--jobs", type=int, help="spread the sites over this many processes")
    arguments = parser.parse_args()
    plan = {
        "rounds": arguments.rounds,
        "task": {"classes": 10},
        "model": {"name": "mlp", "hidden": [64]},
        "aggregation": {"cohort": arguments.cohort},
        "simulation": {
            "data": str(arguments.data / "mnist/train.npz"),
            "test": str(arguments.data / "mnist/test.npz"),
            "sites": arguments.sites,
        },
    }
    start, every = time.perf_counter(), max(1, arguments.rounds // LINES)

    def show(entry: dict) -> None:
        if entry["round"] == 1 or entry["round"] % every == 0:
            seconds = time.perf_counter() - start
            print(
                f"round {entry['round']:4}  {resident_mib():7.1f} MiB  {seconds:6.1f} s", flush=True
            )

    with tempfile.TemporaryDirectory() as out:
        summary = veilfed.simulate(plan, out, seed=0, jobs=arguments.jobs, on_attempt=show)
    print(f"{summary['status']}, accuracy {summary['test']['accuracy']:.4f}")


if __name__ == "__main__":
    main()
