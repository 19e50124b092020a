"""The coordinator's log, and holding each site's ledger to what the coordinator saw of it."""

from collections import Counter
from collections.abc import Sequence

from cryptography.exceptions import InvalidSignature

from protocol.settings import withdrawal_statement
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.entries import (
    FINISHED,
    LOG_ENTRY,
    AttemptEntry,
    BeginEntry,
    EndEntry,
    Head,
    LogCloseEntry,
    StartEntry,
    WithdrawalEntry,
)
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import RunTerms
from veilfed.audit.signed_file import SignedFile
from veilfed.audit.site_ledger import SiteLedger, same_figure
from veilfed.data.tasks import task_for
from veilfed.plan.plan import Plan
from veilfed.text import listed
from veilfed.workloads.progress import round_results


class CoordinatorLog(SignedFile):
    """Reads the whole log when made. A run that was finished twice has two closing entries."""

    def __init__(self, agreement: Agreement, terms: RunTerms, folder: RunFolder) -> None:
        super().__init__(
            "coordinator", folder.log, agreement.roster.coordinator.verify, agreement.digest
        )
        self._terms = terms
        self.notes: list[str] = []
        self.attempts: list[AttemptEntry] = []
        self.close: LogCloseEntry | None = None
        self.withdrawals: dict[str, int] = {}  # by site, the rounds that were done by then
        self.summaries: set[str] = set()
        self._begun, self._ended = (0, 0), False
        self._heads: dict[str, list[tuple[int, Head]]] = {}
        for entry, _ in self.entries(LOG_ENTRY):
            if entry.index == 0 and not (
                isinstance(entry, StartEntry) and entry.run == agreement.digest
            ):
                self.report(1, "this is the log of another run")
                break
            if isinstance(entry, BeginEntry):
                self._begun = entry.when
            elif isinstance(entry, WithdrawalEntry):
                self._take_withdrawal(agreement, entry)
            elif isinstance(entry, EndEntry):
                self._ended = True
            elif isinstance(entry, AttemptEntry):
                self.attempts.append(entry)
            elif isinstance(entry, LogCloseEntry):
                self.close = entry
                self.summaries.add(entry.summary)
            if isinstance(entry, AttemptEntry | LogCloseEntry):
                for site, head in entry.heads.items():
                    self._heads.setdefault(site, []).append((entry.index + 1, head))
        if self.torn and self.close:
            self.report(self.length + 1, "there is a broken line after the closing entry")

    def _take_withdrawal(self, agreement: Agreement, entry: WithdrawalEntry) -> None:
        try:
            statement = withdrawal_statement(agreement.digest)
            agreement.roster.verify(entry.site, statement, bytes.fromhex(entry.notice))
        except (InvalidSignature, ValueError):
            self.report(entry.index + 1, f"{entry.site!r:.70} did not sign this withdrawal")
        else:
            self.withdrawals[entry.site] = entry.rounds

    def cross_check(self, ledger: SiteLedger) -> None:
        """Report on whichever of the two files falls short of the other, and join their figures."""
        self._join(ledger)
        if ledger.problems:
            return
        self._check_heads(ledger)
        if ledger.entered > self._begun:
            self.fall_short(f"{ledger.party} entered round {ledger.entered[0]}")
        elif ledger.result.closed is not None and not self._ended:
            self.fall_short(f"{ledger.party} was told that the run had ended")

    def check_figures(self, ledgers: Sequence[SiteLedger]) -> None:
        """Hold what the log says of each round, and of the end, to what the sites signed."""
        sound = {ledger.party: ledger for ledger in ledgers if not ledger.problems}
        for attempt in self.attempts:
            if fault := self._misstatement(attempt, sound):
                self.report(attempt.index + 1, f"in round {attempt.round}, {fault}")
                break
        seen: dict[int, tuple[str, str]] = {}
        forks = (
            (number, seen[number][0], site)
            for site, ledger in sound.items()
            for number, head in ledger.histories.items()
            if seen.setdefault(number, (site, head))[1] != head
        )
        if fork := min(forks, default=None):
            fault = "{1} and {2} signed different models for round {0}".format(*fork)
            self.report(None, f"{fault}: they were shown these, or one of them is faulty")
        done = [attempt.round for attempt in self.attempts if attempt.outcome == "done"]
        if done != list(range(1, len(done) + 1)):
            self.report(None, "its finished rounds do not run from 1 up, each once")
        if not self.close:
            return
        plan, finished = self._terms.plan, self.close.reason == FINISHED
        # Only a study may be done before its last round.
        too_soon = finished and len(done) < (1 if plan.study else plan.rounds)
        if self.close.rounds != len(done) or too_soon:
            reason = f"it closes as {self.close.reason!r:.80} after {self.close.rounds} rounds"
            self.report(self.close.index + 1, f"{reason}, but shows {len(done)} of {plan.rounds}")
        closes = {site: ledger.close for site, ledger in sound.items() if ledger.close}
        results = Counter(close.result for close in closes.values() if close.result)
        usual = self.close.result or next((digest for digest, _ in results.most_common(1)), None)
        others = [
            site
            for site, close in closes.items()
            if close.rounds != self.close.rounds or close.result not in (usual, None)
        ]
        # A closing entry of 0.1.0 has no `result`, and may name a file in another form.
        new, old = (
            {close.model for close in closes.values() if bool(close.result) == has_result}
            for has_result in (True, False)
        )
        own = self.close.model
        groups = (old | {own}, new if plan.study_table else new | {own})
        differ = any(len(files - {None}) > 1 for files in groups)
        if others:
            self.report(self.close.index + 1, f"{listed(others)} got another final model")
        elif results and self._terms.coordinator_sees_sums and not self.close.result:
            self.report(self.close.index + 1, "it does not name the result that the sites signed")
        elif differ and not _has_fixed_tensors(plan):
            self.report(self.close.index + 1, "the parties signed different final models")
        elif differ:
            self.notes.append(
                "The parties' model files differ in tensors that were not trained. Each party "
                "makes those itself, and other hardware rounds them differently. No site vouches "
                "for the coordinator's, so use a site's own file."
            )

    def _misstatement(self, attempt: AttemptEntry, sound: dict[str, SiteLedger]) -> str | None:
        plan, sizes = self._terms.plan, self._terms.sizes
        if not attempt.weights.keys() <= attempt.chances.keys() <= sizes.keys():
            return "it names a site outside the cohort or the roster"
        if attempt.outcome == "failed":
            figures = attempt.weights or attempt.test or attempt.validation_accuracy is not None
            return "it gives figures for an attempt that failed" if figures else None
        if len(attempt.weights) < self._terms.quorum.min_sites:
            return "it counts fewer sites than a sum needs"
        signed = {s: sound[s].signed.get(attempt.when) for s in attempt.weights if s in sound}
        spends = {site: spend for site, spend in signed.items() if spend}
        if len(spends) < len(attempt.weights):
            return None  # a ledger is at fault, and has been reported
        if any(spend["weight"] is None for spend in spends.values()):
            return "it counts a site that sent no update"
        if len({spend["binding"] for spend in spends.values()}) > 1:
            return "its sites were given different models, queries or cohorts"
        due = round_results(task_for(plan.task), spends)
        if not all(same_figure(attempt.weights[s], due["weights"][s]) for s in spends):
            return "its weights are not those that the sites signed"
        if not same_figure(attempt.validation_accuracy, due["validation_accuracy"]):
            return "its validation accuracy does not follow from the sites' signed counts"
        if any(attempt.epsilons.get(site) != spend["epsilon"] for site, spend in spends.items()):
            return "its epsilons are not those that the sites signed"
        return None

    def _check_heads(self, ledger: SiteLedger) -> None:
        heads = self._heads.get(ledger.party, [])
        for line, (length, head) in heads:
            if length > ledger.length:
                ledger.fall_short(f"the coordinator saw {heads[-1][1][0]} lines of it")
                return
            if ledger.heads[length] != head:
                ledger.report(
                    length,
                    "the ledger was rewritten: this is not the line that the coordinator saw "
                    f"(line {line} of its log)",
                )
                return
        for attempt in self.attempts:
            if ledger.party in attempt.weights and attempt.when not in ledger.signed:
                ledger.report(None, f"round {attempt.round} counted an update that has no spend")
                return

    def _join(self, ledger: SiteLedger) -> None:
        site = ledger.party
        attempts = {attempt.when: attempt for attempt in self.attempts if site in attempt.chances}
        for spend in ledger.result.spends:
            if spend.sent_in_round is None and self.close:
                spend.outcome = "dropped"
            if attempt := attempts.get((spend.sent_in_round or 0, spend.sent_in_attempt or 0)):
                spend.chance = None if self._terms.asynchronous else attempt.chances[site]
                spend.weight = attempt.weights.get(site)
                if attempt.outcome == "failed":
                    spend.outcome = "failed"
                else:
                    spend.outcome = "dropped" if spend.weight is None else "counted"


def _has_fixed_tensors(plan: Plan) -> bool:
    all_trained = plan.model.name in ("linear", "mlp", "cnn", "text") and not plan.model.freeze
    return not (all_trained or plan.study_table)
