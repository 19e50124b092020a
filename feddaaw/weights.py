"""The default rule: how much of its size share a site keeps."""

from collections.abc import Sequence
from statistics import median

from feddaaw.standing import Standing

LEAST_QUALITY = 0.1


def quality(own: Standing, cohort: Sequence[Standing], chance: float) -> float:
    """A factor in [0.1, 1]; 1 unless the site falls clearly short of its cohort."""
    factor = 1.0
    scored = [peer.accuracy for peer in cohort if peer.releases]
    if own.releases and scored and (lead := median(scored) - chance) > 0.05:
        ratio = max(0.0, min(1.0, (own.accuracy + own.deviation - chance) / (0.3 * lead)))
        factor *= ratio * ratio
    turns = [1 - peer.cosine for peer in cohort if peer.cosines]
    if own.cosines and turns and 1 - own.cosine > 3 * median(turns) > 0:
        factor *= 3 * median(turns) / (1 - own.cosine)
    return max(LEAST_QUALITY, factor)
