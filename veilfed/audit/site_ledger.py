"""Holding one site's ledger to the plan, and recomputing its epsilon from its releases."""

import math

from dp.accountant import MAX_STEPS
from dp.errors import DpError
from dp.terms import Terms
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.entries import (
    SITE_ENTRY,
    ApprovalEntry,
    EnterEntry,
    SiteCloseEntry,
    SpendEntry,
)
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import site_terms
from veilfed.audit.findings import SiteAudit, Spent
from veilfed.audit.signed_file import SignedFile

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


class SiteLedger(SignedFile):
    """Reads the whole ledger when made. `entered` is the last attempt that the site entered."""

    def __init__(self, agreement: Agreement, folder: RunFolder, site: str) -> None:
        super().__init__(
            site, folder.ledger(site), agreement.roster.sites[site].verify, agreement.digest
        )
        self._agreement = agreement
        self.result = SiteAudit(site, epsilon=0.0 if agreement.plan.privacy.enabled else None)
        self.entered = (0, 0)
        self.close: SiteCloseEntry | None = None
        self._retried: set[tuple[int, int]] = set()
        self.signed: dict[tuple[int, int], SpendEntry] = {}
        self._may_spend = False
        for entry in self.entries(SITE_ENTRY):
            try:
                self._take_in(entry)
            except (_Breach, DpError) as breach:
                self.report(entry.index + 1, str(breach))
                break
        if self.torn and self.result.closed is not None:
            self.report(self.length + 1, "text was added after the closing entry")
        for spend in self.result.spends:
            if (spend.round, spend.attempt) in self._retried:
                spend.outcome = "failed"
        self.result.lines, self.result.head = self.length, self.heads[-1]

    def _take_in(self, entry: ApprovalEntry | EnterEntry | SpendEntry | SiteCloseEntry) -> None:
        approval = self.result.approval
        if self.result.closed is not None:
            raise _Breach("there is an entry after the closing one")
        if isinstance(entry, ApprovalEntry) != (approval is None):
            raise _Breach("a ledger has one approval, and it comes first")
        if isinstance(entry, ApprovalEntry):
            self._approve(entry)
        elif isinstance(entry, EnterEntry):
            self._enter(entry)
        elif isinstance(entry, SpendEntry) and approval:
            self._spend(entry, approval.terms)
        elif isinstance(entry, SiteCloseEntry):
            self.close, self.result.closed = entry, entry.reason

    def _approve(self, entry: ApprovalEntry) -> None:
        agreement, terms = self._agreement, entry.terms
        plan, privacy = agreement.plan, agreement.plan.privacy
        if (entry.run, entry.roster) != (agreement.digest, agreement.roster.digest):
            raise _Breach("this is the ledger of another run: it approves another plan or roster")
        planned = site_terms(plan, agreement.roster.sizes, self.party)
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
        for own, due in ((terms.train, planned.train), (terms.validation, planned.validation)):
            if own and due:
                compared |= {
                    f"the {name} of {due.records} releases": (getattr(own, key), getattr(due, key))
                    for key, name in _MECHANISM_FIELDS.items()
                }
        for name, (approved, expected) in compared.items():
            if approved != expected:
                raise _Breach(f"the approval gives {name} as {approved!r}, not {expected!r}")
        if not all(1 <= n <= MAX_STEPS for n in (terms.cap, terms.steps, terms.validate_every)):
            raise _Breach("the approval's cap, steps or validation interval is out of range")
        guarantee = terms.guarantee
        if guarantee is not None and guarantee > privacy.epsilon:
            raise _Breach(
                f"the approval allows epsilon {guarantee:.4f}, and the plan {privacy.epsilon:g}"
            )
        self.result.approval = entry
        self.result.guarantee, self.result.fallback = guarantee, terms.fallback_guarantee

    def _enter(self, entry: EnterEntry) -> None:
        if entry.when <= self.entered or not 1 <= entry.round <= self._agreement.plan.rounds:
            raise _Breach(
                f"round {entry.round}, attempt {entry.attempt} was entered twice, out of order or "
                "outside the plan"
            )
        if entry.round == self.entered[0]:
            self._retried.add(self.entered)
        self.entered, self._may_spend = entry.when, True

    def _spend(self, entry: SpendEntry, terms: Terms) -> None:
        result = self.result
        if entry.when != self.entered or not self._may_spend:
            raise _Breach("each spend needs an attempt of its own, entered just before")
        self._may_spend = False
        taken = {
            records: sum(r.steps for r in entry.releases if r.records == records)
            for records in result.steps
        }
        steps = {records: result.steps[records] + taken[records] for records in taken}
        if terms.private:
            _check_releases(entry, terms, taken, steps["validation"], len(result.spends) + 1)
        train = terms.epsilon_after(steps["train"], 0)
        validation = terms.epsilon_after(0, steps["validation"])
        epsilon = None if train is None or validation is None else max(train, validation)
        figures = {
            "epsilon": (entry.epsilon, epsilon),
            "epsilon_guarantee": (entry.epsilon_guarantee, result.guarantee),
            "fallback_epsilon": (entry.fallback_epsilon, result.fallback),
        }
        for name, (recorded, recomputed) in figures.items():
            if not same_figure(recorded, recomputed):
                raise _Breach(
                    f"round {entry.round} records {name} {recorded}, but it comes to {recomputed}"
                )
        if entry.delta != terms.delta:
            raise _Breach(f"it records delta {entry.delta:g}, and {terms.delta:g} was approved")
        result.steps, result.epsilon, self.signed[entry.when] = steps, epsilon, entry
        result.spends.append(
            Spent(
                entry.round,
                entry.attempt,
                entry.time,
                epsilon,
                train,
                validation,
                entry.left,
                entry.signals.scored,
                entry.signals.accuracy,
                entry.signals.deviation,
                entry.signals.cosine,
                entry.quality,
                entry.lowered_by,
                engine=entry.engine,
            )
        )


def _check_releases(
    entry: SpendEntry, terms: Terms, taken: dict[str, int], validations: int, releases: int
) -> None:
    if list(map(vars, entry.releases)) != terms.events(taken["train"], taken["validation"]):
        raise _Breach("its releases do not have the approved sampling rate and noise")
    if releases > terms.cap or taken["train"] > terms.steps or validations > terms.validation_cap:
        raise _Breach("it goes past the approved number of releases or steps")
    if entry.left and not taken["train"]:
        raise _Breach("an update left the site, but no training step is recorded")
    if (entry.signals.accuracy, entry.signals.counts) != (None, None) and not taken["validation"]:
        raise _Breach("an accuracy left the site, but no validation release is recorded")
