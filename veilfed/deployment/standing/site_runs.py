"""A standing site's part in one approved run, from its snapshot to its last charge."""

import logging
import math
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self

from protocol.desk import Desk
from protocol.errors import Interrupted, ProtocolError, Unreachable
from veilfed.agreement.decisions import Decisions
from veilfed.agreement.run_folder import open_own_folder
from veilfed.data.records import Records
from veilfed.data.snapshots import load_snapshot
from veilfed.deployment.account import settle
from veilfed.deployment.connection import settings_for
from veilfed.deployment.home import Home, running_in
from veilfed.deployment.site_run import SiteRun, approved_folder
from veilfed.deployment.standing.data_sets import SNAPSHOT, folder_of, pin_snapshot
from veilfed.deployment.standing.delivery import sealed_result
from veilfed.deployment.standing.inbox import FAULTS, SOFTWARE_DECIDED, Incoming, request_folder
from veilfed.deployment.standing.messages import TRANSFER_SECONDS, ask
from veilfed.deployment.standing.run_files import lay_out
from veilfed.deployment.status import Withdrawn
from veilfed.errors import VeilfedError
from veilfed.models.feature_cache import FEATURES_FOLDER
from veilfed.workloads.pacing import Unpaced, loading_allowance
from veilfed.workloads.studies.selection import filtered

# A snapshot is read without the import of any reader.
LOADING_SPARE_SECONDS = 0.1
RETRY_SECONDS, DELIVERY_TRIES = 2.0, 30

log = logging.getLogger(__name__)
# Its lines may speak of records, so they reach the terminal and never the event log.
operator = logging.getLogger("veilfed.data")


class Participation:
    def __init__(
        self, home: Home, decisions: Decisions, run: str, desk: Desk, turn: threading.Lock
    ) -> None:
        self._home, self._decisions, self._run, self._desk, self._turn = (
            home,
            decisions,
            run,
            desk,
            turn,
        )
        self._called_off, self._over = threading.Event(), threading.Event()

    def start(self, on_end: Callable[[], None]) -> Self:
        def work() -> None:
            try:
                self._take_part()
            finally:
                self._over.set()
                on_end()

        threading.Thread(target=work, daemon=True).start()
        return self

    def is_alive(self) -> bool:
        return not self._over.is_set()

    def call_off(self) -> None:
        self._called_off.set()

    def join(self, seconds: float) -> None:
        self._over.wait(seconds)

    def _take_part(self) -> None:
        try:
            self._serve()
        except Withdrawn:
            pass
        except (Interrupted, ProtocolError):
            self._called_off.wait(RETRY_SECONDS)
        except Exception as error:
            if self._called_off.is_set():  # its connection may have been closed under it
                return
            operator.warning("Run %s failed here, and this site leaves it. %s", self._run, error)
            with suppress(*FAULTS, OSError):
                reason = f"It failed at this site, with {type(error).__name__}."
                leave_run(self._home, self._decisions, self._run, reason)
                return
            self._called_off.wait(RETRY_SECONDS)  # the disk is full, perhaps

    def _serve(self) -> None:
        home = self._home
        if (incoming := Incoming.stored(home, self._run)) is None:
            raise VeilfedError(f"Its request is missing from {request_folder(home, self._run)}.")
        agreement, data_set = incoming.agreement, incoming.data_set(self._decisions)
        plan, offer = agreement.plan, data_set.offer

        def load(pacer: Unpaced) -> Records:
            path, part = pin_snapshot(home, data_set, agreement.digest), offer.held_out(plan)
            seconds = loading_allowance(plan.task, offer.rows, LOADING_SPARE_SECONDS)
            with pacer.working(seconds * (1 + bool(plan.filter))):
                return filtered(plan, lambda task: load_snapshot(path, task, plan.folder, part))

        folder, features = (
            approved_folder(home, agreement),
            folder_of(home, data_set) / FEATURES_FOLDER,
        )
        incoming.request.save(folder.path)
        lay_out(incoming.request, home, agreement.folder, self._fetch)
        with running_in(folder):
            with self._turn:
                site = SiteRun(home, agreement, load, turn=self._turn, features=features)
            dialer = replace(self._desk.dialer, settings=settings_for(agreement))
            site.serve(dialer, math.inf, self._called_off.is_set)
        if box := sealed_result(incoming.request, folder):
            self._deliver(box)

    def _fetch(self, name: str) -> bytes:
        return ask(self._desk, "file", seconds=TRANSFER_SECONDS, run=self._run, name=name)[1]

    def _deliver(self, box: bytes) -> None:
        for _ in range(DELIVERY_TRIES):
            with suppress(Unreachable):
                ask(self._desk, "deliver", box, seconds=TRANSFER_SECONDS, run=self._run)
                return
            if self._called_off.wait(RETRY_SECONDS):
                return


def leave_run(home: Home, decisions: Decisions, run: str, reason: str) -> None:
    home.open_account().withdraw(decisions.approvals[run]["nonce"], SOFTWARE_DECIDED, reason)
    log.info("run left", extra={"run": run, "cause": reason})


def close_run(home: Home, decisions: Decisions, run: str, reason: str) -> None:
    """Settle a run that no thread works on, and delete what only it needed."""
    # A person may have approved it since `decisions` were read.
    approval = decisions.approvals.get(run) or Decisions.of(
        home.open_account().balance()
    ).approvals.get(run)
    if approval and run not in decisions.approvals:
        return
    if approval:
        reservation = decisions.balance.runs[approval["nonce"]]
        try:
            if not reservation.settled and (incoming := Incoming.stored(home, run)):
                folder = home.run(reservation.run)
                open_own_folder(folder, incoming.agreement, home.identity)
                incoming.request.save(folder.path)
                settle(home, reservation.run, reason, close_ledger=not reservation.closed)
        except FAULTS as error:
            operator.warning("Run %s stays charged in full. %s", run, error)
        if not home.open_account().balance().runs[approval["nonce"]].closed:
            leave_run(home, decisions, run, "It could not be settled.")
        (home.private_folder(reservation.run) / SNAPSHOT).unlink(missing_ok=True)
    shutil.rmtree(request_folder(home, run), ignore_errors=True)
