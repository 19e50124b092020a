"""A site's side of one masked sum (Bonawitz et al., CCS 2017, with the active-server checks)."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secure_agg import masks, shamir
from secure_agg.errors import PeerError, SecureAggError, signature_or
from secure_agg.messages_pb2 import (
    Confirmation,
    Confirmations,
    Inbox,
    KeyList,
    Keys,
    Reveal,
    Shares,
    Survivors,
)
from secure_agg.session import (
    MAX_NOTE_BYTES,
    Session,
    Sign,
    Summand,
    Verify,
    seed_digest,
    survivors_statement,
)
from secure_agg.shamir import SECRET_BYTES, RandomBytes

# The only legal order. None means that this site has left the sum.
_NEXT_STEP = {
    "advertise": "share",
    "share": "accept",
    "accept": "mask",
    "mask": "confirm",
    "confirm": "reveal",
    "reveal": None,
}


class SiteSum:
    """Takes each step once, in order. After any refusal it takes no further step.

    Its secrets live only in this object, so a site that restarts is a dropout.
    """

    def __init__(
        self, name: str, session: Session, sign: Sign, verify: Verify, random_bytes: RandomBytes
    ) -> None:
        if name not in session.positions:
            raise PeerError(f"{name} was asked to join a sum whose cohort it is not in.")
        self.name = name
        self.session = session
        self.notes: dict[str, bytes] = {}
        self._sign = sign
        self._verify = verify
        self._random_bytes = random_bytes
        self._expected: str | None = "advertise"
        self._position = session.positions[name]
        self._seed = shamir.random_secret(random_bytes)
        self._mask_secret = shamir.random_secret(random_bytes)
        self._mask_key = X25519PrivateKey.from_private_bytes(self._mask_secret)
        # A key of its own, because a dropout's mask key is revealed and must not open its boxes.
        self._box_key = X25519PrivateKey.from_private_bytes(random_bytes(SECRET_BYTES))
        self._ciphers: dict[str, AESGCM] = {}
        # By owner: this site's share of the owner's seed, then its share of the owner's mask key.
        self._held: dict[str, bytes] = {}

    def advertise(self, note: bytes = b"") -> Keys:
        """Sign fresh public keys, and a note that the rest of the cohort will see."""
        with self._step("advertise"):
            if len(note) > MAX_NOTE_BYTES:
                raise SecureAggError(f"A note may have {MAX_NOTE_BYTES} bytes, not {len(note)}.")
            keys = Keys(
                mask_key=self._mask_key.public_key().public_bytes_raw(),
                box_key=self._box_key.public_key().public_bytes_raw(),
                seed_digest=seed_digest(self._seed),
                note=note,
            )
            self._statement = self.session.keys_statement(self.name, keys)
            keys.signature = self._sign(self._statement)
            return keys

    def share(self, key_list: KeyList) -> Shares:
        """Check everyone's keys, and encrypt for each a share of this site's two secrets."""
        with self._step("share"):
            session, keys = self.session, dict(key_list.keys)
            self._check_group("key list", keys, within=session.positions)
            if session.keys_statement(self.name, keys.pop(self.name)) != self._statement:
                raise PeerError(f"The key list shows other keys for {self.name} than it made.")
            statements = {peer: session.check_keys(peer, keys[peer], self._verify) for peer in keys}
            self._transcript = session.transcript(statements | {self.name: self._statement})
            self._peer_mask_keys = {peer: keys[peer].mask_key for peer in keys}

            secrets = self._seed + self._mask_secret
            shares = shamir.split(
                secrets, len(session.cohort), session.threshold, self._random_bytes
            )
            self._held[self.name] = shares[self._position]
            boxes = {}
            for peer in keys:
                secret = masks.agree(self._box_key, peer, keys[peer].box_key)
                cipher = AESGCM(masks.derive_key(secret, self._transcript, b"box"))
                share = shares[session.positions[peer]]
                boxes[peer] = cipher.encrypt(self._nonce(self.name, peer), share, None)
                self._ciphers[peer] = cipher
            self.notes = {
                name: key_list.keys[name].note for name in session.in_order(key_list.keys)
            }
            return Shares(boxes=boxes)

    def accept(self, inbox: Inbox, summand: Summand) -> None:
        """Open the peers' shares, to mask with exactly those who sent one, for this one summand."""
        with self._step("accept"):
            self._summand, self._context = summand, summand.context(self._transcript)
            self._check_group("inbox", [self.name, *inbox.boxes], within=self.notes)
            self._masks = [masks.self_mask(self._seed, self._context)]
            for peer, box in inbox.boxes.items():
                self._held[peer] = self._open(peer, box)
                secret = masks.agree(self._mask_key, peer, self._peer_mask_keys[peer])
                position = self.session.positions[peer]
                self._masks.append(masks.pair_mask(secret, self._context, self._position, position))

    def mask(self, vector: np.ndarray) -> np.ndarray:
        """Mask the vector in place and return it. Two vectors under one mask would leak."""
        with self._step("mask"):
            self._summand.check_vector(vector)
            masks.apply_masks(vector, self._masks)
            return vector

    def confirm(self, survivors: Survivors) -> Confirmation:
        """Sign one survivor list, if this site is on it and masked with everyone else on it."""
        with self._step("confirm"):
            self._check_group("survivor list", survivors.names, within=self._held)
            self._survivors = set(survivors.names)
            self._agreed = survivors_statement(self._context, survivors.names)
            return Confirmation(signature=self._sign(self._agreed))

    def reveal(self, confirmations: Confirmations) -> Reveal:
        """Once a quorum has signed the same list, give one kind of share for each peer."""
        with self._step("reveal"):
            self._check_quorum(confirmations)
            owners = self.session.in_order(self._held)
            seeds = [self._held[name][:SECRET_BYTES] for name in owners if name in self._survivors]
            keys = [
                self._held[name][SECRET_BYTES:] for name in owners if name not in self._survivors
            ]
            return Reveal(seed_shares=b"".join(seeds), key_shares=b"".join(keys))

    @contextmanager
    def _step(self, step: str) -> Iterator[None]:
        expected, self._expected = self._expected, None
        if step != expected:
            state = f"its next step was to {expected}" if expected else "it has left this sum"
            raise PeerError(f"{self.name} was asked to {step} out of order: {state}.")
        yield
        self._expected = _NEXT_STEP[step]

    def _check_group(self, what: str, names: Collection[str], within: Collection[str]) -> None:
        """A group must be t or more different sites from the previous one, this site included."""
        if not all(name in within for name in names):
            raise PeerError(f"The {what} names a site that {self.name} did not see take part.")
        if len(set(names)) != len(names):
            raise PeerError(f"The {what} names a site twice.")
        if self.name not in names:
            raise PeerError(f"The {what} leaves out {self.name}, to which it was sent.")
        if len(names) < self.session.threshold:
            raise PeerError(
                f"The {what} covers {len(names)} sites, "
                f"fewer than the threshold of {self.session.threshold}."
            )

    def _check_quorum(self, confirmations: Confirmations) -> None:
        signatures = confirmations.signatures
        if not all(signer in self._survivors for signer in signatures):
            raise PeerError("The survivor list was confirmed by a site that is not on it.")
        # This site signed the list itself, so it needs one signature fewer.
        needed = self.session.threshold - 1
        signers = [signer for signer in signatures if signer != self.name][:needed]
        if len(signers) < needed:
            raise PeerError(
                f"Only {len(signers) + 1} sites confirmed the survivor list, "
                f"fewer than the threshold of {self.session.threshold}."
            )
        for signer in signers:
            with signature_or(
                f"{signer} did not sign the survivors and the model that {self.name} saw."
            ):
                self._verify(signer, self._agreed, signatures[signer])

    def _open(self, sender: str, box: bytes) -> bytes:
        try:
            shares = self._ciphers[sender].decrypt(self._nonce(sender, self.name), box, None)
        except InvalidTag:
            raise PeerError(
                f"The shares from {sender} do not open at {self.name}: they were changed, "
                "or the two sites were shown different key lists."
            ) from None
        if len(shares) != 2 * SECRET_BYTES:
            raise PeerError(f"The shares from {sender} have the wrong length.")
        return shares

    def _nonce(self, sender: str, recipient: str) -> bytes:
        """A pair's key encrypts one box each way; the direction stops a box being reflected."""
        positions = self.session.positions
        return bytes((positions[sender], positions[recipient])) + bytes(10)
