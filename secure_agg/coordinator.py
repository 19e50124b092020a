"""The coordinator's side of one masked sum."""

from collections.abc import Collection
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from secure_agg import masks, shamir
from secure_agg.errors import Aborted, PeerError, SecureAggError, signature_or
from secure_agg.masks import Mask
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
from secure_agg.session import Session, Summand, Verify, seed_digest, survivors_statement
from secure_agg.shamir import SECRET_BYTES
from secure_agg.total import Buffer, PlainTotal, Total

_STAGES = ("keys", "shares", "masked vector", "confirmation", "reveal")
_KEYS, _SHARES, _INPUT, _CONFIRMATION, _REVEAL = range(len(_STAGES))
_BOX_BYTES = 2 * SECRET_BYTES + 16


class CoordinatorSum:
    """Collects one message from each site at each of five stages.

    An `add_*` method raises PeerError for a bad message and changes nothing, so the caller can go
    on without that site. Asking for a stage's outcome closes the stage, and raises Aborted if
    fewer than the threshold took part. No vector is kept but the running total.
    """

    def __init__(self, session: Session, verify: Verify) -> None:
        self.session = session
        self._verify = verify
        self._stage = _KEYS
        self._received: list[dict[str, Any]] = [{} for _ in _STAGES]
        self._statements: dict[str, bytes] = {}
        self._probe = X25519PrivateKey.generate()

    @property
    def notes(self) -> dict[str, bytes]:
        return {site: self._received[_KEYS][site].note for site in self._senders(_KEYS)}

    def add_keys(self, site: str, keys: Keys) -> None:
        self._admit(_KEYS, site)
        statement = self.session.check_keys(site, keys, self._verify)
        # A low-order key would make every other site refuse the list; only its owner should go.
        masks.agree(self._probe, site, keys.mask_key)
        masks.agree(self._probe, site, keys.box_key)
        self._statements[site] = statement
        self._received[_KEYS][site] = Keys(
            mask_key=keys.mask_key,
            box_key=keys.box_key,
            seed_digest=keys.seed_digest,
            note=keys.note,
            signature=keys.signature,
        )

    def key_list(self) -> KeyList:
        self._close(_KEYS)
        self._transcript = self.session.transcript(self._statements)
        return KeyList(keys=self._received[_KEYS])

    def add_shares(self, site: str, shares: Shares) -> None:
        self._admit(_SHARES, site)
        boxes = dict(shares.boxes)
        if boxes.keys() != self._received[_KEYS].keys() - {site}:
            raise PeerError(f"{site} did not send shares for exactly the other sites with keys.")
        if any(len(box) != _BOX_BYTES for box in boxes.values()):
            raise PeerError(f"The shares from {site} have the wrong length.")
        self._received[_SHARES][site] = boxes

    def begin(self, summand: Summand, total: Total | None = None) -> None:
        self._close(_SHARES)
        self._context = summand.context(self._transcript)
        self.total = total or PlainTotal(summand)

    def inbox(self, site: str) -> Inbox:
        shares = self._received[_SHARES]
        if site not in shares:
            raise SecureAggError(f"{site} sent no shares, so it has no inbox.")
        return Inbox(boxes={sender: shares[sender][site] for sender in shares if sender != site})

    def add_input(self, site: str, upload: Buffer) -> None:
        """Add one whole upload. The buffer may be reused as soon as this returns."""
        self._admit(_INPUT, site)
        self.total.add(site, upload)
        self._received[_INPUT][site] = None

    def restore_inputs(self, sites: Collection[str], total: Buffer) -> None:
        """In place of these sites' uploads, what `total.packed` gave after them."""
        self.total.add("the earlier total", total)
        self._received[_INPUT] = dict.fromkeys(sites)

    def survivors(self) -> Survivors:
        self._close(_INPUT)
        names = self._senders(_INPUT)
        self._agreed = survivors_statement(self._context, names)
        return Survivors(names=names)

    def add_confirmation(self, site: str, confirmation: Confirmation) -> None:
        self._admit(_CONFIRMATION, site)
        with signature_or(f"The confirmation from {site} is no signature on the survivor list."):
            self._verify(site, self._agreed, confirmation.signature)
        self._received[_CONFIRMATION][site] = confirmation.signature

    def confirmations(self) -> Confirmations:
        self._close(_CONFIRMATION)
        signatures = self._received[_CONFIRMATION]
        quorum = self._senders(_CONFIRMATION)[: self.session.threshold]
        return Confirmations(signatures={site: signatures[site] for site in quorum})

    def add_reveal(self, site: str, reveal: Reveal) -> None:
        self._admit(_REVEAL, site)
        survivors = len(self._received[_INPUT])
        dropouts = len(self._received[_SHARES]) - survivors
        lengths = len(reveal.seed_shares), len(reveal.key_shares)
        if lengths != (survivors * SECRET_BYTES, dropouts * SECRET_BYTES):
            raise PeerError(f"{site} did not reveal one share for each site that shared.")
        self._received[_REVEAL][site] = reveal.seed_shares + reveal.key_shares

    def unmask(self) -> Any:
        """The survivors' sum: a vector in the ring, or ciphertext bytes from an encrypted total."""
        if self._stage > _REVEAL:
            raise SecureAggError("This sum has been unmasked already.")
        self._close(_REVEAL)
        survivors = self._senders(_INPUT)
        dropouts = [site for site in self._senders(_SHARES) if site not in self._received[_INPUT]]
        secrets = self._recover(survivors + dropouts)
        corrections = [self._undo_self_mask(site, secrets[site]) for site in survivors]
        for site in dropouts:
            corrections += self._missing_pair_masks(site, secrets[site], survivors)
        return self.total.finish(corrections)

    def _recover(self, owners: list[str]) -> dict[str, bytes]:
        holders = self._senders(_REVEAL)[: self.session.threshold]
        secrets = shamir.combine(
            [self.session.positions[site] for site in holders],
            [self._received[_REVEAL][site] for site in holders],
        )
        starts = range(0, len(secrets), SECRET_BYTES)
        return {site: secrets[i : i + SECRET_BYTES] for site, i in zip(owners, starts, strict=True)}

    def _undo_self_mask(self, site: str, seed: bytes) -> Mask:
        if seed_digest(seed) != self._received[_KEYS][site].seed_digest:
            raise Aborted(f"The shares do not give the seed of {site}: some site sent a wrong one.")
        return masks.self_mask(seed, self._context).undone()

    def _missing_pair_masks(self, site: str, secret: bytes, survivors: list[str]) -> list[Mask]:
        """The masks that a dropout would have applied, which cancel the survivors' halves."""
        keys, positions = self._received[_KEYS], self.session.positions
        key = X25519PrivateKey.from_private_bytes(secret)
        if key.public_key().public_bytes_raw() != keys[site].mask_key:
            raise Aborted(f"The shares do not give the key of {site}: some site sent a wrong one.")
        agreed = {peer: masks.agree(key, peer, keys[peer].mask_key) for peer in survivors}
        return [
            masks.pair_mask(agreed[peer], self._context, positions[site], positions[peer])
            for peer in survivors
        ]

    def _senders(self, stage: int) -> list[str]:
        return self.session.in_order(self._received[stage])

    def _admit(self, stage: int, site: str) -> None:
        what = _STAGES[stage]
        eligible: Collection[str] = self._received[stage - 1] if stage else self.session.positions
        if stage != self._stage:
            when = "early" if stage > self._stage else "late"
            raise PeerError(f"{site} sent its {what} too {when}.")
        if site not in eligible:
            raise PeerError(f"{site} sent its {what}, but is not part of this sum.")
        if site in self._received[stage]:
            raise PeerError(f"{site} sent its {what} twice.")

    def _close(self, stage: int) -> None:
        current = min(stage, self._stage)
        count = len(self._received[current])
        if count < self.session.threshold:
            raise Aborted(
                f"Only {count} of {len(self.session.cohort)} sites sent their {_STAGES[current]}, "
                f"fewer than the threshold of {self.session.threshold}."
            )
        if current < stage:
            raise SecureAggError(f"This sum is still collecting the sites' {_STAGES[current]}.")
        self._stage = max(self._stage, stage + 1)
