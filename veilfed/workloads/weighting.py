"""How signals become weights and chances of selection. The rules themselves are in `feddaaw`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feddaaw import paper, selection, weights
from feddaaw.standing import Standing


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
    uses_signals = False
    uses_resources = False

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

    uses_signals = True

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
    uses_signals = True
    uses_resources = True

    def scores_trained(self, own: Standing) -> bool:
        return True

    def quality(self, own: Standing, cohort: Sequence[Standing], round_number: int) -> float:
        return paper.weight(own)

    def probabilities(self, sites: Sequence[Candidate], round_number: int) -> np.ndarray:
        standings, sizes = [site.standing for site in sites], [site.size for site in sites]
        return paper.probabilities(standings, sizes, [site.resources for site in sites])
