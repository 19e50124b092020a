"""Pairwise masks, which cancel only in the sum. The two state machines are in `secure_agg`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dp.randomness import Randomness
from protocol import rounds_pb2 as wire
from secure_agg.coordinator import CoordinatorSum
from secure_agg.errors import Aborted, PeerError
from secure_agg.session import Session, Summand
from secure_agg.site import SiteSum
from secure_agg.total import PlainTotal, Total
from veilfed.federation.attempt import Attempt
from veilfed.federation.conversation import Question, Questions
from veilfed.federation.job import Job
from veilfed.federation.protection.base import (
    Briefings,
    CoordinatorEnd,
    Exchanges,
    LookAhead,
    Notes,
    Protection,
    SiteEnd,
    SiteSumming,
    Summing,
)
from veilfed.federation.steps import Message, Step
from veilfed.federation.weights import Weights
from veilfed.workloads.base import State


class Masking(SiteSumming):
    def prepare(self, note: bytes) -> Exchanges[Message]:
        identity, session = self.end.identity, _session(self.job, self.when, self.cohort)
        secrets = Randomness.system().bytes
        self.sum = SiteSum(identity.name, session, identity.sign, self.job.verify, secrets)
        key_list = yield Message(self.sum.advertise(note))
        return (yield Message(self.sum.share(key_list.content)))

    def accept(self, announced: wire.Announce, attempt: Attempt, state: State) -> Notes:
        self.sum.accept(announced.inbox, summand_of(attempt))
        return self.sum.notes

    def protect(self, vector: np.ndarray) -> None:
        super().protect(self.sum.mask(vector))

    def send(self, attempt: Attempt, weights: Weights) -> Exchanges[None]:
        _, last = yield from self.reveal()
        yield last

    def reveal(self) -> Exchanges[tuple[list[str], Message]]:
        """Returns the survivors, and the last reply of the sum."""
        survivors = yield self._take_upload()
        confirmations = yield Message(self.sum.confirm(survivors.content))
        return list(survivors.content.names), Message(self.sum.reveal(confirmations.content))


class Unmasking(Summing):
    new_total: Callable[[Summand], Total] = PlainTotal

    def prepare(self) -> Questions:
        session = _session(self.job, self.talk.when, self.cohort)
        self._sum = masked = CoordinatorSum(session, self.job.verify)

        def add_keys(site: str, keys: Message) -> None:
            self.check_note(site, keys.content.note)
            masked.add_keys(site, keys.content)

        self.sites = yield self.opening(Step.KEYS, add_keys)
        self.require((yield self._to_all(Step.SHARES, masked.key_list(), masked.add_shares)))

    def collect(self, brief: Briefings, payload: bytes, look_ahead: LookAhead) -> None:
        masked, summand, ask = self._sum, summand_of(self.attempt), self.talk.ask
        masked.begin(summand, self.new_total(summand))
        self._add_vectors(brief, payload)
        survivors, ahead = masked.survivors(), look_ahead()
        self.sites = ask(self._to_all(Step.CONFIRMATION, survivors, masked.add_confirmation), ahead)
        self.sites = ask(
            self._to_all(Step.REVEAL, masked.confirmations(), masked.add_reveal), ahead
        )
        self.total = masked.unmask()

    def _add_vectors(self, brief: Briefings, payload: bytes) -> None:
        masked, journal, recalled = self._sum, self.talk.journal, self.talk.recalls

        def announce(site: str) -> wire.Announce:
            return wire.Announce(briefing=brief(site), inbox=masked.inbox(site))

        self.take_vectors(announce, payload, masked.notes, masked.add_input)
        if journal and recalled:
            try:
                masked.restore_inputs(self.sites, journal.earlier_total)
            except PeerError:
                raise Aborted("The journal's total is damaged.") from None
        elif journal:
            journal.keep_total(masked.total.packed())

    def _to_all(self, step: Step, message: Any, add: Callable[[str, Any], None]) -> Question:
        return self.question(step, lambda _: message, lambda site, reply: add(site, reply.content))


class _Site(SiteEnd):
    summing = Masking


class _Coordinator(CoordinatorEnd):
    summing = Unmasking


class Masks(Protection):
    name, site_end, coordinator_end = "masks", _Site, _Coordinator
    steps = (Step.KEYS, Step.SHARES, Step.VECTOR, Step.CONFIRMATION, Step.REVEAL)


def summand_of(attempt: Attempt) -> Summand:
    return Summand(attempt.binding, attempt.size, attempt.ring)


def _session(job: Job, when: tuple[int, int], cohort: Sequence[str]) -> Session:
    serial, quorum = f"{job.agreement.digest} {when[0]} {when[1]}", job.terms.quorum
    return Session(serial.encode(), tuple(cohort), quorum.min_sites, quorum.colluders)
