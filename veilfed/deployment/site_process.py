"""A site as a process: check the approval, dial out, and answer until the run is over."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dp.errors import DpError, RestoredLedgerError
from dp.randomness import Randomness
from protocol.client import Client
from protocol.dialing import Dialer
from protocol.errors import ProtocolError
from protocol.link import Packet
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.entries import FINISHED
from veilfed.agreement.policy import Policy
from veilfed.agreement.run_folder import RunFolder, open_own_folder
from veilfed.data.loading import OnLine, load_records
from veilfed.data.records import Records
from veilfed.deployment.approval import consent_for, is_withdrawn, member_name, reservation_for
from veilfed.deployment.connection import check_seconds, dialer_for
from veilfed.deployment.home import Home, Place, running_in
from veilfed.deployment.logs import EventFile, events_to
from veilfed.deployment.rosters import agree, read_roster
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
from veilfed.plan.loading import PlanSource
from veilfed.workloads.pacing import Pacer, Unpaced, loading_allowance
from veilfed.workloads.registry import terms_of

CHECKED_UNITS = 16
# How far the data's size may be from the declared one, which is a round figure.
DOUBTED_FACTOR, REFUSED_FACTOR, SPARE_UNITS = 1.25, 2, 10
WAIT_SECONDS = 7 * 86_400.0
# With the model in hand, a site stays this long for a coordinator that crashed before it had
# stored the site's last ledger line.
LINGER_SECONDS = 30.0
WITHDRAWN = "This site has withdrawn from the run. To take part again, approve a new roster."
_LOST_LEDGER = (
    "This site has released results in this run, and {} does not show them: it was deleted or "
    "restored from an older copy. Put the newest ledger back, or leave this run."
)

log = logging.getLogger(__name__)


def run_site(
    plan: PlanSource,
    roster: Place,
    *,
    data: Any,
    connect: str,
    proxy: str | None = None,
    wait: float = WAIT_SECONDS,
    model: Any = None,
    loss: Any = None,
    home: Place | None = None,
) -> Status:
    """Take part in an approved run, and return its status. Called again, it resumes.

    `data` is a file, a DataFrame, a `Dataset` or an (x, y) pair. `model` is an `nn.Module` in
    place of the plan's. The site gives up after `wait` seconds without a coordinator.
    """
    check_seconds(wait=wait)
    place = Home.at(home)
    agreement = agree(plan, roster, place.begun_run(read_roster(roster)))
    dialer = dialer_for(place.identity, agreement, connect, proxy)
    try:
        folder = _approved_folder(place, agreement)
        with running_in(folder), events_to(EventFile(folder)):
            return _SiteProcess(place, agreement, data, model, loss).serve(dialer, wait)
    except Withdrawn:
        try:
            dialer.withdraw()
        except ProtocolError as error:
            raise Withdrawn(
                f"{WITHDRAWN} The coordinator could not be told, so run this again later. {error}"
            ) from None
        raise Withdrawn(f"{WITHDRAWN} The coordinator has been told.") from None


def check_site(
    plan: PlanSource,
    roster: Place,
    *,
    data: Any,
    connect: str,
    proxy: str | None = None,
    model: Any = None,
    loss: Any = None,
    home: Place | None = None,
    on_pass: Callable[[str], None] = lambda line: None,
    on_column: Callable[[str], None] = lambda line: None,
) -> None:
    """Try all that `run_site` needs, in turn, and raise at the first fault. Spends nothing.

    `on_column` is told how each column of a table was read, which is for this site's eyes only.
    """
    place = Home.at(home)
    agreement = agree(plan, roster, place.begun_run(read_roster(roster)))
    dialer = dialer_for(place.identity, agreement, connect, proxy)
    name = member_name(place, agreement)
    on_pass(f"Keys: the roster holds the card of {name}, and the certificates are in date.")
    if agreement.plan.own_code:
        _approved_folder(place, agreement)  # before any of that code runs
    pacer = _pacer_for(agreement, partial(place.count_overrun, agreement.digest))
    lines: list[str] = []
    records = _load(data, agreement, name, pacer, lines.append)
    for line in lines:
        on_column(line)
    _check_size(place, agreement, records)
    found, declared = _in_words(agreement, records), agreement.roster.sizes[name]
    on_pass(f"Data: {found} fit the plan. The roster declares {declared:,}.")
    workload, secret = job_for(agreement, model, loss, name).workload, Randomness.system()
    sample = records.select_units(np.arange(min(records.units, CHECKED_UNITS)))
    on_pass(
        f"{workload.at_site(name, sample, secret, secret, Unpaced()).trial()}, and was discarded."
    )
    _approved_folder(place, agreement)
    on_pass("Approval: this run is approved.")
    pacer.wait()
    dialer.check()
    on_pass(f"Connection: the coordinator at {dialer.address} accepts this site.")


def _pacer_for(agreement: Agreement, on_overrun: Callable[[], None]) -> Unpaced:
    return Pacer(on_overrun) if agreement.plan.privacy.enabled else Unpaced()


def _load(
    data: Any, agreement: Agreement, site: str, pacer: Unpaced, on_line: OnLine | None = None
) -> Records:
    plan = agreement.plan
    rows = agreement.roster.sizes[site] * (plan.most_rows or 1)
    with pacer.working(loading_allowance(plan.task, rows) * (2 if on_line else 1)):
        return load_records(data, plan.task, plan.folder, on_line)


def _in_words(agreement: Agreement, records: Records) -> str:
    return f"{records.units:,} {'people' if agreement.plan.task.id else 'records'}"


def _check_size(home: Home, agreement: Agreement, records: Records) -> None:
    """The weight, the sampling rate and the time of an answer all follow the declared size."""
    declared = agreement.roster.sizes[home.identity.name]
    low, high = sorted((declared, records.units))
    mismatch = (
        f"The data holds {_in_words(agreement, records)}, but the roster declares {declared:,}. "
        "This site's weight and batches follow the declared size."
    )
    reservation = home.checked_balance().runs.get(agreement.roster.nonce)
    # A run that has released something can only go on with the data that it began with.
    if high > REFUSED_FACTOR * low + SPARE_UNITS and not (reservation and reservation.released):
        raise VeilfedError(
            f"{mismatch} Check the file, or withdraw, which costs nothing yet, and ask the "
            "organiser for a roster with the right size."
        )
    if high > DOUBTED_FACTOR * low + SPARE_UNITS:
        logging.getLogger("veilfed.data").warning("%s", mismatch)  # kept out of the event log


def _approved_folder(home: Home, agreement: Agreement) -> RunFolder:
    name, balance = member_name(home, agreement), home.checked_balance()
    reservation, folder = reservation_for(balance, agreement), home.run(agreement.digest)
    if is_withdrawn(balance, agreement):
        raise Withdrawn(WITHDRAWN)
    if not reservation.closed:
        Policy.from_fields(balance.policy).check(terms_of(agreement))
    if reservation.released and not folder.ledger(name).exists():
        raise RestoredLedgerError(_LOST_LEDGER.format(folder.ledger(name)))
    open_own_folder(folder, agreement, home.identity)
    return folder


class _SiteProcess:
    """Stands between the network and the site, and holds it to the lifetime account."""

    def __init__(self, home: Home, agreement: Agreement, data: Any, model: Any, loss: Any) -> None:
        self._home, self._agreement = home, agreement
        self._folder = folder = home.run(agreement.digest)
        self._last_spend = home.last_spend_file(agreement.digest)
        self._last_spend.parent.mkdir(exist_ok=True)
        pacer = _pacer_for(agreement, partial(home.count_overrun, agreement.digest))
        records = _load(data, agreement, home.identity.name, pacer)
        _check_size(home, agreement, records)
        self._job = job_for(agreement, model, loss, home.identity.name)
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
        if self._last_spend.exists():
            site.ledger.check_shown(self._last_spend.read_bytes())
        self._charged = reservation_for(balance, agreement).released
        if self._charged and not site.gate.releases:
            raise RestoredLedgerError(_LOST_LEDGER.format(site.ledger.path))
        # After a crash the last spend may not be noted yet. It is no new release, though.
        self._noted_releases, self._releases_at_start = -1, site.gate.releases
        self._account_size = 0
        self._notices = CutNotices()

    def serve(self, dialer: Dialer, wait: float) -> Status:
        settings = replace(dialer.settings, payload_limit=protection_for(self._job).payload_limit())
        gate = self._site.gate
        linger = 0.0 if gate.closed else min(wait, LINGER_SECONDS)
        client = Client(replace(dialer, settings=settings), lambda: linger if gate.closed else wait)

        def look() -> Status:
            with suppress(OSError, DpError):  # the next request meets the same fault, and stops
                if self._site.misfit or self._withdrawn():
                    client.stop()
            hub = [self._agreement.roster.coordinator.name]
            connected, missing = (hub, []) if client.connected else ([], hub)
            return self._status() | {"connected": connected, "waiting_for": missing}

        started = {"run": self._agreement.digest, "releases": gate.releases}
        log.info("started", extra=started | {"engine": self._site.parts.work.engine})
        with reporting(self._folder, look):
            try:
                goodbye = client.serve(self._handle)
            except ProtocolError:
                if not gate.closed:
                    raise
            if not gate.closed:
                self._stop_if_withdrawn()
                raise VeilfedError(
                    self._site.misfit
                    or f"The run ended ({goodbye!r}) before this site had the final model. Ask "
                    "the organiser to start the coordinator once more, then run this again."
                )
            status = self._status()
            self._home.open_account().close(self._agreement.roster.nonce, status["state"])
            log.info(status["state"], extra={"rounds": status["round"], "epsilon": gate.epsilon})
        private = RunFolder(self._home.private_folder(self._agreement.digest))
        if (personal := private.personal_model(private=False)).exists():
            status["unshareable_model"] = str(personal)
        overruns = self._home.overruns(self._agreement.digest)
        return status | {"folder": str(self._folder.path), "overruns": overruns}

    def _handle(self, request: Packet) -> Packet:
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
            log.info("released", extra={key: spend[key] for key in ("round", "attempt", "epsilon")})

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
