"""A site's weight. The site derives it, and whoever takes in its vector derives it again."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache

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
        self._standings = {site: from_note(notes[site]) for site in attempt.cohort if site in notes}
        self._largest = max(self._sizes[site] for site in attempt.cohort)

    def declare(self, spend: Spend, site: str, signals: Signals) -> tuple[float, int]:
        """Put a site's signals on its spend, and give its quality and its weight."""
        terms, (quality, weight) = self._workload.terms, self._derive(site, signals)
        left = [item for item in terms.leaves if item == terms.vector or item in signals]
        spend.declare(signals=signals, quality=quality, weight=weight / WEIGHT_UNITS, left=left)
        if quality < 1 and (why := self._workload.weighting.lowered_by(*self._case(site, signals))):
            spend.declare(lowered_by=why)
        return quality, weight

    def signed(self, site: str, spend: Entry) -> int:
        """The weight on a site's spend. Raises unless both are right for this attempt."""
        made_in = spend.get("round"), spend.get("attempt"), spend.get("binding")
        if made_in != (*self._attempt.when, self._attempt.binding.hex()) or "signals" not in spend:
            raise PeerError(f"{site} sent a vector with no spend for it on its ledger.")
        try:
            quality, weight = self._derive(site, spend["signals"])
        except FeddaawError as error:
            raise PeerError(f"The signals of {site} are malformed: {error}.") from None
        if (spend.get("quality"), spend.get("weight")) != (quality, weight / WEIGHT_UNITS):
            raise PeerError(f"The weight on the ledger of {site} does not follow from its signals.")
        return weight

    def _derive(self, site: str, signals: Signals) -> tuple[float, int]:
        """Quality times size share, in parts of `WEIGHT_UNITS`. The largest site has share 1."""
        quality = self._workload.weighting.quality(*self._case(site, signals))
        share = self._sizes[site] / self._largest if self._workload.weighs_by_size else 1.0
        return quality, max(1, round(quality * share * WEIGHT_UNITS))

    def _case(self, site: str, signals: Signals) -> tuple[Standing, list[Standing], int]:
        own = update(self._standings[site], read_signal(signals))
        return own, list(self._standings.values()), self._attempt.round


def to_note(standing: Standing) -> bytes:
    """A site signs this with its keys, so the whole cohort sees it unforged."""
    return json.dumps(asdict(standing), separators=(",", ":")).encode()


@lru_cache(maxsize=256)
def from_note(note: bytes) -> Standing:
    try:
        return from_fields(Standing, json.loads(note))
    except (ValueError, RecursionError, FeddaawError):
        raise PeerError("A site's standing is malformed.") from None
