"""A standing site: one process and one connection, for as many runs as it approves."""

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime

from dp.errors import AccountError
from dp.ledger import Entry
from protocol.addresses import Address, Proxy
from protocol.desk import Desk
from protocol.dialing import Dialer
from protocol.errors import ProtocolError, Refused, Unreachable
from protocol.keys import IDENTITY_FILE
from protocol.roster import StandingRoster
from protocol.settings import Settings, withdrawal_statement
from veilfed import SOFTWARE
from veilfed.agreement.request import LIFETIME, RunRequest
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.approval import member_name
from veilfed.deployment.connection import check_seconds
from veilfed.deployment.home import Home, Place, running_in
from veilfed.deployment.identity import NEW_KEYS
from veilfed.deployment.logs import EventFile, events_to
from veilfed.deployment.standing.inbox import (
    FAULTS,
    Incoming,
    NotYet,
    Stranger,
    stored_requests,
)
from veilfed.deployment.standing.membership import joined_roster, keep_offered, read_standing
from veilfed.deployment.standing.messages import (
    MAX_OPEN_RUNS,
    WATCH_SECONDS,
    BudgetLeft,
    Order,
    Orders,
    SiteAnswer,
    SiteFacts,
    SiteReport,
    ask,
    ask_for,
)
from veilfed.deployment.standing.metrics import Gauge, serving_metrics
from veilfed.deployment.standing.refresher import Refresher
from veilfed.deployment.standing.site_runs import Participation, close_run, leave_run
from veilfed.errors import VeilfedError
from veilfed.text import listed

# How soon a decision that another process has recorded is seen.
LOOK_SECONDS = 0.2
RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 5.0
MOST_AT_ONCE = 8
REFUSALS_RECORDED_A_DAY = 100

log = logging.getLogger(__name__)


def serve_site(
    roster: Place,
    *,
    connect: str,
    proxy: str | None = None,
    wait: float | None = None,
    metrics: str | None = None,
    home: Place | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Serve the federation until `stop` is set. Any roster of it will do: the site uses the
    latest that it has accepted. With `wait`, it gives up after so many seconds without a
    coordinator. `metrics` is where to serve figures for Prometheus."""
    check_seconds(**{} if wait is None else {"wait": wait})
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as for any deployed run
    place, stop = Home.at(home), stop or threading.Event()
    address, through = Address.parse(connect), Proxy.parse(proxy) if proxy else None
    _check_joined(roster, joined_roster(place, place.decisions()))
    folder, refresher = RunFolder(place.path), Refresher(place.path)
    service = _SiteService(place, address, through, refresher)
    with (
        running_in(folder),
        events_to(EventFile(folder)),
        serving_metrics(metrics, lambda: service.gauges()),
    ):
        try:
            while not stop.is_set():
                service.serve(stop, wait or math.inf)
                service = _SiteService(Home(place.path), address, through, refresher)
        finally:
            service.close()
            refresher.close()


def check_standing_site(
    roster: Place, connect: str, proxy: str | None, home: Place | None
) -> Iterator[str]:
    """Each line is something that `serve_site` needs and has. Raises at the first that it lacks."""
    place = Home.at(home)
    decisions = place.decisions()
    accepted = joined_roster(place, decisions)
    _check_joined(roster, accepted)
    yield f"Keys: roster {accepted.number} holds the card of {member_name(place, accepted)}."
    yield f"Data sets: {listed(decisions.data_sets)}. Standing rules: {len(decisions.rules)}."
    with _desk_for(
        place, accepted, Address.parse(connect), Proxy.parse(proxy) if proxy else None
    ) as desk:
        ask(desk, "roster")
    yield f"Connection: the coordinator at {connect} accepts this site."


def _check_joined(given: Place, accepted: StandingRoster) -> None:
    if read_standing(given).federation != accepted.federation:
        raise VeilfedError(
            f"This site has not joined the federation of {given}. Run `veilfed join`."
        )


def _desk_for(home: Home, roster: StandingRoster, address: Address, proxy: Proxy | None) -> Desk:
    return Desk(Dialer(home.identity, Settings(roster, "", SOFTWARE), address, proxy))


class _SiteService:
    """It lasts as long as the site's keys and the coordinator's do."""

    def __init__(
        self, home: Home, address: Address, proxy: Proxy | None, refresher: Refresher
    ) -> None:
        self._home, self._refresher = home, refresher
        self._keys, self._decisions = self._keys_stamp(), home.decisions()
        self._roster = joined_roster(home, self._decisions)
        self._desk = _desk_for(home, self._roster, address, proxy)
        # One thing at a time, or one run could time another's work on the records by its own.
        self._turn = threading.Lock()
        self._news, self._closed = threading.Event(), threading.Event()
        self._connected = self._has_orders = False
        self._trouble = ""
        self._stamp: object = None
        self._reported: SiteReport | None = None
        self._known_roster = self._roster.digest
        self._orders: dict[str, Order] = {}
        self._incoming: dict[str, Incoming] = {}
        self._unrecorded: dict[str, SiteAnswer] = {}  # what the account does not show
        self._working: dict[str, Participation] = {}

    def serve(self, stop: threading.Event, wait: float) -> None:
        """Returns when it is stopped, or when keys have changed."""
        for calling in (self._watch, self._stay_present):
            threading.Thread(target=calling, daemon=True).start()
        log.info("started", extra={"site": self._home.identity.name, "roster": self._roster.number})
        owed, heard = True, time.monotonic()
        while not stop.is_set() and self._has_same_keys():
            # News can come just after a wait has timed out, and must then stay for the next.
            if told := self._news.wait(LOOK_SECONDS):
                self._news.clear()
            heard = time.monotonic() if self._connected else heard
            if time.monotonic() - heard > wait:
                raise Unreachable(f"No connection for {wait:g} seconds. {self._trouble}")
            self._refresher.look(self._decisions)
            if told or owed or self._home.open_account().stamp != self._stamp:
                owed = True
                try:
                    with self._turn:
                        self._catch_up(told)
                    owed = False
                except (Unreachable, Refused):
                    self._reported, owed = None, self._connected  # a new connection is news
                except AccountError:
                    # A renewal hands the account over before it replaces the keys.
                    if self._has_same_keys() and not (self._home.path / NEW_KEYS).exists():
                        raise
        self.close()

    def close(self) -> None:
        self._closed.set()
        for each in self._working.values():
            each.call_off()
        self._desk.close()
        for each in self._working.values():
            each.join(LONGEST_RETRY_SECONDS)

    def gauges(self) -> Iterator[Gauge]:
        decisions, balance = self._decisions, self._decisions.balance
        held, answers = decisions.open_requests(), list(self._unrecorded.values())
        runs = {
            "pending": Counter(answer.state for answer in answers)["pending"],
            "open": len(held),
            "closed": len(decisions.approvals) - len(held),
            "refused": len(decisions.refusals),
        }
        yield Gauge("connected", "Whether the coordinator answers.", self._connected)
        yield Gauge("runs", "Runs at this site.", runs, "state")
        yield Gauge("budget_epsilon", "The lifetime budget.", balance.budget.epsilon)
        yield Gauge("spent_epsilon", "Spent or reserved.", balance.spent().epsilon)
        yield Gauge("runs_left", "Further runs at epsilon 1 that fit.", balance.room(1))

    def _has_same_keys(self) -> bool:
        coordinator = self._desk.dialer.settings.roster.coordinator
        return (self._keys, coordinator) == (self._keys_stamp(), self._roster.coordinator)

    def _keys_stamp(self) -> int:
        return (self._home.path / IDENTITY_FILE).stat().st_mtime_ns

    def _watch(self) -> None:
        """The call ends when the queue has changed."""
        seen, pause = "", RETRY_SECONDS
        while self._may_call():
            try:
                answer, _ = ask(self._desk, "watch", seconds=3 * WATCH_SECONDS, seen=seen)
            except FAULTS as error:
                self._connected, seen = False, ""
                if str(error) != self._trouble and not self._closed.is_set():
                    self._trouble = str(error)
                    log.warning("cannot connect yet", extra={"cause": self._trouble})
                self._closed.wait(pause)
                pause = min(1.5 * pause, LONGEST_RETRY_SECONDS)
                continue
            if not self._connected:
                log.info("connected", extra={"coordinator": str(self._desk.dialer.address)})
            self._connected, pause, self._trouble = True, RETRY_SECONDS, ""
            if seen != (seen := str(answer.get("seen"))):
                self._news.set()

    def _stay_present(self) -> None:
        """This call stays open, and shows that the site is there also while it works."""
        while not self._closed.wait(LOOK_SECONDS) and self._may_call():
            with suppress(*FAULTS):
                if self._connected:
                    ask(self._desk, "present", seconds=None)

    def _may_call(self) -> bool:
        """Never amid work on records: the call's delay would tell computing from waiting."""
        with self._turn:
            return not self._closed.is_set()

    def _catch_up(self, must_ask: bool) -> None:
        """Tell the coordinator what has changed here, and act on what it says, until both rest."""
        while True:
            self._read_account()
            self._follow_orders()
            self._read_account()
            if (report := self._report()) == self._reported and not must_ask:
                return
            try:
                orders = ask_for(
                    Orders, self._desk, "report", report=report.model_dump(mode="json")
                )
                if orders.roster not in (self._known_roster, self._roster.digest):
                    self._fetch_roster()
                    self._known_roster = orders.roster
            except VeilfedError as error:
                log.warning("the coordinator refuses", extra={"cause": str(error)})
                return
            self._orders, self._reported, must_ask = orders.runs, report, False
            self._has_orders = True

    def _read_account(self) -> None:
        if (stamp := self._home.open_account().stamp) != self._stamp:
            self._decisions, self._stamp = self._home.decisions(), stamp
            if self._decisions.roster != self._roster.digest:
                self._roster = joined_roster(self._home, self._decisions)

    def _fetch_roster(self) -> None:
        with suppress(ProtocolError):
            later = StandingRoster.from_json(str(ask(self._desk, "roster")[0].get("roster")))
            if later.federation == self._roster.federation and later.number > self._roster.number:
                keep_offered(self._home, later)
                log.warning(
                    "a later roster waits for `veilfed join`", extra={"roster": later.number}
                )

    def _follow_orders(self) -> None:
        self._working = {run: each for run, each in self._working.items() if each.is_alive()}
        decisions, asked = self._decisions, self._has_orders
        held = decisions.open_requests()
        for run, approval in held.items():
            self._look_after(run, approval, self._orders.get(run))
        decided = decisions.approvals.keys() | decisions.refusals.keys()
        undecided = [r for r, o in self._orders.items() if r not in decided and o.action != "close"]
        kept = {*undecided[:MAX_OPEN_RUNS], *held, *self._working}
        self._incoming = {run: each for run, each in self._incoming.items() if run in kept}
        self._unrecorded = {run: each for run, each in self._unrecorded.items() if run in undecided}
        for run in (run for run in stored_requests(self._home) if asked and run not in kept):
            close_run(self._home, self._decisions, run, "withdrawn")
        for run in undecided[:MAX_OPEN_RUNS]:
            if self._unrecorded.get(run, _PENDING).state == "pending":
                self._decide(run)
                self._read_account()

    def _look_after(self, run: str, approval: Entry, order: Order | None) -> None:
        analyst, age = (
            approval["analyst"],
            datetime.now(UTC) - datetime.fromisoformat(approval["time"]),
        )
        may_start = run not in self._working and len(self._working) < MOST_AT_ONCE
        if analyst not in self._roster.analysts:
            leave_run(self._home, self._decisions, run, f"{analyst} is no longer on the roster.")
        elif age > LIFETIME and not self._decisions.balance.runs[approval["nonce"]].released:
            leave_run(self._home, self._decisions, run, "It did not begin within 30 days.")
        elif order and order.action == "close" and run in self._working:
            self._working[run].call_off()
        elif order and order.action == "close":
            close_run(self._home, self._decisions, run, order.reason or "the coordinator ended it")
        elif order and order.action == "serve" and may_start:
            work = Participation(self._home, self._decisions, run, self._desk, self._turn)
            self._working[run] = work.start(self._news.set)

    def _decide(self, run: str) -> None:
        incoming, before = None, self._unrecorded.pop(run, None)
        try:
            incoming = self._incoming[run] = self._incoming.get(run) or self._fetch_request(run)
            try:
                incoming.approve_by_rule(self._decisions)
                log.info(
                    "run approved", extra={"run": run, "analyst": incoming.request.analyst.name}
                )
            except NotYet as why:
                incoming.keep()
                self._unrecorded[run] = answer = SiteAnswer(state="pending", reason=str(why))
                if answer != before:
                    log.warning(
                        "a run waits for a person", extra={"run": run, "cause": answer.reason}
                    )
        except (Unreachable, Refused):
            raise
        except Exception as error:  # no request may stop the site, whatever its plan holds
            reason = (
                str(error)
                if isinstance(error, FAULTS)
                else f"It fails with {type(error).__name__}."
            )
            self._refuse(run, None if isinstance(error, Stranger) else incoming, reason)

    def _refuse(self, run: str, incoming: Incoming | None, reason: str) -> None:
        answer = SiteAnswer(state="refused", reason=reason)  # which cuts a long reason
        log.info("run refused", extra={"run": run, "cause": answer.reason})
        self._unrecorded[run] = answer
        if incoming and not self._has_refused_plenty():
            with suppress(*FAULTS):  # a person has decided meanwhile, or the disk is full
                incoming.refuse(answer.reason)
        close_run(self._home, self._decisions, run, answer.reason)

    def _has_refused_plenty(self) -> bool:
        """A flood must not fill the account."""
        today = f"{datetime.now(UTC):%Y-%m-%d}"
        refusals = self._decisions.refusals.values()
        return sum(entry["time"].startswith(today) for entry in refusals) >= REFUSALS_RECORDED_A_DAY

    def _fetch_request(self, run: str) -> Incoming:
        request = RunRequest.from_json(str(ask(self._desk, "request", run=run)[0].get("request")))
        if request.id != run:
            raise VeilfedError("The coordinator gave this site the request of another run.")
        return Incoming(self._home, request)

    def _report(self) -> SiteReport:
        decisions, balance = self._decisions, self._decisions.balance
        offered, left = decisions.data_sets, {}
        for name, data_set in offered.items():
            room = balance.room(1, data_set.group)
            left[name] = BudgetLeft(**asdict(balance.left(data_set.group)), runs_at_epsilon_1=room)
        offers = {name: data_set.offer for name, data_set in offered.items()}
        answers = {run: self._answer(run) for run in list(self._orders)[:MAX_OPEN_RUNS]}
        return SiteReport(
            facts=SiteFacts(roster=self._roster.digest, offers=offers, left=left),
            answers={run: answer for run, answer in answers.items() if answer},
            held=list(decisions.open_requests())[:MAX_OPEN_RUNS],
        )

    def _answer(self, run: str) -> SiteAnswer | None:
        decisions = self._decisions
        if approval := decisions.approvals.get(run):
            if run in decisions.withdrawals:
                notice = self._home.identity.sign(withdrawal_statement(approval["run"]))
                return SiteAnswer(state="withdrawn", notice=notice.hex())
            closed = decisions.balance.runs[approval["nonce"]].closed
            return SiteAnswer(state="done" if closed else "approved")
        if refusal := decisions.refusals.get(run):
            return SiteAnswer(state="refused", reason=refusal["reason"])
        return self._unrecorded.get(run)


_PENDING = SiteAnswer(state="pending")
