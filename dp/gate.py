"""The one way out of a site: noise, then the ledger, and only then the result."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dp.errors import BudgetError, DpError
from dp.history import History
from dp.ledger import Entry, Ledger
from dp.mechanism import BoundedSum
from dp.queries import RowVectors, bounded_sum
from dp.randomness import Randomness
from dp.terms import Terms


class Spend:
    """One attempt's access to the mechanisms. It counts each use and allows none past the terms."""

    def __init__(
        self, terms: Terms, share: float | None, may_validate: bool, randomness: Randomness
    ) -> None:
        self.terms, self.mechanism = terms, terms.train_at(share)
        self.may_validate = may_validate
        self.train_steps = 0
        self.validations = 0
        self.declared: dict[str, Any] = {}
        self._sampling = randomness.derive("sampling")
        self._noise = randomness.derive("noise")
        self._validation_noise = randomness.derive("validation")

    def noisy_sum(
        self, units: int, summed: BoundedSum, size: int, in_place: bool = False
    ) -> np.ndarray:
        """One step of the training mechanism over `units` training units."""
        if self.train_steps >= self.terms.steps:
            raise BudgetError(
                f"The strategy asked for more than the {self.terms.steps} private steps a round "
                "that it declared, and that the noise was calibrated for."
            )
        self.train_steps += 1
        return self.mechanism.run(units, summed, size, self._sampling, self._noise, in_place)

    def query(
        self, chunks: Iterable[RowVectors], masses: np.ndarray, size: int, bound: float
    ) -> np.ndarray:
        """The noised sum of the rows' vectors, in units of `bound`."""
        if (self.mechanism.sampling_rate, self.mechanism.sensitivity) != (1, 1):
            raise BudgetError("The terms allow no query over all the records.")
        return self.noisy_sum(1, lambda _: bounded_sum(chunks, masses, size, bound), size)

    def score_sum(self, rows: RowVectors, masses: np.ndarray, size: int) -> np.ndarray:
        """One run of the validation mechanism: the noised sum of the rows, each clipped to 1."""
        mechanism = self.terms.validation
        if mechanism is None or not self.may_validate:
            raise BudgetError("The terms allow no validation release in this attempt.")
        self.may_validate = False
        self.validations += 1
        noise = self._validation_noise
        return mechanism.run(1, lambda _: bounded_sum([rows], masses, size, 1), size, noise, noise)

    def declare(self, **fields: Any) -> None:
        """Put values that follow from noised ones on this attempt's ledger entry."""
        self.declared.update(fields)


class Gate(History):
    """Holds a site to its terms, across restarts: all that it knows, it reads from the ledger."""

    def __init__(self, terms: Terms, ledger: Ledger) -> None:
        super().__init__(terms)
        self._ledger = ledger
        self._limits = {"epsilon_guarantee": terms.guarantee, "delta": terms.delta}
        if terms.train.noise_shares > 1:
            self._limits["fallback_epsilon"] = terms.fallback_guarantee
        for entry in ledger.entries():
            if entry["kind"] != "approval":
                self.follow(entry)
        self._released_in = self.entered  # an attempt does not outlast a restart

    def enter(
        self, round_number: int, attempt: int, share: float | None = None, **fields: Any
    ) -> Entry:
        """Record an attempt before any record is read in it. None can be entered twice."""
        self.check_enter((round_number, attempt), share)
        fields |= {} if share is None else {"share": share}
        return self._append("enter", round=round_number, attempt=attempt, **fields)

    def upload(self, when: tuple[int, int], /, **fields: Any) -> Entry:
        """Record the one sum that the last release goes into, where that was not known before."""
        self.check_upload(when)
        age = when[0] - self.entered[0]
        return self._append("upload", round=when[0], attempt=when[1], age=age, **fields)

    @contextmanager
    def release(self, randomness: Randomness) -> Iterator[Spend]:
        """Around the entered attempt's one computation. It ends with the spend on disk."""
        if self.closed or self._released_in == self.entered:
            raise DpError("Each entered attempt allows one release.")
        self._released_in, terms = self.entered, self.terms
        spend = Spend(terms, self.share, terms.validates_after(self.releases), randomness)
        try:
            yield spend
        finally:
            # Others can see that a computation failed, so a failure pays too.
            events = terms.events(spend.train_steps, spend.validations, self.share)
            self._append(
                "spend",
                round=self.entered[0],
                attempt=self.entered[1],
                epsilon=self.epsilon_with(events),
                **self._limits,
                releases=events,
                **spend.declared,
            )

    def close(self, reason: str, **fields: Any) -> None:
        if not self.closed:
            self._append("close", reason=reason, **fields)

    def _append(self, kind: str, **fields: Any) -> Entry:
        entry = self._ledger.append(kind, **fields)
        self.follow(entry)
        return entry
