"""Real processes on loopback."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import veilfed
from tests.support.deployment import Deployment
from tests.support.network import eventually, free_address
from veilfed.deployment.loopback import COORDINATOR, VEILFED

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


def test_the_demo_trains_audits_and_keeps_an_earlier_result(tmp_path):
    (tmp_path / "veilfed-demo-1").mkdir()
    environment = os.environ | {"VEILFED_HOME": str(tmp_path / "own-home")}
    done = subprocess.run(
        [*VEILFED, "demo"], cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Round 20/20" in done.stdout
    assert "Results are in veilfed-demo-2" in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["veilfed-demo-1", "veilfed-demo-2"]
    audit = veilfed.audit_folder(tmp_path / "veilfed-demo-2")
    assert audit.ok
    assert not audit.agreement.simulated
    # The noise is real and unseeded, so the bar is far below the usual result.
    assert json.loads((tmp_path / "veilfed-demo-2/summary.json").read_text())["test"]["auc"] > 0.8


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM to send")
def test_a_stopped_or_killed_party_does_not_look_successful(tmp_path):
    with Deployment(tmp_path) as parties:
        parties.approve("a")
        address, hub = free_address(), parties.run(COORDINATOR)
        site, coordinator = parties.start("a", address), parties.start(COORDINATOR, address)
        eventually(lambda: hub.holds_run and veilfed.status(hub.path).get("connected") == ["a"])

        coordinator.terminate()
        assert coordinator.wait() == 128 + signal.SIGTERM
        assert veilfed.status(hub.path)["state"] == "stopped"
        assert parties.output(COORDINATOR).endswith("The same command resumes.\n")

        eventually(lambda: "Nothing answers" in parties.output("a").partition("connection lost")[2])
        site.kill()
        site.wait()
        assert parties.status("a")["runs"][0]["state"] == "interrupted"
    events = map(json.loads, (hub.path / "events.jsonl").read_text().splitlines())
    assert ("site connected", "a") in [(event["event"], event.get("site")) for event in events]


@pytest.mark.parametrize(
    ("kind", "seed"), [("masks", 1), ("masks+he", 2), ("masks --asynchronous", 3)]
)
def test_runs_survive_seeded_faults(kind, seed):
    options = ["--faults", "5", "--seed", str(seed), "--protection", *kind.split()]
    done = subprocess.run(
        [sys.executable, BENCHMARKS / "faults.py", *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "All checks held for 5 faults" in done.stdout


def test_a_standing_federation_survives_seeded_kills():
    options = ["--runs", "5", "--kills", "1", "--neural", "1", "--seed", "1"]
    script = BENCHMARKS / "federation_faults.py"
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "All checks held" in done.stdout
