"""A site's weight. The site derives it, and whoever takes in its vector derives it again."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from dp.gate import Spend
from dp.ledger import Entry
from feddaaw.checks import from_fields
from feddaaw.errors import FeddaawError
from feddaaw.standing import Standing, update
from secure_agg.errors import PeerError
from veilfed.federation.attempt import WEIGHT_UNITS, Attempt
from veilfed.workloads.base import Signals, Workload
from veilfed.workloads.weighting import read_signal


class Weights:
    """The weights of one attempt. `notes` are the standings that the cohort signed."""

    def __init__(self, workload: Workload, attempt: Attempt, notes: Mapping[str, bytes]) -> None:
        self._workload, self._attempt, self._sizes = workload, attempt, workload.terms.sizes
        self.standings = {site: from_note(notes[site]) for site in attempt.cohort if site in notes}
        self._largest = max(self._sizes[site] for site in attempt.cohort)

    def declare(self, spend: Spend, site: str, signals: Signals) -> tuple[float, int]:
        """Put a site's signals on its spend, and give its quality and its weight."""
        fields, weight = self.derive(site, signals)
        spend.declare(**signal_fields(self._workload, signals), **fields)
        return fields["quality"], weight

    def signed(self, site: str, line: Entry) -> int:
        """The weight on a site's spend, or on its later upload. Raises unless it is right."""
        attempt, later = self._attempt, line.get("kind") == "upload"
        made_in = line.get("round"), line.get("attempt"), line.get("binding")
        if made_in != (*attempt.when, attempt.binding.hex()) or not (later or "signals" in line):
            raise PeerError(f"{site} sent a vector with no spend for it on its ledger.")
        age = line.get("age", 0)
        if later and not (line.get("history") == attempt.state.hex() and _is_age(age)):
            raise PeerError(f"The upload of {site} names another history, or no age.")
        try:
            # By the time of a later upload, the signals are in the site's standing.
            due, weight = self.derive(site, {} if later else line["signals"], age if later else 0)
        except FeddaawError as error:
            raise PeerError(f"The signals of {site} are malformed: {error}.") from None
        if (line.get("quality"), line.get("weight")) != (due["quality"], due["weight"]):
            raise PeerError(f"The weight on the ledger of {site} does not follow from its signals.")
        return weight

    def derive(self, site: str, signals: Signals, age: int = 0) -> tuple[dict[str, Any], int]:
        """The ledger's fields, and the weight in parts of `WEIGHT_UNITS`.

        It is quality times size share times freshness. The largest site has share 1.
        """
        workload, case = self._workload, self._case(site, signals)
        quality = workload.weighting.quality(*case)
        share = self._sizes[site] / self._largest if workload.weighs_by_size else 1.0
        weight = max(1, round(quality * share * workload.terms.freshness(age) * WEIGHT_UNITS))
        fields: dict[str, Any] = {"quality": quality, "weight": weight / WEIGHT_UNITS}
        if quality < 1 and (why := workload.weighting.lowered_by(*case)):
            fields["lowered_by"] = why
        return fields, weight

    def _case(self, site: str, signals: Signals) -> tuple[Standing, list[Standing]]:
        own = update(self.standings[site], read_signal(signals, self._attempt.round))
        return own, list(self.standings.values())


def signal_fields(workload: Workload, signals: Signals) -> dict[str, Any]:
    """For a spend: the signals, and all that leaves the site for it."""
    terms = workload.terms
    sent = {terms.vector, *signals, *["accuracy"] * ("answers" in signals)}
    return {"signals": signals, "left": [item for item in terms.leaves if item in sent]}


def _is_age(value: object) -> bool:
    return type(value) is int and value >= 0


def to_note(standing: Standing) -> bytes:
    """A site signs this with its keys, so the whole cohort sees it unforged."""
    return json.dumps(asdict(standing), separators=(",", ":")).encode()


@lru_cache(maxsize=256)
def from_note(note: bytes) -> Standing:
    try:
        return from_fields(Standing, json.loads(note))
    except (ValueError, RecursionError, FeddaawError):
        raise PeerError("A site's standing is malformed.") from None
