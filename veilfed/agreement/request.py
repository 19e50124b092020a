"""A run as its analyst signs it. Neither the analyst nor the coordinator is trusted with it."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cryptography.exceptions import InvalidSignature
from pydantic import AfterValidator, AwareDatetime, Field, ValidationError

from protocol.keys import DAMAGED, Card, Identity
from protocol.roster import MAX_SITES, NONCE_BYTES, Roster, StandingRoster
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.files import read_text, write_atomically
from veilfed.agreement.offer import Kind, Offer, kind_of
from veilfed.agreement.run_folder import RunFolder
from veilfed.errors import VeilfedError
from veilfed.plan.loading import describe_error, load_plan
from veilfed.plan.plan import Plan
from veilfed.plan.section import Section

REQUEST_FILE, FEDERATION_FILE = "request.json", "federation.json"
MAX_REQUEST_BYTES = 8 * 2**20
MAX_PURPOSE_LENGTH = 1000
NO_PURPOSE = "No purpose was given."
MAX_FILES = 1000
# A run that has not begun by then has lapsed.
LIFETIME = timedelta(days=30)
_CLOCK_ERROR = timedelta(days=2)
_SIGNED = b"veilfed request\0"


def _is_one_line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("give one line of text")
    return text


class RequestedSite(Section):
    card: dict[str, Any]
    size: int
    test_share: float


class RequestBody(Section):
    """`stated` is the plan as written, and `plan` its text with every default filled in."""

    version: Literal[1] = 1
    federation: str
    analyst: dict[str, Any]
    data: str = Field(max_length=64)
    purpose: Annotated[str, Field(max_length=MAX_PURPOSE_LENGTH), AfterValidator(_is_one_line)]
    time: AwareDatetime
    salt: str
    ask: bool  # whether a person is asked where the run is past the limits of a site's rule
    gather: float | None = Field(ge=0)  # seconds to wait for such persons, once enough agree
    stated: dict[str, Any]
    plan: str
    files: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = Field(max_length=MAX_FILES)
    coordinator: dict[str, Any]
    sites: list[RequestedSite] = Field(max_length=MAX_SITES)


@dataclass(frozen=True)
class RunRequest:
    """The run's nonce is a hash of `text`, so sites that got different requests make no sum."""

    text: str
    signature: bytes

    @classmethod
    def create(
        cls,
        identity: Identity,
        roster: StandingRoster,
        plan: Plan,
        files: Mapping[str, str],
        offers: Mapping[str, Offer],
        **fields: Any,
    ) -> Self:
        stated = plan.model_dump(mode="json", exclude_unset=True)
        sizes = {site: offers[site].size_for(plan) for site in sorted(offers)}
        cards = [roster.sites[site] for site in sizes]
        sites = Roster.create(roster.coordinator, cards, sizes)
        try:
            body = RequestBody(
                federation=roster.federation,
                analyst=identity.card.to_dict(),
                time=datetime.now(UTC).replace(microsecond=0),
                salt=secrets.token_hex(NONCE_BYTES),
                stated=stated,
                plan=Agreement.create(load_plan(stated), sites, files).plan_json,
                files=dict(files),
                coordinator=roster.coordinator.to_dict(),
                sites=[
                    RequestedSite(
                        card=card.to_dict(), size=size, test_share=offers[card.name].test_share
                    )
                    for card, size in zip(cards, sizes.values(), strict=True)
                ],
                **fields,
            )
        except ValidationError as error:
            raise VeilfedError(describe_error(error, RequestBody)) from None
        return cls.signed(body.model_dump_json(), identity)

    @classmethod
    def signed(cls, text: str, identity: Identity) -> Self:
        return cls(text, identity.sign(_SIGNED + text.encode()))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Raises unless it is whole, and signed by the analyst whose card it holds."""
        if len(text) > MAX_REQUEST_BYTES:
            raise VeilfedError(f"The request is over the limit of {MAX_REQUEST_BYTES:,} bytes.")
        try:
            document = json.loads(text)
            request = cls(document["request"], bytes.fromhex(document["signature"]))
            request.analyst.verify(_SIGNED + request.text.encode(), request.signature)
            _ = request.agreement.plan
        except InvalidSignature:
            raise VeilfedError("The request was altered after its analyst signed it.") from None
        except DAMAGED:
            raise VeilfedError("The request is damaged, or from a newer veilfed.") from None
        return request

    @classmethod
    def found_in(cls, folder: Path) -> Self | None:
        path = folder / REQUEST_FILE
        return cls.from_json(read_text(path)) if path.exists() else None

    def to_json(self) -> str:
        document = {"version": 1, "request": self.text, "signature": self.signature.hex()}
        return json.dumps(document) + "\n"

    def save(self, folder: Path, roster: StandingRoster | None = None) -> None:
        """With the roster, an audit can hold the run to the digest that the sites compared."""
        if roster and not self.unknown_to(roster) and not (folder / FEDERATION_FILE).exists():
            write_atomically(folder / FEDERATION_FILE, roster.to_json())
        if not (folder / REQUEST_FILE).exists():
            write_atomically(folder / REQUEST_FILE, self.to_json())

    @cached_property
    def body(self) -> RequestBody:
        return RequestBody.model_validate_json(self.text)

    @cached_property
    def analyst(self) -> Card:
        return Card.from_dict(self.body.analyst)

    @cached_property
    def agreement(self) -> Agreement:
        body = self.body
        cards = [Card.from_dict(site.card) for site in body.sites]
        sizes = {card.name: site.size for card, site in zip(cards, body.sites, strict=True)}
        nonce = hashlib.sha256(_SIGNED + self.text.encode()).hexdigest()[: 2 * NONCE_BYTES]
        roster = Roster.checked(Card.from_dict(body.coordinator), cards, sizes, nonce)
        return Agreement(body.plan, roster, body.files)

    def agreement_in(self, folder: Path) -> Agreement:
        """`folder` holds the files that the plan names."""
        return replace(self.agreement, folder=folder)

    @property
    def id(self) -> str:
        return self.agreement.digest[:16]

    @property
    def kind(self) -> Kind:
        return kind_of(self.agreement.plan)

    @property
    def test_shares(self) -> dict[str, float]:
        return {site.card["name"]: site.test_share for site in self.body.sites}

    @property
    def has_lapsed(self) -> bool:
        return not -_CLOCK_ERROR <= datetime.now(UTC) - self.body.time <= LIFETIME

    def unknown_to(self, roster: StandingRoster) -> list[str]:
        """The parties to this run whose keys that roster lacks."""
        if self.body.federation != roster.federation:
            return [self.analyst.name]
        run, members = self.agreement.roster, roster.members
        cards = [("analyst", self.analyst), ("coordinator", run.coordinator)]
        cards += [("site", card) for card in run.sites.values()]
        return [card.name for role, card in cards if members.get((role, card.name)) != card]

    def check_plan(self) -> None:
        """The filled-in text must be what this release makes of the plan, with all its checks."""
        roster, body = self.agreement.roster, self.body
        if Agreement.create(load_plan(body.stated), roster, body.files).plan_json != body.plan:
            raise VeilfedError(
                "The request's plan is not filled in as this veilfed would fill it in. The "
                "analyst needs a release with the same defaults."
            )


def request_of(folder: RunFolder) -> RunRequest | None:
    """Of a run in a standing federation."""
    request = RunRequest.found_in(folder.path)
    if request and request.agreement.digest != folder.read_agreement().digest:
        raise VeilfedError(f"{folder.path / REQUEST_FILE} is the request of another run.")
    return request


def federation_in(folder: Path) -> StandingRoster | None:
    path = folder / FEDERATION_FILE
    return StandingRoster.from_json(read_text(path)) if path.exists() else None
