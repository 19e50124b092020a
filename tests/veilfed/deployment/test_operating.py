"""What an operator meets: withdrawals, second copies, wrong sizes, and what the status says."""

import errno
import json
import os
import shutil
import threading

import pandas as pd
import pytest

import veilfed
from protocol.client import Client
from tests.support.audited import sign_again
from tests.support.deployment import Deployment, Interruption, interrupt_after, unchanged
from tests.support.network import PATIENCE, eventually
from tests.support.patients import patients
from veilfed import VeilfedError
from veilfed.cli.status import _run_lines
from veilfed.deployment.loopback import COORDINATOR
from veilfed.federation.site.updates import HeldUpdates

PAIR = {"a": 100, "b": 100}
BRIEFLY = 0.05


def approved(folder, *sizes, **tables):
    parties = Deployment(folder, *sizes, **tables)
    parties.approve_all()
    return parties


def events(parties, party):
    lines = (parties.run(party).path / "events.jsonl").read_text().splitlines()
    return [json.loads(line)["event"] for line in lines]


def withdraw(parties, site):
    return veilfed.withdraw(parties.digest, reason="Consent ended", home=parties.home(site).path)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_nobody_waits_for_a_site_that_withdrew(tmp_path, asynchronous):
    parties = approved(tmp_path, aggregation={"asynchronous": asynchronous})

    def leave(entry):
        if entry["round"] == 1:
            withdraw(parties, "a")
            said = str(sites[0].exception(PATIENCE))
            assert "withdrawn" in said and "has been told" in said

    running = parties.coordinate(on_attempt=leave, gather=10 * PATIENCE)
    sites = [parties.join(site) for site in parties.sizes]
    summary, hub = running.result(PATIENCE), parties.run(COORDINATOR)
    assert (summary["status"], summary["failed_attempts"]) == ("finished", 0)
    assert (summary["withdrawn"], summary["without_model"]) == (["a"], [])
    assert parties.status("a")["runs"][0]["state"] == "withdrawn"
    # Threads share their loggers, so the other parties' events can follow in the same file.
    endings = [e for e in events(parties, "a") if e in ("withdrawn", "failed", "finished")]
    assert endings == ["withdrawn"]
    assert veilfed.write_report(hub.path).verdict == "verified"
    page = (hub.path / "report.html").read_text("utf-8")
    assert "a withdrew." in page and "a dropped out" not in page

    def blame_another(lines):
        next(line for line in lines if line["kind"] == "withdrawal")["site"] = "b"

    sign_again(hub.log, parties.home(COORDINATOR).identity, blame_another)
    assert "did not sign this withdrawal" in veilfed.audit_folder(hub.path).problems[0].reason


def test_a_withdrawal_that_leaves_too_few_ends_the_run(tmp_path):
    parties = approved(tmp_path, PAIR)

    def leave(entry):
        assert withdraw(parties, "a")
        sites[0].exception(PATIENCE)

    running = parties.coordinate(on_attempt=leave)
    sites = [parties.join(site) for site in PAIR]
    assert "after a withdrew" in running.result(PATIENCE)["reason"]
    assert (sites[1].result(PATIENCE)["state"], parties.run("b").model.exists()) == (
        "ended early",
        True,
    )
    (run,) = parties.status("a")["runs"]
    assert (run["sites"]["a"]["releases"], run["charged"]["epsilon"]) == (1, 3)


def test_a_site_that_never_joined_can_say_that_it_withdrew(tmp_path):
    parties = approved(tmp_path)
    withdraw(parties, "d")
    with pytest.raises(VeilfedError, match="could not be told"):
        veilfed.run_site(**parties.arguments("d", connect="127.0.0.1:1"))
    running, hub = parties.coordinate(gather=10 * PATIENCE), parties.run(COORDINATOR).path
    sites = [parties.join(site) for site in "abc"]
    eventually(lambda: veilfed.status(hub).get("waiting_for") == ["d"])
    assert veilfed.status(hub)["state"] == "waiting"
    with unchanged(parties.run("d").ledger("d")), pytest.raises(VeilfedError, match="been told"):
        veilfed.run_site(**parties.arguments("d"))
    assert running.result(PATIENCE)["withdrawn"] == ["d"]
    assert {site.result(PATIENCE)["state"] for site in sites} == {"finished"}


def test_sites_go_with_their_model_while_the_coordinator_waits_for_another(tmp_path):
    parties = approved(tmp_path)
    stopped = parties.coordinate(gather=BRIEFLY, on_attempt=interrupt_after(3))
    sites = [parties.join(site) for site in "abc"]
    assert isinstance(stopped.exception(PATIENCE), Interruption)
    running, hub = parties.coordinate(gather=10 * PATIENCE), parties.run(COORDINATOR).path
    assert {site.result(PATIENCE)["state"] for site in sites} == {"finished"}
    eventually(lambda: veilfed.status(hub).get("waiting_for") == ["d"])
    assert parties.join("d").result(PATIENCE)["state"] == "finished"
    assert not running.result(PATIENCE)["without_model"]


def test_a_stale_copy_of_a_home_does_not_stop_the_site(tmp_path):
    parties, go = approved(tmp_path, PAIR), threading.Event()
    copy = shutil.copytree(tmp_path / "a", tmp_path / "copy")
    running = parties.coordinate(on_attempt=lambda entry: go.wait(PATIENCE))
    sites = [parties.join(site) for site in PAIR]
    eventually(lambda: veilfed.status(parties.run(COORDINATOR).path).get("round") == 1)
    stale = parties.join("a", home=copy, wait=1)
    assert "Another process is connected" in str(stale.exception(PATIENCE))
    go.set()
    assert {site.result(PATIENCE)["state"] for site in sites} == {"finished"}
    assert running.result(PATIENCE)["failed_attempts"] == 0
    assert events(parties, COORDINATOR).count("second copy of a site refused") == 1


@pytest.mark.parametrize("rows", [12, 3000])
@pytest.mark.parametrize("command", [veilfed.check_site, veilfed.run_site])
def test_data_far_from_its_declared_size_is_refused(tmp_path, command, rows):
    parties = approved(tmp_path, PAIR)
    with pytest.raises(VeilfedError, match=f"holds {rows:,} records, but the roster declares 100"):
        command(**parties.arguments("a", data=patients(rows), connect="127.0.0.1:1"))
    assert not withdraw(parties, "a")


def test_a_site_shows_its_datas_warnings_and_logs_none_of_them(tmp_path):
    parties = approved(tmp_path, PAIR)
    table = patients(150)
    table.loc[0, "age"] = 10**6
    table.to_csv(parties.data("a"), index=False)
    with parties:
        assert parties.start("a", "127.0.0.1:1", "--wait", BRIEFLY).wait() == 1
    for warning in ("outside the range", "holds 150 records"):
        assert parties.output("a").count(warning) == 1
        assert warning not in (parties.run("a").path / "events.jsonl").read_text()
    assert parties.output("a").count("cannot connect yet") <= 1


def test_a_restart_logs_no_release_of_its_own(tmp_path):
    parties = approved(tmp_path, PAIR)
    running = parties.coordinate(on_attempt=interrupt_after(1))
    for party in (*[parties.join(site, wait=BRIEFLY) for site in PAIR], running):
        assert party.exception(PATIENCE)
    parties.complete()
    assert events(parties, "a").count("released") == 2 * 3  # threads share their loggers


def test_a_full_disk_reads_as_a_failure(tmp_path, monkeypatch):
    parties = approved(tmp_path, PAIR)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    running = parties.coordinate(on_attempt=lambda _: monkeypatch.setattr(os, "fsync", full))
    sites = [parties.join(site, wait=BRIEFLY) for site in PAIR]
    assert "No space left" in str(running.exception(PATIENCE))
    assert all(site.exception(PATIENCE) for site in sites)
    for party in (COORDINATOR, "a"):
        assert veilfed.status(parties.run(party).path)["state"] == "failed"


def test_a_site_that_restarts_between_rounds_costs_the_others_nothing(tmp_path, monkeypatch):
    parties, clients, serve = approved(tmp_path, PAIR), {}, Client.serve

    def noted(client, handle):
        clients[client._dialer.identity.name] = client
        return serve(client, handle)

    def restart(entry):
        if entry["round"] == 1:
            clients["a"].stop()
            assert sites[0].exception(PATIENCE)
            sites[0], old = parties.join("a"), clients["a"]
            eventually(lambda: clients["a"] is not old and clients["a"].connected)

    monkeypatch.setattr(Client, "serve", noted)
    running = parties.coordinate(on_attempt=restart)
    sites = [parties.join(site) for site in PAIR]
    assert running.result(PATIENCE)["failed_attempts"] == 0
    assert {
        site.result(PATIENCE)["sites"][name]["releases"]
        for site, name in zip(sites, PAIR, strict=True)
    } == {3}


def test_a_site_that_hangs_in_training_does_not_outlast_the_wait(tmp_path, monkeypatch):
    parties, go = approved(tmp_path, PAIR, aggregation={"asynchronous": True}), threading.Event()
    monkeypatch.setattr(HeldUpdates, "train", lambda *_: go.wait(PATIENCE))
    running = parties.coordinate(deadline=0.2, wait=0.2)
    sites = [parties.join(site, wait=BRIEFLY) for site in PAIR]
    assert "Only 0 sites" in str(running.exception(PATIENCE))
    go.set()
    assert all(site.exception(PATIENCE) for site in sites)


def test_the_status_of_a_killed_party_follows_its_ledgers(tmp_path):
    parties = approved(tmp_path, PAIR)
    parties.complete()
    path = parties.run(COORDINATOR).path / "status.json"
    behind = {"state": "running", "round": 0, "sites": {"a": {"releases": 0}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | behind))
    found = veilfed.status(path.parent)
    assert (found["state"], found["round"], found["sites"]["a"]["releases"]) == (
        "interrupted",
        3,
        3,
    )


def test_a_site_learns_why_its_weight_was_cut_and_the_status_gives_an_interval(tmp_path, caplog):
    parties = approved(tmp_path, dict.fromkeys("abc", 1000), rounds=8, training={"local_steps": 5})
    table = pd.read_csv(parties.data("a"))
    table["ill"] = table["ill"].map({"yes": "no", "no": "yes"})
    table.to_csv(parties.data("a"), index=False)
    running = parties.coordinate()
    sites = [parties.join(site) for site in parties.sizes]
    ends = [site.result(PATIENCE)["sites"] for site in sites]
    assert running.result(PATIENCE)["lowered"] == {"a": {"quality": 0.1, "lowered_by": "upright"}}
    assert "coded the other way round" in ends[0]["a"]["notice"] and "notice" not in ends[1]["b"]
    # Once by the site, and once by the coordinator.
    assert sum("a: Its weight is cut" in record.getMessage() for record in caplog.records) == 2

    hub = veilfed.status(parties.run(COORDINATOR).path)
    interval, shown = hub["validation_interval"], "\n".join(_run_lines(hub))
    assert interval["low"] < hub["validation_accuracy"] < interval["high"] < interval["low"] + 0.1
    assert "Accuracy at 2 sites after round 7: " in shown and ends[0]["a"]["notice"] in shown
    own = parties.run("a").path
    veilfed.write_report(own)
    assert "coded the other way round" in (own / "report.html").read_text("utf-8")
