"""Whether round times tell a site with one 30,000-row person from one without, and the wait's cost.

    python benchmarks/timing.py [--starts 6] [--rounds 60]

Two site processes hold 300 persons of 1 to 3 rows each, and the coordinator's clock is the
observer. The two cases take turns. As a control, the sites then run without the wait and the limit.
"""

import argparse
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from round_latency import timed_run
from scipy import stats

import veilfed
from veilfed.deployment.loopback import VEILFED, Loopback

SIZES = {"a": 300, "b": 300}
COLUMNS = [f"x{number}" for number in range(10)]
HEAVY_ROWS = 30_000
SLOW = 1.5  # times the median of the rounds without that person


def without(*patches: str) -> tuple[str, ...]:
    imports = "from veilfed import Plan, cli; from veilfed.deployment import site_run as s"
    return sys.executable, "-c", "; ".join([imports, *patches, "cli.main()"])


NO_WAIT = "s.pacer_for = lambda *_: s.Unpaced()"
PROGRAMS = {
    "as released": VEILFED,
    "no wait": without(NO_WAIT),
    "no wait, no limit": without(NO_WAIT, "Plan.most_rows = None"),
}


def table(seed: int, heavy: bool) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    rows = [*rng.integers(1, 4, SIZES["a"]), HEAVY_ROWS * heavy]
    frame = pd.DataFrame(rng.normal(size=(sum(rows), len(COLUMNS))).round(3), columns=COLUMNS)
    return frame.assign(y=(frame.x0 > 0).astype(int), person=np.arange(len(rows)).repeat(rows))


def one_start(program: tuple[str, ...], heavy: bool, rounds: int) -> tuple[float, list[float], int]:
    """Seconds to the end of round 1, the milliseconds of each later round, and the overruns."""
    columns = {name: {"range": [-3, 3]} for name in COLUMNS}
    task = {"label": "y", "classes": 2, "id": "person", "columns": columns}
    plan = {"rounds": rounds, "task": task, "privacy": {"epsilon": 3.0}}
    with tempfile.TemporaryDirectory() as scratch, Loopback(Path(scratch), SIZES, plan) as parties:
        for seed, site in enumerate(SIZES):
            table(seed, heavy and site == "a").to_csv(parties.data(site), index=False)
        _, ends, _ = timed_run(parties, program=program)
        (run,) = veilfed.status(parties.home("a").path)["runs"]
    return ends[0], [1000 * (b - a) for a, b in pairwise(ends)], run["overruns"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--starts", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    for name, program in PROGRAMS.items():
        runs: dict[bool, list] = {False: [], True: []}
        for heavy in [False, True] * (options.starts if program is VEILFED else 2):
            runs[heavy].append(one_start(program, heavy, options.rounds))
        usual = statistics.median(time for _, times, _ in runs[False] for time in times)
        print(name)
        for heavy, found in runs.items():
            firsts, times = [run[0] for run in found], np.concatenate([run[1] for run in found])
            medians = [statistics.median(run[1]) for run in found]
            print(
                f"  {'with' if heavy else 'without'} the person: round 1 ends at "
                f"{np.mean(firsts):.2f} ± {np.std(firsts, ddof=1):.2f} s; median round "
                f"{np.mean(medians):.1f} ± {np.std(medians, ddof=1):.1f} ms; "
                f"{np.mean(times > SLOW * usual):.1%} slow; {sum(r[2] for r in found)} overruns"
            )
        if program is VEILFED:
            means = ([np.mean(run[1]) for run in found] for found in runs.values())
            print(
                f"  Mann-Whitney on each start's mean: p = {stats.mannwhitneyu(*means).pvalue:.2f}"
            )


if __name__ == "__main__":
    main()
