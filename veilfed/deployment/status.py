"""What a running party says of itself, and reading that beside the account and the ledgers."""

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dp.account import Reservation
from dp.ledger import Entry, read_lines
from protocol.certificates import expiry
from protocol.errors import Interrupted
from veilfed.agreement.account_coverage import covering_balance, mixed_units
from veilfed.agreement.decisions import Decisions
from veilfed.agreement.entries import FINISHED
from veilfed.agreement.files import read_json, write_json
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.home import Home, Place, is_running
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.reports.contribution import cut_in_words

STATUS_FILE = "status.json"
SECONDS_BETWEEN_WRITES = 0.5
RUNNING, WAITING, ENDED_EARLY = "running", "waiting", "ended early"

Status = dict[str, Any]

log = logging.getLogger(__name__)


class Withdrawn(VeilfedError):
    """The site's own decision, and no failure."""


@contextmanager
def reporting(folder: RunFolder, look: Callable[[], Status]) -> Iterator[None]:
    """Keep the folder's status file fresh from another thread, so that rounds never wait for it.

    `look` gives a `state` only once the run has ended.
    """
    over, written, path = threading.Event(), None, folder.path / STATUS_FILE

    def write(state: str) -> None:
        nonlocal written
        status = {"version": 1, "state": state} | look()
        if status["state"] == RUNNING and status.get("waiting_for"):
            status["state"] = WAITING
        if status != written:
            try:
                write_json(path, status)
            except VeilfedError:  # a full disk is the ledger's to report
                _overwrite(path, status)
            written = status

    def keep_fresh() -> None:
        while not over.wait(SECONDS_BETWEEN_WRITES):
            write(RUNNING)

    write(RUNNING)
    thread = threading.Thread(target=keep_fresh, daemon=True)
    thread.start()
    state = "stopped"
    try:
        yield
    except Withdrawn:
        state = "withdrawn"
        log.info(state)
        raise
    except Interrupted:
        raise
    except Exception as error:
        state = "failed"
        # Only the kind: an error's text may speak of records.
        log.info("failed", extra={"error": type(error).__name__})
        raise
    finally:
        over.set()
        thread.join()
        write(state)


def _overwrite(path: Path, status: Status) -> None:
    """In place and without indents, which needs no new room on the disk.

    A status that has outgrown the file changes only the state in it.
    """
    with suppress(OSError, ValueError), path.open("r+b") as file:
        stored = file.read()
        for version in (status, json.loads(stored) | {"state": status["state"]}):
            if len(text := json.dumps(version, separators=(",", ":")).encode()) <= len(stored):
                file.seek(0)
                file.write(text.ljust(len(stored)))
                return


def spending(plan: Plan, last_spend: Entry, releases: int) -> Status:
    """One site's share of a status. Without privacy, no epsilon describes it."""
    private = plan.privacy.enabled
    return {
        "releases": releases,
        "epsilon": last_spend.get("epsilon", 0.0) if private else None,
        "epsilon_limit": plan.privacy.epsilon if private else None,
    }


def weighing(last_weighed: Entry) -> Status:
    """The rest of that share, while the site's weight is cut."""
    if (notice := cut_in_words(last_weighed)) is None:
        return {}
    return {key: last_weighed[key] for key in ("quality", "lowered_by")} | {"notice": notice}


class CutNotices:
    """Tells the operator once when a site's weight is cut, and when it is whole again."""

    def __init__(self) -> None:
        self._causes: dict[str, str] = {}

    def follow(self, site: str, last_weighed: Entry) -> None:
        cut, where = weighing(last_weighed), {"site": site, "round": last_weighed.get("round")}
        if cut and cut["lowered_by"] != self._causes.get(site):
            self._causes[site] = cut["lowered_by"]
            log.info(
                "weight cut", extra=where | {key: cut[key] for key in ("quality", "lowered_by")}
            )
            logging.getLogger("veilfed.weights").warning(
                "%s: %s The run goes on; a file can be corrected only for the next.",
                site,
                cut["notice"],
            )
        elif site in self._causes and last_weighed.get("quality") == 1:
            del self._causes[site]
            log.info("full weight again", extra=where)


def status(folder: Place | None = None) -> Status:
    """The state of a run folder, or of a home folder with its budget and its runs."""
    path = Home.at(folder).path
    return _run_status(RunFolder(path)) if RunFolder(path).holds_run else _home_status(Home(path))


def _run_status(folder: RunFolder) -> Status:
    path = folder.path / STATUS_FILE
    running = is_running(folder)
    found = read_json(path) if path.exists() else {"version": 1, "state": "not started"}
    if not path.exists() and folder.summary.exists():
        raise VeilfedError(f"{folder.path} holds a simulation. Look at it with `veilfed audit`.")
    if found["state"] not in (FINISHED, ENDED_EARLY, WAITING) and running:
        found["state"] = RUNNING
    elif found["state"] in (RUNNING, WAITING) and not running:
        found |= {"state": "interrupted", **_from_ledgers(folder, found)}
    if not running:
        found |= {"connected": [], "waiting_for": []}
    return found | {"run": folder.read_agreement().digest, "folder": str(folder.path)}


def _from_ledgers(folder: RunFolder, found: Status) -> Status:
    """A killed party's last status can be behind what it had spent."""
    plan, sites, latest = folder.read_agreement().plan, {}, found["round"]
    for site in found["sites"]:
        lines = read_lines(folder.ledger(site)) if folder.ledger(site).exists() else ()
        spends = [line for line in lines if b'"kind":"spend"' in line]
        try:
            last = json.loads(spends[-1]) if spends else {}
        except ValueError:  # for an audit to report
            return {}
        sites[site] = found["sites"][site] | spending(plan, last, len(spends))
        latest = max(latest, last.get("round", 0))
    return {"sites": sites, "round": latest}


def _home_status(home: Home) -> Status:
    if not home.card.is_file():
        raise VeilfedError(
            f"{home.path} holds neither keys nor a run. Name a run folder or a home folder, or "
            "start with `veilfed keygen`."
        )
    card = home.read_card()
    found = {
        "version": 1,
        "name": card.name,
        "home": str(home.path),
        "keys_expire": expiry(card.certificate).date().isoformat(),
    }
    if not home.account.exists() and not home.runs.exists():
        return found
    balance = covering_balance(home, card)
    withdrawals = Decisions.of(balance).withdrawals
    return found | {
        "budget": asdict(balance.budget),
        "left": asdict(balance.left()),
        "runs_left_at_epsilon_1": balance.room(1),
        "groups": {group: asdict(balance.left(group)) for group in balance.groups},
        "released_without_privacy": balance.unbounded,
        "mixed_units": mixed_units(home, balance),
        "policy": balance.policy,
        "runs": [_reserved_run(home, each, withdrawals) for each in balance.runs.values()],
    }


def _reserved_run(home: Home, reservation: Reservation, withdrawals: set[str]) -> Status:
    folder = home.run(reservation.run)
    found = (
        _run_status(folder) if folder.holds_run else {"run": reservation.run, "state": "missing"}
    )
    if reservation.closed and found["state"] not in (FINISHED, ENDED_EARLY, "missing"):
        found["state"] = "withdrawn" if reservation.run[:16] in withdrawals else ENDED_EARLY
    charged = reservation.cost if reservation.counts else None
    overruns = home.overruns(reservation.run)
    return found | {"charged": asdict(charged) if charged else None, "overruns": overruns}
