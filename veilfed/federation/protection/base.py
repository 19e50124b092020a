"""How the coordinator holds the state between rounds: in the clear, or as a sealed snapshot."""

from collections.abc import Mapping

import numpy as np

from protocol import rounds_pb2 as wire
from secure_agg.errors import Aborted, PeerError
from veilfed.federation.job import Attempt, Job
from veilfed.federation.members import Conversation, Member, Payload
from veilfed.federation.protection.encryption import DIGEST_BYTES, check_sealed_key, check_snapshot
from veilfed.federation.protection.masks import Collected
from veilfed.federation.sums import advance
from veilfed.workloads.training.state import final_model

Stored = dict[str, bytes]


class OpenCustody:
    ready = True

    def __init__(self, job: Job, stored: Stored) -> None:
        self._job = job
        self._state = job.whole_state.unpack(stored["state"]) if stored else job.first_state()

    @property
    def model(self) -> np.ndarray | None:
        return final_model(self._state)

    def payload(self, final: bool = False) -> bytes:
        ending = {"model": final_model(self._state)} if final else {}
        return self._job.site_state.pack(self._state | ending)

    def briefing(self, site: str) -> wire.Briefing:
        return wire.Briefing()

    def stored(self) -> Stored:
        return {"state": self._job.whole_state.pack(self._state)}

    def apply(
        self, attempt: Attempt, summed: Collected, members: Mapping[str, Member], talk: Conversation
    ) -> int | None:
        """Returns how many sites carry values over, where the coordinator may know that."""
        spends = {site: members[site].spend for site in summed.survivors}
        result = advance(self._job, self._state, attempt, summed.notes, spends, summed.total)
        self._state = result.state
        return result.overflowed


class SealedCustody:
    """Holds no key, and so neither a sum nor a trained model."""

    model = None

    def __init__(self, job: Job, stored: Stored) -> None:
        self._job = job
        self._snapshot = stored.get("snapshot", b"")
        self._key = wire.SharedKey.FromString(stored.get("key", b""))

    @property
    def ready(self) -> bool:
        return bool(self._snapshot)

    def fetch_key(self, talk: Conversation) -> None:
        def keep(site: str, key: wire.SharedKey, snapshot: Payload) -> None:
            for member in self._job.sizes:
                check_sealed_key(self._job, member, key.sealed.get(member, wire.SealedKey()))
            check_snapshot(self._job, snapshot, key.snapshot, 0)
            self._key, self._snapshot = key, bytes(snapshot)

        talk.ask([self._job.key_holder], "make_key", lambda _: wire.Empty(), "shared_key", keep)

    def payload(self, final: bool = False) -> bytes:
        return self._snapshot

    def briefing(self, site: str) -> wire.Briefing:
        return wire.Briefing(key=self._key.sealed[site], snapshot=self._key.snapshot)

    def stored(self) -> Stored:
        return {"snapshot": self._snapshot, "key": self._key.SerializeToString()}

    def apply(
        self, attempt: Attempt, summed: Collected, members: Mapping[str, Member], talk: Conversation
    ) -> int | None:
        """Sites take turns at decrypting and applying. If one fails, the next is asked."""
        request = wire.Apply(spend_lines=summed.spend_lines)

        def keep(site: str, signed: wire.Signature, snapshot: Payload) -> None:
            check_snapshot(self._job, snapshot, signed, attempt.round)
            if signed.site != site or snapshot[:DIGEST_BYTES] != self._snapshot[:DIGEST_BYTES]:
                raise PeerError(f"The snapshot from {site} is not its own, or has another key.")
            self._snapshot = bytes(snapshot)
            self._key.snapshot.CopyFrom(signed)

        first = attempt.round % len(summed.present)
        for site in summed.present[first:] + summed.present[:first]:
            if talk.ask([site], "apply", lambda _: request, "snapshot", keep, summed.total):
                return None
        raise Aborted("No site could decrypt and apply the sum.")
