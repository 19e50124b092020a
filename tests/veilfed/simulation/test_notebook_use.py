"""Calls from Python can be repeated, take a notebook's objects, and show their results."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from torch import nn

import veilfed
from tests.support.federation import FEATURES, blobs, small_plan
from tests.support.patients import patients
from veilfed.display import Shown, TextTable
from veilfed.errors import VeilfedError
from veilfed.reports.summary import Summary
from veilfed.sweeps import files

DATA = blobs(600)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_without_out_each_call_gets_a_new_folder(tmp_path, capsys):
    first = veilfed.simulate(small_plan(), data=DATA)
    assert not capsys.readouterr().err
    second = veilfed.simulate(small_plan(), data=DATA, progress=True)
    assert "Round 3/3  accuracy" in capsys.readouterr().err
    assert [first.folder, second.folder] == [tmp_path / f"runs/simulation-{n}" for n in (1, 2)]
    assert json.loads(json.dumps(first)) == Summary.read(first.folder)
    assert repr(first).startswith("Finished 3 rounds.\nTest: accuracy")
    assert "<img" in first._repr_html_()
    (line,) = first.plot().axes[0].get_legend_handles_labels()[0][:1]
    assert line.get_ydata()[-1] == first["test"]["accuracy"]
    points = first["calibration"]
    risk = sum(point["count"] * point["predicted"] for point in points) / 120
    assert risk == pytest.approx(first["test"]["mean_risk"])


def test_the_name_goes_to_the_latest_run_and_the_earlier_one_is_kept(tmp_path):
    first = veilfed.simulate(small_plan(), "mine", data=DATA)
    before = contents(tmp_path / "mine")
    with pytest.raises(VeilfedError, match="has no labels"):
        veilfed.simulate(small_plan(), "mine", data=DATA[0])
    for other in (
        lambda: veilfed.statistics(small_plan(), "mine", data=DATA),
        lambda: veilfed.simulate(small_plan(model__weights="mine/model.safetensors"), "mine"),
    ):
        with pytest.raises(VeilfedError, match="already in use"):
            other()
    assert first.folder == tmp_path / "mine"

    second = veilfed.simulate(small_plan(rounds=2), "mine", data=DATA)
    assert (second.folder, Summary.read("mine")["rounds"]) == (tmp_path / "mine", 2)
    assert first.folder == tmp_path / "mine.earlier-1"
    assert contents(first.folder) == before
    assert veilfed.audit_folder(first).ok


def test_an_interrupted_cell_can_be_run_again_but_a_run_at_work_stays():
    def interrupt(entry):
        with pytest.raises(VeilfedError, match="already in use"):
            veilfed.simulate(small_plan(), "mine", data=DATA)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        veilfed.simulate(small_plan(), "mine", data=DATA, on_attempt=interrupt)
    assert veilfed.simulate(small_plan(), "mine", data=DATA)["status"] == "finished"


def test_a_forecast_takes_data_and_a_model():
    model = nn.Sequential(nn.Linear(FEATURES, 7), nn.Linear(7, 2))
    forecast = veilfed.budget(small_plan(), data={"a": blobs(250), "b": blobs(500)}, model=model)
    assert forecast.traffic.parameters == sum(each.numel() for each in model.parameters())
    assert [site.declared_size for site in forecast.sites] == [200, 400]
    assert "Epsilon per round" in repr(forecast) and "<table>" in forecast._repr_html_()
    with pytest.raises(VeilfedError, match="already gives the sites' sizes"):
        veilfed.budget(small_plan(), data=DATA, sizes=[100, 100])


def test_a_sweep_takes_objects_and_plots_against_epsilon(tmp_path, monkeypatch):
    model, seen = nn.Linear(FEATURES, 2), []

    def loss(outputs, targets):
        seen.append(len(targets))
        return nn.functional.cross_entropy(outputs, targets, reduction="none")

    given = {"data": DATA, "test": blobs(200, 1), "model": model, "loss": loss}
    options = {"seeds": 1, "baselines": False, **given}
    results = veilfed.sweep(small_plan(), "grid", vary={"privacy.epsilon": [3, 0.5]}, **options)
    del given["model"]
    assert seen and results["failed"] == 0
    alone = veilfed.simulate(small_plan(), seed=0, model=model, **given)
    assert results["rows"][0]["means"]["loss"] == pytest.approx(alone["test"]["loss"])
    points = results.plot().axes[0].lines[0].get_xydata().tolist()
    assert points == [[0.5, results["rows"][1]["result"]["mean"]], [3, alone["test"]["accuracy"]]]
    assert b"<svg" in (results.folder / "epsilon.svg").read_bytes()
    assert (results.folder / "epsilon.pdf").read_bytes().startswith(b"%PDF")
    assert "brier" in repr(results)

    # Code cannot be compared, so no earlier run may pass for one of this model.
    monkeypatch.setattr(files, "write_plots", lambda *_: None)
    before, seen[:] = contents(results.folder), []
    veilfed.sweep(small_plan(), "grid", vary={"privacy.epsilon": [3]}, **options)
    assert seen and contents(tmp_path / "grid.earlier-1") == before
    assert results.folder == tmp_path / "grid.earlier-1"
    with pytest.raises(VeilfedError, match="no effect, as a model is given"):
        veilfed.sweep(small_plan(), vary={"model.hidden": [[4], [8]]}, **options)


def test_users_text_stays_text():
    odd = "<script>\x1b[2J$x$"

    class Odd(Shown):
        def _blocks(self):
            return [odd, TextTable(odd, [odd, odd], [[odd, odd]], odd)]

    assert Odd()._repr_html_().count("&lt;script&gt;") == repr(Odd()).count("<script>") == 7
    assert "\x1b" not in repr(Odd()) + Odd()._repr_html_()


def test_the_manuals_notebook_runs(capsys):
    page = (Path(__file__).parents[3] / "docs/notebooks.md").read_text("utf-8")
    exec("".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)), {})
    assert float(capsys.readouterr().out) > 0.75


def test_a_table_in_a_folders_place_is_named():
    with pytest.raises(veilfed.VeilfedError, match="a folder as run, and got a DataFrame"):
        veilfed.predict(patients(5), "runs/first")


def test_a_draft_takes_the_rare_class_for_the_outcome():
    table = patients(400).assign(ill=["died"] * 20 + ["survived"] * 380)
    task = veilfed.load_plan(veilfed.draft_plan(table, "ill")).task
    assert task.classes == ["survived", "died"] and task.decision_threshold < 0.1


def test_the_manuals_cell_runs_twice_in_a_real_kernel(tmp_path):
    page = (Path(veilfed.__file__).parents[1] / "docs" / "notebooks.md").read_text("utf-8")
    first = re.search(r"```python\n(.*?)```", page, re.S)[1]
    cells = [first, first, "run", "run.plot()"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [[output.get("data", {}) for output in cell.outputs] for cell in notebook.cells]
    assert any("Round" in each.get("text/plain", "") for each in shown[1])
    assert "text/html" in shown[2][-1] and "image/svg+xml" in shown[3][-1]
