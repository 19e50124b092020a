"""A site's lifetime privacy account: what it allows in all, and what each run has reserved.

Runs add up by plain summation of epsilon and of delta, which stays valid when a later plan follows
from earlier results. The account is a ledger, and its balance is read from that history alone.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dp.errors import AccountError, BudgetError
from dp.ledger import Chain, Entry, Ledger, Sign, Verify, read_lines

LOCK_SECONDS = 30


@dataclass(frozen=True)
class Budget:
    """An amount of privacy loss."""

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        if not (0 <= self.epsilon < math.inf and 0 <= self.delta < math.inf):
            raise BudgetError(f"Epsilon and delta must be finite and not negative; got {self}.")

    def __str__(self) -> str:
        return f"epsilon {self.epsilon:g}, delta {self.delta:g}"


@dataclass(frozen=True)
class Reservation:
    """One approved run. `cost` is None for a run without privacy, which no budget can describe."""

    run: str
    cost: Budget | None
    group: str | None
    released: bool = False
    closed: bool = False

    @property
    def counts(self) -> bool:
        """Whether the run has released something or still may."""
        return self.released or not self.closed


@dataclass
class Balance:
    """What an account's history comes to. `runs` is keyed by each run's one-use nonce."""

    budget: Budget = Budget(0, 0)
    lost: Budget = Budget(0, 0)
    policy: dict[str, Any] = field(default_factory=dict)
    groups: list[str] = field(default_factory=list)
    runs: dict[str, Reservation] = field(default_factory=dict)
    history: list[Entry] = field(default_factory=list)

    @classmethod
    def from_entries(cls, entries: Iterable[Entry]) -> Balance:
        balance = cls()
        for entry in entries:
            balance._apply(entry)
        return balance

    def spent(self, group: str | None = None) -> Budget:
        """What one person in `group` has paid at most; without a group, any person."""
        if group is None and self.groups:
            each = [self.spent(name) for name in self.groups]
            return Budget(max(b.epsilon for b in each), max(b.delta for b in each))
        runs = [run for run in self.runs.values() if run.counts and run.group in (None, group)]
        costs = [self.lost, *(run.cost for run in runs if run.cost)]
        return Budget(_sum(c.epsilon for c in costs), _sum(c.delta for c in costs))

    def left(self, group: str | None = None) -> Budget:
        spent = self.spent(group)
        return Budget(
            max(_sum([self.budget.epsilon, -spent.epsilon]), 0.0),
            max(_sum([self.budget.delta, -spent.delta]), 0.0),
        )

    @property
    def unbounded(self) -> bool:
        """Whether a run without privacy has released something, so that `spent` is not all."""
        return any(run.cost is None and run.released for run in self.runs.values())

    def check(self, nonce: str, cost: Budget | None, group: str | None = None) -> None:
        """Raise unless this run could be reserved now."""
        if nonce in self.runs:
            raise AccountError(
                "This site has already approved a run with this roster, and a roster serves one "
                "run only. Ask the organiser for a new roster."
            )
        if group is not None and group not in self.groups:
            known = ", ".join(map(repr, self.groups)) or "none"
            raise AccountError(f"No group of people {group!r} is declared (declared: {known}).")
        left = self.left(group)
        if cost and (cost.epsilon > left.epsilon or cost.delta > left.delta):
            raise BudgetError(
                f"The run needs {cost}, but of this site's lifetime budget ({self.budget}) only "
                f"{left} is left. Ask for a plan that needs less, or raise the lifetime budget."
            )

    def _apply(self, entry: Entry) -> None:
        self.history.append(entry)
        match entry["kind"]:
            case "open":
                self.budget, self.policy = Budget(**entry["budget"]), entry["policy"]
                self.lost = Budget(**entry["lost"]) if entry["lost"] else self.lost
            case "budget":
                self.budget = Budget(**entry["budget"])
            case "policy":
                self.policy = entry["policy"]
            case "group":
                self.groups.append(entry["group"])
            case "approval":
                cost = Budget(**entry["cost"]) if entry["cost"] else None
                self.runs[entry["nonce"]] = Reservation(entry["run"], cost, entry["group"])
            case "release":
                self.runs[entry["nonce"]] = replace(self.runs[entry["nonce"]], released=True)
            case "close" | "withdrawal":
                self.runs[entry["nonce"]] = replace(self.runs[entry["nonce"]], closed=True)


def read_balance(path: Path, verify: Verify) -> Balance:
    """Verify an account with the site's present public key, and write nothing."""
    _require(path)
    chain = Chain(path, _across_renewals(path, verify))
    return Balance.from_entries(map(chain.follow, read_lines(path)))


class Account:
    """Changes an account. Each call locks and rereads the file, so processes may share it."""

    def __init__(self, path: Path, sign: Sign, verify: Verify, software: str) -> None:
        self.path, self._sign, self._verify, self._software = path, sign, verify, software

    def create(
        self, budget: Budget, policy: Mapping[str, Any], who: str, lost: Budget | None = None
    ) -> None:
        """Start the account. After a loss, `lost` is the most that the old one could have spent."""
        _check_lifetime(budget)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock():
            ledger = self._ledger()
            if ledger.length:
                raise AccountError(f"{self.path} already holds an account, and a site has one.")
            charged = asdict(lost) if lost else None
            ledger.append("open", who=who, budget=asdict(budget), policy=dict(policy), lost=charged)

    def balance(self) -> Balance:
        with self._open() as (_, balance):
            return balance

    def reserve(
        self,
        nonce: str,
        run: str,
        cost: Budget | None,
        who: str,
        purpose: str,
        group: str | None = None,
    ) -> Entry:
        """Approve a run and set its cost aside, or record the refusal and raise."""
        with self._open() as (ledger, balance):
            try:
                balance.check(nonce, cost, group)
            except (AccountError, BudgetError) as error:
                ledger.append("refusal", who=who, run=run, reason=str(error))
                raise
            return ledger.append(
                "approval",
                who=who,
                run=run,
                nonce=nonce,
                cost=asdict(cost) if cost else None,
                group=group,
                purpose=purpose,
            )

    def refuse(self, run: str, who: str, reason: str) -> None:
        self._record("refusal", who=who, run=run, reason=reason)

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

    def close(self, nonce: str, reason: str) -> None:
        """End a run. If it released nothing, it costs nothing; its nonce stays used."""
        self._end("close", nonce, reason=reason)

    def withdraw(self, nonce: str, who: str, reason: str) -> None:
        """End a run at a person's wish, at the same cost as `close`."""
        self._end("withdrawal", nonce, who=who, reason=reason)

    def set_budget(self, budget: Budget, who: str, reason: str) -> None:
        _check_lifetime(budget)
        self._record("budget", who=who, budget=asdict(budget), reason=reason)

    def set_policy(self, policy: Mapping[str, Any], who: str, reason: str) -> None:
        self._record("policy", who=who, policy=dict(policy), reason=reason)

    def declare_group(self, group: str, who: str, reason: str) -> None:
        """Declare people who are in no other group. A run with no group is charged to all."""
        with self._open() as (ledger, balance):
            if group in balance.groups:
                raise AccountError(f"The group {group!r} is already declared in {self.path}.")
            ledger.append("group", who=who, group=group, reason=reason)

    def renew_key(self, sign: Sign, verify: Verify, key: str, who: str) -> None:
        """Check the history with the old key, then adopt it with the new one, named by `key`."""
        _require(self.path)
        with self._lock():
            old = _across_renewals(self.path, self._verify)
            Ledger(self.path, sign, old, self._software).append("key", who=who, key=key)
            self._sign, self._verify = sign, verify

    def _end(self, kind: str, nonce: str, **fields: str) -> None:
        with self._open() as (ledger, balance):
            if not self._reservation(balance, nonce).closed:
                ledger.append(kind, nonce=nonce, **fields)

    def _reservation(self, balance: Balance, nonce: str) -> Reservation:
        if nonce not in balance.runs:
            raise AccountError(f"{self.path} holds no approval of this run. Approve it first.")
        return balance.runs[nonce]

    def _record(self, kind: str, **fields: Any) -> None:
        with self._open() as (ledger, _):
            ledger.append(kind, **fields)

    def _ledger(self) -> Ledger:
        verify = _across_renewals(self.path, self._verify) if self.path.exists() else self._verify
        return Ledger(self.path, self._sign, verify, self._software)

    @contextmanager
    def _open(self) -> Iterator[tuple[Ledger, Balance]]:
        _require(self.path)
        with self._lock():
            ledger = self._ledger()
            yield ledger, Balance.from_entries(ledger.entries())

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


def _across_renewals(path: Path, verify: Verify) -> Verify:
    """A verifier that lets pass the lines before the last renewal of the key.

    The renewal is signed with the present key and holds their hash, so it vouches for them.
    """
    lines = list(read_lines(path))
    renewal = max((i for i, line in enumerate(lines) if _is_renewal(line)), default=0)
    asked = itertools.count()  # a chain asks once for each line, in order
    return lambda message, signature: next(asked) < renewal or verify(message, signature)


def _is_renewal(line: bytes) -> bool:
    try:
        return json.loads(line)["kind"] == "key"
    except (ValueError, TypeError, KeyError, RecursionError):
        return False  # and the chain will refuse it


def _check_lifetime(budget: Budget) -> None:
    if budget.delta >= 1:
        raise BudgetError(
            f"A lifetime delta of {budget.delta:g} promises nothing; keep it below 1."
        )


def _sum(values: Iterable[float]) -> float:
    """Add as decimals, so that 0.1 and 0.2 fit a budget of 0.3."""
    return float(sum(Fraction(str(value)) for value in values))
