"""A site as a process: check the approval, dial out, and answer until the run is over."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from dp.errors import DpError
from dp.randomness import Randomness
from protocol.errors import ProtocolError
from veilfed.agreement.agreement import Agreement
from veilfed.data.loading import OnLine, load_records
from veilfed.data.records import Records
from veilfed.deployment.account import settle
from veilfed.deployment.approval import member_name
from veilfed.deployment.connection import check_seconds, dialer_for
from veilfed.deployment.home import Home, Place, running_in
from veilfed.deployment.logs import EventFile, events_to
from veilfed.deployment.rosters import DOUBTED_FACTOR, REFUSED_FACTOR, agree, is_off, read_roster
from veilfed.deployment.site_run import WITHDRAWN, SiteRun, approved_folder, pacer_for
from veilfed.deployment.status import (
    Status,
    Withdrawn,
)
from veilfed.errors import VeilfedError
from veilfed.federation.job import job_for
from veilfed.plan.loading import PlanSource
from veilfed.workloads.pacing import Pacer, Unpaced, loading_allowance, scans_allowance
from veilfed.workloads.studies.selection import filtered

CHECKED_UNITS = 16
WAIT_SECONDS = 7 * 86_400.0
NOTED_WAIT_SECONDS = 20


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

    def load(pacer: Unpaced) -> Records:
        records = _load(data, agreement, place.identity.name, pacer)
        _check_size(place, agreement, records)
        return records

    try:
        folder = approved_folder(place, agreement)
        with running_in(folder), events_to(EventFile(folder)):
            return SiteRun(place, agreement, load, model, loss).serve(dialer, wait)
    except Withdrawn:
        with suppress(VeilfedError, DpError):  # the whole cap then stays charged
            settle(place, agreement.digest, "withdrawn")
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
    name = member_name(place, agreement.roster)
    on_pass(f"Keys: the roster holds the card of {name}, and the certificates are in date.")
    if agreement.plan.own_code:
        approved_folder(place, agreement)  # before any of that code runs
    pacer = pacer_for(agreement, partial(place.count_overrun, agreement.digest))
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
    approved_folder(place, agreement)
    on_pass("Approval: this run is approved.")
    pacer.wait()
    dialer.check()
    on_pass(f"Connection: the coordinator at {dialer.address} accepts this site.")


def _load(
    data: Any, agreement: Agreement, site: str, pacer: Unpaced, on_line: OnLine | None = None
) -> Records:
    plan = agreement.plan
    size = agreement.roster.sizes[site]
    seconds = loading_allowance(plan.task, size * (plan.most_rows or 1))
    scans = scans_allowance(plan.task, size) if isinstance(pacer, Pacer) else 0.0
    if scans > NOTED_WAIT_SECONDS:
        logging.getLogger("veilfed.data").warning(
            "To hide how large its scans are, this site takes about %.0f s to read them. If a "
            "patient has far fewer than %s voxels, a lower task.voxels shortens that.",
            scans, f"{plan.task.voxels:,}",
        )  # fmt: skip
    with pacer.working(scans + seconds * (1 + bool(on_line) + bool(plan.filter))):
        return filtered(
            plan,
            lambda task: load_records(
                data, task, plan.folder, on_line if task is plan.task else None
            ),
        )


def _in_words(agreement: Agreement, records: Records) -> str:
    return f"{records.units:,} {'people' if agreement.plan.task.id else 'records'}"


def _check_size(home: Home, agreement: Agreement, records: Records) -> None:
    """The weight, the sampling rate and the time of an answer all follow the declared size."""
    declared = agreement.roster.sizes[home.identity.name]
    mismatch = (
        f"The data holds {_in_words(agreement, records)}, but the roster declares {declared:,}. "
        "This site's weight and batches follow the declared size."
    )
    reservation = home.checked_balance().runs.get(agreement.roster.nonce)
    # A run that has released something can only go on with the data that it began with.
    if is_off(declared, records.units, REFUSED_FACTOR) and not (
        reservation and reservation.released
    ):
        raise VeilfedError(
            f"{mismatch} Check the file, or withdraw, which costs nothing yet, and ask the "
            "organiser for a roster with the right size."
        )
    if is_off(declared, records.units, DOUBTED_FACTOR):
        logging.getLogger("veilfed.data").warning("%s", mismatch)  # kept out of the event log
