"""The coordinator's side of one sum: masked, or in the clear for a baseline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from protocol import rounds_pb2 as wire
from secure_agg.coordinator import CoordinatorSum
from secure_agg.errors import Aborted, PeerError
from secure_agg.he import EncryptedTotal
from secure_agg.messages_pb2 import Keys
from veilfed.federation.job import Attempt, Job
from veilfed.federation.members import Conversation, Member, Payload, Receiver
from veilfed.federation.vectors import WEIGHT_UNITS, VectorFormat
from veilfed.federation.weights import Weights
from veilfed.workloads.training.signals import to_note

# Sends the announcement, given the kind of answer and what to do with each.
Announce = Callable[[str, Receiver], list[str]]


@dataclass(frozen=True)
class Collected:
    total: Any  # a vector in the ring, or its ciphertext
    notes: Mapping[str, bytes]
    survivors: list[str]
    spend_lines: Mapping[str, bytes]
    present: list[str]  # the survivors that answered to the end


def collect(
    job: Job,
    attempt: Attempt,
    members: Mapping[str, Member],
    talk: Conversation,
    announce: Announce,
) -> Collected:
    """Raises Aborted if too few sites stay."""
    collector = _Collector(job, attempt, members, talk)
    return collector.masked(announce) if job.masked else collector.unmasked(announce)


@dataclass(frozen=True)
class _Collector:
    job: Job
    attempt: Attempt
    members: Mapping[str, Member]
    talk: Conversation
    spend_lines: dict[str, bytes] = field(default_factory=dict)

    def masked(self, announce: Announce) -> Collected:
        session, ask = VectorFormat(self.job, self.attempt).session(), self.talk.ask
        total = EncryptedTotal(session) if self.job.encrypted else None
        summing = CoordinatorSum(session, self.job.verify, total)

        def add_keys(site: str, keys: Keys, _: Payload) -> None:
            self._check_note(site, keys.note)
            summing.add_keys(site, keys)

        def add_input(site: str, _: object, vector: Payload) -> None:
            self._check_spend(site, weights)
            summing.add_input(site, vector)

        sites = announce("keys", add_keys)
        key_list, weights = summing.key_list(), Weights(self.job, self.attempt, summing.notes)
        sites = ask(sites, "key_list", lambda _: key_list, "shares", _header(summing.add_shares))
        ask(sites, "inbox", summing.inbox, "upload", add_input)
        survivors = summing.survivors()
        add_confirmation = _header(summing.add_confirmation)
        sites = ask(
            survivors.names, "survivors", lambda _: survivors, "confirmation", add_confirmation
        )
        quorum = summing.confirmations()
        sites = ask(sites, "confirmations", lambda _: quorum, "reveal", _header(summing.add_reveal))
        names = list(survivors.names)
        return Collected(summing.unmask(), summing.notes, names, self.spend_lines, sites)

    def unmasked(self, announce: Announce) -> Collected:
        vectors, notes = VectorFormat(self.job, self.attempt), {}
        total = np.zeros(vectors.size, vectors.ring)

        def add_note(site: str, note: bytes, _: Payload) -> None:
            self._check_note(site, note)
            notes[site] = note

        def add_input(site: str, _: object, vector: Payload) -> None:
            self._check_spend(site, weights)
            if memoryview(vector).nbytes != total.nbytes:
                raise PeerError(f"The vector of {site} does not have {total.nbytes:,} bytes.")
            np.add(total, np.frombuffer(vector, total.dtype), out=total)

        sites = self._enough(announce("note", add_note))
        message, weights = wire.Notes(notes=notes), Weights(self.job, self.attempt, notes)
        sites = self._enough(self.talk.ask(sites, "notes", lambda _: message, "upload", add_input))
        return Collected(total, notes, sites, self.spend_lines, sites)

    def _enough(self, sites: list[str]) -> list[str]:
        if len(sites) < self.job.quorum.min_sites:
            raise Aborted(
                f"Only {len(sites)} sites answered, of {self.job.quorum.min_sites} needed."
            )
        return sites

    def _check_note(self, site: str, note: bytes) -> None:
        if note != to_note(self.members[site].standing):
            raise PeerError(f"The standing of {site} does not follow from its ledger.")

    def _check_spend(self, site: str, weights: Weights) -> None:
        spend = self.members[site].spend
        if spend.get("binding") != self.attempt.binding.hex() or "signals" not in spend:
            raise PeerError(f"{site} sent a vector with no spend for it on its ledger.")
        quality = weights.quality(site, spend["signals"])
        derived = quality, weights.units(site, quality) / WEIGHT_UNITS
        if (spend.get("quality"), spend.get("weight")) != derived:
            raise PeerError(f"The weight on the ledger of {site} does not follow from its signals.")
        self.spend_lines[site] = self.members[site].ledger.last_line


def _header(add: Callable[[str, Any], None]) -> Receiver:
    return lambda site, message, _: add(site, message)
