"""How signed signals become weights and chances of selection. The rules are in `feddaaw`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dp.ledger import Entry
from feddaaw import paper, selection, weights
from feddaaw.checks import check_counts
from feddaaw.errors import FeddaawError
from feddaaw.signals import Signal, accuracy_from_counts
from feddaaw.standing import Standing
from veilfed.data.tasks import Task


@dataclass(frozen=True)
class Candidate:
    """What the coordinator knows of a site when it draws a cohort."""

    standing: Standing
    size: int
    releases_left: int
    resources: paper.Resources | None


class BySize:
    """Declared size alone, and an even draw."""

    uses_size = True
    signals: tuple[str, ...] = ()  # what a site sends for it, beside its accuracy

    def __init__(self, chance: float, rounds: int) -> None:
        self.chance = chance
        self.rounds = rounds

    def scores_trained(self, own: Standing) -> bool:
        """Whether the site's next accuracy is that of its trained model, where that is allowed."""
        return False

    def quality(self, own: Standing, cohort: Sequence[Standing], round_number: int) -> float:
        """The site's factor, at most 1."""
        return 1.0

    def lowered_by(
        self, own: Standing, cohort: Sequence[Standing], round_number: int
    ) -> str | None:
        """One word for the ledger on why the factor is below 1, where the rule has one."""
        return None

    def probabilities(self, sites: Sequence[Candidate], round_number: int) -> np.ndarray:
        return np.full(len(sites), 1 / len(sites))


class BySignals(BySize):
    """The default FedDAAW rule."""

    signals = ("cosine",)

    def scores_trained(self, own: Standing) -> bool:
        return weights.scores_trained(own, self.chance)

    def quality(self, own: Standing, cohort: Sequence[Standing], round_number: int) -> float:
        return self._assess(own, cohort, round_number).quality

    def lowered_by(
        self, own: Standing, cohort: Sequence[Standing], round_number: int
    ) -> str | None:
        return self._assess(own, cohort, round_number).lowered_by

    def probabilities(self, sites: Sequence[Candidate], round_number: int) -> np.ndarray:
        rounds_left = self.rounds - round_number + 1
        return selection.probabilities(
            [site.standing for site in sites],
            self.chance,
            self._progress(round_number),
            [site.releases_left / rounds_left for site in sites],
        )

    def _assess(
        self, own: Standing, cohort: Sequence[Standing], round_number: int
    ) -> weights.Assessment:
        usual = weights.Yardstick.of(cohort, self.chance)
        return weights.assess(own, usual, self._progress(round_number))

    def _progress(self, round_number: int) -> float:
        return (round_number - 1) / self.rounds


class AsInThePaper(BySize):
    """FedDAAW's full form."""

    uses_size = False
    signals = ("cosine", "load")

    def scores_trained(self, own: Standing) -> bool:
        return True

    def quality(self, own: Standing, cohort: Sequence[Standing], round_number: int) -> float:
        return paper.weight(own)

    def probabilities(self, sites: Sequence[Candidate], round_number: int) -> np.ndarray:
        standings, sizes = [site.standing for site in sites], [site.size for site in sites]
        return paper.probabilities(standings, sizes, [site.resources for site in sites])


WEIGHTINGS: dict[str, type[BySize]] = {
    "size": BySize,
    "feddaaw": BySignals,
    "feddaaw-paper": AsInThePaper,
}


def read_signal(signals: Any) -> Signal:
    """Raises FeddaawError unless `signals` has the form that a site gives them."""
    if not isinstance(signals, dict):
        raise FeddaawError("signals must be a table")
    if signals.get("accuracy") is None:
        return Signal(cosine=signals.get("cosine"))
    if signals.get("scored") not in ("received", "trained"):
        raise FeddaawError('an accuracy must be of the "received" or the "trained" model')
    check_counts(signals.get("counts"))
    return Signal(
        signals["accuracy"],
        signals.get("deviation", -1),
        signals.get("doubt", -1),
        signals["scored"] == "trained",
        signals.get("cosine"),
    )


def round_results(task: Task, spends: Mapping[str, Entry]) -> dict[str, Any]:
    total = sum(spend["weight"] for spend in spends.values()) or 1.0
    return {
        "weights": {site: spend["weight"] / total for site, spend in spends.items()},
        "validation_accuracy": _validation_accuracy(task, spends.values()),
    }


def _validation_accuracy(task: Task, spends: Iterable[Entry]) -> float | None:
    """Noised, and of the model that the round began with; None if no site scored that model.

    The counts are added first: a small site's own accuracy is drawn towards chance by its noise.
    """
    scored = [
        (signals["counts"], release["noise_multiplier"])
        for spend in spends
        for release in spend["releases"]
        if release["records"] == "validation"
        and (signals := spend["signals"]).get("accuracy") is not None
        and signals["scored"] == "received"
        and len(signals["counts"] or ()) == task.group_count
    ]
    if not scored:
        return None
    counts, noises = zip(*scored, strict=True)
    accuracy, _, _ = accuracy_from_counts(np.sum(counts, axis=0), math.hypot(*noises), task.chance)
    return min(max(accuracy, 0.0), 1.0)
