"""Holding a site's lifetime account, its runs and the copies of its last spends to each other."""

from cryptography.exceptions import InvalidSignature

from dp.account import Balance, Budget, Reservation
from dp.errors import DpError
from dp.ledger import line_hash, signed_entry
from veilfed.agreement.account_coverage import mixed_units, read_last_spend, read_traces, shortfalls
from veilfed.agreement.home_folder import HomeFolder
from veilfed.audit.findings import Audit, Finding
from veilfed.audit.site_ledger import SiteLedger


def read_account(home: HomeFolder, problems: list[Finding]) -> Balance | None:
    """The account, if it verifies. It is held to every spend in the home."""
    site, traces = home.read_card().name, read_traces(home)
    try:
        account = home.read_balance()
    except DpError as error:
        problems.append(Finding(site, "its lifetime account", str(error)))
        return None
    problems += [Finding(site, str(home.account), why) for why in shortfalls(home, traces, account)]
    for path in home.last_spend_files():
        # A run that is still there checks its own copy. A power cut can leave one empty.
        known = home.run(path.name).holds_run or any(run[:16] == path.name for run in traces)
        if not known and read_last_spend(path):
            problems.append(Finding(site, str(path), "this is no spend of a run of that name."))
    return account


def check_account(result: Audit, home: HomeFolder, ledger: SiteLedger) -> None:
    """Hold one run to `result.account`."""
    _check_last_spend(result, home, ledger)
    if (account := result.account) is None:
        return
    result.notes += filter(None, [mixed_units(home, account)])
    site, roster = ledger.result, result.agreement.roster
    reservation = account.runs.get(roster.nonce)
    if roster.sites[site.name].signing_key not in account.keys:
        if account.recovered and reservation is None:
            result.notes.append(
                f"This run is signed with keys that the account never had. The account was opened "
                f"by `recover` at {account.history[0]['time']}, and charges {account.lost} for all "
                "that came before. No signature ties it to this run: ask the site to confirm it."
            )
        else:
            reason = f"the roster's key for {site.name} never signed it, so it is not this site's."
            result.problems.append(Finding(site.name, str(home.account), reason))
        return
    if fault := _mismatch(result, reservation):
        result.problems.append(Finding(site.name, str(home.account), fault))
    if reservation is None or ledger.problems:
        return
    events = {entry["kind"] for entry in account.history if entry.get("nonce") == roster.nonce}
    if reservation.released and not site.spends:
        ledger.fall_short("the account shows releases")
    elif reservation.released and site.closed is None and "close" in events:
        ledger.fall_short("the account shows the run's end")
    elif reservation.closed and site.closed is None:
        result.ending = "the site withdrew"


def _mismatch(result: Audit, reservation: Reservation | None) -> str | None:
    if reservation is None or reservation.run != result.agreement.digest:
        return "it has no approval of this run, so it was cut or started again."
    plan = result.agreement.plan
    cost = Budget(plan.privacy.epsilon, plan.privacy.delta) if result.private else None
    same_id = reservation.id_column in (None, plan.task.id)
    if (reservation.cost, reservation.unit) != (cost, plan.unit) or not same_id:
        return "its reservation for this run does not have the plan's epsilon, delta and unit."
    return None


def _check_last_spend(result: Audit, home: HomeFolder, ledger: SiteLedger) -> None:
    """The site keeps a copy of its latest spend apart from the run's folder."""
    path = home.last_spend_file(result.agreement.digest)
    if ledger.problems or not path.is_file() or not (line := read_last_spend(path)):
        return
    try:
        entry = signed_entry(line, result.agreement.roster.sites[ledger.party].verify)
    except InvalidSignature:
        entry = {}
    if entry.get("ledger") != result.agreement.digest:
        reason = "this is no line that the site signed in this run."
        result.problems.append(Finding(ledger.party, str(path), reason))
    elif line_hash(line) not in ledger.heads:
        ledger.fall_short(f"the site kept a copy of a line {entry['index'] + 1} that it lacks")
