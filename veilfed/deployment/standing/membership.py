"""A federation's rosters: making the next one, and a site's decision on it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dp.account import Balance
from protocol.certificates import check_dates
from protocol.keys import Card
from protocol.roster import StandingRoster
from veilfed.agreement.decisions import Decisions
from veilfed.agreement.files import read_text, write_atomically
from veilfed.deployment.approval import member_name
from veilfed.deployment.home import Home, Place, person
from veilfed.deployment.rosters import is_heard, read_file
from veilfed.errors import VeilfedError
from veilfed.text import listed

OFFERED = "offered"


def make_federation(
    *,
    coordinator: Place,
    sites: Sequence[Place],
    analysts: Sequence[Place],
    out: Place,
    previous: Place | None = None,
) -> str:
    """Write a roster that stands for many runs, from the parties' cards. Returns its digest.

    A later roster names its `previous` one. That may be `out`, and is then kept beside it.
    """
    path, earlier = Path(out), None if previous is None else read_standing(previous)
    if path.exists() and not (previous and path.samefile(previous)):
        raise VeilfedError(
            f"{out} already exists. To change that federation, add --previous {out}. For another, "
            "choose a new name."
        )
    hub, *cards = (read_file(each, Card.from_json) for each in (coordinator, *sites, *analysts))
    for card in (hub, *cards):
        check_dates(card.certificate, card.name)
    roster = StandingRoster.create(hub, cards[: len(sites)], cards[len(sites) :], earlier)
    if earlier and path.exists():
        write_atomically(path.with_stem(f"{path.stem}-{earlier.number}"), earlier.to_json())
    write_atomically(path, roster.to_json())
    return roster.digest


def changes_in_words(earlier: StandingRoster | None, roster: StandingRoster) -> list[str]:
    old, new, lines = earlier.members if earlier else {}, roster.members, list[str]()
    for role, name in (key for key in old | new if old.get(key) != new.get(key)):
        change = "leaves" if (role, name) not in new else "has new keys"
        line = f"The {role} {name} {change if (role, name) in old else 'joins'}."
        lines.append(line if old else f"{role.capitalize()}: {name}")
    return [f"Roster {roster.number}.", *(lines or ["No party or key has changed."])]


def read_standing(path: Place) -> StandingRoster:
    return read_file(path, StandingRoster.from_json)


def is_standing(path: Place) -> bool:
    with suppress(VeilfedError, ValueError, TypeError, RecursionError):
        return "federation" in json.loads(read_text(Path(path)))
    return False


def accepted_roster(home: Home, decisions: Decisions) -> StandingRoster | None:
    if decisions.roster is None:
        return None
    roster = read_standing(path := home.roster_file(decisions.roster))
    if roster.digest != decisions.roster:
        raise VeilfedError(f"{path} is not the roster that this site accepted. Put that one back.")
    return roster


def joined_roster(home: Home, decisions: Decisions) -> StandingRoster:
    if (roster := accepted_roster(home, decisions)) is None:
        raise VeilfedError("This site is in no federation yet. Run `veilfed join roster.json`.")
    return roster


def keep_offered(home: Home, roster: StandingRoster) -> None:
    write_atomically(home.roster_file(OFFERED), roster.to_json())


def offered_roster(home: Home, decisions: Decisions) -> StandingRoster | None:
    """A later one that the coordinator has sent, and that nobody here has decided on."""
    if not (path := home.roster_file(OFFERED)).exists() or decisions.roster is None:
        return None
    offered, own = read_standing(path), joined_roster(home, decisions)
    later = offered.federation == own.federation and offered.number > own.number
    return offered if later and offered.digest not in decisions.declined_rosters else None


def join(
    roster: Place | None = None,
    *,
    digest: str | None = None,
    by: str | None = None,
    home: Place | None = None,
) -> None:
    """Accept a federation's roster; without a file, the later one that the coordinator has sent.

    `digest` is the one that the other parties read out. It is needed if any key is new.
    """
    RosterChange.proposed(Home.at(home), roster).accept(digest, by)


@dataclass(frozen=True)
class RosterChange:
    """A roster, against the one that the site has. Making one records nothing."""

    home: Home
    old: StandingRoster | None
    new: StandingRoster
    decisions: Decisions

    @classmethod
    def proposed(cls, home: Home, path: Place | None) -> "RosterChange":
        decisions = home.decisions()
        new = offered_roster(home, decisions) if path is None else read_standing(path)
        if new is None:
            raise VeilfedError("No later roster waits here. Name a roster's file.")
        member_name(home, new)
        old = accepted_roster(home, decisions)
        if old and old.federation != new.federation:
            if still_open := decisions.open_requests():
                raise VeilfedError(
                    f"This is another federation's roster, and a site is in one at a time. Let "
                    f"run {listed(still_open)} end first, or withdraw from it."
                )
            old = None
        if old and old.digest != new.digest:
            if new.number <= old.number:
                raise VeilfedError(
                    f"This is roster {new.number}, and this site has accepted roster {old.number}. "
                    "Ask the organiser for a later one."
                )
            if new.number == old.number + 1 and new.previous != old.digest:
                raise VeilfedError(
                    f"This roster follows another roster {old.number} than the one that this site "
                    "accepted. Compare digests with the organiser and the other sites."
                )
        return cls(home, old, new, decisions)

    @property
    def new_keys(self) -> list[str]:
        """The other parties whose keys this site has not accepted before."""
        known, own = self.old.members if self.old else {}, self.home.identity.card
        members = self.new.members.items()
        return [card.name for key, card in members if card not in (known.get(key), own)]

    @property
    def kept_rules(self) -> list[int]:
        rules = self.decisions.rules.items() if self.old else ()
        return [number for number, each in rules if each.rule.analyst in self.new.analysts]

    def in_words(self) -> list[str]:
        lines = changes_in_words(self.old, self.new)
        if kept := self.kept_rules:
            lines.append(f"These standing rules carry over: {listed(map(str, kept))}.")
        if ended := self.decisions.rules.keys() - kept:
            lines.append(f"These standing rules will end: {listed(map(str, sorted(ended)))}.")
        return lines

    def whom_to_call(self) -> str:
        if not self.new_keys:
            return "No other party has new keys, so you need call nobody."
        others = listed(self.new_keys) if self.old else "the organiser and the other sites"
        return f"Compare the digest by phone with {others}."

    def accept(self, heard: str | None, by: str | None) -> None:
        new = self.new
        if heard is None and self.new_keys:
            raise VeilfedError(f"Give the digest. {self.whom_to_call()}")
        if heard is not None and not is_heard(new.digest, heard):
            raise VeilfedError(
                "This roster's digest is not the one given. Unless that was mistyped, the parties "
                "hold different rosters. Phone the organiser, and compare it again."
            )
        if new.digest == self.decisions.roster:
            return
        path = self.home.roster_file(new.digest)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, new.to_json())
        self._record("roster", by, rules=self.kept_rules, sites=len(new.sites))

    def decline(self, by: str | None) -> None:
        self._record("roster refusal", by)

    def _record(self, kind: str, by: str | None, **fields: object) -> None:
        def unchanged(balance: Balance) -> None:
            now = Decisions.of(balance)
            if (now.roster, now.rules) != (self.decisions.roster, self.decisions.rules):
                raise VeilfedError("The site's roster or rules changed meanwhile. Try again.")

        about = {"who": person(by), "digest": self.new.digest, "number": self.new.number}
        self.home.open_account().record(kind, unchanged, **about, **fields)
