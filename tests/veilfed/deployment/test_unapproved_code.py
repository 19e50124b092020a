"""A plan's code runs only for someone who has approved it, or who gives the plan themselves."""

import io
import shutil
import sys

import pytest

import veilfed
from tests.support.deployment import Deployment, plan_with
from tests.support.patients import patients

TABLES = {
    "model": {"factory": "own_factory:build", "loss": "own_loss:loss"},
    "aggregation": {"strategy": "own_strategy:Own"},
}
SOURCES = {
    "own_factory": "import torch\ndef build(shape, out): return torch.nn.Linear(*shape, out)",
    "own_loss": "def loss(outputs, targets): return (outputs[:, 1] - targets) ** 2",
    "own_strategy": "import veilfed\nclass Own(veilfed.Strategy): pass",
}


def write_code(folder, marks):
    """Each module leaves a file in `marks` as soon as it is run."""
    marks.mkdir(exist_ok=True)
    for name, source in SOURCES.items():
        mark = f"open({str(marks / name)!r}, 'w').close()"
        (folder / f"{name}.py").write_text(f"{mark}\n{source}\n")


def ran(marks):
    return {path.name for path in marks.iterdir()}


@pytest.mark.parametrize(
    ("options", "said"), [(["--digest", "0" * 32], "not the one given"), ([], "not approved")]
)
def test_a_refused_plan_has_run_none_of_its_code(tmp_path, command, monkeypatch, options, said):
    write_code(tmp_path, tmp_path / "marks")
    parties = Deployment(tmp_path, **TABLES)
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    files, home = (parties.plan, parties.roster), parties.home("a").path
    code, out, err = command("approve", *files, "--purpose", "A test", "--home", home, *options)
    assert code == 1 and said in err and "own_strategy:Own" in out
    assert ran(tmp_path / "marks") == set()


def test_no_command_runs_code_because_a_run_folder_names_it(tmp_path, command, monkeypatch):
    marks, run, records = tmp_path / "marks", tmp_path / "run", tmp_path / "records.csv"
    monkeypatch.chdir(tmp_path)
    write_code(tmp_path, marks)
    patients(200).to_csv(records, index=False)
    veilfed.simulate(plan_with(**TABLES, rounds=1, simulation={"data": records.name}), run)
    assert ran(marks) == set(SOURCES)
    # Other files in another place, so that the modules that are already loaded cannot hide a load.
    received, marks = shutil.copytree(run, tmp_path / "received"), tmp_path / "later marks"
    write_code(received, marks)
    monkeypatch.chdir(received)
    assert [command(name, received)[0] for name in ("audit", "report")] == [0, 0]
    assert "--plan PLAN" in command("predict", received, records)[2]
    for name in ("status", "stats", "evaluate", "budget", "attack"):
        assert command(name, received)[0] in (1, 2)
    assert ran(marks) == set()
