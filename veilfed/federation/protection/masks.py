"""Pairwise masks, which cancel only in the sum. The two state machines are in `secure_agg`."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dp.randomness import Randomness
from secure_agg.coordinator import CoordinatorSum
from secure_agg.session import Session
from secure_agg.site import SiteSum
from secure_agg.total import PlainTotal, Total
from veilfed.federation.attempt import Attempt
from veilfed.federation.job import Job
from veilfed.federation.protection.base import (
    CoordinatorEnd,
    Exchanges,
    Notes,
    Protection,
    SiteEnd,
    Summing,
)
from veilfed.federation.steps import Message, Step
from veilfed.federation.weights import Weights


class MaskingSite(SiteEnd):
    def prepare(self, attempt: Attempt, note: bytes) -> Exchanges[Notes]:
        identity, session = self.identity, _session(self.job, attempt)
        secrets = Randomness.system().bytes
        self.sum = own = SiteSum(identity.name, session, identity.sign, self.job.verify, secrets)
        key_list = yield Message(own.advertise(note))
        inbox = yield Message(own.share(key_list.content))
        own.accept(inbox.content)
        return own.notes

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

    def forget(self) -> None:
        super().forget()
        vars(self).pop("sum", None)


class UnmaskingCoordinator(CoordinatorEnd):
    total: Callable[[Session], Total] = PlainTotal

    def collect(self, summing: Summing) -> None:
        session = _session(self.job, summing.attempt)
        masked = CoordinatorSum(session, self.job.verify, self.total(session))

        def ask(sites: Iterable[str], step: Step, message: Any, add: Any) -> list[str]:
            return summing.talk.ask(sites, step, lambda _: message, lambda s, m: add(s, m.content))

        def add_keys(site: str, keys: Message) -> None:
            summing.check_note(site, keys.content.note)
            masked.add_keys(site, keys.content)

        sites = summing.announce(Step.KEYS, add_keys)
        sites = ask(sites, Step.SHARES, masked.key_list(), masked.add_shares)
        weights = Weights(self.workload, summing.attempt, masked.notes)
        summing.take_vectors(sites, Step.MASKED_VECTOR, masked.inbox, weights, masked.add_input)
        sites = ask(summing.weights, Step.CONFIRMATION, masked.survivors(), masked.add_confirmation)
        summing.present = ask(sites, Step.REVEAL, masked.confirmations(), masked.add_reveal)
        summing.total = masked.unmask()


class Masks(Protection):
    name, site_end, coordinator_end = "masks", MaskingSite, UnmaskingCoordinator
    steps = (Step.KEYS, Step.SHARES, Step.MASKED_VECTOR, Step.CONFIRMATION, Step.REVEAL)


def _session(job: Job, attempt: Attempt) -> Session:
    least, colluders = job.terms.quorum.min_sites, job.terms.quorum.colluders
    return Session(attempt.binding, attempt.cohort, least, colluders, attempt.size, attempt.ring)
