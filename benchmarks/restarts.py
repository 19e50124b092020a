"""Kill the coordinator at random points of a run with default settings, and count what it cost.

    python benchmarks/restarts.py --kills 20

Exits 0 only if all rounds are done, no attempt failed and no site made an extra release. The
parties are real processes, and all that faults.py checks is checked too.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from fault_checks import problems, spends_of
from faults import POINTS, PROTECTIONS, Run, approve_all

from veilfed.deployment import demo
from veilfed.deployment.loopback import COORDINATOR, Loopback


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--protection", choices=PROTECTIONS, default="masks")
    arguments = parser.parse_args()
    plan = {"task": demo.PLAN["task"], "aggregation": {"protection": arguments.protection}}
    plan["privacy"] = {"epsilon": 3.0}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Loopback(Path(scratch), demo.SIZES, plan) as parties,
    ):
        demo.write_data(parties)
        approve_all(parties)
        run = Run(parties, random.Random(arguments.seed), hasty=False)
        for party in (COORDINATOR, *parties.sizes):
            run.start(party)
        while len(run.faults) < arguments.kills and not run.rounds_over:
            run.order(COORDINATOR, "kill", 2 * POINTS[COORDINATOR])
            run.wait_for_orders()
        run.let_finish()
        codes = {party: process.returncode for party, process in run.processes.items()}
        found, spends = list(problems(parties, codes)), spends_of(parties)
        summary = parties.run(COORDINATOR).read_summary()
    stages = Counter(stage for _, stage in run.faults)
    where = ", ".join(f"{stage} {count}" for stage, count in stages.most_common())
    print(
        f"{len(run.faults)} kills ({where}): "
        f"{summary['status']}, {summary['rounds']} rounds, {summary['failed_attempts']} failed "
        f"attempts, releases {spends}"
    )
    free = set(spends) == {summary["rounds"]} and not summary["failed_attempts"]
    if found or not free or summary["status"] != "finished" or len(run.faults) < arguments.kills:
        sys.exit("\n".join(["FAILED", *found]))


if __name__ == "__main__":
    main()
