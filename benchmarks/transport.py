"""Time one exchange over TLS on loopback, and read the coordinator's peak memory.

Every site receives a payload and sends one of the same size back.

    python benchmarks/transport.py --sites 1 --mib 2200
"""

import argparse
import multiprocessing
import statistics
import tempfile
import threading
import time
import zlib
from pathlib import Path

import psutil

from protocol.addresses import Address
from protocol.client import Client
from protocol.dialing import Dialer
from protocol.keys import Identity
from protocol.link import Packet
from protocol.roster import Roster
from protocol.server import Server
from protocol.settings import Settings

MIB = 2**20


def echo(folder: Path, settings: Settings, address: Address) -> None:
    Client(Dialer(Identity.load(folder), settings, address)).serve(lambda packet: packet)


def watch_memory(peak: list[int]) -> None:
    while True:
        peak[0] = max(peak[0], psutil.Process().memory_info().rss)
        time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--mib", type=float, default=0.001)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    hub = Identity.generate("hub")
    sites = [Identity.generate(f"site{number}") for number in range(arguments.sites)]
    names = [site.name for site in sites]
    roster = Roster.create(hub.card, [site.card for site in sites], dict.fromkeys(names, 1))
    settings = Settings(roster, "benchmark", "benchmark")
    payload = bytes(range(251)) * round(arguments.mib * MIB / 251)
    checksum, seconds, peak = zlib.crc32(payload), [], [0]
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(hub, settings, Address("127.0.0.1", 0), Path(scratch))
        for site in sites:
            folder = Path(scratch, site.name)
            site.save(folder)
            multiprocessing.get_context("spawn").Process(
                target=echo, args=(folder, settings, server.address), daemon=True
            ).start()
        server.link.wait_for(set(names).issubset, 120)
        threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
        for _ in range(arguments.repeats):
            start = time.perf_counter()
            replies = server.link.exchange(dict.fromkeys(names, Packet(b"", payload)), 600)
            if [zlib.crc32(reply.payload) for _, reply in replies] != [checksum] * len(names):
                raise SystemExit("A reply was missing or damaged.")
            seconds.append(time.perf_counter() - start)
        server.close("done")
    median = statistics.median(seconds)
    print(
        f"{len(names)} sites, {len(payload) / MIB:,.3f} MiB each way: {1000 * median:,.1f} ms, "
        f"{2 * len(names) * len(payload) / MIB / median:,.0f} MiB/s, "
        f"coordinator's peak {peak[0] / MIB:,.0f} MiB"
    )


if __name__ == "__main__":
    main()
