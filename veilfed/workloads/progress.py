"""The model's accuracy at the sites, pooled from the noised answers on their ledgers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple, TypedDict

import numpy as np

from dp.ledger import Entry
from feddaaw.checks import LARGEST
from feddaaw.signals import accuracy_from_counts
from veilfed.data.tasks import Task
from veilfed.workloads.studies.intervals import CONFIDENCE

# Noise alone lowers a sound site's weight a little now and then. Nobody is alarmed over that.
CUT_BELOW = 0.7


class Answers(NamedTuple):
    """A site's noised answers for the model that it received in this round."""

    round: int
    right: float
    wrong: float
    deviation: float  # of each of the two counts


class Pooled(TypedDict):
    value: float
    low: float
    high: float
    sites: int
    # The models that were scored are those after these rounds, and between them.
    first_round: int
    last_round: int


def is_cut(quality: float | None) -> bool:
    return quality is not None and quality < CUT_BELOW


def answers_of(spend: Entry) -> Answers | None:
    if (table := _table(spend)) is None:
        return None
    counts, noise = table
    right, wrong = np.sum(counts, axis=0).tolist()
    return Answers(spend["round"], right, wrong, noise * math.sqrt(len(counts)))


def pooled(answers: Sequence[Answers]) -> Pooled:
    """From one release of each site. The interval covers the noise and the sampling of records.

    It holds each accuracy that a score test does not refute, as Wilson's and Fieller's do.
    """
    rounds, rights, wrongs, deviations = zip(*answers, strict=True)
    # Noise can make a count negative, and 0 is then nearer the truth.
    right = max(sum(rights), 0)
    seen = right + max(sum(wrongs), 0)
    square = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2
    noise, sampling = square * math.hypot(*deviations) ** 2, square * seen
    # (right - p seen)^2 <= noise (p^2 + (1 - p)^2) + sampling p (1 - p), as a p^2 - 2 b p + c <= 0.
    a, b, c = seen**2 - 2 * noise + sampling, right * seen - noise + sampling / 2, right**2 - noise
    value, low, high = right / max(seen, 1), 0.0, 1.0
    if a > 0:  # or else the count itself is lost in the noise
        reach = math.sqrt(max(b * b - a * c, 0))
        low, high = max(min((b - reach) / a, value), 0.0), min(max((b + reach) / a, value), 1.0)
    return {
        "value": value,
        "low": low,
        "high": high,
        "sites": len(answers),
        "first_round": min(rounds) - 1,
        "last_round": max(rounds) - 1,
    }


def round_results(task: Task, spends: Mapping[str, Entry]) -> dict[str, Any]:
    """For the log's entry on a round, from the spends of the sites in its sum."""
    total = sum(spend["weight"] for spend in spends.values()) or 1.0
    return {
        "weights": {site: spend["weight"] / total for site, spend in spends.items()},
        "validation_accuracy": _validation_accuracy(task, spends.values()),
    }


def _validation_accuracy(task: Task, spends: Iterable[Entry]) -> float | None:
    """Noised, and of the model that the round began with; None if no site scored that model.

    The counts are added first: a small site's own accuracy is drawn towards chance by its noise.
    """
    tables = [table for spend in spends if (table := _table(spend))]
    groups = min((len(counts) for counts, _ in tables), default=0)
    if groups not in (1, task.group_count):
        return None
    counts, noises = zip(*(table for table in tables if len(table[0]) == groups), strict=True)
    accuracy, _, _ = accuracy_from_counts(np.sum(counts, axis=0), math.hypot(*noises), task.chance)
    return min(max(accuracy, 0.0), 1.0)


def _table(spend: Entry) -> tuple[Sequence[Sequence[float]], float] | None:
    """The received model's right and wrong answers by group, and the noise on each."""
    signals = spend.get("signals", {})
    if not spend["releases"]:
        return None
    noise = min(spend["releases"][-1]["noise_multiplier"], LARGEST)
    if signals.get("answers"):
        return [signals["answers"]], max(signals["answers_deviation"] or 0.0, noise)
    if signals.get("scored") == "received" and signals.get("counts"):
        return signals["counts"], noise
    return None
