"""The default rule: how much of its size share a site keeps.

A low accuracy alone proves nothing, since a site with unusual records also starts low. So the rule
asks three narrower questions, and a site keeps its whole share unless an answer is clearly no.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import median_low

from feddaaw.standing import Estimate, Standing

LEAST_QUALITY = 0.1
# An accuracy passes at this share of the way from chance to 1, or of the cohort's lead if less.
MARGIN = 0.2
LEAD_SHARE = 0.8
# Agreement comes to count between these shares of the run.
JUDGED = (0.5, 0.6)
# Lagging counts only after that, or sites with contradicting labels would be favoured too.
NOTICED = (0.6, 0.7)
# The model lags fully at a site below the first share of the cohort's lead, not above the second.
LAGGING = (0.55, 0.9)
# A first layer may turn this many times as far as the cohort's median.
TURNS = 3.0
# Honest sites' accuracies are taken to differ by this share of the cohort's lead.
SPREAD = 0.7
# A smaller lead over chance tells nothing.
LEAST_LEAD = 0.01


@dataclass(frozen=True)
class Yardstick:
    """What is usual in a cohort. A lead is accuracy above chance, and 0 while none is certain."""

    chance: float
    trained_lead: float
    received_lead: float
    turn: float

    @classmethod
    def of(cls, cohort: Sequence[Standing], chance: float) -> "Yardstick":
        turns = [_turn(peer) for peer in cohort if peer.cosines]
        return cls(
            chance,
            _lead((peer.trained for peer in cohort), chance),
            _lead((peer.received for peer in cohort), chance),
            median_low(turns) if turns else 0.0,
        )


@dataclass(frozen=True)
class Assessment:
    """Three factors in [0, 1], and from them the one on the site's size share, in [0.1, 1]."""

    learnable: float  # Can any model predict the site's labels? Random labels fail this.
    agreeing: float  # Does the federation's model come to fit them? Contradicting labels do not.
    steady: float  # Does its first layer turn about as far as the others'?

    @property
    def quality(self) -> float:
        return max(LEAST_QUALITY, min(self.learnable, self.agreeing) * self.steady)

    @property
    def lowered_by(self) -> str | None:
        """The name of the smallest factor, or None at full weight."""
        factors = asdict(self)
        return min(factors, key=factors.__getitem__) if self.quality < 1 else None


def assess(own: Standing, usual: Yardstick, progress: float) -> Assessment:
    """`own` includes this round's signal. `progress` is the share of the run that is done."""
    learnable = agreeing = steady = 1.0
    received = _margins(own.received, usual.chance, usual.received_lead)
    trained = _margins(own.trained, usual.chance, usual.trained_lead)
    if trained is not None and not _proved_learnable(own, usual.chance):
        # A site with few classes may train a worse model than the one it received.
        best = _ramp(trained if received is None else max(trained, received), 0, 1)
        learnable = best * best
    if received is not None:
        # Early on, different records and contradicting labels both score about chance. At full
        # weight the first are learned in time, while the second keep losing to the other sites.
        agreeing = 1 - _ramp(progress, *JUDGED) * (1 - _ramp(received, 0, 1))
    if own.cosines and _turn(own) > TURNS * usual.turn > 0:
        steady = TURNS * usual.turn / _turn(own)
    return Assessment(learnable, agreeing, steady)


def scores_trained(own: Standing, chance: float) -> bool:
    """Whether a site's next release should score the model it trained, or the one it received.

    The trained one until it has shown that the labels can be learned; while that stays open, after
    two tries, each in turn.
    """
    return not _proved_learnable(own, chance) and own.trained_releases < own.received_releases + 2


def unserved(own: Standing, usual: Yardstick, progress: float) -> float:
    """From 0 to 1: how far the model lags at a site whose records it is clearly learning."""
    received, chance, lead = own.received, usual.chance, usual.received_lead
    if received is None or not lead or _sure_lead(received, chance) < _margin(chance, lead):
        return 0.0
    return _ramp(progress, *NOTICED) * (1 - _ramp((received.accuracy - chance) / lead, *LAGGING))


def _proved_learnable(own: Standing, chance: float) -> bool:
    return own.trained is not None and _sure_lead(own.trained, chance) >= MARGIN * (1 - chance)


def _margins(estimate: Estimate | None, chance: float, lead: float) -> float | None:
    """Accuracy above chance, in units of the passing margin, once shrunk towards the cohort's."""
    if estimate is None or lead == 0:
        return None
    noise, spread = estimate.error * estimate.error, SPREAD * lead * SPREAD * lead
    shrunk = ((estimate.accuracy - chance) * spread + lead * noise) / (spread + noise)
    return shrunk / _margin(chance, lead)


def _margin(chance: float, lead: float) -> float:
    return min(MARGIN * (1 - chance), LEAD_SHARE * lead)


def _lead(estimates: Iterable[Estimate | None], chance: float) -> float:
    """Two thirds of the way up, so that a cohort in which bad sites are many still sets a bar."""
    leads = sorted(_sure_lead(estimate, chance) for estimate in estimates if estimate)
    lead = leads[2 * len(leads) // 3] if leads else 0.0
    return lead if lead >= LEAST_LEAD else 0.0


def _sure_lead(estimate: Estimate, chance: float) -> float:
    return estimate.accuracy - estimate.error - chance


def _turn(standing: Standing) -> float:
    """The distance between the two layers' unit vectors: about their angle, when that is small."""
    return math.sqrt(2 - 2 * standing.cosine)


def _ramp(value: float, low: float, high: float) -> float:
    """0 up to `low`, 1 from `high`, and a straight line between."""
    return min(1.0, max(0.0, (value - low) / (high - low)))
