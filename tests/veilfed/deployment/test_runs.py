import errno
import json
import os
import re
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file
from torch import nn

import veilfed
from dp.sgd.objective import seeded_torch
from tests.support.deployment import (
    SIZES,
    Deployment,
    Interruption,
    interrupt_after,
    plan_with,
    unchanged,
)
from tests.support.network import PATIENCE, eventually
from tests.support.patients import patients
from veilfed import VeilfedError
from veilfed.agreement.run_folder import result_digest
from veilfed.data.tasks import task_for
from veilfed.deployment import coordinator_process
from veilfed.deployment.connection import is_serving
from veilfed.deployment.loopback import COORDINATOR
from veilfed.deployment.rosters import agree
from veilfed.federation.noise.local import LocalNoise

PAIR = {"a": 100, "b": 100}
# What a test waits for a site that it has stopped on purpose.
BRIEFLY = 0.05


def approved(folder, sizes=SIZES, **tables):
    parties = Deployment(folder, sizes, **tables)
    parties.approve_all()
    return parties


def interrupted(parties):
    """Round 1 is done, the coordinator is gone and the sites have given up."""
    running = parties.coordinate(on_attempt=interrupt_after(1))
    sites = [parties.join(site, wait=BRIEFLY) for site in parties.sizes]
    assert isinstance(running.exception(PATIENCE), Interruption)
    for site in sites:
        assert "No connection" in str(site.exception(PATIENCE))
    return parties


def models(parties):
    return {parties.run(site).model.read_bytes() for site in parties.sizes}


@pytest.mark.parametrize("noise", ["local", "shared"])
@pytest.mark.parametrize("protection", ["masks", "masks+he"])
def test_every_site_ends_with_the_model_and_its_ledger(tmp_path, noise, protection):
    parties = approved(tmp_path, privacy={"noise": noise}, aggregation={"protection": protection})
    summary, hub = parties.complete(), parties.run(COORDINATOR)
    assert (summary["status"], summary["rounds"], len(models(parties))) == ("finished", 3, 1)
    assert hub.model.exists() == (protection == "masks")
    assert veilfed.audit_folder(hub.path).ok
    assert veilfed.audit_folder(parties.run("a").path, coordinator=hub.path).ok
    assert [path.parent.parent.name for path in tmp_path.glob("a/**/split.json")] == ["private"]
    (run,) = parties.status("a")["runs"]
    assert run["state"] == veilfed.status(hub.path)["state"] == "finished"
    assert run["sites"]["a"]["epsilon"] == summary["sites"]["a"]["epsilon"] > 0


def test_a_run_resumes_only_on_the_same_data(tmp_path):
    parties = interrupted(approved(tmp_path, PAIR))
    hub = parties.run(COORDINATOR)
    assert veilfed.status(hub.path)["state"] == "failed"
    assert not hub.summary.exists()
    assert not veilfed.audit_folder(hub.path).ok
    with pytest.raises(VeilfedError, match="not what this run began with"):
        veilfed.run_site(**parties.arguments("a", data=patients(100, seed=9)))
    summary = parties.complete(test=patients(50))
    assert (summary["rounds"], summary["failed_attempts"]) == (3, 0)
    assert "accuracy" in summary["test"]
    assert veilfed.audit_folder(hub.path).ok


def test_a_cut_or_deleted_ledger_stops_the_site_with_no_coordinator_to_show_it(tmp_path):
    parties = interrupted(approved(tmp_path, PAIR))
    ledger = parties.run("a").ledger("a")
    ledger.write_bytes(b"".join(ledger.read_bytes().splitlines(keepends=True)[:-1]))
    with unchanged(ledger), pytest.raises(VeilfedError, match="lacks a line 3"):
        veilfed.run_site(**parties.arguments("a"))
    ledger.unlink()
    with pytest.raises(VeilfedError, match="deleted"):
        veilfed.run_site(**parties.arguments("a"))
    assert not ledger.exists()


def test_the_organiser_can_end_a_run_that_cannot_go_on(tmp_path):
    parties = interrupted(approved(tmp_path, PAIR))
    with pytest.raises(VeilfedError, match="Only 0 sites"):
        parties.coordinate(gather=BRIEFLY, wait=BRIEFLY).result(PATIENCE)
    summary = parties.complete(end_now=True)
    assert (summary["status"], summary["rounds"], len(models(parties))) == ("ended early", 1, 1)
    assert parties.status("a")["runs"][0]["state"] == "ended early"


def test_a_finished_approval_releases_nothing_to_a_second_coordinator(tmp_path):
    parties = approved(tmp_path, PAIR)
    parties.complete()
    with unchanged(parties.run("a").ledger("a")):
        summary = parties.complete(out=tmp_path / "again")
    assert summary["rounds"] == 0


def test_a_new_run_follows_renewed_keys_and_starts_from_the_old_model(tmp_path):
    parties = approved(tmp_path, PAIR)
    parties.complete()
    start = parties.run(COORDINATOR).model
    veilfed.renew_keys(home=parties.home("a").path)
    for site in PAIR:
        veilfed.change_account(budget=7, reason="A second study", home=parties.home(site).path)
    still = {"local_steps": 1, "learning_rate": 1e-9}
    parties.next_roster(plan_with(model={"name": "linear", "weights": str(start)}, training=still))
    parties.approve_all()
    parties.complete(out=tmp_path / "second")
    before, after = (veilfed.load_model(tmp_path / name) for name in ("run", "second"))
    torch.testing.assert_close(after.state_dict(), before.state_dict())
    # The plain sum would leave 1.
    assert 2 < parties.status("a")["left"]["epsilon"] < 3.5
    audit = veilfed.audit_folder(parties.home("a").path)
    assert (audit.ok, len(audit.runs)) == (True, 2)


def test_a_site_with_another_plan_is_refused_and_the_rest_finish(tmp_path):
    parties, changed = Deployment(tmp_path), plan_with(rounds=30)
    for site in "abc":
        parties.approve(site)
    parties.approve("d", plan=changed, digest=agree(changed, parties.roster).digest)
    running = parties.coordinate(gather=BRIEFLY)
    with pytest.raises(VeilfedError, match="the plan, the roster or a model file differs"):
        veilfed.run_site(**parties.arguments("d", plan=changed))
    for site in [parties.join(site) for site in "abc"]:
        assert site.result(PATIENCE)["state"] == "finished"
    assert running.result(PATIENCE)["without_model"] == ["d"]
    assert veilfed.audit_folder(parties.run(COORDINATOR).path).ok


def test_a_full_disk_stops_a_site_before_its_upload(tmp_path, monkeypatch):
    parties, sync = approved(tmp_path, PAIR), os.fsync
    ledger = parties.run("a").ledger("a")

    def fail_on_a_spend(descriptor):
        if (
            os.path.samestat(os.fstat(descriptor), ledger.stat())
            and b"spend" in ledger.read_bytes()
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_on_a_spend)
    monkeypatch.setattr(coordinator_process, "RECONNECT_GRACE_SECONDS", BRIEFLY)
    running = parties.coordinate(on_attempt=interrupt_after(1))
    stopped, _ = (parties.join(site, wait=BRIEFLY) for site in PAIR)
    assert "Free some disk space" in str(stopped.exception(PATIENCE))
    assert isinstance(running.exception(PATIENCE), Interruption)
    attempt = json.loads(parties.run(COORDINATOR).log.read_text().splitlines()[-1])
    assert attempt["dropped"] == {"a": "It did not answer with its upload."}
    assert not veilfed.withdraw(parties.digest, reason="No room", home=tmp_path / "a")


def test_checks_and_status_of_a_live_run_spend_nothing(tmp_path):
    parties, passed, go = approved(tmp_path, PAIR), [], threading.Event()
    running = parties.coordinate(on_attempt=lambda entry: go.wait(PATIENCE))
    hub = parties.run(COORDINATOR).path
    with unchanged(parties.run("a").ledger("a")), unchanged(parties.home("a").account):
        veilfed.check_site(**parties.arguments("a"), on_pass=passed.append)
    assert [line.split(":")[0] for line in passed] == [
        *("Keys", "Data", "Model", "Approval", "Connection")
    ]
    sites = [parties.join(site) for site in PAIR]
    eventually(lambda: veilfed.status(hub).get("round") == 1)
    assert (veilfed.status(hub)["state"], veilfed.status(hub)["connected"]) == ("running", [*PAIR])
    assert is_serving(hub, parties.address, None, parties.home(COORDINATOR).path)
    with pytest.raises(VeilfedError, match="already running"):
        veilfed.run_site(**parties.arguments("a"))
    go.set()
    for party in (running, *sites):
        party.result(PATIENCE)
    assert not is_serving(hub, parties.address, None, parties.home("a").path)


def test_parties_can_bring_a_module_and_a_table_from_python(tmp_path):
    parties = approved(tmp_path, PAIR, model={"name": "module"})
    (width,) = task_for(parties.run("a").read_agreement().plan.task).input_shape
    module = torch.nn.Linear(width, 2)
    running = parties.coordinate(model=module)
    for site in [parties.join(site, model=module, data=patients(90)) for site in PAIR]:
        site.result(PATIENCE)
    assert running.result(PATIENCE)["rounds"] == 3
    module.load_state_dict(safetensors.torch.load_file(parties.run("b").model))


def test_a_first_release_that_fails_is_still_charged(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    parties = approved(tmp_path, PAIR)
    monkeypatch.setattr(LocalNoise, "vector", fail)
    monkeypatch.setattr(coordinator_process, "RECONNECT_GRACE_SECONDS", BRIEFLY)
    running = parties.coordinate(on_attempt=interrupt_after(1))
    for site in [parties.join(site) for site in PAIR]:
        assert isinstance(site.exception(PATIENCE), MemoryError)
    assert isinstance(running.exception(PATIENCE), Interruption)
    assert parties.history("a")[-1]["kind"] == "release"


def test_a_personal_model_without_noise_stays_out_of_the_audited_folder(tmp_path):
    parties = approved(tmp_path, PAIR, aggregation={"strategy": "ditto"})
    running = parties.coordinate()
    ends = [site.result(PATIENCE) for site in [parties.join(site) for site in PAIR]]
    running.result(PATIENCE)
    (personal,) = tmp_path.glob("a/**/*NOT-FOR-SHARING*")
    assert (str(personal), personal.parent.parent.name) == (ends[0]["unshareable_model"], "private")


def test_a_check_fails_if_the_model_can_use_no_record(tmp_path):
    class Fussy(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) / (inputs[:, :1] < 100)

    parties = approved(tmp_path, PAIR, model={"name": "module"}, task={"classes": 2, "shape": [3]})
    data = np.full((99, 3), 1000, np.float32), np.zeros(99, np.int64)
    with pytest.raises(VeilfedError, match="failed on all"):
        veilfed.check_site(**parties.arguments("a", data=data, model=Fussy(3, 2)))


def test_sites_train_with_opacus_and_store_no_fine_times(tmp_path):
    parties = approved(tmp_path, PAIR)
    parties.complete()
    audit = veilfed.audit_folder(parties.run(COORDINATOR).path)
    assert audit.ok and [site.engines for site in audit.sites.values()] == [["opacus"]] * 2
    assert audit.epsilon < 2.9 and "guarantee is epsilon 2.99" in audit.headline
    for party in (COORDINATOR, "a"):
        for path in parties.run(party).path.rglob("*.jsonl"):
            assert not re.search(r'"seconds"|:\d\d\.\d+\+|overrun', path.read_text())


def test_with_encryption_no_digest_lets_the_coordinator_test_a_guess(tmp_path):
    parties = approved(tmp_path, PAIR, aggregation={"protection": "masks+he"})
    parties.complete()
    own = parties.run("a")
    values = load_file(own.model)
    seen = parties.run(COORDINATOR).ledger("a").read_text()
    assert result_digest(values, own.model_key.read_bytes()) in seen
    assert own.file_digest() not in seen and result_digest(values) not in seen
    assert veilfed.audit_folder(own.path, coordinator=parties.run(COORDINATOR).path).ok
    own.model.write_bytes(own.model.read_bytes()[:-4] + bytes(4))
    assert "not the model" in veilfed.audit_folder(own.path).problems[0].reason
    own.model_key.unlink()
    assert "cannot be checked" in veilfed.audit_folder(own.path).problems[0].reason


def test_a_site_whose_frozen_tensors_differ_stops_before_it_spends(tmp_path):
    def built(frozen_seed, own_seed):
        with seeded_torch(frozen_seed):
            frozen = nn.Linear(6, 8).requires_grad_(False)
        with seeded_torch(own_seed):
            return nn.Sequential(frozen, nn.Tanh(), nn.Linear(8, 2))

    parties = approved(tmp_path, model={"name": "module"})
    running = parties.coordinate(model=built(0, 0), gather=5, deadline=5)
    odd = parties.join("a", model=built(1, 0))
    others = [parties.join(site, model=built(0, seed)) for seed, site in enumerate("bcd")]
    with pytest.raises(VeilfedError, match="computes something other than the coordinator's"):
        odd.result(PATIENCE)
    assert {site.result(PATIENCE)["state"] for site in others} == {"finished"}
    assert running.result(PATIENCE)["sites"]["a"]["epsilon"] == 0
