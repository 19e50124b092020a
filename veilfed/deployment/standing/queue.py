"""The coordinator's runs and what it knows of its sites. All of it outlasts a restart."""

import logging
import secrets
import shutil
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from protocol.roster import StandingRoster
from protocol.run_streams import RunStreams
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.files import read_text, write_atomically
from veilfed.agreement.request import RunRequest
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import RunTerms
from veilfed.deployment.standing.messages import (
    MAX_OPEN_RUNS,
    OPEN_STATES,
    RunState,
    RunView,
    SiteFacts,
)
from veilfed.errors import VeilfedError
from veilfed.federation.job import Job
from veilfed.workloads.registry import terms_of

MOST_OPEN_AN_ANALYST, MOST_A_MINUTE = 20, 300
STATE_FILE = "state.json"

Stored = TypeVar("Stored", bound=BaseModel)

log = logging.getLogger(__name__)


@dataclass(eq=False)
class QueuedRun:
    """`folder` has the request, its files and the state. `out` is the run folder proper."""

    request: RunRequest
    view: RunView
    folder: Path
    out: RunFolder
    job: Job | None = None
    streams: RunStreams | None = None
    is_conducted: bool = False
    quorum_since: float | None = None
    moved_at: float = field(default_factory=time.monotonic)

    @cached_property
    def agreement(self) -> Agreement:
        return self.request.agreement_in(self.folder / "files")

    @cached_property
    def terms(self) -> RunTerms:
        return terms_of(self.agreement)

    @property
    def is_short(self) -> bool:
        return self.view.kind != "training"

    def answering(self, *states: str) -> list[str]:
        answers = self.view.answers.items()
        return [site for site, answer in answers if answer and answer.state in states]

    def save(self) -> None:
        write_atomically(self.folder / STATE_FILE, self.view.model_dump_json())


class RunQueue:
    """Hold `changed` for every use. Only open runs are in memory."""

    def __init__(self, out: Path, roster: StandingRoster) -> None:
        self.out, self.roster, self.changed = out, roster, threading.Condition()
        for name in ("queue", "runs", "sites"):
            (out / name).mkdir(exist_ok=True)
        self.seen = secrets.token_hex(8)  # changes whenever sites should ask again
        self.open: dict[str, QueuedRun] = {}
        self.ended: Counter[str] = Counter()
        self.facts = {path.stem: _read(path, SiteFacts) for path in out.glob("sites/*.json")}
        self._submitted: dict[str, deque[float]] = defaultdict(deque)
        self._watching: Counter[str] = Counter()
        self._left_at: dict[str, float] = {}
        self._started = time.monotonic()
        for view in self.views(oldest_first=True):
            if view.is_open:
                self.open[view.id] = self.find(view.id)
            else:
                self.ended[view.state] += 1

    def views(self, oldest_first: bool = False) -> Iterator[RunView]:
        paths = self.out.glob(f"queue/*/{STATE_FILE}")
        by_age = sorted(paths, key=lambda path: (path.parent / "request.json").stat().st_mtime_ns)
        for path in by_age if oldest_first else reversed(by_age):
            run = self.open.get(path.parent.name)
            yield run.view if run else _read(path, RunView)

    def has(self, run: str) -> bool:
        return (self.folder_of(run) / STATE_FILE).exists()

    def folder_of(self, run: str) -> Path:
        return self.out / "queue" / run

    def find(self, run: str) -> QueuedRun:
        if run in self.open:
            return self.open[run]
        folder = self.folder_of(run)
        request = RunRequest.found_in(folder)
        assert request
        view = _read(folder / STATE_FILE, RunView)
        return QueuedRun(request, view, folder, RunFolder(self.out / "runs" / run))

    def count_submission(self, analyst: str) -> None:
        """Before any work on it, so that a flood is cheap to refuse."""
        times, now = self._submitted[analyst], time.monotonic()
        while times and times[0] < now - 60:
            times.popleft()
        if len(times) >= MOST_A_MINUTE:
            raise VeilfedError(
                f"An analyst may submit {MOST_A_MINUTE} runs a minute. Wait a little."
            )
        times.append(now)
        self.check_room(analyst)

    def check_room(self, analyst: str) -> None:
        if sum(run.view.analyst == analyst for run in self.open.values()) >= MOST_OPEN_AN_ANALYST:
            raise VeilfedError(
                f"{analyst} has {MOST_OPEN_AN_ANALYST} open runs, which is the limit. Wait for one "
                "to end, or cancel it."
            )
        if len(self.open) >= MAX_OPEN_RUNS:
            raise VeilfedError(f"The queue is full, with {MAX_OPEN_RUNS} runs. Try again later.")

    def draft(self, request: RunRequest) -> QueuedRun:
        """It is in the queue only after `add`."""
        body, plan, run = request.body, request.agreement.plan, request.id
        view = RunView(
            id=run,
            analyst=request.analyst.name,
            data=body.data,
            kind=request.kind,
            purpose=body.purpose,
            epsilon=plan.privacy.epsilon if plan.privacy.enabled else None,
            submitted=f"{body.time:%Y-%m-%d %H:%M}",
            rounds=plan.rounds,
            answers=dict.fromkeys(request.agreement.roster.sites),
        )
        shutil.rmtree(folder := self.folder_of(run), ignore_errors=True)  # a crash can leave one
        return QueuedRun(request, view, folder, RunFolder(self.out / "runs" / run))

    def add(self, run: QueuedRun) -> None:
        self.check_room(run.view.analyst)
        run.request.save(run.folder, self.roster)
        run.save()
        self.open[run.view.id] = run
        log.info("run submitted", extra={"run": run.view.id, "analyst": run.view.analyst})
        self.announce(run)

    def end(self, run: QueuedRun, state: RunState, reason: str) -> None:
        if run.view.is_open:
            self.ended[state] += 1
            log.info(f"run {state}", extra={"run": run.view.id, "cause": reason})
        run.view.state, run.view.reason = state, reason
        run.save()
        self.open.pop(run.view.id, None)
        self.announce(run)

    def announce(self, run: QueuedRun | None = None, to_sites: bool = True) -> None:
        if run:
            run.view.changes, run.moved_at = run.view.changes + 1, time.monotonic()
        if to_sites:
            self.seen = secrets.token_hex(8)
        self.changed.notify_all()

    def counts(self) -> dict[str, int]:
        now = Counter(run.view.state for run in self.open.values() if run.view.is_open)
        return dict.fromkeys(OPEN_STATES, 0) | dict(self.ended + now)

    def keep_facts(self, site: str, facts: SiteFacts) -> None:
        before, self.facts[site] = self.facts.get(site), facts
        # What is left changes with every run, and a site says it again when it connects.
        if before is None or (before.roster, before.offers) != (facts.roster, facts.offers):
            write_atomically(self.out / "sites" / f"{site}.json", facts.model_dump_json())

    def note_watching(self, site: str) -> Callable[[], None]:
        """Returns what to call when that ends."""

        def left() -> None:
            with self.changed:
                self._watching[site] -= 1
                self._left_at[site] = time.monotonic()

        self._watching[site] += 1
        return left

    def away_for(self, site: str) -> float:
        since = self._left_at.get(site, self._started)
        return 0.0 if self._watching[site] else time.monotonic() - since

    def is_connected(self, site: str) -> bool:
        """There is a moment between one of a site's calls and the next."""
        return self._watching[site] > 0 or (site in self._left_at and self.away_for(site) < 1)


def _read(path: Path, kind: type[Stored]) -> Stored:
    try:
        return kind.model_validate_json(read_text(path))
    except ValueError:
        raise VeilfedError(f"{path} is damaged, or from a newer veilfed. Restore it.") from None
