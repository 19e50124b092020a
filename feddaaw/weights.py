"""The default rule: how much of its size share a site keeps.

A low accuracy alone proves nothing, since a site with unusual records also starts low. So the rule
asks narrower questions, and a site keeps its whole share unless an answer is clearly no.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from feddaaw.standing import Estimate, Standing

LEAST_QUALITY = 0.1
# An accuracy passes at this share of the way from chance to 1, or of the cohort's lead if less.
MARGIN = 0.2
LEAD_SHARE = 0.8
# The weight is at its least from this share of the margin down.
FAILED = 0.3
# A score counts against the margin only if this share of the run was done.
JUDGED = 0.4
# Labels look reversed if the accuracy is so many errors below chance, and so many below the
# cohort's: not at all at the first figure, and fully at the second.
BELOW_CHANCE, BELOW_COHORT = (0.2, 1.0), (1.5, 2.5)
# No accuracy is taken to be known better than this.
LEAST_ERROR = 0.04
# A site pulls against the model from the first of these pulls down, and surely at the last.
AGAINST = (0.0, -0.8)
# Lagging counts only late, or sites with contradicting labels would be favoured too.
NOTICED = (0.6, 0.7)
# The model lags fully at a site below the first share of the cohort's lead, not above the second.
LAGGING = (0.55, 0.9)
# Honest sites' accuracies are taken to differ by this share of the cohort's lead.
SPREAD = 0.7
# A smaller lead over chance tells nothing.
LEAST_LEAD = 0.01


@dataclass(frozen=True)
class Scale:
    """What a run's accuracies mean. `balanced` says that each class weighs the same in them."""

    chance: float
    balanced: bool
    rounds: int


@dataclass(frozen=True)
class Yardstick:
    """What is usual in a cohort. A lead is accuracy above chance, and 0 while none is certain."""

    scale: Scale
    trained_lead: float
    received_lead: float
    model_is_backed: bool  # fewer sites find the model below chance than above it

    @classmethod
    def of(cls, cohort: Sequence[Standing], scale: Scale) -> "Yardstick":
        received = [peer.received for peer in cohort if peer.received]
        below = sum(_errors_below(each, scale.chance) > BELOW_CHANCE[1] for each in received)
        return cls(
            scale,
            _lead((peer.trained for peer in cohort), scale.chance),
            _lead(received, scale.chance),
            below < sum(each.accuracy > scale.chance for each in received),
        )


@dataclass(frozen=True)
class Assessment:
    """Three factors in [0, 1], and from them the one on the site's size share, in [0.1, 1]."""

    upright: float  # Is the model right more often than chance? With reversed labels it is not.
    learnable: float  # Can any model predict the site's labels? Random labels fail this.
    agreeing: float  # Does the federation's model come to fit them? Contradicting labels do not.

    @property
    def quality(self) -> float:
        return max(LEAST_QUALITY, min(self.upright, self.learnable, self.agreeing))

    @property
    def lowered_by(self) -> str | None:
        """The name of the first factor that gives the quality, or None at full weight."""
        failed = (name for name, factor in asdict(self).items() if factor <= self.quality)
        return next(failed) if self.quality < 1 else None


def assess(own: Standing, usual: Yardstick) -> Assessment:
    """`own` includes this round's signal."""
    upright = learnable = agreeing = 1.0
    chance = usual.scale.chance
    received = _margins(own.received, chance, usual.received_lead)
    trained = _margins(own.trained, chance, usual.trained_lead)
    # Unless classes weigh the same, a site whose class is not yet learned is below chance too.
    if own.received and usual.scale.balanced and usual.model_is_backed and usual.received_lead:
        below = _ramp(_errors_below(own.received, chance), *BELOW_CHANCE)
        apart = _ramp(_errors_below(own.received, chance + usual.received_lead), *BELOW_COHORT)
        upright = 1 - below * apart
    if trained is not None and not _proved_learnable(own, chance):
        # A site with few classes may train a worse model than the one it received.
        best = _ramp(trained if received is None else max(trained, received), 0, 1)
        learnable = best * best
    # Early on, different records and contradicting labels both score about chance. At full weight
    # the first are learned in time, while the second keep losing to the other sites.
    if received is not None and own.received_round > JUDGED * usual.scale.rounds:
        fit = _ramp(received, FAILED, 1)
        # Unless classes weigh the same, low accuracy may be of a class that is yet to be learned.
        # That site's updates do not undo what the model has learned, as contradicting ones do.
        if usual.scale.balanced:
            agreeing = fit * fit
        elif own.pulls:
            agreeing = 1 - _ramp(own.pull, *AGAINST) * (1 - fit * fit)
        else:  # nothing tells the two apart, so the cut is gentler
            agreeing = _ramp(received, 0, 1)
    return Assessment(upright, learnable, agreeing)


def scores_trained(own: Standing, chance: float, scarce: bool) -> bool:
    """Whether a site's next release should score the model it trained, or the one it received.

    Of a few precise scores, the first. Of many noisy ones, each until the labels have proved
    learnable; while that stays open, after two tries, every other.
    """
    if scarce:
        return not own.releases
    return not _proved_learnable(own, chance) and own.trained_releases < own.received_releases + 2


def unserved(own: Standing, usual: Yardstick, progress: float) -> float:
    """From 0 to 1: how far the model lags at a site whose records it is clearly learning."""
    received, chance, lead = own.received, usual.scale.chance, usual.received_lead
    if received is None or not lead or sure_lead(received, chance) < _margin(chance, lead):
        return 0.0
    return _ramp(progress, *NOTICED) * (1 - _ramp((received.accuracy - chance) / lead, *LAGGING))


def _proved_learnable(own: Standing, chance: float) -> bool:
    return own.trained is not None and sure_lead(own.trained, chance) >= MARGIN * (1 - chance)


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
    leads = sorted(sure_lead(estimate, chance) for estimate in estimates if estimate)
    lead = leads[2 * len(leads) // 3] if leads else 0.0
    return lead if lead >= LEAST_LEAD else 0.0


def sure_lead(estimate: Estimate, chance: float) -> float:
    return estimate.accuracy - estimate.error - chance


def _errors_below(estimate: Estimate, accuracy: float) -> float:
    return (accuracy - estimate.accuracy) / max(estimate.error, LEAST_ERROR)


def _ramp(value: float, low: float, high: float) -> float:
    """0 at `low`, 1 at `high`, level beyond them and a straight line between."""
    return min(1.0, max(0.0, (value - low) / (high - low)))
