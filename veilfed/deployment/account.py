"""A site's decisions about its own account. Each is recorded with who made it, when and why."""

from collections.abc import Mapping
from typing import Any

from veilfed.agreement.account_coverage import read_traces
from veilfed.agreement.policy import Policy
from veilfed.deployment.home import Home, Place, checked_note, person
from veilfed.deployment.identity import lifetime_budget
from veilfed.errors import VeilfedError

MIN_RUN_PREFIX = 8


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
    return account.balance().runs[nonce].released
