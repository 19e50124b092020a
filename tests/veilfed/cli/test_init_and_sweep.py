import csv
import importlib
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from tests.support.sweeps import InlineWorkers
from veilfed.sweeps import files


@pytest.fixture
def drafted(tmp_path, monkeypatch, command):
    """A plan for a file in which one record in ten says yes."""
    rng = np.random.default_rng(0)
    yes = rng.random(3000) < 0.1
    costs = np.exp(rng.normal(size=len(yes)) + 5 + 2 * yes)
    rows = [f"{at};{cost:.2f};{'yes' if yes[at] else 'no'}" for at, cost in enumerate(costs)]
    (tmp_path / "sample.csv").write_text("\n".join(["id;cost;y", *rows]).replace(".", ","))
    monkeypatch.chdir(tmp_path)
    code, plan, _ = command("init", "--from", "sample.csv", "--label", "y")
    assert code == 0
    (tmp_path / "plans").mkdir()
    (tmp_path / "plans/plan.toml").write_text(plan, encoding="utf-8")
    return yes


def test_from_a_sample_to_predictions_that_find_the_rare_outcome(drafted, command):
    settings = ["--seed", "0", "--set", "rounds=10"]
    assert command("simulate", "plans/plan.toml", "--out", "run", *settings)[0] == 0
    _, out, _ = command("predict", "run", "sample.csv")
    said = np.array([line["prediction"] == "yes" for line in csv.DictReader(out.splitlines())])
    assert said[drafted].mean() > 0.65
    assert said[~drafted].mean() < 0.3


def test_a_sweep_prints_its_table_and_fails_if_a_run_did(drafted, command, monkeypatch):
    module = importlib.import_module("veilfed.sweeps.sweep")
    monkeypatch.setattr(module, "open_workers", lambda *_: InlineWorkers())
    monkeypatch.setattr(files, "write_plots", lambda *_: None)
    start = ["sweep", "plans/plan.toml", "--out", "out", "--set", "rounds=1", "--no-baselines"]
    code, out, _ = command(*start, "--seeds", "2", "--vary", "privacy.epsilon=3")
    assert code == 0
    assert "epsilon=3" in out
    assert "On test records, 2 seeds" in out
    code, _, errors = command(*start, "--seeds", "1", "--vary", "privacy.epsilon=3,1e-300")
    assert code == 1
    assert "1 of the runs failed" in errors


def test_any_class_name_reaches_a_file_whatever_the_code_page(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    rows = (f"{at % 2 + at / 1000},{['łagodny', 'złośliwy'][at % 2]}" for at in range(400))
    Path("sample.csv").write_text("\n".join(["x,y", *rows]), encoding="utf-8")
    init = ("init", "--from", "sample.csv", "--label", "y", "--out", "plan.toml")
    assert command(*init)[1].startswith("Wrote plan.toml.")
    assert "already exists" in command(*init)[2]
    assert command("simulate", "plan.toml", "--out", "run", "--set", "rounds=2")[0] == 0
    assert command("audit", "run", "--csv", "--out", "audit.csv")[:2] == (0, "")
    assert Path("audit.csv").read_text("utf-8") == command("audit", "run", "--csv")[1]
    assert command("predict", "run", "sample.csv", "--out", "said.csv")[0] == 0
    with Path("redirected.csv").open("w", encoding="cp1252") as file, redirect_stdout(file):
        assert command("predict", "run", "sample.csv")[0] == 0
    assert (
        "złośliwy"
        in Path("said.csv").read_text("utf-8")
        == Path("redirected.csv").read_text("utf-8")
    )


@pytest.mark.parametrize("words", ["", "audit", "dataset", "dataset add"])
def test_help_shows_no_value_for_a_flag(command, words):
    code, out, _ = command(*words.split(), "--help")
    assert code == 0 and "Show this message" in out and "bool" not in out
