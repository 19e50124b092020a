"""A site's lifetime privacy account: what it allows in all, and what each run has reserved.

Runs add up by plain summation of epsilon and of delta, which stays valid when a later plan follows
from earlier results. The account is a ledger, and its balance is read from that history alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dp.account_keys import KeyChain, VerifyWith, handover
from dp.errors import AccountError, BudgetError, DpError
from dp.ledger import Chain, Entry, Ledger, Sign, read_lines

LOCK_SECONDS = 30
LEDGER_NAME = "account"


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

    def covers(self, other: Budget) -> bool:
        return self.epsilon >= other.epsilon and self.delta >= other.delta


def total(costs: Iterable[Budget]) -> Budget:
    costs = list(costs)
    return Budget(_sum(c.epsilon for c in costs), _sum(c.delta for c in costs))


def largest(costs: list[Budget]) -> Budget:
    """The least budget that covers each of these."""
    return Budget(max(c.epsilon for c in costs), max(c.delta for c in costs))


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

    @property
    def counts(self) -> bool:
        """Whether the run has released something or still may."""
        return self.released or not self.closed


@dataclass
class Balance:
    """What an account's history comes to.

    `runs` is keyed by each run's one-use nonce. `keys` are all that signed it, oldest first.
    """

    budget: Budget = Budget(0, 0)
    lost: Budget = Budget(0, 0)
    recovered: bool = False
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
        if group is None and self.groups:
            return largest([self.spent(name) for name in self.groups])
        runs = [run for run in self.runs.values() if run.counts and run.group in (None, group)]
        return total([self.lost, *(run.cost for run in runs if run.cost)])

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
        left = self.left(group)
        if cost and not left.covers(cost):
            raise BudgetError(
                f"The run needs {cost}, but of this site's lifetime budget ({self.budget}) only "
                f"{left} is left. Ask for a plan that needs less, or raise the lifetime budget."
            )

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
                self.runs[entry["nonce"]] = Reservation(
                    entry["run"], cost, entry["unit"], entry["group"], id_column=entry.get("id")
                )
            case "release":
                self.runs[entry["nonce"]] = replace(self.runs[entry["nonce"]], released=True)
            case "close" | "withdrawal":
                self.runs[entry["nonce"]] = replace(self.runs[entry["nonce"]], closed=True)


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
    """Changes an account. Each call locks and rereads the file, so processes may share it."""

    def __init__(
        self, path: Path, key: bytes, sign: Sign, verify: VerifyWith, software: str
    ) -> None:
        """`key` is the public key of `sign`."""
        self.path, self._key, self._sign = path, key, sign
        self._verify, self._software = verify, software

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
            return balance

    def reserve(
        self,
        nonce: str,
        run: str,
        cost: Budget | None,
        unit: str,
        who: str,
        purpose: str,
        group: str | None = None,
        id_column: str | None = None,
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
                unit=unit,
                id=id_column,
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

    def renew_key(self, key: bytes, sign: Sign, who: str) -> None:
        """Hand the account over to a new key, in a line that both keys sign."""
        _require(self.path)
        with self._lock():
            ledger = self._ledger(sign)
            ledger.append("key", who=who, **handover(self._key, self._sign, key, ledger.head))
            self._key, self._sign = key, sign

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

    def _ledger(self, sign: Sign) -> Ledger:
        signers = KeyChain(self._verify)
        ledger = Ledger(self.path, sign, signers, self._software, name=LEDGER_NAME)
        if ledger.length:
            _check_key(self.path, signers, self._key)
        return ledger

    @contextmanager
    def _open(self) -> Iterator[tuple[Ledger, Balance]]:
        _require(self.path)
        with self._lock():
            ledger = self._ledger(self._sign)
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


def _sum(values: Iterable[float]) -> float:
    """Add as decimals, so that 0.1 and 0.2 fit a budget of 0.3."""
    return float(sum(Fraction(str(value)) for value in values))
