"""The one history of states in asynchronous rounds, from which a site derives its update's age.

The head of round r is a hash over the head before it and the state that round r starts from. Sites
put it on their ledgers, so the lines of a finished round vouch for all the history up to it.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate

from cryptography.exceptions import InvalidSignature

from dp.ledger import Entry, signed_entry
from protocol import rounds_pb2 as wire
from secure_agg.errors import PeerError
from veilfed.federation.job import Job
from veilfed.federation.steps import Payload

FIRST_HEAD = bytes(32)


def digest_of(state: Payload) -> bytes:
    return hashlib.sha256(state).digest()


def next_head(head: bytes, state_digest: bytes) -> bytes:
    return hashlib.sha256(b"veilfed history\0" + digest_of(head) + state_digest).digest()


class KeptHistory:
    """The coordinator's: the states of all finished rounds, and the last one's signed uploads."""

    def __init__(self, stored: bytes) -> None:
        self._all = wire.Ancestry.FromString(stored)
        self._heads = list(accumulate(self._all.states, next_head, initial=FIRST_HEAD))

    def stored(self) -> bytes:
        return self._all.SerializeToString()

    def head(self, state_digest: bytes) -> bytes:
        """Of the open round."""
        return next_head(self._heads[-1], state_digest)

    def add(self, state_digest: bytes, uploads: Mapping[str, bytes]) -> None:
        self._heads.append(self.head(state_digest))
        self._all.states.append(state_digest)
        self._all.uploads.clear()
        self._all.uploads.update(uploads)

    def since(self, known_round: int) -> wire.Ancestry:
        """For a site that knows the head of this round or of a later one, or of none."""
        skipped = min(known_round or len(self._heads), len(self._heads)) - 1
        states = self._all.states[skipped:]
        return wire.Ancestry(start=self._heads[skipped], states=states, uploads=self._all.uploads)


class SeenHistory:
    """A site's: the newest head on its ledger."""

    def __init__(self) -> None:
        self._round, self._head = 0, FIRST_HEAD

    def remember(self, entry: Entry) -> None:
        if "history" in entry:
            self._round, self._head = entry["round"], bytes.fromhex(entry["history"])

    def check(self, job: Job, shown: wire.Ancestry, round_number: int, state: Payload) -> bytes:
        """The head of this round, if it continues all that the site has seen."""
        heads = list(accumulate([*shown.states, digest_of(state)], next_head, initial=shown.start))
        back = round_number - self._round
        if self._round and not (0 <= back < len(heads) and heads[-1 - back] == self._head):
            raise PeerError(
                f"The model of round {round_number} does not come from the one that this site was "
                f"shown in round {self._round}."
            )
        if round_number > 1 and back:
            signers = _count_signers(job, shown.uploads, round_number - 1, heads[-2])
            if signers < job.terms.quorum.min_sites:
                raise PeerError(f"Too few sites signed the history up to round {round_number - 1}.")
        return heads[-1]


def _count_signers(job: Job, uploads: Mapping[str, bytes], round_number: int, head: bytes) -> int:
    due, count = (job.agreement.digest, "upload", round_number, head.hex()), 0
    for site in list(uploads)[: job.terms.quorum.cohort]:
        with suppress(InvalidSignature):
            line = signed_entry(uploads[site], partial(job.verify, site))
            count += tuple(map(line.get, ("ledger", "kind", "round", "history"))) == due
    return count
