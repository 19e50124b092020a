"""An auditor's slips, and what copying does to a folder, must not read as tampering."""

import codecs
import shutil

import pytest

from veilfed import audit_folder
from veilfed.agreement.agreement import plan_digest
from veilfed.errors import VeilfedError
from veilfed.reports.exports import to_dict


def through_windows(folder):
    for path in folder.rglob("*.json*"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))


def test_a_run_that_went_through_windows_and_a_mac_gives_the_same_audit(run):
    before = to_dict(audit_folder(run.path))
    through_windows(run.path)
    run.ledger("._s0").write_bytes(b"\0\5\26\7")
    assert before["ok"] and to_dict(audit_folder(run.path)) == before
    run.ledger("s1").write_bytes(run.ledger("s1").read_bytes().replace(b'"steps":2', b'"steps":1'))
    assert [problem.party for problem in audit_folder(run.path).problems] == ["s1"]


def test_a_home_that_went_through_windows_still_holds_its_account_to_its_ledgers(deployment):
    home = deployment.run("north").path.parents[1]
    through_windows(home)
    assert audit_folder(home).ok
    shutil.rmtree(home / "last-spends")
    account = home / "account.jsonl"
    account.write_bytes(b"".join(account.read_bytes().splitlines(keepends=True)[:2]))
    assert "shows no release" in audit_folder(home).problems[0].reason


def test_a_wrong_path_names_the_run_near_it(run, deployment, command):
    own = deployment.run("north").path
    for name, path, meant in (
        ("audit", run.ledger("s0"), run.path),
        ("audit", run.ledgers, run.path),
        ("audit", run.path.parent, run.path),
        ("report", own.parent, own),
    ):
        code, _, err = command(name, path)
        assert code == 1 and "Did you mean" in err and str(meant) in err.split("Did you")[1]


def test_a_home_with_keys_alone_is_not_called_faulty(deployment, tmp_path):
    (tmp_path / "keys").mkdir()
    shutil.copy(deployment.run("north").path.parents[1] / "card.json", tmp_path / "keys")
    with pytest.raises(VeilfedError, match="If that is a coordinator"):
        audit_folder(tmp_path / "keys")


def test_the_coordinators_folder_of_another_run_is_named(deployment, run):
    with pytest.raises(VeilfedError, match="for the same run"):
        audit_folder(deployment.run("north").path, coordinator=run.path)


def test_the_plan_digest_is_told_from_the_runs(run):
    with pytest.raises(VeilfedError, match="That is the plan digest"):
        audit_folder(run.path, plan_digest(run.read_agreement()))
