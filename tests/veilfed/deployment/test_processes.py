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
from veilfed.deployment.loopback import COORDINATOR

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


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


@pytest.mark.parametrize(("kind", "seed"), [("masks+he", 2), ("masks --asynchronous", 3)])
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
