"""A cohort and its coordinator joined in memory, one stage at a time."""

import functools
import hashlib
import random

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_agg.coordinator import CoordinatorSum
from secure_agg.session import Session, Summand
from secure_agg.site import SiteSum
from secure_agg.threshold import least_threshold

STAGES = ("keys", "shares", "inputs", "confirmations", "reveals")
SUMMAND = Summand(b"model 1", 9)


@functools.cache
def roster_key(name):
    return Ed25519PrivateKey.from_private_bytes(hashlib.sha256(name.encode()).digest())


# Every site checks the same signatures, and here they all live in one process.
@functools.lru_cache(maxsize=256)
def verify(name, message, signature):
    roster_key(name).public_key().verify(signature, message)


def make_session(n, colluders=None, threshold=None, binding=b"round 1"):
    colluders = min(1, n - 2) if colluders is None else colluders
    cohort = tuple(f"s{i}" for i in range(n))
    threshold = threshold or least_threshold(n, colluders)
    return Session(binding, cohort, threshold, colluders)


def make_site(name, session, seed=0):
    random_bytes = random.Random(f"{name} {seed}").randbytes
    return SiteSum(name, session, roster_key(name).sign, verify, random_bytes)


class Cohort:
    """Honest sites with random inputs. `stops` maps a site to the first stage that it misses."""

    def __init__(self, session, stops=None, total=None, pack=np.ndarray.tobytes, summand=SUMMAND):
        self.session, self.summand, self.total = session, summand, total
        self.shown = dict.fromkeys(session.cohort, summand)
        self.stops = stops or {}
        self.pack = pack
        self.coordinator = CoordinatorSum(session, verify)
        self.sites = {name: make_site(name, session) for name in session.cohort}
        rng = np.random.default_rng(0)
        top = np.iinfo(summand.dtype).max
        self.vectors = {
            name: rng.integers(top, size=summand.size, dtype=summand.ring, endpoint=True)
            for name in session.cohort
        }

    def present(self, stage):
        missed = STAGES[: STAGES.index(stage) + 1]
        return [name for name in self.sites if self.stops.get(name) not in missed]

    def reply(self, stage, name):
        site, coordinator = self.sites[name], self.coordinator
        if stage == "keys":
            return site.advertise(name.encode())
        if stage == "shares":
            return site.share(coordinator.key_list())
        if stage == "inputs":
            site.accept(coordinator.inbox(name), self.shown[name])
            return self.pack(site.mask(self.vectors[name].copy()))
        if stage == "confirmations":
            return site.confirm(coordinator.survivors())
        return site.reveal(coordinator.confirmations())

    def deliver(self, stage, name, reply):
        c = self.coordinator
        adders = c.add_keys, c.add_shares, c.add_input, c.add_confirmation, c.add_reveal
        adders[STAGES.index(stage)](name, reply)

    def play(self, *stages):
        for stage in stages:
            if stage == "inputs":
                self.begin()
            for name in self.present(stage):
                self.deliver(stage, name, self.reply(stage, name))
        return self

    def begin(self):
        if not hasattr(self.coordinator, "total"):
            self.coordinator.begin(self.summand, self.total)
        return self

    def before(self, stage):
        self.play(*STAGES[: STAGES.index(stage)])
        return self.begin() if stage == "inputs" else self

    def after(self, stage):
        return self.play(*STAGES[STAGES.index(stage) + 1 :])

    def result(self):
        c = self.coordinator
        outcomes = c.key_list, self.begin, c.survivors, c.confirmations, c.unmask
        for stage, outcome in zip(STAGES, outcomes, strict=True):
            self.play(stage)
            result = outcome()
        return result

    def plain_sum(self, names):
        total = sum(self.vectors[name].astype(object) for name in names)
        return (total % 2 ** (8 * self.summand.dtype.itemsize)).astype(self.summand.dtype)
