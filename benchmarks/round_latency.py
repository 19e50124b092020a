"""Time whole rounds of real processes over TLS on loopback, and watch their memory.

    python benchmarks/round_latency.py --rounds 2000
    python benchmarks/round_latency.py --rounds 30 --delay 100

Four sites train a tiny model with the default privacy and masks. A round's time runs from one
finished round in the coordinator's events to the next, so it holds every sync and the checkpoint.
"""

import argparse
import asyncio
import json
import socket
import statistics
import tempfile
import threading
import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import psutil

from dp.ledger import read_lines
from veilfed.deployment import demo
from veilfed.deployment.logs import EVENTS_FILE
from veilfed.deployment.loopback import COORDINATOR, Loopback
from veilfed.deployment.status import STATUS_FILE


async def delay_line(listener: socket.socket, port: int, seconds: float) -> None:
    """Forward connections to `port`, with all bytes held for `seconds` in each direction."""
    loop = asyncio.get_running_loop()

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(2**16):
            loop.call_later(seconds, writer.write, data)
        loop.call_later(seconds, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            for end in (writer, far_writer):
                end.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))
        except OSError:
            writer.close()

    await (await asyncio.start_server(connect, sock=listener)).serve_forever()


def addresses(delay_ms: float) -> tuple[str, str]:
    """Where the coordinator listens, and what the sites dial."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        dialled = port = probe.getsockname()[1]
    if delay_ms:
        listener = socket.create_server(("127.0.0.1", 0))
        dialled, line = listener.getsockname()[1], delay_line(listener, port, delay_ms / 2000)
        threading.Thread(target=asyncio.run, args=(line,), daemon=True).start()
    return f"127.0.0.1:{port}", f"127.0.0.1:{dialled}"


def watch_memory(parties: Loopback, processes: dict, rounds: int) -> list[tuple[int, dict]]:
    """Each party's resident MiB once a second, from a tenth of the run until its last round."""
    samples, path = [], parties.run(COORDINATOR).path / STATUS_FILE
    while all(process.poll() is None for process in processes.values()):
        sizes = {
            name: psutil.Process(p.pid).memory_info().rss / 2**20 for name, p in processes.items()
        }
        time.sleep(1)
        done = json.loads(path.read_bytes())["round"] if path.exists() else 0
        if rounds / 10 <= done < rounds:
            samples.append((done, sizes))
    return samples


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
    listen, dial = addresses(arguments.delay)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Loopback(Path(scratch), demo.SIZES, plan) as parties,
    ):
        demo.write_data(parties)
        parties.approve_all()
        processes = {COORDINATOR: parties.start(COORDINATOR, listen)}
        processes |= {site: parties.start(site, dial) for site in demo.SIZES}
        samples = watch_memory(parties, processes, arguments.rounds)
        for party in sorted(processes, key=lambda party: not processes[party].poll()):
            if processes[party].wait():
                raise SystemExit(f"{party} failed: {parties.output(party)[-1000:]}")
        log = map(json.loads, read_lines(parties.run(COORDINATOR).path / EVENTS_FILE))
        ends = [datetime.fromisoformat(e["time"]) for e in log if e["event"] == "round done"]
    times = [1000 * (later - earlier).total_seconds() for earlier, later in pairwise(ends)]
    print(
        f"{len(ends)} rounds, {arguments.protection}, {arguments.delay:g} ms added round trip: "
        f"median {statistics.median(times):.0f} ms, mean {statistics.fmean(times):.1f} ms, "
        f"95th percentile {statistics.quantiles(times, n=20)[-1]:.0f} ms"
    )
    for done, sizes in samples[:1] + samples[-1:]:
        print(f"MiB near round {done}: " + ", ".join(f"{n} {s:.1f}" for n, s in sizes.items()))


if __name__ == "__main__":
    main()
