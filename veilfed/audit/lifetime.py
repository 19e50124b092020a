"""Holding a site's lifetime account, its runs and the copies of its last spends to each other."""

from collections.abc import Iterator
from dataclasses import replace

from cryptography.exceptions import InvalidSignature

from dp.account import Balance, Reservation
from dp.errors import DpError
from dp.ledger import Entry, line_hash, signed_entry
from dp.lifetime import Budget, renyi
from veilfed.agreement.account_coverage import mixed_units, read_last_spend, read_traces, shortfalls
from veilfed.agreement.decisions import Decisions
from veilfed.agreement.home_folder import HomeFolder
from veilfed.audit.findings import Audit, Finding
from veilfed.audit.site_ledger import SiteLedger, same_figure


def read_account(home: HomeFolder, problems: list[Finding]) -> Balance | None:
    """The account, if it verifies. It is held to every spend in the home."""
    site, traces = home.read_card().name, read_traces(home)
    try:
        account = home.read_balance()
    except DpError as error:
        problems.append(Finding(site, "its lifetime account", str(error)))
        return None
    problems += [Finding(site, str(home.account), why) for why in shortfalls(home, traces, account)]
    problems += [Finding(site, str(home.account), why) for why in _wrong_approvals(account)]
    for path in home.last_spend_files():
        # A run that is still there checks its own copy. A power cut can leave one empty.
        known = home.run(path.name).holds_run or any(run[:16] == path.name for run in traces)
        if not known and read_last_spend(path):
            problems.append(Finding(site, str(path), "this is no spend of a run of that name."))
    return account


def _wrong_approvals(account: Balance) -> Iterator[str]:
    """Replays the account: each run must have fitted the budget, and the rule that it names."""
    decisions = None
    for entry, then in account.over_time():
        decisions = decisions or Decisions(then)
        try:
            if entry["kind"] == "approval" and (fault := _wrong_approval(entry, decisions)):
                yield f"its approval of run {entry['run'][:16]} {fault}."
            decisions.take_in(entry)
        except (LookupError, TypeError, ValueError):
            yield f"line {entry['index'] + 1} is signed, but is no valid entry."
            return


def _wrong_approval(entry: Entry, before: Decisions) -> str | None:
    if entry["cost"] and not before.balance.fits(entry["group"]):
        return "did not fit the lifetime budget"
    if entry.get("rule") is None:
        return None
    if (signed := before.rules.get(entry["rule"])) is None:
        return f"names rule {entry['rule']}, which was not in force"
    rule = signed.rule
    covered = (entry["analyst"], entry["data"]) == (rule.analyst, rule.data) and entry["cost"]
    if not covered or entry["workload"] not in rule.kinds or entry["time"][:10] > str(rule.until):
        return f"names rule {signed.number}, which does not cover it"
    excess = rule.excess(Budget(**entry["cost"]), before.used_under(signed))
    return excess and f"names rule {signed.number}, which {excess}"


def fallback_spent(account: Balance, runs: list[Audit]) -> Budget | None:
    """The lifetime figure if no other site's share of any noise stayed secret.

    None if a run that counts has no sound ledger to tell from.
    """
    sound = {run.agreement.digest: run for run in runs if not run.problems}
    reservations = {}
    for nonce, run in ((n, run) for n, run in account.runs.items() if run.cost and run.counts):
        audit = sound.get(run.run)
        site = audit.sites[audit.own_site] if audit and audit.own_site else None
        if site is None or site.approval is None or run.cost is None:
            return None
        if site.fallback:
            terms, divergence = site.approval.terms, run.divergence
            if divergence is not None and account.order:
                releases = site.releases if run.settled else terms.at_cap
                divergence = renyi(terms.alone(releases), account.order)
            run = replace(run, cost=Budget(site.fallback, run.cost.delta), divergence=divergence)
        reservations[nonce] = run
    return replace(account, runs=reservations).spent()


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
    entries = [entry for entry in account.history if entry.get("nonce") == roster.nonce]
    if fault := _wrong_charge(account, entries, ledger):
        result.problems.append(Finding(site.name, str(home.account), fault))
    events = {entry["kind"] for entry in entries}
    if reservation.released and not site.spends:
        ledger.fall_short("the account shows releases")
    elif (
        reservation.released
        and site.closed is None
        and "withdrawal" not in events
        and "close" in events
    ):
        ledger.fall_short("the account shows the run's end")
    elif reservation.closed and site.closed is None:
        result.ending = "the site withdrew"


def _wrong_charge(account: Balance, entries: list[Entry], ledger: SiteLedger) -> str | None:
    """Recomputes the run's part of the Rényi sum: its cap, and at the end its releases."""
    site = ledger.result
    for entry in (entry for entry in entries if "divergence" in entry):
        if site.approval is None or account.order is None:
            continue
        releases = site.approval.terms.at_cap if entry["kind"] == "approval" else site.releases
        if not same_figure(entry["divergence"], due := renyi(releases, account.order)):
            return (
                f"its {entry['kind']} entry charges this run a divergence of "
                f"{entry['divergence']:g}, and the ledger comes to {due:g}."
            )
    return None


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
