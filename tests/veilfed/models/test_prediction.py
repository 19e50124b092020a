import csv
import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import veilfed
from tests.support.federation import blobs, site_data, small_plan
from tests.support.models import write_code
from tests.support.patients import patients, patients_task
from veilfed.cli.experiment import as_csv
from veilfed.errors import VeilfedError
from veilfed.models.prediction import load_model, predict

FACTORY = """
    import pathlib
    from torch import nn

    def build(shape, outputs):
        pathlib.Path(__file__).with_name("ran").touch()
        layers = nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 8, 3), nn.BatchNorm1d(8), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(24, outputs))
    """


def test_a_table_is_encoded_as_in_training(tmp_path, command):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"dose": rng.uniform(0, 900, 400), "arm": rng.choice(["a", "b"], 400)})
    frame["result"] = np.where(frame.dose + 300 * (frame.arm == "b") > 600, "=cmd()", "fine")
    columns = {"dose": {"range": [0, 900]}, "arm": {"categories": ["a", "b"]}}
    task = {"label": "result", "classes": ["fine", "=cmd()"], "columns": columns}
    summary = veilfed.simulate(
        {"rounds": 8, "task": task}, tmp_path / "run", seed=0, data=frame, test=frame
    )
    frame[["arm", "dose"]].to_csv(tmp_path / "new.csv", index=False)

    _, printed, _ = command("predict", tmp_path / "run", tmp_path / "new.csv")
    found = pd.read_csv(io.StringIO(printed)).prediction
    assert set(found) == {"fine", "'=cmd()"}
    assert (found.str.lstrip("'") == frame.result).mean() == summary["test"]["accuracy"]

    assert summary["decision_threshold"] == 0.5
    _, changed, _ = command("predict", tmp_path / "run", tmp_path / "new.csv", "--threshold", 0.1)
    eager = pd.read_csv(io.StringIO(changed))
    assert ((eager.prediction != "fine") == (eager.iloc[:, 2] >= 0.1)).all()
    assert (eager.prediction != found).any()
    with pytest.raises(VeilfedError, match="between 0 and 1"):
        predict(tmp_path / "run", frame, threshold=20)

    arguments = tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "out.csv"
    assert command("predict", *arguments)[0] == 0
    code, _, error = command("predict", *arguments)
    assert code == 1
    assert "already exists" in error
    assert (tmp_path / "out.csv").read_text() == printed


def test_an_image_model_takes_pixels_and_names_its_files(tmp_path, command):
    rng = np.random.default_rng(0)
    y = np.arange(80) % 2
    x = rng.integers(60, size=(80, 1, 16, 16), dtype=np.uint8)
    x[y == 0, :, 8, :], x[y == 1, :, :, 8] = 255, 255
    plan = {"rounds": 2, "task": {"classes": 2}, "privacy": {"enabled": False}}
    veilfed.simulate(plan, tmp_path / "run", seed=0, data=(x, y))
    outputs = load_model(tmp_path / "run")(torch.tensor(x) / 255)
    assert outputs.argmax(1).tolist() == y.tolist()

    (tmp_path / "new").mkdir()
    Image.fromarray(x[0, 0]).save(tmp_path / "new/b.png")
    Image.fromarray(x[1, 0]).save(tmp_path / "new/a.png")
    _, printed, _ = command("predict", tmp_path / "run", tmp_path / "new")
    rows = list(csv.reader(io.StringIO(printed)))
    assert [row[:2] for row in rows] == [["file", "prediction"], ["a.png", "1"], ["b.png", "0"]]


def test_a_factory_runs_only_when_the_users_own_plan_names_it(tmp_path, command):
    write_code(tmp_path / "nets.py", FACTORY)
    tables = 'rounds = 2\n[task]\nclasses = 2\n[model]\nfactory = "{}"'
    write_code(tmp_path / "plan.toml", tables.format("nets:build"))
    write_code(tmp_path / "other.toml", tables.format("nets:other"))
    run, (x, y) = tmp_path / "run", blobs(100)
    summary = veilfed.simulate(tmp_path / "plan.toml", run, seed=0, data=site_data(), test=(x, y))
    write_code(run / "nets.py", FACTORY)
    (tmp_path / "ran").unlink()

    with pytest.raises(VeilfedError, match="--plan"):
        predict(run, (x, y))
    with pytest.raises(VeilfedError, match="which the plan does not name"):
        load_model(run, tmp_path / "other.toml")
    assert not list(tmp_path.rglob("ran"))

    model = load_model(run, tmp_path / "plan.toml")
    assert isinstance(model[2], nn.GroupNorm)
    assert not model.training
    found = predict(run, (x, y), tmp_path / "plan.toml")["prediction"]
    assert (found == y).mean() == summary["test"]["accuracy"]
    assert not (run / "ran").exists()
    np.savez(tmp_path / "new.npz", x=x)
    options = "--plan", tmp_path / "other.toml", "--set", "model.factory=nets:build"
    assert command("predict", run, tmp_path / "new.npz", *options)[1].count("\n") == 101


def test_a_module_from_python_must_be_given_again(tmp_path):
    veilfed.simulate(small_plan(), tmp_path, seed=0, data=site_data(), model=nn.Linear(5, 2))
    with pytest.raises(VeilfedError, match="Pass it again"):
        load_model(tmp_path)
    with pytest.raises(VeilfedError, match="Give the model that the run trained"):
        load_model(tmp_path, model=nn.Sequential(nn.Linear(5, 2)))
    weight = load_model(tmp_path, model=nn.Linear(5, 2)).weight
    assert torch.equal(weight, load_file(tmp_path / "model.safetensors")["weight"])


def test_a_sites_personal_model_loads_by_its_file(tmp_path):
    plan = small_plan(model__name="mlp", aggregation__strategy="fedper")
    veilfed.simulate(plan, tmp_path, seed=0, data=site_data())
    file = tmp_path / "sites/s1/personal.safetensors"
    assert torch.equal(load_model(file)[3].weight, load_file(file)["3.weight"])
    for copy in tmp_path.rglob("model.safetensors"):
        copy.unlink()
    with pytest.raises(VeilfedError, match="has not finished"):
        load_model(tmp_path)
    with pytest.raises(VeilfedError, match="not a run folder"):
        load_model(tmp_path / "ledgers")


def test_after_an_encrypted_simulation_a_sites_copy_serves(tmp_path):
    plan = small_plan(rounds=1, aggregation__protection="masks+he")
    veilfed.simulate(plan, tmp_path, seed=0, data=site_data())
    saved = load_file(tmp_path / "sites/s2/model.safetensors")
    assert torch.equal(load_model(tmp_path)[1].weight, saved["1.weight"])


def test_no_cell_is_a_formula_or_a_control_sequence():
    texts = np.array(["=1+1", " @SUM(A1)", -2, 'a,"b"\n\x1b[2J'], dtype=object)
    header, *rows = csv.reader(io.StringIO(as_csv({"=name": texts, "p": np.full(4, -0.25)})))
    assert header == ["'=name", "p"]
    assert rows == [[text, "-0.25"] for text in ["'=1+1", "' @SUM(A1)", "-2", 'a,"b"  [2J']]


def test_a_default_model_with_curves_is_rebuilt_from_its_file_alone(tmp_path):
    """An evaluation's sites have other sizes, from which no pieces would follow."""
    plan, table = {"rounds": 5, "task": patients_task()}, patients(3000)
    summary = veilfed.simulate(plan, tmp_path / "run", seed=1, data=table)
    assert "features.knots" in load_file(tmp_path / "run" / "model.safetensors")
    exact = {"privacy.enabled": False}
    found = veilfed.evaluate(
        plan, model=tmp_path / "run", data=table, overrides=exact, out=tmp_path / "e"
    )
    assert found["overall"]["accuracy"]["value"] == pytest.approx(summary["test"]["accuracy"], 1e-3)
