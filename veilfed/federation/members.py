"""The coordinator's view of a site, from its copy of the site's ledger."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from dp.errors import DpError
from dp.history import History
from dp.ledger import Entry, LedgerCopy
from feddaaw.errors import FeddaawError
from feddaaw.paper import Resources
from feddaaw.standing import Standing, update
from veilfed.agreement.entries import SITE_ENTRY, ApprovalEntry, EnterEntry, SpendEntry, UploadEntry
from veilfed.agreement.run_folder import RunFolder
from veilfed.federation.job import Job
from veilfed.workloads.progress import Answers, answers_of
from veilfed.workloads.weighting import Candidate, read_signal


class Member:
    """All of it follows from the site's signed ledger, so a restart loses none of it."""

    def __init__(self, job: Job, name: str, folder: RunFolder) -> None:
        self._job, self.name = job, name
        # The site keeps the original, and sends again what a power cut here loses.
        self.ledger = LedgerCopy(folder.ledger(name), partial(job.verify, name), sync=False)
        self.standing = Standing()
        self.answers: Answers | None = None  # its latest
        self.fault: str | None = None
        self.withdrawn = False
        self.absent = False  # the run began without it
        self.bandwidth = 0.0
        # The last spend, with the fields of its upload where that came later.
        self.release: Entry = {}
        self._history: History | None = None  # until the site has shown its approval
        self._load: tuple[float, float] | None = None
        self.take_in(self.ledger.entries())

    @property
    def releases(self) -> int:
        return self._history.releases if self._history else 0

    @property
    def spend(self) -> Entry:
        return self._history.last_spend if self._history else {}

    @property
    def is_open(self) -> bool:
        closed = self._history and self._history.closed
        return not (self.fault or self.withdrawn or self.absent or closed)

    @property
    def entered(self) -> tuple[int, int]:
        return self._history.entered if self._history else (0, 0)

    @property
    def holds_update(self) -> bool:
        return self._history is not None and self._history.may_upload

    @property
    def epsilon(self) -> float | None:
        return self.spend.get("epsilon", 0.0) if self._job.terms.private else None

    @property
    def head(self) -> list[int | str]:
        return [self.ledger.length, self.ledger.head]

    def can_afford(self, share: float | None) -> bool:
        fits = self._history is None or self._history.has_room(share)
        return self.is_open and fits and self.releases < self._job.terms.cap

    def candidate(self) -> Candidate:
        terms = self._job.terms
        resources = Resources(*self._load, self.bandwidth) if self._load else None
        return Candidate(
            self.standing, terms.sizes[self.name], terms.cap - self.releases, resources
        )

    def take_in(self, entries: Iterable[Entry], now: tuple[int, int] | None = None) -> None:
        """A line that no honest site would write by attempt `now` ends this site's part."""
        for entry in entries:
            with suppress(ValidationError, DpError, FeddaawError):
                if self.fault or self._follows(entry, now):
                    continue
            self.fault = f"line {entry['index'] + 1} of its ledger is not one of this run"

    def _follows(self, entry: Entry, now: tuple[int, int] | None) -> bool:
        typed, private = SITE_ENTRY.validate_python(entry), self._job.terms.private
        if self._history is None:
            ours = isinstance(typed, ApprovalEntry) and typed.run == self._job.agreement.digest
            self._history = History(typed.terms) if ours else None
            return ours and typed.terms.private == private
        if isinstance(typed, EnterEntry):
            if typed.when > (now or typed.when):
                return False
            if typed.cpu is not None or typed.memory is not None:
                load = Resources(entry.get("cpu", -1), entry.get("memory", -1), 0)
                self._load = load.cpu, load.memory
        signal = None
        if isinstance(typed, SpendEntry):
            if private and None in (typed.epsilon, typed.epsilon_guarantee):
                return False
            signal = read_signal(entry["signals"], typed.round) if "signals" in entry else None
        if isinstance(typed, UploadEntry) and not self._job.terms.asynchronous:
            return False
        self._history.follow(entry)
        if signal:
            self.standing = update(self.standing, signal)
            self.answers = answers_of(entry) or self.answers
        if isinstance(typed, SpendEntry | UploadEntry):
            self.release = self.spend | entry
        return True
