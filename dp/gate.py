"""The one way out of a site: noise, then the ledger, and only then the result."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dp.errors import BudgetError, DpError
from dp.ledger import Entry, Ledger
from dp.mechanism import BoundedSum
from dp.randomness import Randomness
from dp.terms import Terms

Result = TypeVar("Result")


class Spend:
    """One attempt's access to the mechanisms. It counts each use and allows none past the terms."""

    def __init__(self, terms: Terms, may_validate: bool, randomness: Randomness) -> None:
        self.terms = terms
        self.may_validate = may_validate
        self.train_steps = 0
        self.validations = 0
        self.declared: dict[str, Any] = {}
        self._randomness = randomness
        self._sampling = randomness.derive("sampling")
        self._noise = randomness.derive("noise")

    def noisy_sum(self, units: int, bounded_sum: BoundedSum, size: int) -> np.ndarray:
        """One step of the training mechanism over `units` training units."""
        if self.train_steps >= self.terms.steps:
            raise BudgetError(
                f"The strategy asked for more than the {self.terms.steps} private steps a round "
                "that it declared, and that the noise was calibrated for."
            )
        self.train_steps += 1
        return self.terms.train.run(units, bounded_sum, size, self._sampling, self._noise)

    def score_counts(
        self, scores: np.ndarray, groups: np.ndarray, owners: np.ndarray | None, group_count: int
    ) -> np.ndarray:
        """Noised (right, wrong) counts by group, from one score in [0, 1] per validation row.

        Each unit spreads a mass of exactly 1 over the table, so the L2 sensitivity is 1.
        """
        mechanism = self.terms.validation
        if mechanism is None or not self.may_validate:
            raise BudgetError("The terms allow no validation release in this attempt.")
        self.may_validate = False
        self.validations += 1
        right = np.clip(np.nan_to_num(scores.astype(np.float64)), 0, 1)
        mass = 1.0 if owners is None else 1 / np.bincount(owners)[owners]
        columns = [np.bincount(groups, mass * side, group_count) for side in (right, 1 - right)]
        table = np.stack(columns, axis=1).ravel()
        stream = self._randomness.derive("validation")
        return mechanism.run(1, lambda _: table, table.size, stream, stream).reshape(-1, 2)

    def declare(self, **fields: Any) -> None:
        """Put values that follow from noised ones on this attempt's ledger entry."""
        self.declared.update(fields)


class Gate:
    """Holds a site to its terms, across restarts: all that it knows, it reads from the ledger."""

    def __init__(self, terms: Terms, ledger: Ledger) -> None:
        self.terms = terms
        self.releases = 0
        self.closed = False
        self.entered = (0, 0)
        self.last_spend: Entry = {}
        self._ledger = ledger
        self._steps = {"train": 0, "validation": 0}
        self._spent_in = (0, 0)
        self._limits = {"epsilon_guarantee": terms.guarantee, "delta": terms.delta}
        if terms.train.noise_shares > 1:
            self._limits["fallback_epsilon"] = terms.fallback_guarantee
        for entry in ledger.entries():
            self._take_in(entry)

    @property
    def epsilon(self) -> float | None:
        return self.terms.epsilon_after(self._steps["train"], self._steps["validation"])

    def enter(self, round_number: int, attempt: int, **fields: Any) -> None:
        """Record an attempt before anything is sent in it. None can be entered twice."""
        if self.closed:
            raise BudgetError("This site's ledger is closed.")
        if self.releases >= self.terms.cap:
            raise BudgetError(f"This site has made all {self.terms.cap} releases of its budget.")
        if (round_number, attempt) <= self.entered:
            raise BudgetError(
                f"Round {round_number}, attempt {attempt} does not come after round "
                f"{self.entered[0]}, attempt {self.entered[1]}, which this site has entered."
            )
        self._take_in(self._ledger.append("enter", round=round_number, attempt=attempt, **fields))

    def release(self, randomness: Randomness, compute: Callable[[Spend], Result]) -> Result:
        """Run the entered attempt's one computation on records, and return once it is on disk."""
        if self.closed or self._spent_in == self.entered:
            raise DpError("Each entered attempt allows one release.")
        self._spent_in = self.entered
        may_validate = self.terms.validation is not None and (
            self.releases % self.terms.validate_every == 0
        )
        spend = Spend(self.terms, may_validate, randomness)
        try:
            return compute(spend)
        finally:
            # Others can see that a computation failed, so a failure pays too.
            self._record(spend)

    def close(self, reason: str, **fields: Any) -> None:
        if not self.closed:
            self._take_in(self._ledger.append("close", reason=reason, **fields))

    def _record(self, spend: Spend) -> None:
        epsilon = self.terms.epsilon_after(
            self._steps["train"] + spend.train_steps, self._steps["validation"] + spend.validations
        )
        entry = self._ledger.append(
            "spend",
            round=self.entered[0],
            attempt=self.entered[1],
            epsilon=epsilon,
            **self._limits,
            releases=self.terms.events(spend.train_steps, spend.validations),
            **spend.declared,
        )
        self._take_in(entry)

    def _take_in(self, entry: Entry) -> None:
        if entry["kind"] == "enter":
            self.entered = (entry["round"], entry["attempt"])
        elif entry["kind"] == "spend":
            self._spent_in = (entry["round"], entry["attempt"])
            self.releases, self.last_spend = self.releases + 1, entry
            for release in entry["releases"]:
                self._steps[release["records"]] += release["steps"]
        elif entry["kind"] == "close":
            self.closed = True
