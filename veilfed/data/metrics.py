"""Ranking and class-balanced metrics, in numpy because scikit-learn takes a second to import."""

import numpy as np


def auc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """The chance that a positive outranks a negative, ties counting half; None without both."""
    positives, negatives = scores[positive], np.sort(scores[~positive])
    if not len(positives) or not len(negatives):
        return None
    below = np.searchsorted(negatives, positives, side="left").sum()
    below_or_tied = np.searchsorted(negatives, positives, side="right").sum()
    return float((below + below_or_tied) / (2 * len(positives) * len(negatives)))


def mean_auc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """The mean AUC of the columns that have one."""
    each = [auc(*pair) for pair in zip(scores.T, positive.T, strict=True)]
    known = [value for value in each if value is not None]
    return float(np.mean(known)) if known else None


def balanced_accuracy(right: np.ndarray, classes: np.ndarray) -> float:
    """The mean of the accuracies within each class that occurs."""
    counts = np.bincount(classes)
    return float(np.mean(np.bincount(classes, weights=right)[counts > 0] / counts[counts > 0]))
