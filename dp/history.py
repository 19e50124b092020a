"""What may follow what on a site's ledger. The gate, the coordinator and the audit all ask here."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from dp import accountant
from dp.accountant import MAX_NOISE, MAX_STEPS, MIN_NOISE, Release
from dp.errors import BudgetError
from dp.ledger import Entry
from dp.terms import Terms

MIN_SHARE = 1e-6
# Thirds must add up to 1. Calibration leaves far more of the budget unused than this.
ROUNDING = 1e-9


class History:
    """After the approval come attempts, each entered and then paid for at most once, and an end.

    A release that was made ahead of its sum is uploaded at most once, before the next is begun.
    """

    def __init__(self, terms: Terms) -> None:
        counts = terms.cap, terms.steps, terms.validate_every
        if not all(1 <= n <= MAX_STEPS for n in (*counts, *terms.validate_at)):
            raise BudgetError("The approval's cap, steps or validation interval is out of range.")
        self.terms = terms
        self.entered = (0, 0)
        self.share: float | None = None  # that the entered attempt asked for
        self.may_spend = self.closed = False
        self.releases = 0
        self.last_spend: Entry = {}
        self.uploaded = (0, 0)
        self.may_upload = False
        self._queried, self._plain = 0.0, 0
        self._steps: Counter[tuple[Any, float, float]] = Counter()

    @property
    def epsilon(self) -> float | None:
        return self.epsilon_with([])

    def epsilon_with(self, events: Iterable[dict[str, Any]]) -> float | None:
        if not self.terms.private:
            return None
        return accountant.epsilon([*self.made(), *(Release(**e) for e in events)], self.terms.delta)

    def made(self) -> list[Release]:
        """One total for each mechanism that has run."""
        return [Release(*key, steps) for key, steps in self._steps.items()]

    def has_room(self, share: float | None) -> bool:
        fits = self._queried + self._plain / self.terms.cap + (share or 1 / self.terms.cap)
        return self.releases < self.terms.cap and fits <= 1 + ROUNDING

    def check_open(self, when: tuple[int, int]) -> None:
        """Whether this attempt could be entered with any share at all."""
        if self.closed:
            raise BudgetError("This site's ledger is closed.")
        if when <= self.entered:
            raise BudgetError(
                f"Round {when[0]}, attempt {when[1]} does not come after round "
                f"{self.entered[0]}, attempt {self.entered[1]}, which this site has entered."
            )
        if self.releases >= self.terms.cap:
            raise BudgetError(f"This site has made all {self.terms.cap} releases of its budget.")

    def check_enter(self, when: tuple[int, int], share: float | None) -> None:
        terms = self.terms
        self.check_open(when)
        if share is not None:
            if (terms.train.sampling_rate, terms.steps) != (1, 1) or not MIN_SHARE <= share <= 1:
                raise BudgetError(f"The terms allow no release with a share of {share:g}.")
            if not MIN_NOISE <= terms.train_at(share).noise_multiplier <= MAX_NOISE:
                raise BudgetError(
                    f"The accountant cannot price the noise for a share of {share:g}."
                )
        if not self.has_room(share):
            raise BudgetError("This release would take the shares of the budget past 1.")

    def check_upload(self, when: tuple[int, int]) -> None:
        if self.closed or not self.may_upload:
            raise BudgetError("Each upload needs a release of its own, made just before.")
        if when <= self.uploaded or when[0] < self.entered[0]:
            raise BudgetError(
                f"Round {when[0]}, attempt {when[1]} does not come after this site's last upload "
                "and its release."
            )

    def follow(self, entry: Entry) -> None:
        """Take in the next entry after the approval, or raise BudgetError."""
        if self.closed:
            raise BudgetError("There is an entry after the closing one.")
        if entry["kind"] == "enter":
            when, share = (entry["round"], entry["attempt"]), entry.get("share")
            self.check_enter(when, share)
            self.entered, self.share, self.may_spend = when, share, True
            self.may_upload = False
        elif entry["kind"] == "spend":
            self._follow_spend(entry)
        elif entry["kind"] == "upload":
            when = entry["round"], entry["attempt"]
            self.check_upload(when)
            if entry["age"] != when[0] - self.entered[0]:
                raise BudgetError("Its age is not the number of rounds since its release.")
            self.uploaded, self.may_upload = when, False
        elif entry["kind"] == "close":
            self.closed = True
        else:
            raise BudgetError("A ledger has one approval, and it comes first.")

    def _follow_spend(self, entry: Entry) -> None:
        terms, events = self.terms, entry["releases"]
        if (entry["round"], entry["attempt"]) != self.entered or not self.may_spend:
            raise BudgetError("Each spend needs an attempt of its own, entered just before.")
        if terms.private:
            if (counted := terms.counted(events, self.share)) is None:
                raise BudgetError("Its releases do not have the approved sampling rate and noise.")
            if counted[0] > terms.steps or counted[1] > terms.validates_after(self.releases):
                raise BudgetError("It goes past the approved number of releases or steps.")
            for event in events:
                key = event["records"], event["sampling_rate"], event["noise_multiplier"]
                self._steps[key] += event["steps"]
        self._queried += self.share or 0
        self._plain += self.share is None
        self.may_spend, self.releases, self.last_spend = False, self.releases + 1, entry
        self.may_upload = "binding" not in entry and "signals" in entry
