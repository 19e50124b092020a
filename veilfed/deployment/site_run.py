"""One approved run at a site: answer its requests, and keep the account in step."""

import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dp.errors import DpError, RestoredLedgerError
from dp.randomness import Randomness
from protocol.client import Client
from protocol.dialing import Dialer
from protocol.errors import Interrupted, ProtocolError
from protocol.link import Packet
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.entries import FINISHED
from veilfed.agreement.policy import Policy
from veilfed.agreement.run_folder import RunFolder, open_own_folder
from veilfed.data.records import Records
from veilfed.deployment.account import LOST_LEDGER, check_not_restored
from veilfed.deployment.approval import consent_for, is_withdrawn, member_name, reservation_for
from veilfed.deployment.home import Home
from veilfed.deployment.status import (
    ENDED_EARLY,
    CutNotices,
    Status,
    Withdrawn,
    reporting,
    spending,
    weighing,
)
from veilfed.errors import VeilfedError
from veilfed.federation.job import job_for
from veilfed.federation.protection import protection_for
from veilfed.federation.site.site import Site
from veilfed.federation.steps import answer_both
from veilfed.models.feature_cache import FEATURES_FOLDER
from veilfed.workloads.pacing import Pacer, Unpaced
from veilfed.workloads.registry import terms_of

# With the model in hand, a site stays this long for a coordinator that crashed before it had
# stored the site's last ledger line.
LINGER_SECONDS = 30.0
WITHDRAWN = "This site has withdrawn from the run. To take part again, approve a new roster."

log = logging.getLogger(__name__)


def pacer_for(
    agreement: Agreement, on_overrun: Callable[[], None], check: Callable[[], None] = lambda: None
) -> Unpaced:
    return Pacer(on_overrun, check) if agreement.plan.privacy.enabled else Unpaced()


def approved_folder(home: Home, agreement: Agreement) -> RunFolder:
    name, balance = member_name(home, agreement.roster), home.checked_balance()
    reservation, folder = reservation_for(balance, agreement), home.run(agreement.digest)
    if is_withdrawn(balance, agreement):
        raise Withdrawn(WITHDRAWN)
    if not reservation.closed:
        Policy.from_fields(balance.policy).check(terms_of(agreement))
    if reservation.released and not folder.ledger(name).exists():
        raise RestoredLedgerError(LOST_LEDGER.format(folder.ledger(name)))
    open_own_folder(folder, agreement, home.identity)
    return folder


class SiteRun:
    """Stands between the network and the site, and holds it to the lifetime account.

    A site with several runs gives them one `turn`, which each holds while it answers.
    """

    def __init__(
        self,
        home: Home,
        agreement: Agreement,
        load: Callable[[Unpaced], Records],
        model: Any = None,
        loss: Any = None,
        turn: AbstractContextManager[Any] | None = None,
        features: Path | None = None,
    ) -> None:
        self._home, self._agreement, self._turn = home, agreement, turn or nullcontext()
        self._folder = folder = home.run(agreement.digest)
        self._last_spend = home.last_spend_file(agreement.digest)
        self._last_spend.parent.mkdir(exist_ok=True)
        self._account_size = 0
        pacer = pacer_for(
            agreement, partial(home.count_overrun, agreement.digest), self._stop_if_withdrawn
        )
        records = load(pacer)
        self._job = job_for(agreement, model, loss, home.identity.name)
        self._job.workload.features_folder = features or home.path / FEATURES_FOLDER
        save = self._job.workload.save
        balance, private = home.open_account().balance(), home.private_folder(agreement.digest)
        self._site = site = Site(
            self._job,
            home.identity,
            records,
            folder,
            Randomness.system(),
            consent=consent_for(balance, agreement),
            on_finish=lambda outcome: save(outcome, folder, home.identity.name, private),
            private=private,
            pacer=pacer,
        )
        if not site.can_release:
            logging.getLogger("veilfed.data").warning(
                "The data is not what this run began with, or the release that began it read it "
                "otherwise. This site joins no more rounds, and waits for the result. If too few "
                "sites are left, the organiser can use `coordinator --end-now`."
            )
        self._charged = reservation_for(balance, agreement).released
        check_not_restored(home, agreement, site.ledger, site.gate, self._charged)
        # After a crash the last spend may not be noted yet. It is no new release, though.
        self._noted_releases, self._releases_at_start = -1, site.gate.releases
        self._notices = CutNotices()

    def serve(
        self, dialer: Dialer, wait: float, called_off: Callable[[], bool] = lambda: False
    ) -> Status:
        settings = replace(dialer.settings, payload_limit=protection_for(self._job).payload_limit())
        gate = self._site.gate
        linger = 0.0 if gate.closed else min(wait, LINGER_SECONDS)
        client = Client(replace(dialer, settings=settings), lambda: linger if gate.closed else wait)

        def look() -> Status:
            with suppress(OSError, DpError):  # the next request meets the same fault, and stops
                if self._site.misfit or self._withdrawn() or called_off():
                    client.stop()
            hub = [self._agreement.roster.coordinator.name]
            connected, missing = (hub, []) if client.connected else ([], hub)
            return self._status() | {"connected": connected, "waiting_for": missing}

        started = {"run": self._agreement.digest, "releases": gate.releases}
        log.info("started", extra=started | {"engine": self._site.parts.work.engine})
        with reporting(self._folder, look):
            goodbye = None
            try:
                goodbye = client.serve(self._handle)
            except ProtocolError:
                if not gate.closed:
                    raise
            except ValueError:  # gRPC's answer once a stopping service has closed the connection
                if not called_off():
                    raise
            if not gate.closed:
                self._stop_if_withdrawn()
                if not self._site.misfit and (called_off() or dialer.shared):
                    raise Interrupted
                raise VeilfedError(
                    self._site.misfit
                    or f"The run ended ({goodbye!r}) before this site had the final model. Ask "
                    "the organiser to start the coordinator once more, then run this again."
                )
            if goodbye is None and called_off():  # the coordinator may still lack the last line
                raise Interrupted
            status = self._status()
            self._home.open_account().close(
                self._agreement.roster.nonce, status["state"], gate.made()
            )
            log.info(status["state"], extra={"rounds": status["round"], "epsilon": gate.epsilon})
        private = RunFolder(self._home.private_folder(self._agreement.digest))
        if (personal := private.personal_model(private=False)).exists():
            status["unshareable_model"] = str(personal)
        overruns = self._home.overruns(self._agreement.digest)
        return status | {"folder": str(self._folder.path), "overruns": overruns}

    def _handle(self, request: Packet) -> Packet:
        with self._turn:
            return self._answer(request)

    def _answer(self, request: Packet) -> Packet:
        self._stop_if_withdrawn()
        try:
            reply = answer_both(self._site.handle, request)
        finally:
            # A reply carries every ledger line that the coordinator lacks, also one from before a
            # crash, and others can see that a computation failed. So this follows every request.
            if self._site.gate.releases not in (0, self._noted_releases):
                self._note_release()
        self._notices.follow(self._site.name, self._site.parts.last_weighed)
        self._stop_if_withdrawn()
        assert reply is not None
        return reply

    def _note_release(self) -> None:
        gate = self._site.gate
        if not self._charged:
            self._home.open_account().mark_released(self._agreement.roster.nonce)
            self._charged = True
        # Not synced: it only adds to the check against the coordinator's copy of the ledger.
        draft = self._last_spend.with_suffix(".part")
        draft.write_bytes(self._site.ledger.lines_from(gate.last_spend["index"])[0])
        draft.replace(self._last_spend)
        self._noted_releases, spend = gate.releases, gate.last_spend
        if gate.releases > self._releases_at_start:
            shown = {key: spend[key] for key in ("round", "attempt", "epsilon")}
            log.info("released", extra=shown | {"run": self._agreement.digest[:16]})

    def _stop_if_withdrawn(self) -> None:
        if self._withdrawn():
            raise Withdrawn(WITHDRAWN)

    def _withdrawn(self) -> bool:
        """The account only grows, so it is read again only when its size has changed."""
        size = self._home.account.stat().st_size
        if size != self._account_size:
            if is_withdrawn(self._home.open_account().balance(), self._agreement):
                return True
            self._account_size = size
        return False

    def _status(self) -> Status:
        gate, rounds = self._site.gate, self._agreement.plan.rounds
        status = {
            "role": "site",
            "round": gate.entered[0],
            "rounds": rounds,
            "sites": {
                self._site.name: spending(self._agreement.plan, gate.last_spend, gate.releases)
                | weighing(self._site.parts.last_weighed)
            },
        }
        if gate.closed:
            close = json.loads(self._site.ledger.last_line)
            # Only a study may be done before its last round.
            own_study = self._agreement.plan.study
            done = close["reason"] == FINISHED if own_study else close["rounds"] == rounds
            state = FINISHED if done else ENDED_EARLY
            status |= {"round": close["rounds"], "state": state}
        return status
