"""The coordinator's answers to its analysts and sites. It believes neither."""

import io
import json
import logging
import re
import shutil
import threading
import zipfile
from collections.abc import Callable
from itertools import accumulate, islice, pairwise
from typing import Any

from protocol.desk import Member
from protocol.link import Packet
from protocol.settings import PROTOCOL_VERSION
from veilfed.agreement.files import write_atomically
from veilfed.agreement.request import RunRequest
from veilfed.deployment.account import MIN_RUN_PREFIX
from veilfed.deployment.home import Home
from veilfed.deployment.standing.conductor import Conductor
from veilfed.deployment.standing.inbox import FAULTS
from veilfed.deployment.standing.messages import (
    BUNDLED,
    WATCH_SECONDS,
    Order,
    Orders,
    Overview,
    RunList,
    SiteFacts,
    SiteReport,
    SiteView,
    packet,
)
from veilfed.deployment.standing.queue import QueuedRun, RunQueue
from veilfed.deployment.standing.run_files import lay_out, sent_files
from veilfed.errors import VeilfedError
from veilfed.text import listed

MOST_LISTED = 200
PROGRESS_SECONDS = 1.0
_ASKERS = ("analyst", "coordinator")
_CALLS = {
    "roster": ("site", *_ASKERS),
    **dict.fromkeys(["watch", "present", "report", "request", "file", "deliver"], ("site",)),
    **dict.fromkeys(["sites", "runs", "run", "cancel", "result", "delivery"], _ASKERS),
    "submit": ("analyst",),
}

log = logging.getLogger(__name__)


class _Question(dict[str, Any]):
    role: str
    name: str
    payload: bytes
    on_end: Callable[[Callable[[], None]], object]


class FrontDesk:
    def __init__(self, home: Home, queue: RunQueue, conductor: Conductor) -> None:
        self._home, self._queue, self._conductor = home, queue, conductor
        self._drafting: set[str] = set()
        self._bundling = threading.Lock()

    def answer(
        self, member: Member, asked: Packet, on_end: Callable[[Callable[[], None]], object]
    ) -> Packet:
        try:
            question = _Question(json.loads(asked.header))
            question.role, question.name = member
            question.payload, question.on_end = bytes(asked.payload), on_end
            if question["protocol"] != PROTOCOL_VERSION:
                raise VeilfedError(
                    f"The coordinator speaks protocol {PROTOCOL_VERSION}. Upgrade the older party."
                )
            if question.role not in _CALLS[question["call"]]:
                raise VeilfedError(f"{question.name} is a {question.role}, and cannot ask that.")
            return getattr(self, f"_{question['call']}")(question)
        except (*FAULTS, OSError) as error:
            return packet({"refused": str(error)})
        except (ValueError, LookupError, TypeError, RecursionError):
            return packet(
                {"refused": "The coordinator cannot read this. Upgrade the older of the two."}
            )

    def _roster(self, _: _Question) -> Packet:
        return packet({"roster": self._queue.roster.to_json()})

    # What sites ask.

    def _watch(self, question: _Question) -> Packet:
        return self._hold(question, lambda: self._queue.seen != question["seen"], WATCH_SECONDS)

    def _present(self, question: _Question) -> Packet:
        return self._hold(question, lambda: False, None)

    def _hold(
        self, question: _Question, is_due: Callable[[], bool], seconds: float | None
    ) -> Packet:
        queue, over = self._queue, threading.Event()

        def end() -> None:
            with queue.changed:
                over.set()
                left()
                queue.changed.notify_all()

        with queue.changed:
            left = queue.note_watching(question.name)
            question.on_end(end)
            queue.changed.wait_for(lambda: over.is_set() or is_due(), seconds)
            return packet({"seen": queue.seen})

    def _report(self, question: _Question) -> Packet:
        queue, site, report = (
            self._queue,
            question.name,
            SiteReport.model_validate(question["report"]),
        )
        with queue.changed:
            queue.keep_facts(site, report.facts)
            orders = {}
            for name in (name for name in report.held if name not in queue.open):
                if not queue.has(name):
                    orders[name] = Order(action="close", reason="the coordinator does not know it")
                elif site in (run := queue.find(name)).view.owed:
                    queue.open[name] = run  # to hand out the result once more
                else:
                    orders[name] = Order(action="close", reason=run.view.reason or run.view.state)
            for name, run in queue.open.items():
                if site in run.view.answers:
                    if (answer := report.answers.get(name)) and answer != run.view.answers[site]:
                        run.view.answers[site] = answer
                        self._conductor.pass_on_withdrawals(run)
                        queue.announce(run, to_sites=False)
                    orders[name] = _order_for(site, run)
            self._conductor.look()
            return packet(Orders(roster=queue.roster.digest, runs=orders))

    def _request(self, question: _Question) -> Packet:
        return packet({"request": self._find(question).request.to_json()})

    def _file(self, question: _Question) -> Packet:
        run = self._find(question)
        if question["name"] not in sent_files(run.request):
            raise VeilfedError("No such file was sent with this run.")
        return packet({}, (run.agreement.folder / question["name"]).read_bytes())

    def _deliver(self, question: _Question) -> Packet:
        run = self._find(question)
        if run.terms.coordinator_sees_sums or question.name not in run.view.sites:
            raise VeilfedError("This run takes no result from this site.")
        write_atomically(run.folder / f"{question.name}.sealed", question.payload)
        return packet({})

    # What analysts and the organiser ask.

    def _sites(self, _: _Question) -> Packet:
        with (queue := self._queue).changed:
            sites = {
                site: SiteView(
                    connected=queue.is_connected(site), **dict(queue.facts.get(site, SiteFacts()))
                )
                for site in queue.roster.sites
            }
            return packet(Overview(roster=queue.roster.digest, sites=sites))

    def _runs(self, question: _Question) -> Packet:
        with self._queue.changed:
            views = self._queue.views()
            own = (v for v in views if question.role == "coordinator" or v.analyst == question.name)
            still_open = [run.view for run in self._queue.open.values()]
            shown = {view.id: view for view in islice(own, MOST_LISTED)}
            older = (
                v
                for v in still_open
                if question.role == "coordinator" or v.analyst == question.name
            )
            return packet(RunList(runs=list((shown | {v.id: v for v in older}).values())))

    def _run(self, question: _Question) -> Packet:
        """With `seen`, it waits a moment for a change."""
        view = self._find(question).view
        with self._queue.changed:
            if view.is_open and "seen" in question:
                self._queue.changed.wait_for(
                    lambda: view.changes != question["seen"], PROGRESS_SECONDS
                )
            return packet(view)

    def _cancel(self, question: _Question) -> Packet:
        with self._queue.changed:
            if not (run := self._find(question)).view.is_open:
                raise VeilfedError(f"Run {run.view.id} has ended already: {run.view.state}.")
            self._conductor.cancel(run, f"{question.name} cancelled it")
            return packet(run.view)

    def _submit(self, question: _Question) -> Packet:
        queue, gone = self._queue, threading.Event()
        question.on_end(gone.set)
        with queue.changed:
            queue.count_submission(question.name)
        request = RunRequest.from_json(question["request"])
        with queue.changed:
            self._check_parties(request, question.name)
            queue.changed.wait_for(lambda: request.id not in self._drafting)
            if queue.has(request.id):
                raise VeilfedError(
                    f"Run {request.id} was submitted before, and a request serves once."
                )
            self._drafting.add(request.id)
        try:
            run = queue.draft(request)
            edges = pairwise(accumulate(question["sizes"], initial=0))
            parts = dict(zip(sent_files(request), edges, strict=True))
            request.check_plan()
            lay_out(
                request,
                self._home,
                run.agreement.folder,
                lambda n: question.payload[slice(*parts[n])],
            )
            run.terms.distinct_sites()
            job = self._conductor.job_for(run)
            run.job = job if run.is_short else None  # a model is not kept while its run waits
            with queue.changed:
                if gone.is_set():
                    raise VeilfedError("The analyst went away before the run had a name.")
                queue.add(run)
                return packet(run.view)
        except Exception:
            shutil.rmtree(queue.folder_of(request.id), ignore_errors=True)
            raise
        finally:
            with queue.changed:
                self._drafting.discard(request.id)
                queue.changed.notify_all()

    def _check_parties(self, request: RunRequest, analyst: str) -> None:
        roster = self._queue.roster
        if request.analyst != roster.analysts.get(analyst):
            raise VeilfedError(f"The request is not signed by {analyst}, who submits it.")
        if unknown := request.unknown_to(roster):
            raise VeilfedError(f"This federation's roster lacks the keys of {listed(unknown)}.")
        if request.has_lapsed:
            raise VeilfedError("The request is over 30 days old, or a clock is wrong.")

    def _result(self, question: _Question) -> Packet:
        run, bundle = self._find(question), io.BytesIO()
        if run.view.is_open or not run.out.summary.exists():
            raise VeilfedError(
                f"Run {run.view.id} has no result: {run.view.state}. {run.view.reason}"
            )

        def sizes() -> dict[str, int]:
            names = (path.relative_to(run.out.path).as_posix() for path in run.out.path.rglob("*"))
            return {n: (run.out.path / n).stat().st_size for n in names if BUNDLED.fullmatch(n)}

        with self._bundling, zipfile.ZipFile(bundle, "w") as archive:
            for name in (before := sizes()):
                archive.write(run.out.path / name, name)
        # They grow when a site that was away closes its ledger.
        return packet({}, bundle.getvalue()) if sizes() == before else packet({"busy": True})

    def _delivery(self, question: _Question) -> Packet:
        run = self._find(question)
        path = run.folder / f"{question['site']}.sealed"
        return packet(
            {}, path.read_bytes() if question["site"] in run.view.sites and path.exists() else b""
        )

    def _find(self, question: _Question) -> QueuedRun:
        """A party learns nothing of a run that is not its own."""
        prefix, queue = str(question["run"]).replace(" ", "").lower()[:16], self._queue
        names = [prefix]
        if not re.fullmatch(f"[0-9a-f]{{{MIN_RUN_PREFIX},16}}", prefix):
            names = []
        elif len(prefix) < 16:
            names = [path.name for path in queue.out.glob(f"queue/{prefix}*")]
        with queue.changed:
            run = queue.find(names[0]) if len(names) == 1 and queue.has(names[0]) else None
        if run and (
            question.role == "coordinator"
            or (question.role, question.name) == ("analyst", run.view.analyst)
            or (question.role == "site" and question.name in run.view.answers)
        ):
            return run
        raise VeilfedError(f"{prefix!r} names no run of {question.name}. See `veilfed runs`.")


def _order_for(site: str, run: QueuedRun) -> Order:
    view = run.view
    if view.state != "waiting" and site not in view.sites:
        return Order(action="close", reason="it began without this site")
    return Order(action="serve" if run.streams else "wait")
