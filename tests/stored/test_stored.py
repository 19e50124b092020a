"""What users stored with a release opens whole, and what they left halfway goes on."""

import json
import queue
import tarfile
from pathlib import Path

import pytest

import veilfed
from protocol.keys import Card, Identity
from tests.stored.keys import private_keys
from tests.support.network import PATIENCE, in_background

SITES = ("a", "b", "c")


@pytest.fixture(params=["0.1.0"], autouse=True)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for name in ("hub", *SITES):
        certificate = Card.from_json(Path(name, "card.json").read_text()).certificate
        Identity(name, *private_keys(name), certificate).save(Path(name))
    return json.loads(Path("expected.json").read_text())


def go_on(name, **options):
    files, addresses = (f"{name}.toml", f"{name}.json"), queue.Queue()
    options |= {"listen": "127.0.0.1:0", "on_listening": addresses.put, "wait": PATIENCE}
    hub = in_background(lambda: veilfed.run_coordinator(*files, out=name, home="hub", **options))
    hub.add_done_callback(lambda _: addresses.put(None))
    address = str(addresses.get(timeout=PATIENCE) or hub.result())
    sites = [
        in_background(
            lambda site=site: veilfed.run_site(
                *files, data=f"{site}.csv", connect=address, home=site, wait=PATIENCE
            )
        )
        for site in SITES
    ]
    return [Path(site.result(PATIENCE)["folder"]) for site in sites], hub.result(PATIENCE)


@pytest.mark.parametrize("name", ["finished", "counted", "simulated", "statistics", "evaluation"])
def test_a_finished_run_verifies_and_gets_its_report(name):
    assert veilfed.write_report(name).verdict == "verified"


def but_for_rounding(results):
    """Epsilon is the root of an equation, which is found to twelve digits."""
    return results | {"epsilon": pytest.approx(results["epsilon"], rel=1e-12)}


def test_results_and_models_read_as_they_did(stored):
    for name in ("counted", "statistics", "evaluation"):
        assert veilfed.read_results(name) == but_for_rounding(stored[name])
    found = veilfed.predict("finished", "a.csv")["probability_yes"]
    assert found == pytest.approx(stored["predictions"], abs=1e-6)


def test_a_home_keeps_its_budget_and_takes_a_new_run():
    assert veilfed.status("a")["left"]["epsilon"] == 30 - 6 * 3
    audit = veilfed.audit_folder("a")
    assert sorted(run.verdict for run in audit.runs) == ["unfinished"] * 4 + ["verified"] * 2
    assert "per person by 'patient'" in veilfed.status("a")["mixed_units"]
    cards = {f"{site}/card.json": 60 for site in SITES}
    digest = veilfed.make_roster("plan.toml", coordinator="hub/card.json", sites=cards, out="new")
    veilfed.approve("plan.toml", "new", digest=digest, purpose="A test", home="a")
    # What 0.1.0 summed stays deducted, and the rest holds far more than its 9 runs at epsilon 1.
    assert veilfed.status("a")["left"]["epsilon"] == 30 - 7 * 3
    assert veilfed.status("a")["runs_left_at_epsilon_1"] > 50
    assert not veilfed.write_report("a").problems
    assert Path("a", "report.html").read_text("utf-8").count("Purpose:") == 7


@pytest.mark.parametrize("name", ["halfway", "halfway-shared", "halfway-sealed", "halfway-count"])
def test_a_run_that_was_left_halfway_resumes(name):
    folders, summary = go_on(name)
    assert (summary["status"], summary["failed_attempts"]) == ("finished", 0)
    assert veilfed.audit_folder(name).ok
    for folder in folders:
        assert veilfed.audit_folder(folder, coordinator=name).ok
        assert (folder / f"{'sums' if 'count' in name else 'model'}.safetensors").is_file()
    if "count" in name:
        found = veilfed.read_results(name)
        assert abs(found["count"]["value"] - 180) < 4 * found["noise_deviation"]


def test_a_run_that_was_left_halfway_hands_out_its_model():
    folders, summary = go_on("halfway", end_now=True)
    assert (summary["rounds"], veilfed.audit_folder("halfway").verdict) == (2, "verified")
    model = Path("halfway/model.safetensors").read_bytes()
    assert all((folder / "model.safetensors").read_bytes() == model for folder in folders)


def test_a_site_whose_data_reads_otherwise_now_releases_nothing_and_gets_its_model():
    lines = Path("a.csv").read_text().splitlines()
    Path("a.csv").write_text("\n".join(lines[:-1]))
    (folder, *_), _ = go_on("halfway", end_now=True)
    audit = veilfed.audit_folder(folder)
    assert (
        audit.ok and len(audit.sites["a"].spends) == 2 and (folder / "model.safetensors").exists()
    )


def test_a_changed_plan_does_not_pass_for_the_stored_one():
    plan = Path("halfway.toml")
    plan.write_text(plan.read_text().replace("rounds = 4", "rounds = 5"))
    with pytest.raises(veilfed.VeilfedError, match="was changed"):
        veilfed.run_site(plan, "halfway.json", data="a.csv", connect="127.0.0.1:1", home="a")


def test_a_sweep_keeps_its_runs_and_takes_more(stored):
    options = {"vary": {"rounds": [1, 2]}, "jobs": 1}
    done = []
    again = veilfed.sweep(
        "plan.toml", "sweep", seeds=1, on_run=lambda *_: done.append(1), **options
    )
    assert again == stored["sweep"] and not done
    assert veilfed.sweep("plan.toml", "sweep", seeds=2, baselines=False, **options)["failed"] == 0


def test_a_finished_count_can_be_handed_out_again(stored):
    options = {"out": "counted", "home": "hub", "listen": "127.0.0.1:0"}
    veilfed.run_coordinator("counted.toml", "counted.json", **options)
    assert veilfed.audit_folder("counted").ok
    assert veilfed.read_results("counted") == but_for_rounding(stored["counted"])
