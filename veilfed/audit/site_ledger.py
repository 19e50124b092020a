"""Holding one site's ledger to the plan, and recomputing its epsilon from its releases."""

import math
from typing import Any

from dp.accountant import Release, epsilon, epsilon_range
from dp.errors import DpError
from dp.history import History
from dp.ledger import Entry
from feddaaw.errors import FeddaawError
from feddaaw.standing import update
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.entries import (
    SITE_ENTRY,
    ApprovalEntry,
    EnterEntry,
    SiteCloseEntry,
    SpendEntry,
    UploadEntry,
)
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import RunTerms
from veilfed.audit.findings import SiteAudit, Spent
from veilfed.audit.signed_file import SignedFile
from veilfed.workloads.progress import answers_of, pooled
from veilfed.workloads.weighting import read_signal

# A recorded epsilon may differ from the recomputed one by this share: machines round differently.
TOLERANCE = 1e-4
_MECHANISM_FIELDS = {
    "records": "records",
    "sensitivity": "sensitivity",
    "sampling_rate": "sampling rate",
    "noise_shares": "number of noise shares",
}


class _Breach(Exception):
    """A signed entry that the plan or the entries before it do not allow."""


def same_figure(recorded: object, recomputed: float | None) -> bool:
    if not isinstance(recorded, int | float) or recomputed is None:
        return recorded is recomputed
    return math.isclose(recorded, recomputed, rel_tol=TOLERANCE, abs_tol=1e-9)


def same_epsilon(
    recorded: object, recomputed: float | None, releases: list[Release], delta: float
) -> bool:
    if same_figure(recorded, recomputed):
        return True
    if not isinstance(recorded, int | float) or recomputed is None:
        return False
    least, most = epsilon_range(releases, delta)
    return least <= recorded <= most


class SiteLedger(SignedFile):
    """Reads the whole ledger when made. `entered` is the last attempt that the site was in."""

    def __init__(self, agreement: Agreement, terms: RunTerms, folder: RunFolder, site: str) -> None:
        super().__init__(
            site, folder.ledger(site), agreement.roster.sites[site].verify, agreement.digest
        )
        self._agreement, self._terms = agreement, terms
        self.result = SiteAudit(site, epsilon=0.0 if terms.private else None)
        self.entered = (0, 0)
        self.close: SiteCloseEntry | None = None
        # By attempt, the spend of the vector that went into it, with the fields of its upload.
        self.signed: dict[tuple[int, int], dict[str, Any]] = {}
        self.histories: dict[int, str] = {}  # by round, in asynchronous rounds
        self._unsent: dict[str, Any] = {}
        self._history: History | None = None
        for entry, written in self.entries(SITE_ENTRY):
            try:
                self._take_in(entry, written)
            except (_Breach, DpError, FeddaawError) as breach:
                self.report(entry.index + 1, str(breach)[0].lower() + str(breach)[1:])
                break
        if self.torn and self.close:
            self.report(self.length + 1, "text was added after the closing entry")
        self.result.lines, self.result.head = self.length, self.heads[-1]

    def _take_in(self, entry: Any, written: Entry) -> None:
        if self._history is None:
            if not isinstance(entry, ApprovalEntry):
                raise _Breach("a ledger has one approval, and it comes first")
            return self._approve(entry)
        self._history.follow(written)
        if isinstance(entry, EnterEntry):
            self._enter(entry)
        elif isinstance(entry, SpendEntry):
            self._spend(entry, written, self._history)
        elif isinstance(entry, UploadEntry):
            self._upload(entry)
        else:
            self.close, self.result.closed = entry, entry.reason

    def _approve(self, entry: ApprovalEntry) -> None:
        agreement, terms = self._agreement, entry.terms
        plan, privacy = agreement.plan, agreement.plan.privacy
        if (entry.run, entry.roster) != (agreement.digest, agreement.roster.digest):
            raise _Breach("this is the ledger of another run: it approves another plan or roster")
        planned = self._terms.site(self.party)
        compared: dict[str, tuple[object, object]] = {
            "site": (entry.site, self.party),
            "unit": (entry.unit, plan.unit),
            "simulated": (entry.simulated, agreement.simulated),
            "privacy": (terms.private, privacy.enabled),
            "delta": (terms.delta, privacy.delta),
            "the steps a round": (terms.steps, planned.steps),
            "a validation release": (bool(terms.validation), bool(planned.validation)),
        }
        # The noise and the cap may differ, as long as they keep the plan's epsilon.
        for kind in ("train", "validation"):
            if (own := getattr(terms, kind)) and (due := getattr(planned, kind)):
                compared |= {
                    f"the {name} of {kind} releases": (getattr(own, key), getattr(due, key))
                    for key, name in _MECHANISM_FIELDS.items()
                }
        for name, (approved, expected) in compared.items():
            if approved != expected:
                raise _Breach(f"the approval gives {name} as {approved!r}, not {expected!r}")
        history, guarantee = History(terms), terms.guarantee
        if (guarantee or 0) > privacy.epsilon and (
            epsilon_range(terms.at_cap, terms.delta)[0] > privacy.epsilon
        ):
            raise _Breach(
                f"the approval allows epsilon {guarantee:.4f}, and the plan {privacy.epsilon:g}"
            )
        self.result.approval, self._history = entry, history
        self.result.guarantee, self.result.fallback = guarantee, terms.fallback_guarantee

    def _enter(self, entry: EnterEntry) -> None:
        if not 1 <= entry.round <= self._agreement.plan.rounds:
            raise _Breach(f"round {entry.round} is outside the plan")
        if (entry.cpu, entry.memory) != (None, None) and "load" not in self._terms.leaves:
            raise _Breach("the site's load left it, which the plan does not provide for")
        if self._terms.asynchronous:
            self._see_history(entry.round, entry.history)
            if self._unsent:  # lost in a restart
                self.result.spends[-1].outcome, self._unsent = "dropped", {}
            return
        if entry.round == self.entered[0] and self.entered in self.signed:
            self.result.spends[-1].outcome = "failed"
        self.entered = entry.when

    def _upload(self, entry: UploadEntry) -> None:
        if not self._terms.asynchronous or entry.round > self._agreement.plan.rounds:
            raise _Breach(f"the plan has no asynchronous round {entry.round}")
        self._see_history(entry.round, entry.history)
        self.signed[entry.when], self._unsent = self._unsent | entry.model_dump(), {}
        self.entered, spent = entry.when, self.result.spends[-1]
        (spent.sent_in_round, spent.sent_in_attempt), spent.age = entry.when, entry.age
        spent.quality, spent.lowered_by = entry.quality, entry.lowered_by

    def _see_history(self, round_number: int, head: str | None) -> None:
        if head is None or self.histories.setdefault(round_number, head) != head:
            raise _Breach(f"it names no history for round {round_number}, or a second one")

    def _spend(self, entry: SpendEntry, written: Entry, history: History) -> None:
        result, terms, made = self.result, history.terms, history.made()
        self._check_what_left(entry, *terms.counted(written["releases"], history.share) or (0, 0))
        train, validation = (
            epsilon([r for r in made if r.records == records], terms.delta)
            if terms.private
            else None
            for records in ("train", "validation")
        )
        spent = None if train is None or validation is None else max(train, validation)
        at_cap = terms.at_cap
        figures = {
            "epsilon": (entry.epsilon, spent, made),
            "epsilon_guarantee": (entry.epsilon_guarantee, result.guarantee, at_cap),
            "fallback_epsilon": (
                entry.fallback_epsilon,
                result.fallback,
                at_cap and terms.alone(at_cap),
            ),
        }
        for name, (recorded, recomputed, releases) in figures.items():
            if not same_epsilon(recorded, recomputed, releases, terms.delta):
                raise _Breach(
                    f"round {entry.round} records {name} {recorded}, but it comes to {recomputed}"
                )
        if entry.delta != terms.delta:
            raise _Breach(f"it records delta {entry.delta:g}, and {terms.delta:g} was approved")
        result.releases, result.epsilon, later = made, spent, self._terms.asynchronous
        if later:
            self._unsent = entry.model_dump()
        else:
            self.signed[entry.when] = entry.model_dump()
        if "signals" in written:
            result.standing = update(result.standing, read_signal(written["signals"], entry.round))
        if answers := answers_of(written):
            result.answers.append(answers)
        scored, accuracy = entry.signals.scored, entry.signals.accuracy
        if answers and accuracy is None:
            scored, accuracy = "received", pooled([answers])["value"]
        result.spends.append(
            Spent(
                entry.round,
                entry.attempt,
                entry.time,
                spent,
                train,
                validation,
                entry.left,
                scored,
                accuracy,
                entry.signals.deviation,
                entry.signals.cosine,
                entry.quality,
                entry.lowered_by,
                engine=entry.engine,
                sent_in_round=None if later else entry.round,
                sent_in_attempt=None if later else entry.attempt,
            )
        )

    def _check_what_left(self, entry: SpendEntry, steps: int, scores: int) -> None:
        signals = entry.signals
        carried = {
            "accuracy": (signals.accuracy, signals.counts, signals.answers) != (None,) * 3,
            "centre": signals.centre is not None,
            "cosine": signals.cosine is not None,
        }
        left = {*entry.left, *(name for name, is_there in carried.items() if is_there)}
        for item in sorted(left - set(self._terms.leaves)):
            raise _Breach(f"{item!r} left the site, which the plan does not provide for")
        if entry.left and not steps:
            raise _Breach("an update left the site, but no training step is recorded")
        if left & {"accuracy", "centre"} and not scores:
            raise _Breach("an accuracy left the site, but no validation release is recorded")
