"""A standing coordinator: one process that listens, keeps the queue and follows the roster."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dp.ledger import Entry
from protocol.addresses import Address
from protocol.desk import desk_method
from protocol.errors import ProtocolError
from protocol.roster import StandingRoster
from protocol.run_streams import RunStreams
from protocol.server import Listener, check_coordinator
from protocol.settings import Settings
from veilfed import SOFTWARE
from veilfed.agreement.files import write_atomically
from veilfed.agreement.request import FEDERATION_FILE
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.connection import check_seconds
from veilfed.deployment.home import Home, Place, running_in
from veilfed.deployment.logs import EventFile, events_to
from veilfed.deployment.rosters import spoken
from veilfed.deployment.standing.analyst import remember
from veilfed.deployment.standing.conductor import Conductor
from veilfed.deployment.standing.front_desk import FrontDesk
from veilfed.deployment.standing.membership import read_standing
from veilfed.deployment.standing.metrics import Gauge, serving_metrics
from veilfed.deployment.standing.queue import RunQueue
from veilfed.errors import VeilfedError
from veilfed.federation.coordinator.attendance import Patience

LOOK_SECONDS = 0.2
# A site's runs, each with its successor during a reconnect, and its calls at the desk.
CALLS_A_PARTY = 24
_ANY_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}

log = logging.getLogger(__name__)


def serve_federation(
    roster: Place,
    *,
    out: Place,
    listen: str,
    test: Any = None,
    deadline: float = Patience.reply,
    gather: float = Patience.gather,
    wait: float = Patience.quorum,
    metrics: str | None = None,
    home: Place | None = None,
    stop: threading.Event | None = None,
    on_listening: Callable[[Address], None] = lambda address: None,
    on_attempt: Callable[[Entry], None] = lambda entry: None,
) -> None:
    """Keep the federation's queue and runs in the folder `out`, until `stop` is set.

    A later roster in the file `roster` is taken up at once. `gather` is the seconds that a run with
    enough approvals waits for other sites' persons. The rest is as for `run_coordinator`.
    """
    check_seconds(deadline=deadline, gather=gather, wait=wait)
    place, path, address = Home.at(home), Path(roster), Address.parse(listen)
    folder, stop = RunFolder(Path(out)), stop or threading.Event()
    stamp, current = _stamp(path), read_standing(path)
    check_coordinator(place.identity, current)
    if not (served := folder.path / FEDERATION_FILE).exists():
        folder.check_unused()
        folder.path.mkdir(parents=True, exist_ok=True)
        write_atomically(served, current.to_json())
    with running_in(folder), events_to(EventFile(folder)):
        _take_up(current, served)
        queue = RunQueue(folder.path, current)
        patience = Patience(deadline, gather, wait)
        conductor = Conductor(queue, place.identity, patience, test, on_attempt)
        desk = FrontDesk(place, queue, conductor)

        def find_run(digest: str) -> RunStreams | None:
            run = queue.open.get(digest[:16])
            return run.streams if run else None

        def start_listening(at: Address) -> Listener:
            roster = queue.roster
            members = {card.certificate: member for member, card in roster.members.items()}
            listener = Listener(
                place.identity,
                Settings(roster, "", SOFTWARE),
                at,
                find_run,
                analysts=list(roster.analysts.values()),
                desk=desk_method(members, desk.answer),
                calls_a_party=CALLS_A_PARTY,
            )
            at = listener.address
            remember(place, str(Address(_ANY_HOST.get(at.host, at.host), at.port)), roster)
            shown = {"address": str(at), "roster": roster.number, "digest": spoken(roster.digest)}
            log.info("listening", extra=shown)
            return listener

        listener = start_listening(address)
        try:
            with serving_metrics(metrics, lambda: _gauges(queue)):
                on_listening(listener.address)
                while not stop.wait(LOOK_SECONDS):
                    with queue.changed:
                        conductor.look()
                    if stamp != (stamp := _stamp(path)) and (later := _later(path, queue, served)):
                        # A new server has the new pins, and ends the calls of those who have left.
                        listener.stop(0)
                        with queue.changed:
                            queue.roster = later
                            queue.announce()
                        listener = start_listening(listener.address)
        finally:
            conductor.close()
            listener.stop(0)


def _take_up(roster: StandingRoster, served: Path) -> None:
    before = read_standing(served)
    if roster.federation != before.federation:
        raise VeilfedError(f"{served.parent} is another federation's. Choose a new folder.")
    if roster.digest != before.digest and roster.number <= before.number:
        raise VeilfedError(
            f"This is roster {roster.number}, and roster {before.number} has been served. Make a "
            f"later one, with --previous {served}."
        )
    write_atomically(served, roster.to_json())


def _later(path: Path, queue: RunQueue, served: Path) -> StandingRoster | None:
    try:
        roster = read_standing(path)
        if roster.coordinator != queue.roster.coordinator:
            raise VeilfedError("It has new keys for the coordinator. Start the coordinator again.")
        _take_up(roster, served)
    except (VeilfedError, ProtocolError) as error:
        log.warning("the changed roster is not used", extra={"cause": str(error)})
        return None
    return None if roster.digest == queue.roster.digest else roster


def _stamp(path: Path) -> object:
    with suppress(OSError):
        return path.stat().st_mtime_ns, path.stat().st_size
    return None


def _gauges(queue: RunQueue) -> Iterator[Gauge]:
    with queue.changed:
        runs, sites = (
            queue.counts(),
            {site: queue.is_connected(site) for site in queue.roster.sites},
        )
    yield Gauge("runs", "Runs in the queue and ended ones.", runs, "state")
    yield Gauge("site_connected", "Whether the site is connected.", sites, "site")
    yield Gauge("roster", "The number of the roster that is served.", queue.roster.number)
