"""How signed signals become weights and chances of selection. The rules are in `feddaaw`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feddaaw import paper, selection, weights
from feddaaw.checks import check_counts, check_number
from feddaaw.errors import FeddaawError
from feddaaw.signals import LEAST_DEVIATION, Signal, cosine
from feddaaw.standing import Standing
from veilfed.data.tasks import Task

Signals = dict[str, Any]

# The shares of a site's run at which it scores the model. Each of `IN_PAIRS` takes two releases.
FOR_PROGRESS = (0.25, 0.5, 0.75, 1.0)
FOR_WEIGHTS = (0.2, 0.45, 0.6, 0.75, 1.0)
IN_PAIRS = (0.15, 0.3, 0.5)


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

    def __init__(self, task: Task, rounds: int) -> None:
        self.scale = weights.Scale(task.chance, task.group_count > 1, rounds)

    @staticmethod
    def scored_releases(signals: tuple[str, ...], joins: int) -> tuple[int, ...]:
        """Which of a site's releases score all of its records, counted from 1."""
        return _placed(FOR_PROGRESS, joins)

    def scores_trained(self, own: Standing, scarce: bool) -> bool:
        """Whether the site's next accuracy is that of its trained model, where that is allowed."""
        return False

    def similarity(self, start: np.ndarray, received: np.ndarray, trained: np.ndarray) -> Signals:
        """From the first layer of three models."""
        return {}

    def quality(self, own: Standing, cohort: Sequence[Standing]) -> float:
        """The site's factor, at most 1."""
        return 1.0

    def lowered_by(self, own: Standing, cohort: Sequence[Standing]) -> str | None:
        """One word for the ledger on why the factor is below 1, where the rule has one."""
        return None

    def odds(self, sites: Sequence[Candidate], round_number: int) -> np.ndarray:
        """Of being drawn, where an ordinary site has 1."""
        return np.ones(len(sites))

    def probabilities(self, sites: Sequence[Candidate], round_number: int) -> np.ndarray:
        """Of being drawn first, in an independent draw."""
        odds = self.odds(sites, round_number)
        return odds / odds.sum()


class BySignals(BySize):
    """The default FedDAAW rule."""

    signals = ("centre", "cosine")

    @staticmethod
    def scored_releases(signals: tuple[str, ...], joins: int) -> tuple[int, ...]:
        if "centre" in signals:
            # The first release is of an untrained model, and the last shows the run's progress.
            paired = [] if joins > 3 else [1, min(2, joins)]
            for share in IN_PAIRS:
                if (first := max(round(share * joins), 1 + max(paired, default=1))) + 1 < joins:
                    paired += [first, first + 1]
            return tuple(sorted({*paired, joins}))
        # Only a site that sends a cosine has a trained model to score first.
        return _placed((0,) * ("cosine" in signals) + FOR_WEIGHTS, joins)

    def scores_trained(self, own: Standing, scarce: bool) -> bool:
        return weights.scores_trained(own, self.scale.chance, scarce)

    def similarity(self, start: np.ndarray, received: np.ndarray, trained: np.ndarray) -> Signals:
        if not (moved := received - start).any():
            return {}
        deviation = max(1 / math.sqrt(moved.size), LEAST_DEVIATION)
        return {"cosine": cosine(trained - received, moved), "cosine_deviation": deviation}

    def quality(self, own: Standing, cohort: Sequence[Standing]) -> float:
        return weights.assess(own, weights.Yardstick.of(cohort, self.scale)).quality

    def lowered_by(self, own: Standing, cohort: Sequence[Standing]) -> str | None:
        return weights.assess(own, weights.Yardstick.of(cohort, self.scale)).lowered_by

    def odds(self, sites: Sequence[Candidate], round_number: int) -> np.ndarray:
        progress = (round_number - 1) / self.scale.rounds
        return selection.odds([site.standing for site in sites], self.scale, progress)

    def probabilities(self, sites: Sequence[Candidate], round_number: int) -> np.ndarray:
        rounds_left = self.scale.rounds - round_number + 1
        # Without this the favoured sites would retire early, and leave the last rounds to others.
        affordable = np.minimum(1, [site.releases_left / rounds_left for site in sites])
        odds = self.odds(sites, round_number) * affordable
        return odds / odds.sum()


class AsInThePaper(BySize):
    """FedDAAW's full form."""

    uses_size = False
    signals = ("cosine", "load")

    @staticmethod
    def scored_releases(signals: tuple[str, ...], joins: int) -> tuple[int, ...]:
        return ()

    def scores_trained(self, own: Standing, scarce: bool) -> bool:
        return True

    def similarity(self, start: np.ndarray, received: np.ndarray, trained: np.ndarray) -> Signals:
        return {"cosine": cosine(received, trained)}

    def quality(self, own: Standing, cohort: Sequence[Standing]) -> float:
        return paper.weight(own)

    def odds(self, sites: Sequence[Candidate], round_number: int) -> np.ndarray:
        standings, sizes = [site.standing for site in sites], [site.size for site in sites]
        chances = paper.probabilities(standings, sizes, [site.resources for site in sites])
        return chances / chances.min()


def _placed(shares: Sequence[float], joins: int) -> tuple[int, ...]:
    return tuple(sorted({max(1, round(share * joins)) for share in shares}))


WEIGHTINGS: dict[str, type[BySize]] = {
    "size": BySize,
    "feddaaw": BySignals,
    "feddaaw-paper": AsInThePaper,
}


def read_signal(signals: Any, round_number: int) -> Signal:
    """Raises FeddaawError unless `signals` has the form that a site gives them."""
    if not isinstance(signals, dict):
        raise FeddaawError("signals must be a table")
    given: dict[str, Any] = {name: signals.get(name) for name in ("cosine", "cosine_deviation")}
    if signals.get("counts") is not None:
        check_counts(signals["counts"])
    if signals.get("answers") is not None:
        if signals.get("counts") is not None:
            raise FeddaawError("one score gives either counts or answers")
        check_counts([signals["answers"]])
        check_number("the answers' deviation", signals.get("answers_deviation"), 0)
        right, wrong = signals["answers"]
        given["plain"] = min(max(right / max(right + wrong, 1), 0.0), 1.0)
    signal = Signal(**given, centre=signals.get("centre") or (), round=round_number)
    if signals.get("accuracy") is None:
        return signal
    if signals.get("scored") not in ("received", "centred", "trained"):
        raise FeddaawError('an accuracy must be "received", "centred" or "trained"')
    check_counts(signals.get("counts"))
    figures = {name: signals.get(name, -1) for name in ("accuracy", "deviation", "doubt")}
    return replace(signal, **figures, trained=signals["scored"] == "trained")
