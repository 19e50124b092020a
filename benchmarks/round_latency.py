"""Time whole rounds of real processes over TLS on loopback, and watch their memory.

    python benchmarks/round_latency.py --rounds 2000
    python benchmarks/round_latency.py --rounds 30 --delay 100

Four sites train a tiny model with the default privacy and masks. A round's time runs from one
finished round at the coordinator to the next, so it holds every sync and the checkpoint.
"""

import argparse
import socket
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
from delay_line import delayed, measured_round_trip

import veilfed
from veilfed.deployment import demo
from veilfed.deployment.loopback import COORDINATOR, VEILFED, Loopback


def addresses(delay_ms: float) -> tuple[str, str]:
    """Where the coordinator listens, and what the sites dial."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return f"127.0.0.1:{port}", f"127.0.0.1:{delayed(port, delay_ms)}"


def timed_run(
    parties: Loopback, delay_ms: float = 0, program: Sequence[str] = VEILFED, **options: Any
) -> tuple[dict, list[float], list[dict]]:
    """Coordinate from this process. Gives the summary, the seconds from the sites' start to the end
    of each round, and each party's resident MiB after every hundredth."""
    listen, dial = addresses(delay_ms)
    sites, ends, sizes = {}, [], []

    def start_sites(_: object) -> None:
        sites.update({site: parties.start(site, dial, program=program) for site in parties.sizes})
        ends.append(time.perf_counter())

    def attempted(entry: dict) -> None:
        ends.append(time.perf_counter())
        if entry["round"] % 100 == 0:
            pids = {COORDINATOR: None} | {site: process.pid for site, process in sites.items()}
            memory = {
                name: psutil.Process(pid).memory_info().rss / 2**20 for name, pid in pids.items()
            }
            sizes.append({"round": entry["round"], **memory})

    parties.approve_all()
    summary = veilfed.run_coordinator(
        parties.plan,
        parties.roster,
        out=parties.run(COORDINATOR).path,
        listen=listen,
        home=parties.home(COORDINATOR).path,
        on_listening=start_sites,
        on_attempt=attempted,
        gather=120,
        wait=120,
        **options,
    )
    for site, process in sites.items():
        if process.wait():
            raise SystemExit(f"{site} failed: {parties.output(site)[-1000:]}")
    return summary, [end - ends[0] for end in ends[1:]], sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--delay", type=float, default=0, help="added round-trip time, in ms")
    parser.add_argument("--protection", choices=["masks", "masks+he"], default="masks")
    arguments = parser.parse_args()
    if arguments.rounds < 3:
        parser.error("--rounds must be at least 3")
    plan = demo.PLAN | {
        "rounds": arguments.rounds,
        "training": {"local_steps": 1},
        "aggregation": {"protection": arguments.protection},
    }
    with (
        tempfile.TemporaryDirectory() as scratch,
        Loopback(Path(scratch), demo.SIZES, plan) as parties,
    ):
        demo.write_data(parties)
        _, ends, sizes = timed_run(parties, arguments.delay)
    times = [1000 * (later - earlier) for earlier, later in pairwise(ends)]
    print(
        f"{len(ends)} rounds, {arguments.protection}, a bare round trip of "
        f"{measured_round_trip(arguments.delay):.1f} ms: "
        f"median {statistics.median(times):.0f} ms, mean {statistics.fmean(times):.1f} ms, "
        f"95th percentile {statistics.quantiles(times, n=20)[-1]:.0f} ms"
    )
    for sample in sizes[1:2] + sizes[-1:]:
        print("MiB: " + ", ".join(f"{name} {value:.0f}" for name, value in sample.items()))


if __name__ == "__main__":
    main()
