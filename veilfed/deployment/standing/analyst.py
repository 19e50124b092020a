"""An analyst's end of a standing federation. The organiser looks at the queue through it too."""

import io
import json
import math
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from protocol.addresses import Address, Proxy
from protocol.desk import MAX_PAYLOAD_BYTES, Desk
from protocol.dialing import Dialer
from protocol.errors import Unreachable
from protocol.roster import StandingRoster
from protocol.settings import Settings
from veilfed import SOFTWARE
from veilfed.agreement.files import read_json, write_atomically, write_json
from veilfed.agreement.offer import Offer
from veilfed.agreement.request import RunRequest, request_of
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.home import Home, Place
from veilfed.deployment.standing.delivery import open_delivery
from veilfed.deployment.standing.membership import read_standing
from veilfed.deployment.standing.messages import (
    BUNDLED,
    TRANSFER_SECONDS,
    Overview,
    RunList,
    RunView,
    SiteView,
    ask,
    ask_for,
)
from veilfed.deployment.standing.run_files import for_sending, sent_files
from veilfed.errors import VeilfedError
from veilfed.plan.loading import load_plan
from veilfed.plan.plan import Plan
from veilfed.text import listed
from veilfed.workloads.registry import terms_of

CONNECTION_FILE = "connection.json"
# How long to go on trying: at first, and for a run that is in the queue already.
FIRST_SECONDS, RESTART_SECONDS = 5.0, 600.0
DELIVERY_SECONDS = 60.0
PAUSE_SECONDS = 0.25
ROWS_ABOVE_MEAN = 1.5

Answer = TypeVar("Answer")


def remember(home: Home, address: str, roster: StandingRoster) -> None:
    """So that later commands need neither."""
    fields = {"version": 1, "address": address, "roster": json.loads(roster.to_json())}
    path = home.path / CONNECTION_FILE
    if not path.exists() or read_json(path) != fields:
        write_json(path, fields)


class Analyst:
    """Without `address` and `roster`, it uses those that this home was last given."""

    def __init__(
        self,
        address: str | None = None,
        roster: Place | None = None,
        proxy: str | None = None,
        home: Place | None = None,
    ) -> None:
        self._home = Home.at(home)
        self.identity, path = self._home.identity, self._home.path / CONNECTION_FILE
        if (address is None or roster is None) and not path.exists():
            raise VeilfedError("Give --connect HOST:PORT and --roster FILE. They are remembered.")
        known = read_json(path) if address is None or roster is None else {}
        self.address = Address.parse(address or known["address"])
        self.roster = (
            StandingRoster.from_json(json.dumps(known["roster"]))
            if roster is None
            else read_standing(roster)
        )
        through = Proxy.parse(proxy) if proxy else None
        self._desk = Desk(
            Dialer(self.identity, Settings(self.roster, "", SOFTWARE), self.address, through)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._desk.close()

    def sites(self, patience: float = FIRST_SECONDS) -> dict[str, SiteView]:
        """Also takes up the coordinator's roster. It is the sites that must check it."""
        overview = _trying(lambda: ask_for(Overview, self._desk, "sites"), patience)
        if overview.roster != self.roster.digest:
            answer, _ = _trying(lambda: ask(self._desk, "roster"), patience)
            self.roster = StandingRoster.from_json(str(answer.get("roster")))
        remember(self._home, str(self.address), self.roster)
        return {site: view for site, view in overview.sites.items() if site in self.roster.sites}

    def runs(self) -> list[RunView]:
        """The newest first."""
        return _trying(lambda: ask_for(RunList, self._desk, "runs"), FIRST_SECONDS).runs

    def run(self, run: str) -> RunView:
        return _trying(lambda: ask_for(RunView, self._desk, "run", run=run), FIRST_SECONDS)

    def cancel(self, run: str) -> RunView:
        return _trying(lambda: ask_for(RunView, self._desk, "cancel", run=run), FIRST_SECONDS)

    def offers(self, data: str, sites: Sequence[str] = ()) -> dict[str, SiteView]:
        """The sites that offer the data set: all of them, or these."""
        everyone = self.sites(RESTART_SECONDS / 10)
        offering = {site: view for site, view in everyone.items() if data in view.offers}
        if not offering:
            known = sorted({name for view in everyone.values() for name in view.offers})
            raise VeilfedError(f"No site offers {data!r:.80}. What is on offer: {listed(known)}.")
        if lacking := [site for site in sites if site not in offering]:
            raise VeilfedError(
                f"{listed(lacking)} is not among {listed(offering)}, which offer {data}."
            )
        return {site: view for site, view in offering.items() if not sites or site in sites}

    def request(
        self, plan: Plan, data: str, sites: Sequence[str] = (), **fields: Any
    ) -> tuple[RunRequest, dict[str, Path]]:
        """A signed run, and the files to send. `fields` are `purpose`, `ask` and `gather`."""
        offering = self.offers(data, sites)
        offers = {site: view.offers[data] for site, view in offering.items()}
        plan, digests, sent = for_sending(fitted(plan, offers))

        def signed(plan: Plan) -> RunRequest:
            return RunRequest.create(
                self.identity, self.roster, plan, digests, offers, data=data, **fields
            )

        holder = terms_of((request := signed(plan)).agreement).key_holder
        there = [site for site, view in offering.items() if view.connected]
        if holder and there and holder not in there and not plan.aggregation.key_holder:
            request = signed(plan.with_values("aggregation", key_holder=there[0]))
        return request, sent

    def submit(self, request: RunRequest, sent: dict[str, Path]) -> RunView:
        files = [sent[name].read_bytes() for name in sent_files(request)]
        fields = {"request": request.to_json(), "sizes": [len(file) for file in files]}
        tries = 0

        def send() -> RunView:
            nonlocal tries
            tries += 1
            try:
                payload = b"".join(files)
                return ask_for(
                    RunView,
                    self._desk,
                    "submit",
                    payload=payload,
                    seconds=TRANSFER_SECONDS,
                    **fields,
                )
            except VeilfedError as refusal:
                if tries == 1 or "submitted before" not in str(refusal):
                    raise
                return self.run(request.id)  # only the answer was lost

        return _trying(send, RESTART_SECONDS / 10)

    def wait(self, view: RunView, show: Callable[[RunView], None] = lambda view: None) -> RunView:
        """Until the run has ended."""

        def news() -> RunView:
            return ask_for(RunView, self._desk, "run", run=view.id, seen=view.changes)

        while view.is_open:
            show(view)
            view = _trying(news, RESTART_SECONDS)
        return view

    def fetch(self, view: RunView, folder: RunFolder) -> None:
        """Copy an ended run's folder, which `audit` reads, to a new place."""
        folder.check_unused()
        answer: dict[str, Any] = {"busy": True}
        while answer.get("busy"):
            answer, bundle = self._transfer("result", run=view.id)
            time.sleep(PAUSE_SECONDS * bool(answer.get("busy")))
        folder.ledgers.mkdir(parents=True, exist_ok=True)
        try:
            with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
                members = [each for each in archive.infolist() if BUNDLED.fullmatch(each.filename)]
                if sum(member.file_size for member in members) > MAX_PAYLOAD_BYTES:
                    raise zipfile.BadZipFile
                for member in members:
                    write_atomically(folder.path / member.filename, archive.read(member))
        except zipfile.BadZipFile:
            raise VeilfedError("The coordinator's copy of the run is damaged.") from None
        if (request := request_of(folder)) is None or request.id != view.id:
            raise VeilfedError(f"The coordinator sent another run than {view.id}.")
        is_own = request.analyst == self.identity.card
        if is_own and view.round and not terms_of(request.agreement).coordinator_sees_sums:
            self._take_delivery(request, view, folder)

    def _take_delivery(self, request: RunRequest, view: RunView, folder: RunFolder) -> None:
        deadline = time.monotonic() + DELIVERY_SECONDS
        while time.monotonic() < deadline:
            for site in (site for site in view.sites if site not in view.owed):
                _, box = self._transfer("delivery", run=view.id, site=site)
                if box and open_delivery(self.identity, request, site, box, folder):
                    return
            time.sleep(PAUSE_SECONDS)
        raise VeilfedError(
            f"Run {view.id} was encrypted, and no site has sent its result. Fetch it again later, "
            "or ask a site for its copy."
        )

    def _transfer(self, call: str, **fields: Any) -> tuple[dict[str, Any], bytes]:
        return _trying(
            lambda: ask(self._desk, call, seconds=TRANSFER_SECONDS, **fields), RESTART_SECONDS
        )


def fitted(plan: Plan, offers: dict[str, Offer]) -> Plan:
    """With the unit of privacy and the shape that the sites have fixed, if the plan names none."""
    changes: dict[str, Any] = {}
    for key, what in (("id", "id column"), ("shape", "shape")):
        found = {site: getattr(offer, key) for site, offer in offers.items()}
        if len(set(found.values())) > 1:
            each = listed(f"{site} {value or 'none'}" for site, value in found.items())
            raise VeilfedError(
                f"The sites differ in this data set's {what}: {each}. Choose sites that agree."
            )
        if getattr(plan.task, key) is None and (value := next(iter(found.values()))):
            changes[f"task.{key}"] = value
    # A site waits as if each person had all the rows that the plan would read.
    rows = math.ceil(ROWS_ABOVE_MEAN * max(offer.rows / offer.size for offer in offers.values()))
    has_ids = any(offer.id for offer in offers.values())
    if has_ids and "max_rows" not in plan.privacy.model_fields_set and rows < plan.privacy.max_rows:
        changes["privacy.max_rows"] = rows
    return load_plan(plan, changes)


def _trying(call: Callable[[], Answer], seconds: float) -> Answer:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except Unreachable:
            if time.monotonic() > deadline:
                raise
        time.sleep(PAUSE_SECONDS)
