"""Time one exchange over TLS on loopback, and read the coordinator's peak memory.

Every site receives a payload and sends one of the same size back, or with --upload only sends.

    python benchmarks/transport.py --sites 1 --mib 2200
    python benchmarks/transport.py --upload --sites 4 --roster 128 --mib 100 --delay 100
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
from delay_line import delayed

from protocol.addresses import Address
from protocol.client import Client
from protocol.dialing import Dialer
from protocol.keys import Identity
from protocol.link import Packet
from protocol.roster import Roster
from protocol.server import Server
from protocol.settings import Settings

MIB = 2**20


def echo(folder: Path, settings: Settings, address: Address, own: bytes) -> None:
    client = Client(Dialer(Identity.load(folder), settings, address))
    client.serve(lambda packet: Packet(b"", own or packet.payload))


def watch_memory(peak: list[int]) -> None:
    while True:
        peak[0] = max(peak[0], psutil.Process().memory_info().rss)
        time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--mib", type=float, default=0.001)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--roster", type=int, default=0, help="sites in all, if more than take part"
    )
    parser.add_argument("--delay", type=float, default=0, help="added round-trip time, in ms")
    parser.add_argument("--upload", action="store_true")
    arguments = parser.parse_args()
    hub = Identity.generate("hub")
    listed = [Identity.generate(f"site{n}") for n in range(max(arguments.sites, arguments.roster))]
    sites = listed[: arguments.sites]
    names = [site.name for site in sites]
    roster = Roster.create(hub.card, [s.card for s in listed], {s.name: 1 for s in listed})
    settings = Settings(roster, "benchmark", "benchmark")
    payload = bytes(range(251)) * round(arguments.mib * MIB / 251)
    checksum, seconds, peak = zlib.crc32(payload), [], [0]
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(hub, settings, Address("127.0.0.1", 0), Path(scratch), cohort=len(sites))
        address = Address("127.0.0.1", delayed(server.address.port, arguments.delay))
        own, request = (payload, b"") if arguments.upload else (b"", payload)
        for site in sites:
            folder = Path(scratch, site.name)
            site.save(folder)
            multiprocessing.get_context("spawn").Process(
                target=echo, args=(folder, settings, address, own), daemon=True
            ).start()
        server.link.wait_for(set(names).issubset, 120)
        threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
        for _ in range(arguments.repeats):
            start = time.perf_counter()
            replies = server.link.exchange(dict.fromkeys(names, Packet(b"", request)), 600)
            if [zlib.crc32(reply.payload) for _, reply in replies] != [checksum] * len(names):
                raise SystemExit("A reply was missing or damaged.")
            seconds.append(time.perf_counter() - start)
        server.close("done")
    median = statistics.median(seconds)
    each = (len(payload) + len(request)) / MIB / median
    print(
        f"{len(names)} of {len(listed)} sites, {len(payload) / MIB:,.3f} MiB: "
        f"{1000 * median:,.1f} ms, {each:,.1f} MiB/s a site, "
        f"coordinator's peak {peak[0] / MIB:,.0f} MiB"
    )


if __name__ == "__main__":
    main()
