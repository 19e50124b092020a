"""A site's lifetime privacy account: what it allows in all, and what each run has reserved.

The account is a ledger, and its balance is read from that history alone. `dp.lifetime` says how
runs add up.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dp.account_keys import KeyChain, VerifyWith, handover
from dp.accountant import Release
from dp.errors import AccountError, BudgetError, DpError
from dp.ledger import Chain, Entry, Ledger, Sign, read_lines
from dp.lifetime import Budget, Filter, largest, renyi, total

LOCK_SECONDS = 30
LEDGER_NAME = "account"
NOTHING = Budget(0, 0)


@dataclass(frozen=True)
class Reservation:
    """One approved run. `cost` is None for a run without privacy, which no budget can describe."""

    run: str
    cost: Budget | None
    unit: str
    group: str | None
    released: bool = False
    closed: bool = False
    id_column: str | None = None  # what names a person, where that is the unit
    # Of its cap and, once settled, of the releases that it made. 0.1.0 kept none.
    divergence: float | None = None
    settled: bool = False

    @property
    def counts(self) -> bool:
        """Whether the run has released something or still may."""
        return self.released or not self.closed


@dataclass
class Balance:
    """What an account's history comes to.

    `runs` is keyed by each run's one-use nonce. `keys` are all that signed it, oldest first.
    The first approval fixes `order`. What was lost, or only summed by 0.1.0, stays deducted from
    the budget, and the filter runs on the rest.
    """

    budget: Budget = NOTHING
    lost: Budget = NOTHING
    recovered: bool = False
    order: int | None = None
    keys: list[bytes] = field(default_factory=list)
    policy: dict[str, Any] = field(default_factory=dict)
    groups: list[str] = field(default_factory=list)
    runs: dict[str, Reservation] = field(default_factory=dict)
    history: list[Entry] = field(default_factory=list)

    @classmethod
    def from_entries(cls, entries: Iterable[Entry]) -> Balance:
        balance = cls()
        for entry in entries:
            try:
                balance._apply(entry)
            except (KeyError, TypeError):
                raise AccountError(
                    f"Line {entry['index'] + 1} of the account is signed, but is no valid entry."
                ) from None
        return balance

    def spent(self, group: str | None = None) -> Budget:
        """What one person in `group` has paid at most; without a group, any person."""
        rules = map(self._rule, self._paying(group))
        return largest([total([summed, rule.spent(*sums)]) for summed, rule, sums in rules])

    def left(self, group: str | None = None) -> Budget:
        return self.budget.less(self.spent(group))

    def room(self, epsilon: float, group: str | None = None) -> int:
        """How many more studies at this epsilon fit. That can be far more than `left` suggests."""
        rules = map(self._rule, self._paying(group))
        return min(rule.room(*sums, epsilon) for _, rule, sums in rules)

    def order_for(self, group: str | None) -> int:
        return self.order or max(self._rule(name)[1].order for name in self._paying(group))

    def with_run(
        self, cost: Budget | None, releases: Sequence[Release], group: str | None = None
    ) -> Balance:
        """As it would be with one more run."""
        order = self.order_for(group)
        run = Reservation("", cost, "", group, divergence=renyi(releases, order))
        return replace(self, order=order, runs=self.runs | {f"+{len(self.runs)}": run})

    def over_time(self) -> Iterator[tuple[Entry, Balance]]:
        """The balance after each entry. Each is valid until the next is asked for."""
        balance = Balance()
        for entry in self.history:
            balance._apply(entry)
            yield entry, balance

    @property
    def unbounded(self) -> bool:
        """Whether a run without privacy has released something, so that `spent` is not all."""
        return any(run.cost is None and run.released for run in self.runs.values())

    def check(
        self, nonce: str, cost: Budget | None, releases: Sequence[Release], group: str | None = None
    ) -> None:
        """Raise unless this run, with these releases at its cap, could be reserved now."""
        if nonce in self.runs and not self.runs[nonce].closed:
            raise AccountError(
                f"This site has already approved run {self.runs[nonce].run[:16]} with this roster, "
                "and can join it with `veilfed site`. Any other run needs a new roster."
            )
        if nonce in self.runs:
            raise AccountError(
                "This site has already approved a run with this roster, and a roster serves one "
                "run only. Ask the organiser for a new roster."
            )
        if group is not None and group not in self.groups:
            known = ", ".join(map(repr, self.groups)) or "none"
            raise AccountError(f"No group of people {group!r} is declared (declared: {known}).")
        if cost and not self.with_run(cost, releases, group).fits(group):
            raise BudgetError(
                f"The run needs {cost}, but of this site's lifetime budget ({self.budget}) only "
                f"{self.left(group)} is left, which holds {self.room(1, group):,} more runs at "
                "epsilon 1. Ask for a plan that needs less, or raise the lifetime budget."
            )

    def fits(self, group: str | None = None) -> bool:
        rules = map(self._rule, self._paying(group))
        return all(self.budget.covers(summed) and rule.fits(*sums) for summed, rule, sums in rules)

    def _paying(self, group: str | None) -> Sequence[str | None]:
        return self.groups if group is None and self.groups else [group]

    def _rule(self, group: str | None) -> tuple[Budget, Filter, tuple[Budget, float]]:
        """What is deducted, the filter on the rest, and its two sums."""
        runs = [run for run in self.runs.values() if run.counts and run.group in (None, group)]
        summed = total([self.lost, *(r.cost for r in runs if r.cost and r.divergence is None)])
        plain = total(r.cost for r in runs if r.cost and r.divergence is not None)
        rest = self.budget.less(summed)
        rule = Filter(rest, self.order) if self.order else Filter.opening(rest)
        return summed, rule, (plain, sum(run.divergence or 0 for run in runs))

    def _apply(self, entry: Entry) -> None:
        self.history.append(entry)
        match entry["kind"]:
            case "open":
                self.budget, self.policy = Budget(**entry["budget"]), entry["policy"]
                self.keys.append(bytes.fromhex(entry["key"]))
                if entry["lost"]:
                    self.lost, self.recovered = Budget(**entry["lost"]), True
            case "key":
                self.keys.append(bytes.fromhex(entry["key"]))
            case "budget":
                self.budget = Budget(**entry["budget"])
            case "policy":
                self.policy = entry["policy"]
            case "group":
                self.groups.append(entry["group"])
            case "approval":
                cost = Budget(**entry["cost"]) if entry["cost"] else None
                self.order = self.order or entry.get("order")
                self.runs[entry["nonce"]] = Reservation(
                    entry["run"],
                    cost,
                    entry["unit"],
                    entry["group"],
                    id_column=entry.get("id"),
                    divergence=entry.get("divergence"),
                )
            case "release":
                self.runs[entry["nonce"]] = replace(self.runs[entry["nonce"]], released=True)
            case "close" | "withdrawal":
                run = replace(self.runs[entry["nonce"]], closed=True)
                if "divergence" in entry:
                    run = replace(run, divergence=entry["divergence"], settled=True)
                self.runs[entry["nonce"]] = run

    def _copy(self) -> Balance:
        lists = {name: list(getattr(self, name)) for name in ("keys", "groups", "history")}
        return replace(self, runs=dict(self.runs), **lists)  # type: ignore[arg-type]


def read_balance(path: Path, key: bytes, verify: VerifyWith) -> Balance:
    """Verify an account whose present public key is `key`, and write nothing."""
    _require(path)
    signers = KeyChain(verify)
    balance = Balance.from_entries(map(Chain(path, signers).follow, read_lines(path)))
    _check_key(path, signers, key)
    return balance


def salvage(path: Path, verify: VerifyWith) -> Balance:
    """What an account shows up to its first fault, whoever signed it."""
    chain, entries = Chain(path, KeyChain(verify)), []
    with suppress(DpError):
        for line in read_lines(path):
            entries.append(chain.follow(line))
    return Balance.from_entries(entries)


class Account:
    """Changes an account. Each call locks the file and sees any change, so many may share it."""

    def __init__(
        self, path: Path, key: bytes, sign: Sign, verify: VerifyWith, software: str
    ) -> None:
        """`key` is the public key of `sign`."""
        self.path, self._key, self._sign = path, key, sign
        self._verify, self._software = verify, software
        self._threads = threading.Lock()
        # Verifying every line at every call would make a standing site slower with each run.
        self._known: tuple[object, Ledger, Balance] | None = None

    @property
    def stamp(self) -> object:
        """Changes when the file does."""
        found = self.path.stat()
        return found.st_ino, found.st_size, found.st_mtime_ns

    def create(
        self, budget: Budget, policy: Mapping[str, Any], who: str, lost: Budget | None = None
    ) -> None:
        """Start the account. After a loss, `lost` is the most that the old one could have spent."""
        _check_lifetime(budget)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock():
            ledger = self._ledger(self._sign)
            if ledger.length:
                raise AccountError(f"{self.path} already holds an account, and a site has one.")
            charged = asdict(lost) if lost else None
            ledger.append(
                "open",
                who=who,
                key=self._key.hex(),
                budget=asdict(budget),
                policy=dict(policy),
                lost=charged,
            )

    def balance(self) -> Balance:
        with self._open() as (_, balance):
            return balance._copy()

    def reserve(
        self,
        nonce: str,
        run: str,
        cost: Budget | None,
        releases: Sequence[Release],
        group: str | None = None,
        check: Callable[[Balance], None] = lambda balance: None,
        **fields: Any,
    ) -> Entry:
        """Approve a run and set its cap aside, or raise. `fields` say who approved it, and why.

        `check` may raise too. No other decision comes between it and the approval.
        """
        with self._open() as (ledger, balance):
            check(balance)
            balance.check(nonce, cost, releases, group)
            if cost:
                order = balance.order_for(group)
                fields |= {"order": order, "divergence": renyi(releases, order)}
            charged = asdict(cost) if cost else None
            return ledger.append(
                "approval", run=run, nonce=nonce, cost=charged, group=group, **fields
            )

    def mark_released(self, nonce: str) -> None:
        """Make the run's cost final. Call this before anything of the run leaves the site."""
        with self._open() as (ledger, balance):
            reservation = self._reservation(balance, nonce)
            if reservation.closed:
                raise AccountError(
                    "This site's approval of the run was withdrawn or closed, so nothing more may "
                    "leave. To take part again, approve a new roster."
                )
            if not reservation.released:
                ledger.append("release", nonce=nonce)

    def close(self, nonce: str, reason: str, made: Iterable[Release] | None = None) -> None:
        """End a run. If it released nothing, it costs nothing; its nonce stays used.

        `made` are all its releases, from a ledger that can get no more. Only they stay in the
        Rényi sum. That can also settle a run that was withdrawn.
        """
        with self._open() as (ledger, balance):
            run, settled = self._reservation(balance, nonce), {}
            if made is not None and balance.order and run.divergence and not run.settled:
                settled["divergence"] = renyi(made, balance.order)
            if not run.closed or (settled and run.released):
                ledger.append("close", nonce=nonce, reason=reason, **settled)

    def withdraw(self, nonce: str, who: str, reason: str) -> None:
        """End a run at a person's wish. A release may be under way, so the cap stays reserved."""
        with self._open() as (ledger, balance):
            if not self._reservation(balance, nonce).closed:
                ledger.append("withdrawal", nonce=nonce, who=who, reason=reason)

    def set_budget(self, budget: Budget, who: str, reason: str) -> None:
        _check_lifetime(budget)
        self.record("budget", who=who, budget=asdict(budget), reason=reason)

    def set_policy(self, policy: Mapping[str, Any], who: str, reason: str) -> None:
        self.record("policy", who=who, policy=dict(policy), reason=reason)

    def declare_group(self, group: str, who: str, reason: str) -> None:
        """Declare people who are in no other group. A run with no group is charged to all."""
        with self._open() as (ledger, balance):
            if group in balance.groups:
                raise AccountError(f"The group {group!r} is already declared in {self.path}.")
            ledger.append("group", who=who, group=group, reason=reason)

    def renew_key(self, key: bytes, sign: Sign, who: str) -> None:
        """Hand the account over to a new key, in a line that both keys sign."""
        _require(self.path)
        with self._lock():
            ledger = self._ledger(sign)
            ledger.append("key", who=who, **handover(self._key, self._sign, key, ledger.head))
            self._key, self._sign = key, sign

    def _reservation(self, balance: Balance, nonce: str) -> Reservation:
        if nonce not in balance.runs:
            raise AccountError(f"{self.path} holds no approval of this run. Approve it first.")
        return balance.runs[nonce]

    def record(
        self, kind: str, check: Callable[[Balance], None] = lambda balance: None, **fields: Any
    ) -> Entry:
        """Put a decision that spends nothing on the record, unless `check` raises."""
        with self._open() as (ledger, balance):
            check(balance)
            return ledger.append(kind, **fields)

    def _ledger(self, sign: Sign) -> Ledger:
        signers = KeyChain(self._verify)
        ledger = Ledger(self.path, sign, signers, self._software, name=LEDGER_NAME)
        if ledger.length:
            _check_key(self.path, signers, self._key)
        return ledger

    @contextmanager
    def _open(self) -> Iterator[tuple[Ledger, Balance]]:
        _require(self.path)
        with self._threads, self._lock():
            known, self._known = self._known, None
            if known is None or known[0] != self.stamp:
                ledger = self._ledger(self._sign)
                balance = Balance.from_entries(ledger.entries())
            else:
                _, ledger, balance = known
            yield ledger, balance
            for line in ledger.lines_from(len(balance.history)):
                balance._apply(json.loads(line))
            self._known = self.stamp, ledger, balance

    @contextmanager
    def _lock(self) -> Iterator[None]:
        lock = FileLock(f"{self.path}.lock")
        try:
            lock.acquire(timeout=LOCK_SECONDS)
        except Timeout as error:
            raise AccountError(
                f"Another process has held {self.path} for {LOCK_SECONDS} seconds. "
                "Let it finish, then try again."
            ) from error
        try:
            yield
        finally:
            lock.release()


def _require(path: Path) -> None:
    if not path.exists() or not any(read_lines(path)):
        raise AccountError(
            f"The lifetime account {path} is missing or empty. A new one would forget what was "
            "spent, so none is made. Put it back, or start again with the worst case charged."
        )


def _check_key(path: Path, signers: KeyChain, key: bytes) -> None:
    if signers.key != key:
        raise AccountError(
            f"{path} is not signed with this site's present key, so one of the two was replaced "
            "or restored from an older copy. Put the newest of both back."
        )


def _check_lifetime(budget: Budget) -> None:
    if budget.delta >= 1:
        raise BudgetError(
            f"A lifetime delta of {budget.delta:g} promises nothing; keep it below 1."
        )
