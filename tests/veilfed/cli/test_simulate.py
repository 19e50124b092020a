import json
import subprocess
import sys

import pytest
import torch

import veilfed
from tests.support.federation import blobs
from veilfed.reports.summary import Progress

PLAN = """rounds = 3
[task]
label = "sick"
classes = ["no", "yes"]
[task.columns]
a = { range = [-5, 5] }
b = { range = [-5, 5] }
[simulation]
data = "records.csv"
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    x, y = blobs(2000, features=2)
    rows = [f"{a},{b},{['no', 'yes'][label]}" for (a, b), label in zip(x, y, strict=True)]
    (tmp_path / "records.csv").write_text("\n".join(["a,b,sick", *rows]))
    (tmp_path / "plan.toml").write_text(PLAN)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_seed_repeats_the_model_across_processes_interfaces_and_cores(folder):
    # A user's own files of these names must not hide our packages.
    for name in ("dp", "protocol"):
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    command = [
        sys.executable,
        "-m",
        "veilfed",
        "simulate",
        "plan.toml",
        "--out",
        "a",
        "--seed",
        "5",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    torch.set_num_threads(3)
    try:
        summary = veilfed.simulate("plan.toml", "b", seed=5)
    finally:
        torch.set_num_threads(1)
    veilfed.simulate("plan.toml", "c", seed=6)

    a, b, c = ((folder / run / "model.safetensors").read_bytes() for run in "abc")
    assert a == b != c
    assert json.loads((folder / "a/summary.json").read_text()) == {"version": 1, **summary}
    assert "Results are in a" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "privacy.epsilonn=1"], "Did you mean 'epsilon'"),
        (["--set", "task.columns.age={range=[0,1]}"], "age"),
        (["--set", 'task.classes=["no","maybe"]'], "yes"),
        (["--set", "privacy.epsilon=1e-9"], "Epsilon must lie between"),
        (["--set", "simulation.sites=1"], "Too few sites"),
        (["--set", "aggregation.cohort=9"], "only 4 sites"),
        (["--set", "aggregation.min_sites=2"], "from 3 to 4"),
        (["--set", "simulation.data=[red]gone.csv"], "[red]gone.csv"),
        (["--out", "."], "already in use"),
        (["--out", "plan.toml"], "already in use"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(folder, command, arguments, message):
    code, out, errors = command("simulate", "plan.toml", "--out", "a", *arguments)

    assert (code, out) == (1, "")
    assert message in errors.partition("Error: ")[2]
    assert sorted(path.name for path in folder.iterdir()) == ["plan.toml", "records.csv"]
    assert (folder / "plan.toml").read_text() == PLAN


def test_a_run_without_one_good_round_fails_and_names_the_remedy(folder, command):
    settings = ["--seed", "1", "--set", "simulation.dropouts=0.95"]
    code, _, errors = command("simulate", "plan.toml", "--out", "a", *settings)
    assert code == 1
    assert "Raise privacy.max_releases" in errors
    assert "the model is untrained" in errors


def test_ctrl_c_says_what_is_left(folder, command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "__call__", interrupt)
    code, out, errors = command("simulate", "plan.toml", "--out", "a")
    assert (code, out) == (130, "")
    assert "does not resume" in errors


def test_a_damaged_roster_is_named(folder, command):
    command("simulate", "plan.toml", "--out", "a", "--set", "rounds=1")
    (folder / "a/roster.json").write_text("[]")
    assert "roster.json: " in command("predict", "a", "records.csv")[2]


def test_a_budget_without_the_simulations_data_asks_for_sizes(folder, command):
    (folder / "records.csv").unlink()
    assert "'records.csv', is not here. Give --roster" in command("budget", "plan.toml")[2]


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "veilfed", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "scipy", "grpc", "matplotlib"}
