"""Holding a site's ledger for one run, and its lifetime account, to each other."""

from dp.account import Balance, Reservation, read_balance
from dp.errors import DpError
from dp.ledger import MAX_LINE_BYTES, line_hash, signed_entry
from protocol.keys import Card
from veilfed.audit.findings import Audit, Finding
from veilfed.audit.site_ledger import SiteLedger
from veilfed.runs.files import read_text
from veilfed.runs.home import HomeFolder


def read_card(home: HomeFolder) -> Card:
    return Card.from_json(read_text(home.card))


def read_account(home: HomeFolder, problems: list[Finding]) -> Balance | None:
    card = read_card(home)
    try:
        return read_balance(home.account, card.verify)
    except DpError as error:
        problems.append(Finding(card.name, "its lifetime account", str(error)))
        return None


def check_account(result: Audit, home: HomeFolder, ledger: SiteLedger) -> None:
    _check_last_spend(result, home, ledger)
    result.account = account = read_account(home, result.problems)
    if account is None:
        return
    site, nonce, opened = ledger.result, result.agreement.roster.nonce, account.history[0]
    reservation = account.runs.get(nonce)
    older = site.approval is not None and site.approval.time <= opened["time"]
    if reservation is None and opened["lost"] and older:
        result.notes.append("This run belongs to a lost account, whose worst case is charged.")
        return
    if reason := _shortfall(result, reservation, ledger):
        result.problems.append(Finding(site.name, str(home.account), reason))
    if reservation is None or ledger.problems:
        return
    events = {entry["kind"] for entry in account.history if entry.get("nonce") == nonce}
    if reservation.released and not site.spends:
        ledger.fall_short("the account shows releases")
    elif reservation.released and site.closed is None and "close" in events:
        ledger.fall_short("the account shows the run's end")
    elif reservation.closed and site.closed is None:
        result.ending = "the site withdrew"


def _shortfall(result: Audit, reservation: Reservation | None, ledger: SiteLedger) -> str | None:
    if reservation is None or reservation.run != result.agreement.digest:
        return "it has no approval of this run, so it was cut or started again."
    # A crash can come between the first spend and the account's mark, before anything has left.
    if len(ledger.result.spends) > 1 and not reservation.released:
        return "it shows no release in this run and the ledger does, so it was cut."
    if (ledger.result.guarantee or 0) > (reservation.cost.epsilon if reservation.cost else 0):
        return "it reserved less for this run than the run's guarantee."
    return None


def _check_last_spend(result: Audit, home: HomeFolder, ledger: SiteLedger) -> None:
    """The site keeps a copy of its latest spend apart from the run's folder."""
    path = home.last_spend_file(result.agreement.digest)
    if ledger.problems or not path.is_file():
        return
    with path.open("rb") as file:
        line = file.read(MAX_LINE_BYTES)
    entry = signed_entry(line, result.agreement.roster.sites[ledger.party].verify)
    if entry and line_hash(line) not in ledger.heads:
        ledger.fall_short(f"the site kept a copy of a line {entry['index'] + 1} that it lacks")
