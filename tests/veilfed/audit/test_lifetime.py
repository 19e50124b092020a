import json
import shutil

import pytest

from tests.support.audited import MARKUP, change_lines, sign_again
from veilfed import audit_folder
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
    assert audit_folder(folder.path).ok
    assert "rewritten" in causes(audit_folder(folder.path, coordinator=deployment.path / "run"))


@pytest.mark.parametrize("kept", [1, 3, None])
def test_the_account_shows_a_cut_or_deleted_ledger(deployment, kept):
    folder = deployment.run("north")
    folder.model.unlink()
    ledger = folder.ledger("north")
    ledger.unlink() if kept is None else change_lines(ledger, lambda lines: lines[:kept])
    assert "since the account shows" in causes(audit_folder(folder.path))


def test_the_copy_of_the_last_spend_shows_a_ledger_cut_during_a_run(deployment):
    home, folder = deployment.home("north"), deployment.run("north")
    folder.model.unlink()
    change_lines(home.account, lambda lines: lines[:-1])
    copy = home.last_spend_file(deployment.digest)
    copy.parent.mkdir()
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
