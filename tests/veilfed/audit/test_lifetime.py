import json
import shutil

import pytest

from dp.lifetime import Budget
from protocol.keys import Identity
from tests.support.audited import MARKUP, SITES, change_lines, sign_again
from veilfed import audit_folder
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.identity import recover, renew_keys


def causes(result):
    return " ".join(str(problem) for problem in result.problems)


def test_the_coordinators_folder_a_sites_own_and_its_home_agree(deployment, command):
    whole = audit_folder(deployment.path / "run", deployment.digest)
    own = audit_folder(deployment.run("north").path, coordinator=deployment.path / "run")
    assert whole.ok and own.ok and own.sites == {"north": whole.sites["north"]}
    code, out, _ = command("audit", deployment.home("north").path, "--json")
    home = json.loads(out)
    assert code == 0 and home["lifetime"]["left"] == {"epsilon": 7, "delta": 9e-5}
    assert home["runs"][0]["sites"]["north"]["purpose"] == MARKUP
    _, out, _ = command("audit", deployment.home("north").path)
    assert "Lifetime account" in out and "approval" in out


def test_a_sites_folder_verifies_away_from_its_home(deployment, tmp_path):
    folder = shutil.copytree(deployment.run("north").path, tmp_path / "handed-over")
    result = audit_folder(folder)
    assert (result.verdict, result.own_site, result.account) == ("verified", "north", None)
    change_lines(folder / "ledgers" / "north.jsonl", lambda lines: lines[:3])
    assert "line 4: the file was cut" in causes(audit_folder(folder))
    # With the model gone too, only another party's record can tell.
    (folder / "model.safetensors").unlink()
    assert audit_folder(folder).verdict == "unfinished"
    assert "coordinator saw" in causes(audit_folder(folder, coordinator=deployment.path / "run"))


def test_a_history_signed_anew_shows_against_the_coordinators_heads(deployment):
    folder = deployment.run("north")
    sign_again(folder.ledger("north"), deployment.home("north").identity, lambda entries: None)
    deployment.home("north").last_spend_file(deployment.digest).unlink()
    assert audit_folder(folder.path).ok
    assert "rewritten" in causes(audit_folder(folder.path, coordinator=deployment.path / "run"))


@pytest.mark.parametrize("kept", [1, 3, None])
def test_the_account_shows_a_cut_or_deleted_ledger(deployment, kept):
    folder = deployment.run("north")
    folder.model.unlink()
    deployment.home("north").last_spend_file(deployment.digest).unlink()
    ledger = folder.ledger("north")
    ledger.unlink() if kept is None else change_lines(ledger, lambda lines: lines[:kept])
    assert "since the account shows" in causes(audit_folder(folder.path))


def test_the_copy_of_the_last_spend_shows_a_ledger_cut_during_a_run(deployment):
    home, folder = deployment.home("north"), deployment.run("north")
    folder.model.unlink()
    change_lines(home.account, lambda lines: lines[:-1])
    copy = home.last_spend_file(deployment.digest)
    copy.write_bytes(folder.ledger("north").read_bytes().splitlines()[4])
    change_lines(folder.ledger("north"), lambda lines: lines[:5])
    assert audit_folder(home.path).verdict == "unfinished"
    change_lines(folder.ledger("north"), lambda lines: lines[:3])
    assert "copy of a line 5" in causes(audit_folder(folder.path))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: lines[:1], "no approval of this run"),
        (lambda lines: lines[:2], "shows no release"),
        (lambda lines: [lines[0].replace(b'"epsilon":10', b'"epsilon":99'), *lines[1:]], "line 1"),
        (lambda lines: [], "missing or empty"),
    ],
)
def test_a_changed_account_fails(deployment, command, change, cause):
    change_lines(deployment.home("north").account, change)
    code, _, err = command("audit", deployment.home("north").path)
    assert code == 1 and cause in err


def test_a_deleted_run_fails_the_home(deployment):
    shutil.rmtree(deployment.run("north").path)
    assert "it is gone" in causes(audit_folder(deployment.home("north").path))


def test_old_runs_still_verify_with_new_keys_or_a_recovered_account(deployment):
    home = deployment.home("north")
    renew_keys(by="operator", home=home.path)
    assert audit_folder(home.path).ok
    home.account.unlink()
    recover("north", old_budget=10, budget=12, by="operator", home=home.path)
    result = audit_folder(home.path)
    assert result.ok and result.account.left().epsilon == 2
    assert "recovered account" in result.headline
    assert "No signature ties it" in result.runs[0].notes[-1]


@pytest.mark.parametrize("stand_in", ["another run", "the coordinator's", "another site's"])
def test_no_other_folder_can_stand_in_for_a_sites_own(deployment, stand_in):
    home, folder = deployment.home("north"), deployment.run("north").path
    if stand_in == "another run":
        source, cause = deployment.train("second").run("north").path, "named for another"
    elif stand_in == "another site's":
        source, cause = deployment.run("south").path, "not its folder"
    else:
        source, cause = deployment.path / "run", "only a coordinator's folder"
    assert audit_folder(home.path).ok
    shutil.rmtree(folder)
    shutil.copytree(source, folder)
    assert audit_folder(home.path).verdict == "failed"
    assert cause in causes(audit_folder(folder))


def test_the_last_spends_outlive_a_cut_account_and_deleted_runs(deployment):
    home = deployment.home("north")
    change_lines(home.account, lambda lines: lines[:1])
    shutil.rmtree(home.runs)
    assert f"no approval of run {deployment.digest[:16]}" in causes(audit_folder(home.path))


@pytest.mark.parametrize("own_name", [True, False])
def test_every_copy_of_a_last_spend_is_checked(deployment, command, own_name):
    home = deployment.home("north")
    copy = home.last_spend_file(deployment.digest if own_name else "0" * 64)
    copy.write_bytes(home.account.read_bytes().splitlines()[0])
    code, _, err = command("audit", home.path)
    assert code == 1 and str(copy) in err
    copy.write_bytes(b"")
    assert audit_folder(home.path).ok


@pytest.mark.parametrize("lost", [None, Budget(3, 1e-5)])
def test_an_account_made_without_the_sites_key_cannot_claim_its_run(deployment, lost):
    home, forger = deployment.home("north"), Identity.generate("north")
    nonce = deployment.run("north").read_agreement().roster.nonce
    home.account.unlink()
    home.card.write_text(forger.card.to_json())
    account = home.account_as(forger)
    account.create(Budget(100, 1e-3), {}, "board", lost)
    account.reserve(nonce, deployment.digest, Budget(3, 1e-5), [], unit="record")
    account.mark_released(nonce)
    account.close(nonce, "finished")
    assert audit_folder(home.path).verdict == "failed"
    assert "never signed it" in causes(audit_folder(deployment.run("north").path))


def test_a_sites_model_is_held_to_its_closing_entry(deployment):
    folder = deployment.run("north")
    folder.model.write_bytes(b"junk")
    (problem,) = audit_folder(folder.path).problems
    assert (problem.party, problem.place) == ("north", str(folder.model))


def test_a_coordinators_folder_cut_down_to_one_ledger_is_no_sites_own(deployment, command):
    folder = RunFolder(deployment.path / "run")
    for path in (folder.log, folder.checkpoint, folder.summary, *map(folder.ledger, SITES[1:])):
        path.unlink()
    # Another site's mark, under this site's name, is no help.
    mark = (deployment.run("south").path / "owner.json").read_text()
    (folder.path / "owner.json").write_text(mark.replace("south", "north"))
    code, _, err = command("audit", folder.path, "--roster-digest", deployment.digest)
    assert code == 1 and f"{folder.log}: the file was deleted" in err
