"""Masks, then encryption under a key that all sites hold and the coordinator does not.

The sites take turns at applying a sum, and the state passes between them as a sealed snapshot.
"""

import hashlib
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from dp.ledger import signed_entry
from protocol import rounds_pb2 as wire
from protocol.errors import ProtocolError
from protocol.keys import Identity
from secure_agg import he
from secure_agg.errors import Aborted, PeerError, signature_or
from secure_agg.he import SharedKey
from secure_agg.masks import derive_key
from veilfed.errors import VeilfedError
from veilfed.federation.attempt import Attempt
from veilfed.federation.conversation import Conversation, Question
from veilfed.federation.job import Job
from veilfed.federation.protection.base import (
    CoordinatorEnd,
    Exchanges,
    Notes,
    Protection,
    SiteEnd,
    Stored,
    Summing,
)
from veilfed.federation.protection.masks import Masking, Masks, Unmasking, summand_of
from veilfed.federation.steps import Message, Payload, Step
from veilfed.federation.weights import Weights
from veilfed.workloads.base import Shape, State

DIGEST_BYTES, NONCE_BYTES, TAG_BYTES = 32, 12, 16
MOST_TRIES = 50


class Keyring:
    """A site's hold on the shared key. It is kept in memory, and unsealed again after a restart."""

    def __init__(self, job: Job, identity: Identity, secret: bytes) -> None:
        self._job, self._identity, self._secret = job, identity, secret
        self.key = SharedKey.from_bytes(secret)
        self.digest = hashlib.sha256(secret).digest()
        run = job.agreement.digest.encode()
        self._cipher = algorithms.AES(derive_key(secret, run, b"snapshot"))
        self.digest_key = derive_key(secret, run, b"model digest")

    @classmethod
    def generate(cls, job: Job, identity: Identity) -> Self:
        if identity.name != _key_holder(job):
            raise PeerError(f"The plan has {_key_holder(job)} make the key, not {identity.name}.")
        return cls(job, identity, SharedKey.generate().to_bytes())

    @classmethod
    def unseal(cls, job: Job, identity: Identity, sealed: wire.SealedKey) -> Self:
        check_sealed_key(job, identity.name, sealed)
        try:
            return cls(job, identity, identity.unseal(sealed.box, job.agreement.digest.encode()))
        except ProtocolError as error:
            raise PeerError(str(error)) from None

    def seal_for_all(self) -> dict[str, wire.SealedKey]:
        sealed = {}
        for site, card in self._job.agreement.roster.sites.items():
            box = card.seal(self._secret, self._job.agreement.digest.encode())
            signature = self._identity.sign(_statement(self._job, "key", site, box))
            sealed[site] = wire.SealedKey(box=box, signature=signature)
        return sealed

    def snapshot(self, state: State, rounds_done: int) -> tuple[bytes, wire.Signature]:
        """It starts with the key's digest, so sites that sign for one snapshot hold one key."""
        nonce = os.urandom(NONCE_BYTES)
        encryptor = Cipher(self._cipher, modes.GCM(nonce)).encryptor()
        body = encryptor.update(self._job.workload.pack(state)) + encryptor.finalize()
        snapshot = b"".join([self.digest, nonce, encryptor.tag, body])
        signature = self._identity.sign(_statement(self._job, "snapshot", rounds_done, snapshot))
        shape = self._job.workload.shape(state)
        following = wire.Shape(size=shape.size, share=shape.share) if shape else None
        signed = wire.Signature(site=self._identity.name, signature=signature, next=following)
        return snapshot, signed

    def open(self, snapshot: Payload, signed: wire.Signature, rounds_done: int) -> State:
        check_snapshot(self._job, snapshot, signed, rounds_done)
        view, body = memoryview(snapshot), DIGEST_BYTES + NONCE_BYTES + TAG_BYTES
        if view[:DIGEST_BYTES] != self.digest:
            raise PeerError("The snapshot is under another key than this site was given.")
        nonce, tag = (
            bytes(view[DIGEST_BYTES : body - TAG_BYTES]),
            bytes(view[body - TAG_BYTES : body]),
        )
        decryptor = Cipher(self._cipher, modes.GCM(nonce, tag)).decryptor()
        try:
            plain = decryptor.update(view[body:]) + decryptor.finalize()
        except InvalidTag:
            raise PeerError("The snapshot does not decrypt: it is damaged.") from None
        return self._job.workload.unpack(plain, whole=True)


class _Encrypting(Masking):
    end: "_Site"

    def accept(self, announced: wire.Announce, attempt: Attempt, state: State) -> Notes:
        self._state, self._summand, self._keyring = state, summand_of(attempt), self.end.keyring
        return super().accept(announced, attempt, state)

    def protect(self, vector: np.ndarray) -> None:
        self._upload = self._keyring.key.encrypt(self.sum.mask(vector), self._summand)

    def send(self, attempt: Attempt, weights: Weights) -> Exchanges[None]:
        """If asked, decrypt the sum, apply it, and give the new state back sealed."""
        survivors, reveal = yield from self.reveal()
        asked = yield reveal
        signed = {}
        for site in survivors:
            line, verify = asked.content.spend_lines.get(site, b""), partial(self.job.verify, site)
            with signature_or(f"{site} sent a vector with no spend for it on its ledger."):
                signed[site] = weights.signed(site, signed_entry(line, verify))
        total = self._keyring.key.decrypt(asked.payload, self._summand, len(signed))
        state, _ = self.job.apply_sum(self._state, attempt, signed, total)
        snapshot, signature = self._keyring.snapshot(state, attempt.round)
        yield Message(signature, snapshot)


class _Site(SiteEnd):
    summing = _Encrypting
    _box: bytes | None = None  # that the keyring came from

    def open(self, briefing: wire.Briefing, payload: Payload, rounds_done: int) -> State:
        if self._box != briefing.key.box:
            self.keyring = Keyring.unseal(self.job, self.identity, briefing.key)
            self._box, self.digest_key = briefing.key.box, self.keyring.digest_key
        return self.keyring.open(payload, briefing.snapshot, rounds_done)

    def entry_fields(self) -> dict[str, str]:
        return {"key": self.keyring.digest.hex()}

    def make_key(self) -> Message:
        keyring = Keyring.generate(self.job, self.identity)
        snapshot, signed = keyring.snapshot(self.job.workload.first_state(), 0)
        return Message(wire.SharedKey(sealed=keyring.seal_for_all(), snapshot=signed), snapshot)


class _AddingCiphertexts(Unmasking):
    new_total = he.EncryptedTotal


class _Coordinator(CoordinatorEnd):
    """Holds no key, and so neither a sum nor a result."""

    summing = _AddingCiphertexts

    def load(self, stored: Stored) -> None:
        self._first_shape = self.workload.shape(self.workload.first_state())
        self._snapshot = stored.get("snapshot", b"")
        self._key = wire.SharedKey.FromString(stored.get("key", b""))

    def stored(self) -> Stored:
        return {"snapshot": self._snapshot, "key": self._key.SerializeToString()}

    def set_up(self, talk: Conversation, is_there: Callable[[str], bool]) -> bool:
        def keep(site: str, made: Message) -> None:
            for member in self.job.terms.sizes:
                check_sealed_key(
                    self.job, member, made.content.sealed.get(member, wire.SealedKey())
                )
            check_snapshot(self.job, made.payload, made.content.snapshot, 0)
            self._key, self._snapshot = made.content, bytes(made.payload)

        if self._snapshot:
            return False
        holder = _key_holder(self.job)
        for _ in range(MOST_TRIES):
            if not is_there(holder):
                break
            if talk.ask(Question([holder], Step.SHARED_KEY, receive=keep)):
                return True
        reason = talk.dropped.get(holder, "It is not connected.")
        raise VeilfedError(f"{holder} did not make the shared key. {reason}")

    def shape(self) -> Shape | None:
        """Where it can change, this is on the word of the site that applied the last sum."""
        if not (self.workload.shape_varies and self._snapshot):
            return self._first_shape
        signed = self._key.snapshot
        return (
            Shape(signed.next.size, signed.next.share or None) if signed.HasField("next") else None
        )

    def final(self) -> None:
        return None

    def payload(self, final: bool = False) -> bytes:
        return self._snapshot

    def briefing(self, site: str) -> wire.Briefing:
        return wire.Briefing(key=self._key.sealed[site], snapshot=self._key.snapshot)

    def apply(self, summing: Summing) -> None:
        """If one site fails at it, the next is asked."""
        talk, present, number = summing.talk, summing.sites, summing.attempt.round
        request = wire.Apply(spend_lines=summing.weight_lines)

        def keep(site: str, applied: Message) -> None:
            signed, snapshot = applied
            check_snapshot(self.job, snapshot, signed, number)
            if signed.site != site or snapshot[:DIGEST_BYTES] != self._snapshot[:DIGEST_BYTES]:
                raise PeerError(f"The snapshot from {site} is not its own, or has another key.")
            self._snapshot = bytes(snapshot)
            self._key.snapshot.CopyFrom(signed)

        first = number % len(present)
        for site in present[first:] + present[:first]:
            if talk.ask(Question([site], Step.SNAPSHOT, lambda _: request, keep, summing.total)):
                return
        raise Aborted("No site could decrypt and apply the sum.")


class Encryption(Protection):
    name, site_end, coordinator_end = "masks+he", _Site, _Coordinator
    steps = (*Masks.steps, Step.SNAPSHOT)

    def vector_bytes(self, size: int) -> int:
        return he.encrypted_bytes(size)

    def state_bytes(self, state: State) -> int:
        """Each briefing holds the sealed key, which a site that restarts has lost."""
        return he.MAX_KEY_BYTES + len(self._workload.pack(state))

    def extra_bytes(self, size: int, state: State) -> tuple[int, int]:
        """One site gets the total, with no seed for its random half, and returns a snapshot."""
        return 2 * he.encrypted_bytes(size), len(self._workload.pack(state))

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        he.require_tenseal()

    def payload_limit(self) -> int:
        return 2 * super().payload_limit()  # a ciphertext's length varies


def check_sealed_key(job: Job, site: str, sealed: wire.SealedKey) -> None:
    with signature_or(f"The shared key for {site} is not signed by {_key_holder(job)}."):
        job.verify(_key_holder(job), _statement(job, "key", site, sealed.box), sealed.signature)


def check_snapshot(job: Job, snapshot: Payload, signed: wire.Signature, rounds_done: int) -> None:
    with signature_or(f"No site signed this snapshot as the state after round {rounds_done}."):
        job.verify(
            signed.site, _statement(job, "snapshot", rounds_done, snapshot), signed.signature
        )
    size = len(snapshot) - DIGEST_BYTES - NONCE_BYTES - TAG_BYTES
    fits = 0 < size <= job.workload.most_bytes and signed.next.size <= job.workload.most_values
    if not (fits and 0 <= signed.next.share <= 1):
        raise PeerError(f"The snapshot that {signed.site} signed does not fit this run.")


def _key_holder(job: Job) -> str:
    assert job.terms.key_holder
    return job.terms.key_holder


def _statement(job: Job, kind: str, subject: str | int, content: Payload) -> bytes:
    parts = [kind, job.agreement.digest, subject, hashlib.sha256(content).hexdigest()]
    return b"veilfed encryption\0" + json.dumps(parts).encode()
