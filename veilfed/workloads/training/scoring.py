"""What a site asks of its records when a release may score a model, and the signals made of that.

With few classes a model often gives every record the same answer, and then scores chance at sound
and at faulty sites alike. So FedDAAW asks in pairs of releases. The first finds the model's mean
output, its *centre*. The second counts right answers relative to the whole cohort's centre.
"""

import math
from collections.abc import Mapping

import numpy as np

from dp.gate import Spend
from dp.queries import RowVectors
from feddaaw.signals import accuracy_at_centre, accuracy_from_counts
from feddaaw.standing import Standing
from veilfed.agreement.terms import RunTerms
from veilfed.data.tasks import Task
from veilfed.workloads.base import Signals, Turn
from veilfed.workloads.training.private_records import PrivateRecords
from veilfed.workloads.weighting import BySize

# An output counts up to this far from the last centre.
REACH = 2.5
# One site's centre counts up to this far from the median, and never beyond the second figure.
ASTRAY, MOST_CENTRE = 1.0, 1000.0
# A centre describes the model for this share of the run.
FRESH_SHARE = 0.1
# A site is suspect while the model's own answers there are less than this above chance.
SUSPECT_LEAD = 0.2


class Scoring:
    def __init__(self, terms: RunTerms, task: Task, weighting: BySize) -> None:
        self._terms, self._task, self.weighting = terms, task, weighting

    def signals(
        self,
        records: PrivateRecords,
        spend: Spend,
        turn: Turn,
        received: np.ndarray,
        trained: np.ndarray | None,
    ) -> Signals:
        """Each choice here follows from earlier releases, so it costs nothing."""
        own, listed = turn.standing, spend.terms.validate_at
        if "centre" not in self._terms.leaves:
            if trained is not None and self.weighting.scores_trained(own, bool(listed)):
                return self._counts(records, spend, trained, "trained")
            return self._counts(records, spend, received, "received")
        if own.centres > own.releases:
            oldest = turn.round - max(1, FRESH_SHARE * self._terms.plan.rounds)
            fresh = {
                site: peer for site, peer in self._centred(turn) if peer.centre_round >= oldest
            }
            shared = len(fresh) >= max(2, len(turn.cohort) / 2)
            suspect = shared and own.plain < self._task.chance + SUSPECT_LEAD
            centre = self._pooled(fresh if shared else {turn.site: own})
            return self._counts(records, spend, received, "centred", centre, suspect)
        if own.centres + own.releases + 1 == len(listed):  # no release is left to use a centre
            return self._answers(records, spend, received)
        return self._answers_and_centre(records, spend, received, turn)

    def _counts(
        self,
        records: PrivateRecords,
        spend: Spend,
        model: np.ndarray,
        scored: str,
        centre: np.ndarray | None = None,
        suspect: bool = False,
    ) -> Signals:
        """Right and wrong answers in each of the task's groups."""
        task = self._task

        def query(outputs: np.ndarray, targets: np.ndarray) -> RowVectors:
            answers = self._judged(outputs if centre is None else outputs - centre, targets)
            return RowVectors(answers, 2 * task.groups(targets)[:, None] + np.arange(2))

        counts = records.score_sum(spend, model, query, 2 * task.group_count).reshape(-1, 2)
        table = counts, _noise(spend), task.chance
        accuracy, deviation, doubt = (
            accuracy_from_counts(*table) if centre is None else accuracy_at_centre(*table, suspect)
        )
        figures = {"accuracy": accuracy, "deviation": deviation, "doubt": doubt}
        return {"scored": scored, "counts": counts.round(3).tolist(), **figures}

    def _answers(self, records: PrivateRecords, spend: Spend, model: np.ndarray) -> Signals:
        answers = records.score_sum(spend, model, lambda *rows: RowVectors(self._judged(*rows)), 2)
        return {"answers": answers.round(3).tolist(), "answers_deviation": _noise(spend)}

    def _answers_and_centre(
        self, records: PrivateRecords, spend: Spend, model: np.ndarray, turn: Turn
    ) -> Signals:
        """Each of the two takes half of a row's squared length."""
        last, half = self._pooled(dict(self._centred(turn))), math.sqrt(0.5)

        def query(outputs: np.ndarray, targets: np.ndarray) -> RowVectors:
            offsets = np.nan_to_num(outputs - outputs.mean(axis=1, keepdims=True) - last)
            offsets /= np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), REACH)
            return RowVectors(half * np.hstack([self._judged(outputs, targets), offsets]))

        total = records.score_sum(spend, model, query, 2 + len(last)) / half
        answers, noise, size = total[:2], _noise(spend) / half, self._terms.sizes[turn.site]
        # The declared size is the better count, unless the noised one clearly contradicts it.
        count = np.clip(size, *(answers.sum() + np.array([-3, 3]) * noise))
        move = total[2:] / max(count, 1)
        centre = last + REACH * move / max(1.0, float(np.linalg.norm(move)))
        signals = {"answers": answers.round(3).tolist(), "answers_deviation": noise}
        return signals | {"centre": centre.round(4).tolist()}

    def _judged(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        right = np.clip(np.nan_to_num(self._task.score(outputs, targets).astype(np.float64)), 0, 1)
        return np.column_stack([right, 1 - right])

    def _centred(self, turn: Turn) -> list[tuple[str, Standing]]:
        return [item for item in turn.cohort.items() if len(item[1].centre) == self._task.outputs]

    def _pooled(self, sites: Mapping[str, Standing]) -> np.ndarray:
        if not sites:
            return np.zeros(self._task.outputs)
        sizes = [self._terms.sizes[site] for site in sites]
        centres = np.clip([peer.centre for peer in sites.values()], -MOST_CENTRE, MOST_CENTRE)
        usual = np.median(centres, axis=0)
        centre = np.average(centres.clip(usual - ASTRAY, usual + ASTRAY), axis=0, weights=sizes)
        return centre - centre.mean()


def _noise(spend: Spend) -> float:
    assert spend.terms.validation
    return spend.terms.validation.noise_std
