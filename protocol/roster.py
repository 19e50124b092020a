"""Who takes part: in one run, with the size that each site declared, or in a federation."""

import hashlib
import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from cryptography.exceptions import InvalidSignature

from protocol.certificates import subject_of
from protocol.errors import ProtocolError
from protocol.keys import DAMAGED, FORMAT_VERSION, Card, check_version

MAX_SITES = 10_000
MAX_DECLARED_SIZE = 10**10
NONCE_BYTES = 16
_NOT_A_ROSTER = "This is not a roster, or it is damaged. Ask the organiser for a copy."


@dataclass(frozen=True)
class Parties(ABC):
    coordinator: Card
    sites: Mapping[str, Card]  # in the order of their names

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

    @abstractmethod
    def _to_dict(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Roster(Parties):
    sizes: Mapping[str, int]
    nonce: str  # hex; makes an approval of this roster good for one run only

    @classmethod
    def create(cls, coordinator: Card, sites: Iterable[Card], sizes: Mapping[str, int]) -> Self:
        return cls.checked(coordinator, list(sites), sizes, secrets.token_hex(NONCE_BYTES))

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            document = json.loads(text)
            check_version(document, "roster")
            if "federation" in document:
                raise ProtocolError(
                    "This roster stands for many runs, and goes with no plan. Leave the plan out."
                )
            _check_count(len(document["sites"]))
            if not re.fullmatch(f"[0-9a-f]{{{2 * NONCE_BYTES}}}", document["nonce"]):
                raise ValueError("nonce")
            cards = [Card.from_dict(site["card"]) for site in document["sites"]]
            sizes = {site["card"]["name"]: site["size"] for site in document["sites"]}
            coordinator = Card.from_dict(document["coordinator"])
        except DAMAGED:
            raise ProtocolError(_NOT_A_ROSTER) from None
        return cls.checked(coordinator, cards, sizes, document["nonce"])

    @classmethod
    def checked(
        cls, coordinator: Card, cards: list[Card], sizes: Mapping[str, int], nonce: str
    ) -> Self:
        _check_count(len(cards))
        _check_distinct([coordinator, *cards])
        sites = _by_name(cards)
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


@dataclass(frozen=True)
class StandingRoster(Parties):
    """Stands for many runs. Each later one names the one before it."""

    analysts: Mapping[str, Card]
    federation: str  # hex; all rosters of one federation share it
    number: int
    previous: str | None

    @classmethod
    def create(
        cls,
        coordinator: Card,
        sites: Sequence[Card],
        analysts: Sequence[Card],
        previous: "StandingRoster | None" = None,
    ) -> Self:
        _check_count(len(sites))
        _check_distinct([coordinator, *sites, *analysts])
        parties = coordinator, _by_name(sites), _by_name(analysts)
        if previous is None:
            return cls(*parties, secrets.token_hex(NONCE_BYTES), 1, None)
        return cls(*parties, previous.federation, previous.number + 1, previous.digest)

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            document = json.loads(text)
            check_version(document, "roster")
            if "nonce" in document:
                raise ProtocolError("This roster serves one run. Give that run's plan before it.")
            _check_count(max(len(document["sites"]), len(document["analysts"])))
            sites, analysts = ([*map(Card.from_dict, document[k])] for k in ("sites", "analysts"))
            roster = cls.create(Card.from_dict(document["coordinator"]), sites, analysts)
            chain = {key: document[key] for key in ("federation", "number", "previous")}
            digests = chain["federation"] + (chain["previous"] or "")
            if type(chain["number"]) is not int or not re.fullmatch("[0-9a-f]{32,96}", digests):
                raise ValueError("chain")
        except DAMAGED:
            raise ProtocolError(_NOT_A_ROSTER) from None
        return replace(roster, **chain)

    @property
    def members(self) -> dict[tuple[str, str], Card]:
        """By role and name."""
        hub = {self.coordinator.name: self.coordinator}
        roles = {"coordinator": hub, "site": self.sites, "analyst": self.analysts}
        return {(role, name): card for role, cards in roles.items() for name, card in cards.items()}

    def _to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "federation": self.federation,
            "number": self.number,
            "previous": self.previous,
            "coordinator": self.coordinator.to_dict(),
            "sites": [card.to_dict() for card in self.sites.values()],
            "analysts": [card.to_dict() for card in self.analysts.values()],
        }


def _by_name(cards: Iterable[Card]) -> dict[str, Card]:
    return {card.name: card for card in sorted(cards, key=lambda card: card.name)}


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
