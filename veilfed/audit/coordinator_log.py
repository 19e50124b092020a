"""The coordinator's log, and holding each site's ledger to what the coordinator saw of it."""

from veilfed.audit.entries import LOG_ENTRY, Attempt, Begin, End, Head, LogClose, Start
from veilfed.audit.reading import SignedFile
from veilfed.audit.site_ledger import SiteLedger
from veilfed.runs.agreement import Agreement
from veilfed.runs.folder import RunFolder


class CoordinatorLog(SignedFile):
    """Reads the whole log when made. A run that was finished twice has two closing entries."""

    def __init__(self, agreement: Agreement, folder: RunFolder) -> None:
        super().__init__(
            "coordinator", folder.log, agreement.roster.coordinator.verify, agreement.digest
        )
        self.attempts: list[Attempt] = []
        self.close: LogClose | None = None
        self.summaries: set[str] = set()
        self._begun, self._ended = (0, 0), False
        self._heads: dict[str, list[tuple[int, Head]]] = {}
        for entry in self.entries(LOG_ENTRY):
            if entry.index == 0 and not (
                isinstance(entry, Start) and entry.run == agreement.digest
            ):
                self.report(1, "this is the log of another run")
                break
            if isinstance(entry, Begin):
                self._begun = entry.when
            elif isinstance(entry, End):
                self._ended = True
            elif isinstance(entry, Attempt):
                self.attempts.append(entry)
            elif isinstance(entry, LogClose):
                self.close = entry
                self.summaries.add(entry.summary)
            if isinstance(entry, Attempt | LogClose):
                for site, head in entry.heads.items():
                    self._heads.setdefault(site, []).append((entry.index + 1, head))
        if self.torn and self.close:
            self.report(self.length + 1, "there is a broken line after the closing entry")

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
        paid = {(spend.round, spend.attempt) for spend in ledger.result.spends}
        for attempt in self.attempts:
            if ledger.party in attempt.weights and attempt.when not in paid:
                ledger.report(None, f"round {attempt.round} counted an update that has no spend")
                return

    def _join(self, ledger: SiteLedger) -> None:
        site = ledger.party
        attempts = {attempt.when: attempt for attempt in self.attempts if site in attempt.chances}
        for spend in ledger.result.spends:
            if attempt := attempts.get((spend.round, spend.attempt)):
                spend.chance, spend.weight = attempt.chances[site], attempt.weights.get(site)
                if attempt.outcome == "failed":
                    spend.outcome = "failed"
                else:
                    spend.outcome = "dropped" if spend.weight is None else "counted"
