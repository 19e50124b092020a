"""Which of the queue's runs may begin, and seeing each one through on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dp.ledger import Entry
from dp.randomness import Randomness
from protocol.errors import Interrupted, Refused
from protocol.keys import Identity
from protocol.run_streams import RunStreams
from protocol.switchboard import RECONNECT_GRACE_SECONDS
from veilfed.agreement.entries import FINISHED
from veilfed.agreement.request import federation_in
from veilfed.deployment.connection import settings_for
from veilfed.deployment.coordinator_process import evaluator_for
from veilfed.deployment.standing.inbox import FAULTS
from veilfed.deployment.standing.queue import QueuedRun, RunQueue
from veilfed.errors import VeilfedError
from veilfed.federation.coordinator.attendance import Patience
from veilfed.federation.coordinator.coordinator import Coordinator, Summary
from veilfed.federation.job import Job, job_for
from veilfed.federation.protection import protection_for
from veilfed.text import listed

MOST_TRAININGS, MOST_STUDIES = 2, 4
# A site that has been away for longer is not restarting, and holds nobody up.
AWAY_SECONDS = 10.0
# Between its rounds a training gives way to a study that moves, for at most so long.
GIVING_WAY_SECONDS, STILL_SECONDS = 30.0, 2.0

log = logging.getLogger(__name__)


class Conductor:
    """`patience.gather` is for persons who have yet to answer, once enough sites have approved."""

    def __init__(
        self,
        queue: RunQueue,
        identity: Identity,
        patience: Patience,
        test: Any,
        on_attempt: Callable[[Entry], None],
    ) -> None:
        self._queue, self._identity, self._patience = queue, identity, patience
        self._test, self._on_attempt = test, on_attempt
        self._building = threading.Lock()  # a model is drawn from torch's one generator
        self._threads: list[threading.Thread] = []
        self._closed = False

    def job_for(self, run: QueuedRun) -> Job:
        """Raises for a plan that cannot run."""
        if run.view.kind == "study":
            return job_for(run.agreement)
        with self._building:
            return job_for(run.agreement)

    def look(self) -> None:
        """Begin or end what can be. Hold the queue's lock."""
        queue = self._queue
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for run in list(queue.open.values()):
            if run.view.analyst not in queue.roster.analysts and run.view.is_open:
                self.cancel(run, f"{run.view.analyst} is no longer on the roster")
            if run.is_conducted or run.view.id not in queue.open:
                continue
            if run.view.state == "waiting":
                if refusal := self._refusal(run):
                    queue.end(run, "refused", refusal)
                    continue
                if hold_up := self._hold_up(run):
                    if hold_up != run.view.reason:
                        run.view.reason = hold_up
                        queue.announce(run, to_sites=False)
                    continue
                run.view.state, run.view.reason = "running", ""
                run.view.sites = self._on_roster(run, run.answering("approved"))
                run.save()
            run.is_conducted = True
            self._threads.append(threading.Thread(target=self._conduct, args=(run,), daemon=True))
            self._threads[-1].start()

    def cancel(self, run: QueuedRun, why: str) -> None:
        if run.view.state == "waiting":
            self._queue.end(run, "cancelled", f"It did not begin: {why}.")
        elif not run.view.stop:
            run.view.stop, run.view.cancelled = why, True
            run.save()
            if run.streams:
                run.streams.link.interrupt()
            self._queue.announce(run)

    def pass_on_withdrawals(self, run: QueuedRun) -> None:
        for site in run.answering("withdrawn") if run.streams else ():
            answer = run.view.answers[site]
            assert run.streams and answer
            with suppress(Refused):
                run.streams.take_withdrawal(site, bytes.fromhex(answer.notice))

    def close(self) -> None:
        with self._queue.changed:
            self._closed = True
            for streams in filter(None, (run.streams for run in self._queue.open.values())):
                streams.link.interrupt()
            self._queue.changed.notify_all()
        for thread in self._threads:
            thread.join(AWAY_SECONDS)

    def _on_roster(self, run: QueuedRun, sites: list[str]) -> list[str]:
        now, then = self._queue.roster.sites, run.agreement.roster.sites
        return [site for site in sites if now.get(site) == then[site]]

    def _refusal(self, run: QueuedRun) -> str | None:
        """Why the run can never begin."""
        if run.request.has_lapsed:
            return "Too few sites approved it within 30 days."
        if run.agreement.roster.coordinator != self._identity.card:
            return "The coordinator has new keys. Submit it again."
        answers, out = run.view.answers, run.answering("refused", "withdrawn", "done")
        able = self._on_roster(run, [site for site in answers if site not in out])
        needed, holder = run.terms.quorum.min_sites, run.terms.key_holder
        if len(able) >= needed and holder in (None, *able):
            return None
        sites_by_reason: dict[str, list[str]] = {}
        for site, answer in ((site, answers[site]) for site in answers if site not in able):
            left = "It has withdrawn." if site in out else "It has left, or has new keys."
            sites_by_reason.setdefault(
                (answer and site in out and answer.reason) or left, []
            ).append(site)
        need = f"{needed} sites" if len(able) < needed else f"{holder}, its aggregation.key_holder"
        reasons = (f"{listed(sites)}: {reason}" for reason, sites in sites_by_reason.items())
        return " ".join([f"The run needs {need}.", *reasons])

    def _hold_up(self, run: QueuedRun) -> str | None:
        queue, now, answers = self._queue, time.monotonic(), run.view.answers
        ready = [site for site in run.answering("approved") if queue.is_connected(site)]
        out = run.answering("refused", "withdrawn", "done")
        others = self._on_roster(run, [site for site in answers if site not in (*ready, *out)])
        if len(ready) < run.terms.quorum.min_sites or run.terms.key_holder not in (None, *ready):
            run.quorum_since = None
            return f"It waits for {listed(others)}."
        run.quorum_since = run.quorum_since or now
        gather = (
            self._patience.gather if run.request.body.gather is None else run.request.body.gather
        )
        awaited = [site for site in others if queue.away_for(site) < AWAY_SECONDS]
        # A site that has not even seen the run gets a moment, however short the wait for persons.
        unheard = any(answers[site] is None for site in awaited)
        if awaited and now - run.quorum_since < max(gather, AWAY_SECONDS * unheard):
            return f"Enough sites have approved. It waits up to {gather:g} s for {listed(awaited)}."
        alike = (r for r in queue.open.values() if r.is_short == run.is_short)
        running = sum(other.view.state == "running" for other in alike)
        return (
            "It waits for its turn."
            if running >= (MOST_STUDIES if run.is_short else MOST_TRAININGS)
            else None
        )

    def _conduct(self, run: QueuedRun) -> None:
        queue, view, summary = self._queue, run.view, None
        try:
            summary = self._see_through(run)
        except Exception as error:
            failure = _in_words(error)
        with queue.changed:
            streams, run.streams, run.job = run.streams, None, None
            if streams:
                streams.close()
            if self._closed and summary is None:
                return
            if summary is None:
                view.owed = []
                outcome = ("failed", failure) if view.is_open else (view.state, view.reason)
            else:
                view.round, view.owed = summary["rounds"], summary["without_model"]
                outcome = ("finished", "")
                if summary["status"] != FINISHED:
                    state = "cancelled" if view.cancelled else "ended early"
                    outcome = (state, f"It {summary['reason'].rstrip('.')}.")
            try:
                queue.end(run, *outcome)  # type: ignore[arg-type]
            except VeilfedError as error:  # the disk is full, and a restart takes the run up again
                log.warning("cannot store a run's end", extra={"run": view.id, "cause": str(error)})

    def _see_through(self, run: QueuedRun) -> Summary:
        """A run that cannot go on is ended, so that its folder and its ledgers close."""
        if run.agreement.roster.coordinator != self._identity.card:
            raise VeilfedError("The coordinator has new keys. Submit it again.")
        job, queue = run.job or self.job_for(run), self._queue
        run.out.open_for(job.agreement)
        run.request.save(run.out.path, federation_in(run.folder))
        settings = settings_for(job.agreement, protection_for(job).payload_limit())
        grace = min(self._patience.reply, RECONNECT_GRACE_SECONDS)
        streams = RunStreams(settings, run.out.path, grace)
        with queue.changed:
            run.streams = streams
            self.pass_on_withdrawals(run)
            queue.announce(run)
        while True:
            with queue.changed:
                stop = run.view.stop
                streams.link.interrupt(self._closed)
            try:
                return self._play(run, job, streams, stop)
            except Exception as error:
                with queue.changed:
                    if self._closed or stop:
                        raise
                    run.view.stop = run.view.stop or _in_words(error)
                    run.save()

    def _play(self, run: QueuedRun, job: Job, streams: RunStreams, stop: str) -> Summary:
        def attempted(entry: Entry) -> None:
            run.moved_at = time.monotonic()
            run.view.round = coordinator.rounds_done
            self._on_attempt(entry)
            if not run.is_short:
                self._give_way()

        self._gather(run, streams)
        evaluate = None
        if self._test is not None and run.view.kind == "training":
            with suppress(VeilfedError), self._building:  # the file need not fit every plan
                evaluate = evaluator_for(job, self._test)
        coordinator = Coordinator(
            job,
            self._identity,
            run.out,
            Randomness.system(),
            patience=Patience(self._patience.reply, AWAY_SECONDS, self._patience.quorum),
            evaluate=evaluate,
            on_attempt=attempted,
            absent=run.view.answers.keys() - run.view.sites,
        )
        run.view.round = coordinator.rounds_done
        if stop:
            coordinator.end(stop)
        return coordinator.run(streams.link)

    def _gather(self, run: QueuedRun, streams: RunStreams) -> None:
        """Wait for the sites that are there, and still load their records."""
        queue, view = self._queue, run.view
        deadline, there = time.monotonic() + self._patience.reply, frozenset[str]()
        while time.monotonic() < deadline:
            with queue.changed:
                gone = run.answering("withdrawn", "done")
                expected = view.sites if view.is_open else view.owed
                coming = {s for s in expected if s not in gone and queue.away_for(s) < AWAY_SECONDS}
            if (
                coming
                <= (there := streams.link.wait_for(coming.issubset, 0.2)) | streams.link.connected()
            ):
                break
        with queue.changed:
            # A study gives no figures if its sites change, so one that is away now stays out.
            enough = len(there) >= run.terms.quorum.min_sites and run.terms.key_holder in (
                None,
                *there,
            )
            if not view.begun and run.is_short and enough and len(there) < len(view.sites):
                view.sites = sorted(there.intersection(view.sites))
                queue.announce(run)
            if not view.begun:
                view.begun = True
                run.save()

    def _give_way(self) -> None:
        def studies_rest() -> bool:
            since = time.monotonic() - STILL_SECONDS
            runs = self._queue.open.values()
            return self._closed or not any(run.is_short and run.moved_at > since for run in runs)

        deadline = time.monotonic() + GIVING_WAY_SECONDS
        with self._queue.changed:
            while not studies_rest() and time.monotonic() < deadline:
                self._queue.changed.wait(STILL_SECONDS / 4)


def _in_words(error: Exception) -> str:
    if isinstance(error, Interrupted):
        return "it was interrupted"
    text = (
        str(error) if isinstance(error, (*FAULTS, OSError)) else f"{type(error).__name__}: {error}"
    )
    # The remedies that follow are for one run's commands.
    return text.partition(" The run stopped after round")[0]
