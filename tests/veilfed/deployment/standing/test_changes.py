"""Persons who decide, parties that stop, and rosters that change."""

import json
import threading

import pytest

import veilfed
from protocol.errors import Refused
from tests.support.network import eventually
from tests.support.patients import patients
from tests.support.standing import DATA, TRAINING, question
from veilfed.deployment.loopback import ANALYST, COORDINATOR
from veilfed.deployment.rosters import spoken
from veilfed.deployment.standing import conductor, data_sets, refresher
from veilfed.deployment.standing.site_service import _SiteService
from veilfed.errors import VeilfedError


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(conductor, "AWAY_SECONDS", 1.5)


def test_persons_decide_and_one_refusal_does_not_stop_the_rest(parties, command):
    view = parties.serve().submit(question(), purpose="Smoking")
    assert parties.pending(view) == ["No standing rule covers it."] * 4
    assert "Purpose: Smoking" in command("runs", view.id, "--home", parties.home("a").path)[1]
    parties.stop(COORDINATOR)
    for site in "abc":
        assert (
            command("approve", view.id, "--by", "Dr Rossi", "--home", parties.home(site).path)[0]
            == 0
        )
    assert (
        command("refuse", view.id, "--reason", "Not ours", "--home", parties.home("d").path)[0] == 0
    )
    view = parties.serve(COORDINATOR).ended(view)
    assert (view.state, view.sites) == ("finished", ["a", "b", "c"])
    assert view.answers["d"].reason == "Not ours"
    audit = veilfed.audit_folder(parties.out / "runs" / view.id)
    assert audit.ok and audit.sites["a"].approval.approver == "Dr Rossi"
    parties.at_rest()
    assert parties.spent() == [1, 1, 1, 0]


def test_a_new_rule_approves_what_waits_and_a_revoked_one_no_more(parties):
    view = parties.serve().submit(question())
    parties.pending(view)
    parties.allow_all()
    assert parties.ended(view).state == "finished"
    veilfed.revoke(1, reason="Closed", home=parties.home("a").path)
    view = parties.submit(question())
    assert parties.pending(view, "a") == ["No standing rule covers it."]
    parties.analyst.cancel(view.id)
    parties.at_rest()
    assert parties.spent() == [1] * 4


def test_a_site_that_is_away_holds_nobody_up_and_settles_when_it_is_back(parties):
    parties.allow_all()
    # An attempt that would fail without the site waits for it, up to the deadline.
    view = parties.serve(COORDINATOR, deadline=8).serve(*"abcd").submit(TRAINING | {"rounds": 60})
    eventually(lambda: parties.analyst.run(view.id).round)
    parties.stop("d")
    view = parties.ended(view)
    assert (view.state, view.owed) == ("finished", ["d"])
    assert veilfed.status(parties.home("d").run(view.id).path)["state"] == "stopped"
    assert parties.ended(parties.submit(question())).sites == ["a", "b", "c"]
    parties.serve("d").at_rest()
    own = parties.home("d").run(view.id)
    assert veilfed.audit_folder(own.path, coordinator=parties.out / "runs" / view.id).ok
    assert own.model.read_bytes() == parties.home("a").run(view.id).model.read_bytes()


def test_a_run_outlasts_restarts_a_new_export_and_a_withdrawal(parties, monkeypatch):
    monkeypatch.setattr(data_sets, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(refresher, "STALE_LOOK_SECONDS", 0.2)
    parties.allow_all()
    view = parties.serve().submit(TRAINING | {"rounds": 150, "privacy": {"max_releases": 160}})
    eventually(lambda: parties.analyst.run(view.id).round)
    parties.stop(COORDINATOR, "a")
    folder = data_sets.folder_of(parties.home("b"), parties.home("b").decisions().data_sets[DATA])
    before = (folder / data_sets.SNAPSHOT).read_bytes()
    for site in "ab":
        patients(950, 7).to_csv(parties.data(site), index=False)
    veilfed.refresh_dataset(DATA, home=parties.home("a").path)
    eventually(lambda: (folder / data_sets.SNAPSHOT).read_bytes() != before)
    assert veilfed.withdraw(view.id, reason="Consent", home=parties.home("d").path)
    view = parties.serve(COORDINATOR, "a").ended(view)
    assert view.state == "finished"
    audit = veilfed.audit_folder(parties.out / "runs" / view.id)
    assert audit.ok and list(audit.withdrawals) == ["d"]
    parties.at_rest()
    (left,) = parties.home("d").checked_balance().runs.values()
    (stayed,) = parties.home("a").checked_balance().runs.values()
    assert left.settled and 0 < left.divergence < stayed.divergence


def test_sites_join_leave_and_renew_their_keys(parties, command):
    def accept(*sites, digest=None):
        for site in sites:
            eventually(parties.home(site).roster_file("offered").exists)
            eventually(
                lambda s=site: command("join", *digest, "--home", parties.home(s).path)[0] == 0
            )

    parties.allow_all()
    parties.serve()
    veilfed.keygen("e", budget=10, home=parties.home("e").path)
    veilfed.renew_keys(home=parties.home("b").path)
    digest = parties.new_roster("abce", [ANALYST])
    veilfed.join(parties.roster, digest=digest, home=parties.home("e").path)
    parties.sizes, parties.tables["e"] = dict.fromkeys("abce", 900), patients(900, 9)
    parties.add_data("e")
    parties.allow("e", DATA, 8, 100)
    view = parties.serve("e").submit(question())
    assert parties.pending(view, *"abc") == ["This site has yet to accept roster 2."] * 3
    with pytest.raises(VeilfedError, match="by phone with b, e"):
        veilfed.join(home=parties.home("a").path)
    accept(*"abc", digest=["--digest", spoken(digest)])
    assert parties.ended(view).sites == ["a", "b", "c", "e"]
    parties.new_roster("abe", [ANALYST])
    accept(*"abe", digest=[])  # no key is new
    assert parties.ended(parties.submit(question())).sites == ["a", "b", "e"]
    parties.at_rest(*"abcde")
    with pytest.raises(VeilfedError, match="has accepted roster 3"):
        veilfed.join(parties.folder / "roster-2.json", digest=digest, home=parties.home("a").path)


def test_a_removed_analyst_loses_the_queue_and_the_rules(parties):
    parties.allow("a", DATA, 8, 100)
    request, _ = parties.serve().request(question())
    view = parties.submit(question())
    parties.pending(view, *"bcd")
    parties.new_roster("abcd", [])
    state = parties.out / "queue" / view.id / "state.json"
    eventually(lambda: "no longer on the roster" in json.loads(state.read_text())["reason"])
    with pytest.raises(Refused, match="does not hold this card"):
        parties.analyst.submit(request, {})
    veilfed.join(parties.roster, home=parties.home("a").path)
    assert not parties.home("a").decisions().rules
    parties.at_rest()
    assert parties.spent() == [0] * 4


def test_a_roster_must_follow_the_accepted_one(parties, command):
    cards = {"coordinator": parties.home(COORDINATOR).card, "analysts": []}
    for name, sites, previous in [("x", "abc", "roster"), ("y", "abd", "roster"), ("z", "ab", "y")]:
        members = [parties.home(site).card for site in sites]
        veilfed.make_federation(
            sites=members, out=f"{name}.json", previous=f"{previous}.json", **cards
        )
    veilfed.join("x.json", home=parties.home("a").path)
    for site, roster, cause in [("a", "z", "another roster 2"), ("d", "x", "no site named d")]:
        with pytest.raises(VeilfedError, match=cause):
            veilfed.join(f"{roster}.json", home=parties.home(site).path)
    code, *said = command("join", "x.json", "--digest", "0" * 32, "--home", parties.home("b").path)
    assert code == 1 and "not the one given" in said[1]
    assert spoken(parties.home("a").decisions().roster)[:9] not in "".join(said)


@pytest.mark.parametrize("forged", [{"divergence": 0.001}, {"rule": 7}, {"epsilon": 9}])
def test_the_audit_recomputes_the_charge_and_the_rule(parties, forged):
    parties.allow_all()
    parties.serve().ended(parties.submit(question()))
    parties.at_rest()
    parties.stop("a")
    home = parties.home("a")
    entries, account = home.checked_balance().history, home.open_account()
    lines = home.account.read_bytes().splitlines(keepends=True)
    first = next(entry["index"] for entry in entries if entry["kind"] == "rule")
    home.account.write_bytes(b"".join(lines[:first]))
    header = {"version", "ledger", "index", "previous", "time", "software", "signature"}
    for entry in entries[first:]:
        if entry["kind"] == "rule" and "epsilon" in forged:
            entry["terms"]["epsilon"] = 0.5
        if entry["kind"] == ("close" if "divergence" in forged else "approval"):
            entry |= forged
        account.record(**{key: value for key, value in entry.items() if key not in header})
    audit = veilfed.audit_folder(home.path)
    causes = " ".join(map(str, [*audit.problems, *audit.runs[0].problems]))
    expected = {
        "divergence": "ledger comes to",
        "rule": "not in force",
        "epsilon": "allows epsilon 0.5",
    }
    assert audit.verdict == "failed" and expected[next(iter(forged))] in causes


def test_news_that_comes_as_a_wait_times_out_is_not_lost(parties, monkeypatch):
    class Late(threading.Event):
        """Every other wait that it could answer has just timed out."""

        missed = False

        def wait(self, timeout):
            if told := super().wait(timeout):
                self.missed = not self.missed
            return told and not self.missed

    begin = _SiteService.serve

    def serve(service, *arguments):
        service._news = Late()
        begin(service, *arguments)

    monkeypatch.setattr(_SiteService, "serve", serve)
    parties.allow_all()
    parties.serve()
    assert [parties.ended(parties.submit(question())).state for _ in range(2)] == ["finished"] * 2
