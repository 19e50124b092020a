import shutil

import pytest

import veilfed
from dp.lifetime import Budget
from protocol.keys import Identity
from tests.support.audited import PLAN, change_lines
from tests.support.deployment import unchanged
from veilfed import VeilfedError, audit_folder

# An account's lines after one run are: open, approval, release, close.
OPENED, APPROVED = 1, 2


@pytest.fixture
def home(deployment):
    return deployment.home("north")


def cut(path, kept):
    change_lines(path, lambda lines: lines[:kept])


def recover(home, old_budget, **options):
    veilfed.recover("north", old_budget=old_budget, budget=20, home=home.path, **options)


@pytest.mark.parametrize("kept", [OPENED, APPROVED])
@pytest.mark.parametrize("deleted", ["runs", "last-spends"])
def test_no_command_works_with_an_account_that_was_cut(deployment, home, kept, deleted):
    roster, digest = deployment.propose("next")
    cut(home.account, kept)
    shutil.rmtree(home.path / deleted)
    joining = {"data": "unread.csv", "connect": "127.0.0.1:0", "home": home.path}
    for act in (
        lambda: veilfed.approve(PLAN, roster, digest=digest, purpose="More", home=home.path),
        lambda: veilfed.withdraw(deployment.digest, reason="A refund", home=home.path),
        lambda: veilfed.run_site(PLAN, deployment.path / "run.json", **joining),
        lambda: veilfed.change_account(budget=20, reason="More", home=home.path),
        lambda: veilfed.renew_keys(home=home.path),
        lambda: veilfed.status(home.path),
    ):
        with unchanged(home.account), pytest.raises(VeilfedError, match="no longer covers"):
            act()
    assert audit_folder(home.path).verdict == "failed"
    recover(home, 10)
    assert veilfed.status(home.path)["left"]["epsilon"] == 10


def crash_before_the_mark(deployment, home):
    cut(home.account, APPROVED)
    cut(deployment.run("north").ledger("north"), 3)
    deployment.run("north").model.unlink()
    shutil.rmtree(home.path / "last-spends")


def test_a_crash_before_the_mark_blocks_nothing_and_refunds_nothing(deployment, home):
    crash_before_the_mark(deployment, home)
    assert audit_folder(home.path).verdict == "unfinished"
    assert veilfed.withdraw(deployment.digest, reason="No more", home=home.path)
    assert veilfed.status(home.path)["left"]["epsilon"] == 7
    assert audit_folder(home.path).ok


def test_a_spend_that_a_withdrawal_kept_from_leaving_costs_nothing(deployment, home):
    crash_before_the_mark(deployment, home)
    nonce = deployment.run("north").read_agreement().roster.nonce
    home.open_account().withdraw(nonce, "officer", "Just before the spend was written")
    assert veilfed.status(home.path)["left"]["epsilon"] == 10
    assert audit_folder(home.path).ok


def test_new_keys_are_not_made_beside_old_spends(home):
    shutil.rmtree(home.runs)
    for name in ("identity.key", "account.jsonl"):
        (home.path / name).unlink()
    with pytest.raises(VeilfedError, match="veilfed recover"):
        veilfed.keygen("north", budget=10, home=home.path)


@pytest.mark.parametrize("remains", ["account.jsonl", "runs", "last-spends"])
def test_recovery_charges_at_least_what_any_file_shows(home, remains):
    for name in {"identity.key", "account.jsonl", "runs", "last-spends"} - {remains}:
        (home.path / name).rename(home.path.parent / name)
    for too_little in ({"old_budget": 2.9}, {"old_budget": 3, "old_delta": 9e-6}):
        with pytest.raises(VeilfedError, match=r"at least epsilon (3\.000|2\.99\d), delta 1e-05"):
            recover(home, **too_little)
    assert not (home.path / "identity.key").exists()
    recover(home, 3, old_delta=1e-5)
    assert audit_folder(home.path).ok
    assert veilfed.status(home.path)["left"]["epsilon"] == 17


def test_a_second_recovery_adds_to_the_first_and_counts_each_run_once(deployment, home):
    home.account.unlink()
    recover(home, 10)
    deployment.train("second")
    cut(home.account, OPENED)
    with pytest.raises(VeilfedError, match="no approval of run"):
        veilfed.status(home.path)
    with pytest.raises(VeilfedError, match=r"at least epsilon (13\.000|12\.99\d), delta 0.00011"):
        recover(home, 12.9, old_delta=2e-4)
    recover(home, 13, old_delta=11e-5)
    assert audit_folder(home.path).ok


@pytest.mark.parametrize("remains", ["the old account", "the runs"])
def test_the_audit_fails_a_recovery_that_charged_too_little(home, remains):
    identity = Identity.generate("north")
    if remains == "the old account":
        home.set_aside(home.account, identity.card)
        for name in ("runs", "last-spends"):
            shutil.rmtree(home.path / name)
    else:
        home.account.unlink()
    home.card.write_text(identity.card.to_json())
    home.account_as(identity).create(Budget(10, 1e-4), {}, "officer", lost=Budget(0, 1e-4))
    (problem,) = audit_folder(home.path).problems
    assert "before it was recovered" in problem.reason
