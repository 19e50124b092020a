"""Whether a site's account covers all the spends that the rest of its home shows.

An account that was cut back still verifies, so only the ledgers and the copies of their last spends
can tell. An audit reports a shortfall, and the site's own commands refuse to work with one.
"""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product
from pathlib import Path

from cryptography.exceptions import InvalidSignature

from dp.account import Balance, read_balance, salvage
from dp.accountant import Release, calibrate
from dp.errors import DpError
from dp.ledger import MAX_LINE_BYTES, read_lines, signed_entry
from dp.lifetime import Budget, largest, total
from protocol.keys import Card, verify_signature
from veilfed.agreement.home_folder import HomeFolder
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.plan.task import comparable
from veilfed.text import rounded_up


@dataclass
class SpentRun:
    """What a home shows of one run that has spent.

    `sent` is false while a lone spend is all: the site may have crashed before it marked the
    account, and nothing leaves before that mark.
    """

    path: Path
    cost: Budget
    lines: list[bytes] = field(default_factory=list)

    @property
    def sent(self) -> bool:
        return len(self.lines) > 1

    def made(self) -> list[Release]:
        """All of a ledger's releases. A lone copy of the last spend stands for the whole cap."""
        is_ledger, found = self.path.suffix == ".jsonl", list[Release]()
        for *_, line in _spends(_ledger_lines(self.path) if is_ledger else self.lines[:1]):
            with suppress(TypeError, KeyError, DpError):
                spend = json.loads(line)
                if is_ledger:
                    found += [Release(**event) for event in spend["releases"]]
                else:
                    noise = calibrate(spend["epsilon_guarantee"], spend["delta"], 1.0, 1)
                    found.append(Release("train", 1.0, noise, 1))
        return found

    def signed_by(self, keys: Iterable[bytes]) -> bool:
        for key, line in product(keys, self.lines):
            with suppress(InvalidSignature):
                return bool(signed_entry(line, partial(verify_signature, key)))
        return False


def covering_balance(
    home: HomeFolder, card: Card, read: Callable[[], Balance] | None = None
) -> Balance:
    """The account of the site with this card, if it covers every spend in the home."""
    read = read or partial(read_balance, home.account, card.signing_key, verify_signature)
    # No trace can fall short of a run that is marked already, and in time nearly all are.
    traces = read_traces(home, {run.run[:16] for run in read().runs.values() if run.released})
    account = read()
    for reason in shortfalls(home, traces, account):
        raise VeilfedError(
            f"{home.account} no longer covers all that this site has spent: {reason} Put the "
            "newest account back, or start again with `veilfed recover`."
        )
    return account


def read_traces(home: HomeFolder, skipped: Container[str] = ()) -> dict[str, SpentRun]:
    """By run digest. A running site marks its account first, so read these before the account."""
    found = [
        (path, spend)
        for run in sorted(home.runs.glob("*"))
        if run.name not in skipped
        for path in sorted(run.glob("ledgers/*.jsonl"))
        for spend in islice(_spends(_ledger_lines(path)), 2)
    ]
    for path in (path for path in home.last_spend_files() if path.name not in skipped):
        # The copy is made after the mark, so by itself it counts as much as a second spend.
        found += [(path, spend) for spend in _spends([read_last_spend(path)])] * 2
    traces: dict[str, SpentRun] = {}
    for path, (run, cost, line) in found:
        traces.setdefault(run, SpentRun(path, cost)).lines.append(line)
    return traces


def read_last_spend(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_LINE_BYTES)


def shortfalls(home: HomeFolder, traces: dict[str, SpentRun], account: Balance) -> Iterator[str]:
    """Each way in which the account charges less than the home shows."""
    reserved = {reservation.run: reservation for reservation in account.runs.values()}
    earlier = {}
    for run, trace in traces.items():
        if run in reserved:
            if trace.sent and not reserved[run].released:
                yield f"it shows no release in run {run[:16]} and {trace.path} does, so it was cut."
        elif not account.recovered or trace.signed_by(account.keys):
            yield (
                f"it has no approval of run {run[:16]} and {trace.path} shows a spend, "
                "so it was cut or started again."
            )
        else:
            earlier[run] = trace
    if account.recovered:
        least = least_spent(earlier, home.old_accounts(), account.lost)
        if not account.lost.covers(least):
            yield (
                f"it charges {account.lost} for the time before it was recovered, but the files "
                f"that remain show {in_words(least)}."
            )


def least_spent(traces: dict[str, SpentRun], accounts: Iterable[Path], budget: Budget) -> Budget:
    """A floor under what a site with this budget has spent, by its traces and its accounts."""
    floors = [_with_traces(Balance(budget), list(traces.values()), budget)]
    for account in (salvage(path, verify_signature) for path in accounts):
        counted = {reservation.run for reservation in account.runs.values() if reservation.counts}
        cut_off = [
            trace
            for run, trace in traces.items()
            if run not in counted and trace.signed_by(account.keys)
        ]
        floors.append(_with_traces(account, cut_off, budget))
    return largest(floors)


def _with_traces(account: Balance, traces: list[SpentRun], budget: Budget) -> Budget:
    plain = total([account.spent(), *(trace.cost for trace in traces)])
    if budget.covers(plain):
        return plain
    for trace in traces:
        account = account.with_run(trace.cost, trace.made())
    return filtered if budget.covers(filtered := account.spent()) else plain


def unit_name(unit: str, id_column: str | None) -> str:
    return f"person by {id_column!r}" if unit == "person" and id_column else unit


def charged_units(home: HomeFolder, account: Balance, group: str | None = None) -> dict[str, str]:
    """By run that a person in the group pays for: its unit, unless that is the whole site."""
    units = {}
    for run in account.runs.values():
        same_people = group is None or run.group in (None, group)
        if run.cost and run.counts and run.unit != "site" and same_people:
            column, folder = run.id_column, home.run(run.run)
            if run.unit == "person" and column is None:  # 0.1.0 kept it in the plan alone
                with suppress(VeilfedError):
                    column = folder.read_agreement().plan.task.id
            units[run.run] = unit_name(run.unit, column)
    return units


def mixed_units(home: HomeFolder, account: Balance) -> str | None:
    """A sentence, if the account adds up costs for different units."""
    groups: list[str | None] = [*account.groups] or [None]
    for group in groups:
        units = {comparable(unit): unit for unit in charged_units(home, account, group).values()}
        if len(units) > 1:
            return (
                f"The account adds up runs per {' and per '.join(units.values())}. Its totals "
                "are a guarantee only if those are the same here."
            )
    return None


def in_words(least: Budget) -> str:
    return f"epsilon {rounded_up(least.epsilon)}, delta {least.delta:g}"


def _ledger_lines(path: Path) -> Iterator[bytes]:
    with suppress(DpError):  # the audit of the run names a damaged ledger
        yield from read_lines(path)


def _spends(lines: Iterable[bytes]) -> Iterator[tuple[str, Budget, bytes]]:
    """Signatures are not checked here: their key may be lost, and a false spend only costs more."""
    for line in lines:
        with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError, DpError):
            entry = json.loads(line)
            if entry["kind"] == "spend":
                guarantee = entry["epsilon_guarantee"]
                cost = (0, 0) if guarantee is None else (guarantee, entry["delta"])
                yield str(entry["ledger"]), Budget(*map(float, cost)), line


def check_unit(home: HomeFolder, account: Balance, plan: Plan, group: str | None) -> None:
    """Costs for different units add up to a guarantee for neither. One per site holds for all."""
    unit = unit_name(plan.unit, plan.task.id)
    for run, other in charged_units(home, account, group).items():
        if unit != "site" and comparable(other) != comparable(unit):
            raise VeilfedError(
                f"The plan protects one {unit}, and run {run[:16]} protects one {other}, so their "
                f"costs do not add up to a guarantee for either. Ask for a plan per {other}. If "
                "the two are the same here, allow it with `veilfed account --policy units=mixed`."
            )
