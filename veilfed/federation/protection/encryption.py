"""The sites' shared key, and the snapshots in which the state passes through the coordinator."""

import hashlib
import json
import os
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from protocol import rounds_pb2 as wire
from protocol.errors import ProtocolError
from protocol.keys import Identity
from secure_agg.errors import PeerError
from secure_agg.he import SharedKey
from secure_agg.masks import derive_key
from veilfed.federation.job import Job
from veilfed.workloads.training.state import State

DIGEST_BYTES, NONCE_BYTES, TAG_BYTES = 32, 12, 16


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
        if identity.name != job.key_holder:
            raise PeerError(f"The plan has {job.key_holder} make the key, not {identity.name}.")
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
        body = encryptor.update(self._job.whole_state.pack(state)) + encryptor.finalize()
        snapshot = b"".join([self.digest, nonce, encryptor.tag, body])
        signature = self._identity.sign(_statement(self._job, "snapshot", rounds_done, snapshot))
        return snapshot, wire.Signature(site=self._identity.name, signature=signature)

    def open(self, snapshot: bytes | memoryview, signed: wire.Signature, rounds_done: int) -> State:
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
        return self._job.whole_state.unpack(plain)


def check_sealed_key(job: Job, site: str, sealed: wire.SealedKey) -> None:
    if not job.verify(job.key_holder, _statement(job, "key", site, sealed.box), sealed.signature):
        raise PeerError(f"The shared key for {site} is not signed by {job.key_holder}.")


def check_snapshot(
    job: Job, snapshot: bytes | memoryview, signed: wire.Signature, rounds_done: int
) -> None:
    expected = DIGEST_BYTES + NONCE_BYTES + TAG_BYTES + job.whole_state.bytes
    statement = _statement(job, "snapshot", rounds_done, snapshot)
    if len(snapshot) != expected or not job.verify(signed.site, statement, signed.signature):
        raise PeerError(f"No site signed this snapshot as the state after round {rounds_done}.")


def _statement(job: Job, kind: str, subject: str | int, content: bytes | memoryview) -> bytes:
    parts = [kind, job.agreement.digest, subject, hashlib.sha256(content).hexdigest()]
    return b"veilfed encryption\0" + json.dumps(parts).encode()
