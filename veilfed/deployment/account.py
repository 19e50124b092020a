"""A site's decisions about its own account. Each is recorded with who made it, when and why."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dp.errors import DpError, RestoredLedgerError
from dp.gate import Gate
from dp.ledger import Ledger
from veilfed.agreement.account_coverage import read_traces
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.entries import approved_terms, open_ledger
from veilfed.agreement.policy import Policy
from veilfed.deployment.approval import consent_for
from veilfed.deployment.home import Home, Place, checked_note, person, running_in
from veilfed.deployment.identity import lifetime_budget
from veilfed.errors import VeilfedError
from veilfed.text import one_line
from veilfed.workloads.registry import terms_of

MIN_RUN_PREFIX = 8
LOST_LEDGER = (
    "This site has released results in this run, and {} does not show them: it was deleted or "
    "restored from an older copy. Put the newest ledger back, or leave this run."
)


def change_account(
    *,
    reason: str,
    budget: float | None = None,
    delta: float | None = None,
    policy: Mapping[str, Any] | None = None,
    group: str | None = None,
    by: str | None = None,
    home: Place | None = None,
) -> None:
    """Change the lifetime budget or keys of the policy, or declare a separate group of people."""
    place, who, reason = Home.at(home), person(by), checked_note("--reason", reason)
    account, balance = place.open_account(), place.checked_balance()
    lifetime = lifetime_budget(
        balance.budget.epsilon if budget is None else budget,
        balance.budget.delta if delta is None else delta,
    )
    rules = Policy.from_fields({**balance.policy, **(policy or {})}).model_dump()
    if group is not None:
        account.declare_group(checked_note("--group", group), who, reason)
    if lifetime != balance.budget:
        account.set_budget(lifetime, who, reason)
    if rules != balance.policy:
        account.set_policy(rules, who, reason)


def withdraw(run: str, *, reason: str, by: str | None = None, home: Place | None = None) -> bool:
    """Leave the run whose digest starts with `run`. Return whether its cost stays charged.

    A running site releases nothing more, and stops.
    """
    place, prefix = Home.at(home), run.replace(" ", "").lower()
    who, reason = person(by), checked_note("--reason", reason)
    account, runs = place.open_account(), place.checked_balance().runs
    open_runs = {r.run: nonce for nonce, r in runs.items() if not r.closed}
    found = [nonce for digest, nonce in open_runs.items() if digest.startswith(prefix)]
    if len(prefix) < MIN_RUN_PREFIX or len(found) != 1:
        known = ", ".join(digest[:16] for digest in open_runs) or "none"
        raise VeilfedError(f"{run[:80]!r} does not name an open run. The open runs are: {known}.")
    (nonce,) = found
    # A spend with no mark looks the same after a crash as after a cut, so neither is refunded.
    if runs[nonce].run in read_traces(place):
        account.mark_released(nonce)
    account.withdraw(nonce, who, reason)
    with suppress(VeilfedError, DpError):  # a running site settles when it has stopped
        settle(place, runs[nonce].run, "withdrawn")
    return account.balance().runs[nonce].released


def settle(home: Home, digest: str, reason: str, close_ledger: bool = False) -> None:
    """End a run that no process works on, and charge only what its ledger shows."""
    folder, account = home.run(digest), home.open_account()
    agreement = folder.read_agreement()
    nonce, terms = agreement.roster.nonce, terms_of(agreement).site(home.identity.name)
    with running_in(folder):
        balance = account.balance()
        if balance.runs[nonce].released and not folder.ledger(home.identity.name).exists():
            raise RestoredLedgerError(LOST_LEDGER.format(folder.ledger(home.identity.name)))
        ledger = open_ledger(
            agreement, home.identity, folder, terms, consent_for(balance, agreement)
        )
        gate = Gate(approved_terms(ledger), ledger)
        check_not_restored(home, agreement, ledger, gate, balance.runs[nonce].released)
        if gate.releases and not balance.runs[nonce].closed:
            account.mark_released(nonce)
        if close_ledger:
            gate.close(one_line(reason), rounds=gate.entered[0], model=folder.file_digest())
        account.close(nonce, reason, gate.made())


def check_not_restored(
    home: Home, agreement: Agreement, ledger: Ledger, gate: Gate, released: bool
) -> None:
    if (last_spend := home.last_spend_file(agreement.digest)).exists():
        ledger.check_shown(last_spend.read_bytes())
    if released and not gate.releases:
        raise RestoredLedgerError(LOST_LEDGER.format(ledger.path))
