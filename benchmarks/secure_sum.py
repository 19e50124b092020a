"""Time whole masked sums: every party in turn on one core, with encoding and serialisation.

    python benchmarks/secure_sum.py masks [--flower PYTHON]   beside Flower's SecAgg+ and the floor
    python benchmarks/secure_sum.py small                     the fixed cost of a sum
    python benchmarks/secure_sum.py large                     100 sites; 100 million values
    python benchmarks/secure_sum.py encrypted                 BFV beside TenSEAL's CKKS

No party shares work with another: each checks every signature itself. Every sum is checked.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from protocol.keys import Identity
from secure_agg import he
from secure_agg.coordinator import CoordinatorSum
from secure_agg.fixed_point import Grid
from secure_agg.masks import Mask, apply_masks
from secure_agg.session import Session, Summand
from secure_agg.site import SiteSum
from secure_agg.threshold import least_threshold

COLLUDERS = 1
REPEATS = 5


class Case(NamedTuple):
    sites: int
    size: int
    dropouts: int = 0  # these share their keys and then never upload

    def __str__(self) -> str:
        return f"{self.sites} x {self.size:,}" + (f", {self.dropouts} drop" * bool(self.dropouts))

    @property
    def threshold(self) -> int:
        return least_threshold(self.sites, COLLUDERS)


class Federation:
    """Roster keys and inputs, which exist before a sum starts and are not timed."""

    def __init__(self, case: Case, key: he.SharedKey | None = None) -> None:
        self.case, self.key = case, key
        self.names = tuple(f"site-{i:03}" for i in range(case.sites))
        self.identities = {name: Identity.generate(name) for name in self.names}
        self.cards = {name: identity.card for name, identity in self.identities.items()}
        # Overlapping windows of one array give each site its own values in little memory.
        pool = np.random.default_rng(0).random(case.size + case.sites, np.float32) - 0.5
        self.inputs = {name: pool[i : i + case.size] for i, name in enumerate(self.names)}
        self.survivors = self.names[case.dropouts :]
        self.uploaded: Counter[str] = Counter()

    def verify(self, name: str, message: bytes, signature: bytes) -> None:
        self.cards[name].verify(message, signature)

    def carry(self, message: Any, sender: str = "") -> Any:
        raw = message.SerializeToString()
        if sender:
            self.uploaded[sender] += len(raw)
        return type(message).FromString(raw)

    def sum(self) -> np.ndarray:
        case, carry, key = self.case, self.carry, self.key
        self.uploaded.clear()
        terms = os.urandom(32), self.names, case.threshold, COLLUDERS
        summand, grid = Summand(os.urandom(32), case.size), Grid(1.0, case.sites)
        coordinator = CoordinatorSum(Session(*terms), self.verify)
        sites = {
            name: SiteSum(name, Session(*terms), identity.sign, self.verify, os.urandom)
            for name, identity in self.identities.items()
        }
        for name, site in sites.items():
            coordinator.add_keys(name, carry(site.advertise(), name))
        key_list = coordinator.key_list()
        for name, site in sites.items():
            coordinator.add_shares(name, carry(site.share(carry(key_list)), name))
        coordinator.begin(summand, he.EncryptedTotal(summand) if key else None)
        for name in self.survivors:
            sites[name].accept(carry(coordinator.inbox(name)), summand)
            coordinator.add_input(name, self.upload(sites[name], grid, summand))
        survivors = coordinator.survivors()
        for name in self.survivors:
            coordinator.add_confirmation(name, carry(sites[name].confirm(carry(survivors)), name))
        confirmations = coordinator.confirmations()
        for name in self.survivors:
            coordinator.add_reveal(name, carry(sites[name].reveal(carry(confirmations)), name))
        result = coordinator.unmask()
        return grid.decode(key.decrypt(result, summand, len(self.survivors)) if key else result)

    def upload(self, site: SiteSum, grid: Grid, summand: Summand) -> bytes | np.ndarray:
        masked = site.mask(grid.encode(self.inputs[site.name])[0])
        # A plain vector's wire form is its memory; the copy stands for the transfer.
        raw = self.key.encrypt(masked, summand) if self.key else masked.view(np.uint8).copy()
        self.uploaded[site.name] += len(raw)
        return raw

    def check(self, total: np.ndarray, tolerance: float = 1e-5) -> None:
        for name in self.survivors:
            total -= self.inputs[name]
        if np.abs(total, out=total).max() > tolerance:
            raise SystemExit(f"{self.case}: the sum is wrong.")

    def measure(self, repeats: int = REPEATS) -> tuple[float, float]:
        """Median seconds, and one site's upload in bytes a value."""
        seconds = median_seconds(self.sum, repeats, self.check)
        return seconds, max(self.uploaded.values()) / self.case.size


def median_seconds(work: Callable, repeats: int, check: Callable | None = None) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
        if check:
            check(result)
        del result
    return statistics.median(times)


def floor_seconds(case: Case) -> float:
    """Only what no masked sum on the complete graph avoids: keystream, adds and mask agreements."""
    survivors = case.sites - case.dropouts
    vector = np.ones(case.size, np.uint32)
    own, other = X25519PrivateKey.generate(), X25519PrivateKey.generate().public_key()

    def work() -> None:
        # A survivor agrees with each peer; the coordinator, for each dropout with each survivor.
        for _ in range(survivors * (case.sites - 1) + case.dropouts * survivors):
            own.exchange(other)
        for count in [case.sites] * survivors + [survivors * (1 + case.dropouts)]:
            apply_masks(vector, [Mask(bytes(32), False)] * count)

    return median_seconds(work, REPEATS)


def flower_sum(python: Path, case: Case) -> tuple[float, float]:
    script = Path(__file__).with_name("flower_grid.py")
    command = [python, script, *map(str, (*case, case.threshold))]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return result["seconds"], result["upload"] / case.size


def ckks_sum(case: Case) -> tuple[float, float]:
    """The usual recipe: encrypt, serialise, add, serialise, decrypt. It has no masks to pay for."""
    tenseal = he.require_tenseal()
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, -1, [60, 40, 40], n_threads=1)
    context.global_scale = 2**40
    federation, slots = Federation(case), 4096

    def work() -> np.ndarray:
        federation.uploaded.clear()
        result = np.empty(case.size)
        for start in range(0, case.size, slots):
            total = None
            for name, values in federation.inputs.items():
                block = values[start : start + slots].tolist()
                raw = tenseal.ckks_vector(context, block).serialize()
                federation.uploaded[name] += len(raw)
                received = tenseal.ckks_vector_from(context, raw)
                total = received if total is None else total.add_(received)
            returned = tenseal.ckks_vector_from(context, total.serialize())
            result[start : start + slots] = returned.decrypt()
        return result

    seconds = median_seconds(work, 3, federation.check)
    return seconds, max(federation.uploaded.values()) / case.size


def compare_masks(flower: Path | None) -> None:
    for case in Case(10, 1_000_000), Case(4, 10_000_000), Case(50, 100_000, dropouts=5):
        (seconds, upload), floor = Federation(case).measure(), floor_seconds(case)
        line = f"{case}: {seconds:.3f} s, {upload:.3f} bytes a value"
        line += f"; floor {floor:.3f} s ({seconds / floor:.1f}x)"
        if flower:
            theirs, upload = flower_sum(flower, case)
            line += f"; Flower {theirs:.2f} s ({theirs / seconds:.1f}x), {upload:.2f} bytes a value"
        print(line, flush=True)


def measure_small() -> None:
    for sites in 4, 10, 20:
        case = Case(sites, 1000)
        print(f"{case}: {1000 * Federation(case).measure(25)[0]:.1f} ms", flush=True)


def measure_large() -> None:
    for case in Case(100, 100_000, dropouts=10), Case(4, 100_000_000), Case(12, 100_000_000):
        federation = Federation(case)
        seconds, upload = federation.measure(1)
        tracemalloc.start()
        federation.sum()
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(f"{case}: {seconds:.2f} s, {upload:.3f} bytes a value, peak {peak:,.0f} MB")


def compare_encrypted() -> None:
    case = Case(10, 250_000)
    encrypted = Federation(case, he.SharedKey.generate())
    if not np.array_equal(encrypted.sum(), Federation(case).sum()):
        raise SystemExit("The encrypted sum differs from the masked sum.")
    (seconds, upload), (ckks_seconds, ckks_upload) = encrypted.measure(), ckks_sum(case)
    print(f"{case}, masks and BFV: {seconds:.2f} s, {upload:.2f} bytes a value; bit for bit equal")
    print(
        f"{case}, CKKS alone: {ckks_seconds:.2f} s ({ckks_seconds / seconds:.1f}x), "
        f"{ckks_upload:.1f} bytes a value ({ckks_upload / upload:.1f}x)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    others = {"small": measure_small, "large": measure_large, "encrypted": compare_encrypted}
    parser.add_argument("part", choices=["masks", *others])
    parser.add_argument("--flower", type=Path, help="a Python that has Flower 1.42 installed")
    arguments = parser.parse_args()
    if arguments.part == "masks":
        compare_masks(arguments.flower)
    else:
        others[arguments.part]()


if __name__ == "__main__":
    main()
