import shutil

import pytest

import veilfed
from dp.account import Account
from tests.support.deployment import Deployment, plan_with, unchanged
from tests.support.patients import patients_task
from veilfed import VeilfedError


@pytest.fixture
def parties(tmp_path):
    return Deployment(tmp_path)


def test_an_approval_reserves_the_cost_and_says_who_and_why(parties):
    parties.approve("a")
    entry = parties.history("a")[-1]
    assert (entry["kind"], entry["who"], entry["purpose"]) == ("approval", "officer", "A test")
    assert b'"approver":"officer"' in parties.run("a").ledger("a").read_bytes()
    assert parties.status("a")["left"]["epsilon"] < 0.01


def test_an_approval_serves_one_run(parties):
    parties.approve("a")
    with pytest.raises(VeilfedError, match="already approved"):
        parties.approve("a")
    assert parties.history("a")[-1]["kind"] == "refusal"


def test_a_plan_over_the_budget_is_refused_until_the_budget_is_raised(parties):
    parties.approve("a")
    parties.next_roster()
    with pytest.raises(VeilfedError, match="lifetime budget"):
        parties.approve("a")
    veilfed.change_account(
        budget=6, reason="The board agreed", by="board", home=parties.home("a").path
    )
    parties.approve("a")
    decisions = [(entry["kind"], entry["who"]) for entry in parties.history("a")[-3:]]
    assert decisions == [("refusal", "officer"), ("budget", "board"), ("approval", "officer")]


def test_costs_per_record_and_per_person_are_not_added_unless_the_policy_allows(parties):
    home = parties.home("a").path
    veilfed.change_account(budget=9, reason="Three studies", home=home)
    parties.approve("a")
    parties.next_roster(plan_with(privacy={"unit": "site"}))
    parties.approve("a")
    parties.next_roster(plan_with(task=patients_task() | {"id": "patient"}))
    with pytest.raises(VeilfedError, match=r"one person by .patient., and run .* one record"):
        parties.approve("a")
    veilfed.change_account(policy={"units": "mixed"}, reason="One row a patient", home=home)
    parties.approve("a")
    units = [entry["unit"] for entry in parties.history("a") if entry["kind"] == "approval"]
    assert units == ["record", "site", "person"]
    assert "per record and per person by 'patient'" in parties.status("a")["mixed_units"]


def test_costs_per_patient_and_per_visit_are_not_added(parties):
    veilfed.change_account(budget=9, reason="Three studies", home=parties.home("a").path)
    for column in ("patient_id", "Patient_ID"):
        parties.next_roster(plan_with(task=patients_task() | {"id": column}))
        parties.approve("a")
    assert parties.status("a")["mixed_units"] is None
    parties.next_roster(plan_with(task=patients_task() | {"id": "visit_id"}))
    with pytest.raises(VeilfedError, match=r"by 'visit_id', and run .* by 'patient_id'"):
        parties.approve("a")


def test_another_digest_is_refused(parties):
    with pytest.raises(VeilfedError, match="not the one given"):
        parties.approve("a", plan=plan_with(rounds=4))
    with pytest.raises(VeilfedError, match="all 32 characters"):
        parties.approve("a", digest="")
    assert parties.status("a")["runs"] == []


@pytest.mark.parametrize(
    ("tables", "cause", "policy"),
    [
        ({"privacy": {"enabled": False}}, "no differential privacy", {"noise": "none"}),
        ({"aggregation": {"protection": "none"}}, "no masks", {"protection": "none"}),
    ],
)
def test_the_default_policy_wants_noise_and_masks(tmp_path, tables, cause, policy):
    parties = Deployment(tmp_path, **tables)
    with pytest.raises(VeilfedError, match=cause):
        parties.approve("a")
    assert cause in parties.history("a")[-1]["reason"]
    veilfed.change_account(policy=policy, reason="A baseline", home=parties.home("a").path)
    parties.approve("a")


@pytest.mark.parametrize(
    "policy", [{"noise": "local"}, {"protection": "masks+he"}, {"min_sites": 4}, {"colluders": 2}]
)
def test_a_stricter_policy_also_stops_an_approved_run(tmp_path, policy):
    parties = Deployment(tmp_path, privacy={"noise": "shared"})
    parties.approve("a")
    veilfed.change_account(policy=policy, reason="New rules", home=parties.home("a").path)
    with pytest.raises(VeilfedError, match=f"asks for {next(iter(policy))}"):
        veilfed.run_site(**parties.arguments("a"))


def test_a_bad_change_changes_nothing(parties):
    home = parties.home("a")
    with unchanged(home.account), pytest.raises(VeilfedError, match="Did you mean 'noise'"):
        veilfed.change_account(budget=9, policy={"noize": "local"}, reason="x", home=home.path)


def test_a_site_runs_only_what_it_approved(parties):
    with pytest.raises(VeilfedError, match="has not approved"):
        veilfed.run_site(**parties.arguments("a"))
    parties.approve("a")
    with pytest.raises(VeilfedError, match="was changed"):
        veilfed.run_site(**parties.arguments("a", plan=plan_with(privacy={"epsilon": 30})))


def test_a_changed_factory_is_refused_before_it_runs(tmp_path):
    (tmp_path / "mine.py").write_text("def build(shape, outputs): ...\n")
    parties = Deployment(tmp_path, model={"factory": "mine:build"})
    parties.approve("a")
    (tmp_path / "mine.py").write_text("raise SystemExit\ndef build(shape, outputs): ...\n")
    with pytest.raises(VeilfedError, match="was changed"):
        veilfed.run_site(**parties.arguments("a"))


@pytest.mark.parametrize(("name", "cause"), [("a", "another card for a"), ("e", "no site named e")])
def test_other_keys_cannot_take_a_place_on_the_roster(parties, name, cause):
    veilfed.keygen(name, budget=9, home=parties.home("other").path)
    with pytest.raises(VeilfedError, match=cause):
        parties.approve("other")


def test_withdrawing_before_any_release_costs_nothing(parties):
    parties.approve("a")
    assert not veilfed.withdraw(parties.digest[:8], reason="No", home=parties.home("a").path)
    assert parties.status("a")["left"]["epsilon"] == 3
    assert parties.status("a")["runs"][0]["state"] == "withdrawn"
    with pytest.raises(VeilfedError, match="withdrawn"):
        veilfed.run_site(**parties.arguments("a"))


def test_a_missing_account_is_never_made_again(parties):
    home = parties.home("a")
    home.account.unlink()
    with pytest.raises(VeilfedError, match="missing"):
        parties.approve("a")
    with pytest.raises(VeilfedError, match="already holds keys"):
        veilfed.keygen("a", budget=3, home=home.path)
    assert not home.account.exists()


@pytest.mark.parametrize("lost", ["account.jsonl", "identity.key", "everything"])
def test_recovery_charges_the_whole_old_budget(parties, lost):
    home = parties.home("a").path
    parties.approve("a")
    with pytest.raises(VeilfedError, match="nothing to recover"):
        veilfed.recover("a", old_budget=0, budget=5, home=home)
    shutil.rmtree(home) if lost == "everything" else (home / lost).unlink()
    veilfed.recover("a", old_budget=3, budget=5, home=home)
    assert parties.status("a")["left"] == {"epsilon": 2, "delta": 1e-4}
    with pytest.raises(VeilfedError, match="another card for a"):
        veilfed.run_site(**parties.arguments("a"))


def test_keys_are_not_renewed_under_an_open_run(parties):
    parties.approve("a")
    with pytest.raises(VeilfedError, match="still open"):
        veilfed.renew_keys(home=parties.home("a").path)


def test_an_interrupted_renewal_is_completed_by_the_next(parties, monkeypatch):
    home, renew = parties.home("a"), Account.renew_key
    old = home.identity.card

    def renew_and_crash(*arguments):
        renew(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Account, "renew_key", renew_and_crash)
        veilfed.renew_keys(home=home.path)
    veilfed.renew_keys(home=home.path)
    assert parties.home("a").identity.card != old
    assert [entry["kind"] for entry in parties.history("a")] == ["open", "key"]
