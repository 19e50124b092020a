"""The organiser's roster, and the agreement that each party works out from it and the plan."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from protocol.certificates import check_dates
from protocol.errors import ProtocolError
from protocol.keys import Card
from protocol.roster import Roster
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.files import read_text, write_atomically
from veilfed.agreement.pinned_files import pinned_files
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.home import Place
from veilfed.errors import VeilfedError
from veilfed.plan.loading import PlanSource, load_plan
from veilfed.plan.plan import Plan
from veilfed.workloads.registry import terms_of

# 128 bits: an organiser who searches for two agreements that read alike needs 2^64 tries.
SPOKEN_DIGITS = 32
# How far the data's size may be from the declared one, which is a round figure.
DOUBTED_FACTOR, REFUSED_FACTOR, SPARE_UNITS = 1.25, 2, 10

Parsed = TypeVar("Parsed")


def make_roster(
    plan: PlanSource, *, coordinator: Place, sites: Mapping[Place, int], out: Place
) -> str:
    """Write a roster for one run of the plan, and return the digest that sites will approve.

    `coordinator` is the path of its card, and `sites` maps each site's card to its declared size.
    """
    if Path(out).exists():
        raise VeilfedError(f"{out} already exists. A roster serves one run: choose a new name.")
    hub, *cards = (read_file(path, Card.from_json) for path in (coordinator, *sites))
    for card in (hub, *cards):
        check_dates(card.certificate, card.name)
    sizes = {card.name: size for card, size in zip(cards, sites.values(), strict=True)}
    agreement = _agreement(load_plan(plan), Roster.create(hub, cards, sizes))
    terms_of(agreement).site(cards[0].name)  # a plan that cannot run fails here
    write_atomically(Path(out), agreement.roster.to_json())
    return agreement.digest


def agree(plan: PlanSource, roster: Place, begun: RunFolder | None = None) -> Agreement:
    """A run that another release began in the folder `begun` keeps that release's defaults."""
    stated = load_plan(plan)
    agreement = _agreement(stated, read_roster(roster))
    if begun is None or not begun.holds_run or begun.begun_by_this_release():
        return agreement
    stored = replace(begun.read_agreement(), folder=stated.folder)
    same = (stored.roster.digest, stored.files) == (agreement.roster.digest, agreement.files)
    values = stated.model_dump(mode="json", exclude_unset=True)
    return stored if same and _within(values, stored.plan.model_dump(mode="json")) else agreement


def _within(stated: Any, stored: Any) -> bool:
    if not (isinstance(stated, dict) and isinstance(stored, dict)):
        return stated == stored
    return all(key in stored and _within(value, stored[key]) for key, value in stated.items())


def read_roster(path: Place) -> Roster:
    return read_file(path, Roster.from_json)


def is_off(declared: int, found: int, factor: float) -> bool:
    return max(declared, found) > factor * min(declared, found) + SPARE_UNITS


def is_heard(digest: str, heard: str) -> bool:
    """Whether a digest that was read out is this one."""
    if len(digits := heard.replace(" ", "").lower()) < SPOKEN_DIGITS:
        raise VeilfedError(f"Give all {SPOKEN_DIGITS} characters of the digest.")
    return digest.startswith(digits)


def spoken(digest: str) -> str:
    """A digest's start, in groups that are easy to read out."""
    return " ".join(digest[start : start + 4] for start in range(0, SPOKEN_DIGITS, 4))


def _agreement(plan: Plan, roster: Roster) -> Agreement:
    return Agreement.create(plan, roster, pinned_files(plan))


def read_file(path: Place, parse: Callable[[str], Parsed]) -> Parsed:
    try:
        return parse(read_text(Path(path)))
    except ProtocolError as error:
        raise VeilfedError(f"{path}: {error}") from None
