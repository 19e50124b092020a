"""Test metrics, in numpy: scikit-learn takes a second to import, and these run every round."""

import numpy as np

_MOST_STEPS, _SMALL_STEP = 40, 1e-4
CALIBRATION_GROUPS, LEAST_IN_GROUP = 10, 20


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(min=-700)))


def softmax(logits: np.ndarray) -> np.ndarray:
    chances = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return chances / chances.sum(axis=1, keepdims=True)


def worst_squared_error(chances: np.ndarray) -> np.ndarray:
    """Of each row of exclusive classes' chances, whichever class is true. It is a column."""
    return 1 - 2 * chances.min(axis=1, keepdims=True) + (chances**2).sum(axis=1, keepdims=True)


def balanced_accuracy(right: np.ndarray, classes: np.ndarray) -> float:
    """The mean of the accuracies within each class that occurs."""
    counts = np.bincount(classes)
    return float(np.mean(np.bincount(classes, weights=right)[counts > 0] / counts[counts > 0]))


def ranking(scores: np.ndarray, positive: np.ndarray) -> dict[str, float]:
    """AUC and average precision, each as the mean of the columns that have both truths."""
    each = [_ranking(*pair) for pair in zip(scores.T, positive.T, strict=True)]
    if not (known := [figures for figures in each if figures]):
        return {}
    return dict(zip(("auc", "auprc"), np.mean(known, axis=0).tolist(), strict=True))


def _ranking(scores: np.ndarray, positive: np.ndarray) -> tuple[float, float] | None:
    positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
    if not len(positives) or not len(negatives):
        return None
    below = np.searchsorted(negatives, positives, side="left")
    below_or_tied = np.searchsorted(negatives, positives, side="right")
    found = len(positives) - np.searchsorted(positives, positives, side="left")
    precisions = found / (found + len(negatives) - below)
    return (below + below_or_tied).mean() / (2 * len(negatives)), precisions.mean()


def at_threshold(answers: np.ndarray, positive: np.ndarray) -> dict[str, float]:
    """Of yes-or-no answers. A share of no records is left out."""
    right = answers == positive
    among = {"sensitivity": positive, "specificity": ~positive, "ppv": answers, "npv": ~answers}
    return {name: float(right[rows].mean()) for name, rows in among.items() if rows.any()}


def calibration_slope(logits: np.ndarray, positive: np.ndarray) -> dict[str, float]:
    """Of a logistic regression of the truth on the predicted log-odds. Left out if it has none."""
    logits, positive = logits.ravel(), positive.ravel()
    if positive.all() or not positive.any() or not np.isfinite(logits).all():
        return {}
    yes, no = logits[positive], logits[~positive]
    if yes.min() >= no.max() or no.min() >= yes.max():
        return {}
    slope = fitted_slopes(logits[None], positive[None].astype(np.float64), 1.0)[0]
    return {"calibration_slope": float(slope)} if np.isfinite(slope) else {}


def fitted_slopes(logits: np.ndarray, events: np.ndarray, counts: np.ndarray | float) -> np.ndarray:
    """For each row, a logistic regression on groups of records. NaN where it does not settle.

    Newton's method from a flat line, where the curvature is largest, so that steps fall short.
    """
    counts = np.broadcast_to(counts, logits.shape)
    with np.errstate(all="ignore"):
        rate = events.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
        fitted, slopes = np.log(rate / (1 - rate)), np.zeros(len(logits))
        for _ in range(_MOST_STEPS):
            expected = counts * (chances := sigmoid(fitted))
            weights, residuals = expected * (1 - chances), events - expected
            total = weights.sum(axis=1)
            centred = logits - (np.vecdot(weights, logits) / total)[:, None]
            step = np.vecdot(residuals, centred) / np.vecdot(weights * centred, centred)
            fitted = fitted + (residuals.sum(axis=1) / total)[:, None] + step[:, None] * centred
            slopes += step
            if not (moving := np.abs(step) > _SMALL_STEP * np.abs(slopes)).any():
                break
    return np.where(moving, np.nan, slopes)


def calibration_groups(chances: np.ndarray, positive: np.ndarray) -> list[dict[str, float]]:
    """The records in equal groups by predicted chance: the points of a calibration plot."""
    chances, positive = chances.ravel(), positive.ravel()
    if not len(chances) or not np.isfinite(chances).all():
        return []
    groups = min(CALIBRATION_GROUPS, max(1, len(chances) // LEAST_IN_GROUP))
    edges = np.quantile(chances, np.arange(1, groups) / groups)
    group_of = np.searchsorted(edges, chances)
    sums = (np.bincount(group_of, weights).tolist() for weights in (None, chances, positive))
    return [
        {"count": count, "predicted": predicted / count, "observed": observed / count}
        for count, predicted, observed in zip(*sums, strict=True)
        if count
    ]


def concordance(risks: np.ndarray, times: np.ndarray, events: np.ndarray) -> float | None:
    """Harrell's C: how often a record with an event has a higher risk than one that outlasts it.

    A record that is censored at the time of an event outlasts it. Tied risks count half.
    """
    places = 2 * np.unique(times, return_inverse=True)[1] + ~events
    order = np.argsort(places)
    ranks = np.unique(risks, return_inverse=True)[1]
    later = np.searchsorted(places[order], places[events], side="right")
    if not (pairs := (len(risks) - later).sum()):
        return None
    lower, tied = _lower_and_tied(ranks[order], later, ranks[events])
    return float((lower + tied / 2) / pairs)


def _lower_and_tied(ranks: np.ndarray, starts: np.ndarray, asked: np.ndarray) -> tuple[int, int]:
    """How many of ranks[start:] are below, and equal to, the asked rank, summed over the pairs.

    A wavelet matrix: one stable partition for each bit, with each pair's stretch followed along.
    """
    ends, lower = np.stack([starts, np.full_like(starts, len(ranks))]), 0
    for bit in reversed(range(int(ranks.max()).bit_length())):
        ones, own = (ranks >> bit & 1).astype(bool), (asked >> bit & 1).astype(bool)
        zeros_before = np.append(0, np.cumsum(~ones))
        zeros = zeros_before[ends]
        lower += (zeros[1] - zeros[0])[own].sum()
        ends = np.where(own, zeros_before[-1] + ends - zeros, zeros)
        ranks = np.concatenate([ranks[~ones], ranks[ones]])
    return lower, (ends[1] - ends[0]).sum()


def rate_by(end: float, times: np.ndarray, events: np.ndarray) -> float:
    """The share with an event by `end`, allowing for censoring: one less Kaplan-Meier."""
    moments, happened = np.unique(times[events & (times <= end)], return_counts=True)
    at_risk = len(times) - np.searchsorted(np.sort(times), moments)
    return float(1 - np.prod(1 - happened / at_risk))
