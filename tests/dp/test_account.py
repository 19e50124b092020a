import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from dp.account import Account, Budget, read_balance, salvage
from dp.account_keys import handover
from dp.errors import AccountError, BudgetError, LedgerError
from dp.ledger import Ledger
from protocol.keys import verify_signature
from tests.support.signer import Signer

KEY = Signer()


def handle(path, key=KEY):
    return Account(path, key.public, key.sign, verify_signature, "test 1")


def reserve(account, nonce, epsilon, group=None, delta=1e-5):
    account.reserve(
        nonce, f"run {nonce}", Budget(epsilon, delta), "record", "officer", "a study", group
    )


@pytest.fixture
def account(tmp_path):
    account = handle(tmp_path / "account.jsonl")
    account.create(Budget(10, 1e-4), {"masks": True}, "officer")
    return account


def test_runs_add_up_and_what_does_not_fit_is_refused_on_the_record(account):
    reserve(account, "a", 3)
    reserve(account, "b", 4)
    for epsilon, delta in ((3.001, 1e-5), (1, 9e-5)):
        with pytest.raises(BudgetError, match="only epsilon 3, delta 8e-05 is left"):
            reserve(account, "c", epsilon, delta=delta)
    balance = read_balance(account.path, KEY.public, verify_signature)
    assert balance.left() == Budget(3, 8e-5)
    assert [(entry["kind"], entry["who"]) for entry in balance.history[3:]] == [
        ("refusal", "officer")
    ] * 2


def test_decimal_costs_fill_a_budget_exactly(account):
    account.set_budget(Budget(0.3, 2e-5), "operator", "stricter")
    reserve(account, "a", 0.1)
    reserve(account, "b", 0.2)
    assert account.balance().left() == Budget(0, 0)


def test_only_a_run_that_released_nothing_is_refunded(account):
    reserve(account, "quiet", 3)
    reserve(account, "used", 4)
    account.mark_released("used")
    with pytest.raises(AccountError, match="can join it"):
        reserve(account, "quiet", 1)
    account.close("quiet", "never started")
    account.withdraw("used", "operator", "consent changed")
    assert account.balance().spent() == Budget(4, 1e-5)
    for nonce in ("quiet", "used"):
        with pytest.raises(AccountError, match="withdrawn or closed"):
            account.mark_released(nonce)
        with pytest.raises(AccountError, match="already approved"):
            reserve(account, nonce, 1)
    with pytest.raises(AccountError, match="no approval"):
        account.mark_released("unknown")


def test_a_run_without_privacy_is_remembered(account):
    account.reserve("a", "run", None, "record", "officer", "a baseline")
    assert not account.balance().unbounded
    account.mark_released("a")
    assert account.balance().unbounded


def test_separate_groups_pay_apart_and_all_pay_for_a_run_on_everyone(account):
    reserve(account, "before", 2)
    with pytest.raises(AccountError, match="No group"):
        reserve(account, "a", 1, "children")
    for group in ("children", "adults"):
        account.declare_group(group, "officer", "separate wards")
    reserve(account, "a", 7, "children")
    reserve(account, "b", 5, "adults")
    balance = account.balance()
    assert [balance.left(group).epsilon for group in ("children", "adults", None)] == [1, 3, 1]
    with pytest.raises(BudgetError):
        reserve(account, "everyone", 2)


def test_a_missing_or_emptied_account_is_never_made_anew(account):
    with pytest.raises(AccountError, match="already holds"):
        account.create(Budget(99, 0.1), {}, "operator")
    for lose in (lambda: account.path.write_bytes(b""), account.path.unlink):
        lose()
        with pytest.raises(AccountError, match="missing or empty"):
            reserve(account, "a", 1)
    assert not account.path.exists()


def test_a_lost_account_starts_again_with_the_worst_case_charged(tmp_path):
    account = handle(tmp_path / "account.jsonl")
    account.create(Budget(12, 2e-4), {}, "officer", lost=Budget(10, 1e-4))
    assert account.balance().left() == Budget(2, 1e-4)


def test_history_survives_renewals_and_still_cannot_be_edited(account):
    reserve(account, "a", 3)
    keys = {"second": Signer(), "third": Signer()}
    for name, key in keys.items():
        account.renew_key(key.public, key.sign, "operator")
        account.set_policy({"after": name}, "operator", "review")
    balance = handle(account.path, key).balance()
    assert (balance.left().epsilon, balance.policy) == (7, {"after": "third"})
    assert balance.keys == [signer.public for signer in (KEY, *keys.values())]
    with pytest.raises(AccountError, match="present key"):
        handle(account.path).balance()
    account.path.write_bytes(account.path.read_bytes().replace(b'"epsilon":3', b'"epsilon":1'))
    with pytest.raises(LedgerError):
        read_balance(account.path, key.public, verify_signature)


@pytest.mark.parametrize("forgery", ["no old key", "no new key", "another place", "opened again"])
def test_a_renewal_needs_both_keys(account, forgery):
    new, stranger = Signer(), Signer()
    signer = KEY if forgery == "no new key" else new
    ledger = Ledger(account.path, signer.sign, KEY.verify, "test 1", name="account")
    old = stranger if forgery == "no old key" else KEY
    head = "0" * 64 if forgery == "another place" else ledger.head
    kind = "open" if forgery == "opened again" else "key"
    ledger.append(kind, **handover(KEY.public, old.sign, new.public, head))
    with pytest.raises(LedgerError, match="line 2"):
        read_balance(account.path, new.public, verify_signature)


def test_a_damaged_account_still_shows_what_came_before_the_damage(account):
    reserve(account, "a", 3)
    reserve(account, "b", 4)
    account.path.write_bytes(account.path.read_bytes().replace(b'"epsilon":4', b'"epsilon":5'))
    assert salvage(account.path, verify_signature).spent() == Budget(3, 1e-5)


def test_approvals_at_the_same_moment_cannot_overspend(account):
    def fits(nonce):
        try:
            reserve(handle(account.path), str(nonce), 3)
        except BudgetError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(fits, range(8))) == 3
    assert account.balance().left().epsilon == 1


@pytest.mark.parametrize("amounts", [(-1, 0), (math.nan, 0), (math.inf, 0), (1, -1e-5), (1, 1)])
def test_a_meaningless_budget_is_refused(account, amounts):
    with pytest.raises(BudgetError):
        account.set_budget(Budget(*amounts), "operator", "a slip")
