"""Who takes part in one run: every party's card, and the size that each site declared."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from cryptography.exceptions import InvalidSignature

from protocol.certificates import subject_of
from protocol.errors import ProtocolError
from protocol.keys import DAMAGED, FORMAT_VERSION, Card, check_version

MAX_SITES = 10_000
MAX_DECLARED_SIZE = 10**10
NONCE_BYTES = 16


@dataclass(frozen=True)
class Roster:
    coordinator: Card
    sites: Mapping[str, Card]  # in the order of their names
    sizes: Mapping[str, int]
    nonce: str  # hex; makes an approval of this roster good for one run only

    @classmethod
    def create(cls, coordinator: Card, sites: Iterable[Card], sizes: Mapping[str, int]) -> Self:
        return cls._checked(coordinator, list(sites), sizes, secrets.token_hex(NONCE_BYTES))

    @cached_property
    def digest(self) -> str:
        canonical = json.dumps(self._to_dict(), sort_keys=True).encode()
        return hashlib.sha256(b"veilfed roster\0" + canonical).hexdigest()

    def verify(self, name: str, message: bytes, signature: bytes) -> None:
        """Raises `InvalidSignature` unless the site of that name signed the message."""
        if name not in self.sites:
            raise InvalidSignature
        self.sites[name].verify(message, signature)

    def to_json(self) -> str:
        return json.dumps(self._to_dict(), indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            document = json.loads(text)
            check_version(document, "roster")
            _check_count(len(document["sites"]))
            if not re.fullmatch(f"[0-9a-f]{{{2 * NONCE_BYTES}}}", document["nonce"]):
                raise ValueError("nonce")
            cards = [Card.from_dict(site["card"]) for site in document["sites"]]
            sizes = {site["card"]["name"]: site["size"] for site in document["sites"]}
            coordinator = Card.from_dict(document["coordinator"])
        except DAMAGED:
            raise ProtocolError(
                "This is not a roster, or it is damaged. Ask the organiser for a copy."
            ) from None
        return cls._checked(coordinator, cards, sizes, document["nonce"])

    @classmethod
    def _checked(
        cls, coordinator: Card, cards: list[Card], sizes: Mapping[str, int], nonce: str
    ) -> Self:
        _check_count(len(cards))
        _check_distinct([coordinator, *cards])
        sites = {card.name: card for card in sorted(cards, key=lambda card: card.name)}
        for name in sizes.keys() - sites.keys():
            raise ProtocolError(f"A size is declared for {name!r}, which is not one of the sites.")
        for name in sites:
            size = sizes.get(name)
            if type(size) is not int or not 1 <= size <= MAX_DECLARED_SIZE:
                raise ProtocolError(
                    f"{name} needs a declared size: a whole number from 1 to {MAX_DECLARED_SIZE:,}."
                )
        return cls(coordinator, sites, {name: sizes[name] for name in sites}, nonce)

    def _to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "nonce": self.nonce,
            "coordinator": self.coordinator.to_dict(),
            "sites": [
                {"size": self.sizes[name], "card": card.to_dict()}
                for name, card in self.sites.items()
            ],
        }


def _check_count(sites: int) -> None:
    if not 1 <= sites <= MAX_SITES:
        raise ProtocolError(f"A roster holds 1 to {MAX_SITES:,} sites, not {sites:,}.")


def _check_distinct(cards: list[Card]) -> None:
    owners: dict[tuple[str, str | bytes], str] = {}
    for card in cards:
        marks: list[tuple[str, str | bytes]] = [
            ("name", card.name.lower()),  # names become file names, and some disks ignore case
            ("signing key", card.signing_key),
            ("sealing key", card.sealing_key),
            ("TLS key", subject_of(card.certificate)),
        ]
        for mark in marks:
            if mark in owners:
                raise ProtocolError(
                    f"The cards of {owners[mark]} and {card.name} have the same {mark[0]}. "
                    "List each party once, with its own name and keys."
                )
            owners[mark] = card.name
