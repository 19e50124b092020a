import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import dp_accounting
import numpy as np
import pytest

from dp.account import Account, read_balance, salvage
from dp.account_keys import handover
from dp.accountant import Release, calibrate
from dp.errors import AccountError, BudgetError, LedgerError
from dp.ledger import Ledger
from dp.lifetime import Budget, renyi
from protocol.keys import verify_signature
from tests.support.signer import Signer

KEY = Signer()


def handle(path, key=KEY):
    return Account(path, key.public, key.sign, verify_signature, "test 1")


def noise_for(epsilon, delta=1e-5, rate=1.0, steps=1):
    return Release("train", rate, calibrate(epsilon, delta, rate, steps), steps)


def reserve(account, nonce, epsilon, group=None, delta=1e-5, releases=None):
    """By default with so little noise that only the plain sum can hold it."""
    releases = releases or [Release("train", 0.001, 0.1, 1)]
    cost, fields = Budget(epsilon, delta), {"unit": "record", "who": "officer"}
    account.reserve(nonce, f"run {nonce}", cost, releases, group, **fields)


def fill(account, epsilon, release, close_with=None):
    for number in itertools.count(len(account.balance().runs)):
        try:
            reserve(account, str(number), epsilon, releases=[release])
        except BudgetError:
            return number
        account.mark_released(str(number))
        account.close(str(number), "finished", [close_with or release])


@pytest.fixture
def account(tmp_path):
    account = handle(tmp_path / "account.jsonl")
    account.create(Budget(10, 1e-4), {"masks": True}, "officer")
    return account


def test_runs_add_up_and_what_does_not_fit_is_refused(account):
    reserve(account, "a", 3)
    reserve(account, "b", 4)
    for epsilon, delta in ((3.001, 1e-5), (1, 9e-5)):
        with pytest.raises(BudgetError, match="only epsilon 3, delta 8e-05 is left"):
            reserve(account, "c", epsilon, delta=delta)
    balance = read_balance(account.path, KEY.public, verify_signature)
    assert balance.left() == Budget(3, 8e-5)
    assert len(balance.runs) == 2


def test_decimal_costs_fill_a_budget_exactly(account):
    account.set_budget(Budget(0.3, 4e-5), "operator", "stricter")
    reserve(account, "a", 0.1)
    reserve(account, "b", 0.2)
    assert account.balance().left() == Budget(0, 2e-5)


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
    account.reserve("a", "run", None, [], unit="record")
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


def stock_accountant(releases, order):
    accountant = dp_accounting.rdp.RdpAccountant([order])
    for release in releases:
        step = dp_accounting.GaussianDpEvent(release.noise_multiplier)
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(release.sampling_rate, step), release.steps
        )
    return accountant


@pytest.mark.parametrize(("rate", "steps"), [(1.0, 8), (0.3, 200), (0.04, 480), (0.005, 5000)])
@pytest.mark.parametrize(("epsilon", "least"), [(1, 50), (3, 7)])
def test_a_usual_budget_holds_many_runs_and_the_stock_accountant_agrees(
    account, epsilon, least, rate, steps
):
    release = noise_for(epsilon, rate=rate, steps=steps)
    runs, balance = fill(account, epsilon, release), account.balance()
    assert runs >= least
    held, one_more = (
        stock_accountant([release] * count, balance.order).get_epsilon(5e-5)
        for count in (runs, runs + 1)
    )
    assert balance.spent().epsilon == pytest.approx(held, rel=1e-9)
    assert held <= 10 < one_more


def test_divergences_are_the_stock_accountants():
    rng = np.random.default_rng(0)
    for _ in range(200):
        rate, noise = 10 ** rng.uniform(-4, 0), 10 ** rng.uniform(-0.5, 1.5)
        release, order = Release("train", rate, noise, 100), int(rng.integers(2, 200))
        due = stock_accountant([release], order).rdp[0]
        assert renyi([release], order) == pytest.approx(due, rel=1e-4)
    scores = Release("validation", 1.0, 2.0, 3)
    assert renyi([scores, Release("train", 1.0, 2.0, 1)], 4) == 1.5


@pytest.mark.parametrize("budget", [Budget(8, 1e-4), Budget(8, 1e-5), Budget(8, 1.5e-5)])
@pytest.mark.parametrize(("rate", "steps"), [(1.0, 1), (0.001, 10_000)])
def test_one_run_may_take_a_whole_fresh_budget(tmp_path, budget, rate, steps):
    account = handle(tmp_path / "account.jsonl")
    account.create(budget, {}, "officer")
    assert fill(account, 8, noise_for(8, rate=rate, steps=steps)) == 1


def test_a_closed_run_keeps_only_the_releases_that_it_made(account):
    whole = noise_for(3, steps=40)
    assert fill(account, 3, whole, close_with=Release("train", 1.0, whole.noise_multiplier, 4)) > 60


def test_a_withdrawn_run_keeps_its_cap_until_it_is_settled_once(account):
    whole = noise_for(3, steps=40)
    reserve(account, "a", 3, releases=[whole])
    account.mark_released("a")
    account.withdraw("a", "officer", "consent ended")
    assert account.balance().runs["a"].divergence == renyi([whole], 3)
    for steps in (10, 1):
        account.close("a", "withdrawn", [Release("train", 1.0, whole.noise_multiplier, steps)])
        assert account.balance().runs["a"].divergence == pytest.approx(renyi([whole], 3) / 4)


def test_the_room_that_is_shown_is_the_room_that_there_is(account):
    reserve(account, "first", 3, releases=[noise_for(3)])
    room = account.balance().room(1)
    assert fill(account, 1, noise_for(1)) == 1 + room > 40


def test_a_raise_keeps_the_order(account):
    reserve(account, "a", 1, releases=[noise_for(1)])
    account.set_budget(Budget(100, 1e-4), "board", "more work")
    reserve(account, "b", 1, releases=[noise_for(1)])
    assert account.balance().order == 3


def test_what_an_older_account_summed_stays_deducted(account, tmp_path):
    cost = {"epsilon": 3, "delta": 1e-5}
    account.record("approval", run="old", nonce="old", cost=cost, unit="record", group=None)
    account.mark_released("old")
    account.close("old", "finished", [noise_for(0.1)])
    assert account.balance().spent() == Budget(3, 1e-5)
    rest = handle(tmp_path / "rest.jsonl")
    rest.create(Budget(7, 9e-5), {}, "officer")
    assert fill(account, 1, noise_for(1)) == 1 + fill(rest, 1, noise_for(1))
    assert account.balance().spent().epsilon == pytest.approx(3 + rest.balance().spent().epsilon)
