import csv
import importlib
import json

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import veilfed
from tests.support.sweeps import InlineWorkers, write_plan
from veilfed.agreement.run_folder import RunFolder
from veilfed.errors import VeilfedError
from veilfed.sweeps import files
from veilfed.sweeps.grid import parse_choices, table_rows
from veilfed.sweeps.results import results_table

STRATEGIES = {"aggregation.strategy": ["feddaaw", "fedavg"]}
QUICK = {"seeds": 1, "baselines": False}


@pytest.fixture
def plan(tmp_path):
    return write_plan(tmp_path)


@pytest.fixture
def workers(monkeypatch):
    inline = InlineWorkers()
    module = importlib.import_module("veilfed.sweeps.sweep")
    monkeypatch.setattr(module, "open_workers", lambda *_: inline)
    return inline


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(files, "write_plots", lambda *_: None)


def asked_plans(workers):
    return [json.loads(task.args[0].plan_json) for task in workers.requests]


def test_a_sweep_compares_rows_with_baselines_and_writes_its_files(plan, tmp_path, workers):
    out = tmp_path / "out"
    vary = {"privacy.epsilon": [3, 0.3]}
    results = veilfed.sweep(plan, out, vary=vary, seeds=2, metric="loss", tensorboard=True)
    rows = {row["name"]: row for row in results["rows"]}
    assert list(rows) == [
        "epsilon=3",
        "epsilon=0.3",
        "pooled, no privacy",
        "pooled, private (epsilon=3)",
        "pooled, private (epsilon=0.3)",
        "each site alone, no privacy",
    ]

    alone = veilfed.simulate(plan, tmp_path / "one", seed=1)
    assert rows["epsilon=3"]["runs"][1]["metrics"].items() >= alone["test"].items()
    first, second = ([run["metrics"]["loss"] for run in row["runs"]] for row in results["rows"][:2])
    difference = rows["epsilon=0.3"]["difference"]
    ends = difference["mean"] + np.array([-1, 1]) * difference["margin"]
    np.testing.assert_allclose(ends, stats.ttest_rel(second, first).confidence_interval())

    def sizes(name):
        folders = [RunFolder(out / path) for path in rows[name]["runs"][0]["folders"]]
        return [size for each in folders for size in each.read_agreement().roster.sizes.values()]

    assert sizes("pooled, no privacy") == [480]
    assert sizes("each site alone, no privacy") == sizes("epsilon=3") == sizes("epsilon=0.3")
    assert rows["pooled, no privacy"]["epsilon"] is None
    assert 0.2 < rows["pooled, private (epsilon=0.3)"]["epsilon"] <= 0.3
    assert veilfed.audit_folder(out / rows["epsilon=3"]["runs"][0]["folders"][0]).ok

    assert json.loads((out / "results.json").read_text()) == {"version": 1, **results}
    lines = list(csv.DictReader((out / "results.csv").read_text().splitlines()))
    assert [float(line["loss"]) for line in lines[:2]] == first
    for name in ("results.png", "curves.png"):
        assert np.asarray(Image.open(out / name)).std() > 0

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(out / "tensorboard/1-epsilon=3-seed0")).Reload()
    assert events.Scalars("test/loss")[-1].value == pytest.approx(first[0])


def test_a_stopped_sweep_resumes_and_can_grow(plan, tmp_path, workers, no_plots):
    def stop(settled, total):
        raise KeyboardInterrupt

    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        veilfed.sweep(plan, out, vary=STRATEGIES, on_run=stop, **QUICK)
    resumed = veilfed.sweep(plan, out, vary=STRATEGIES, **QUICK)
    assert len(workers.requests) == 2
    veilfed.sweep(plan, out, vary=STRATEGIES, seeds=2, baselines=False)
    assert len(workers.requests) == 4
    assert resumed == veilfed.sweep(plan, tmp_path / "fresh", vary=STRATEGIES, **QUICK)


def test_a_folder_is_not_resumed_with_other_inputs(plan, tmp_path, workers, no_plots):
    out = tmp_path / "out"
    veilfed.sweep(plan, out, **QUICK)
    before = (out / "results.json").read_bytes()
    with pytest.raises(VeilfedError, match="whose plan differed"):
        veilfed.sweep(plan, out, overrides={"rounds": 3}, **QUICK)
    np.savez(tmp_path / "data.npz", x=np.ones((50, 5)), y=np.arange(50) % 2)
    with pytest.raises(VeilfedError, match="whose data differed"):
        veilfed.sweep(plan, out, **QUICK)
    with pytest.raises(VeilfedError, match="already in use"):
        veilfed.sweep(plan, tmp_path, **QUICK)
    assert (out / "results.json").read_bytes() == before


def test_settings_are_chosen_on_validation_records_and_not_on_the_test(
    plan, tmp_path, workers, no_plots
):
    # The test labels are reversed, so the rate that learns nothing does best on them.
    with np.load(tmp_path / "data.npz") as data:
        np.savez(tmp_path / "test.npz", x=data["x"], y=1 - data["y"])
    tune, overrides = {"training.learning_rate": [1e-9, 2.0]}, {"simulation.test": "test.npz"}
    results = veilfed.sweep(plan, tmp_path / "out", tune=tune, overrides=overrides, **QUICK)
    (run,) = results["rows"][0]["runs"]
    assert run["tuned"] == {"training.learning_rate": 2.0}
    assert run["metrics"]["accuracy"] < 0.3 < 0.7 < run["validation"]["learning_rate=2.0"]
    assert [each["simulation"].get("validation") for each in asked_plans(workers)] == [
        0.2,
        0.2,
        None,
    ]
    assert results_table(results).rows[0][-1] == "learning_rate=2.0"


def test_a_failed_run_is_reported_and_tried_again_later(plan, tmp_path, workers, no_plots):
    vary = {"privacy.epsilon": [3, 1e-300]}
    for total in (2, 3):
        results = veilfed.sweep(plan, tmp_path / "out", vary=vary, **QUICK)
        assert len(workers.requests) == total
    good, bad = results["rows"]
    assert (results["failed"], bad["result"], good["result"]["margin"]) == (1, None, None)
    assert "psilon" in bad["runs"][0]["error"]
    assert results_table(results).rows[1][-1] == "1 failed"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {"privacy.epsilom": [1]}}, "Did you mean 'epsilon'"),
        ({"vary": {"privacy.epsilon": [1, -1]}}, "privacy.epsilon is -1"),
        ({"vary": {"aggregation.strategy": ["fedavg", "fedawg"]}}, "fedawg"),
        ({"vary": {"simulation.data": ["data.npz", "gone.npz"]}}, "no data at"),
        ({"tune": {"aggregation.cohort": [2, 9]}}, "only 3 sites"),
        ({"vary": {"rounds": [1, 1]}}, "twice"),
        ({"vary": {"rounds": 3}}, "needs a list"),
        ({"vary": {"rounds": range(1, 99), "privacy.clip": range(1, 99)}}, "over the limit"),
        ({"vary": {"rounds": [1]}, "tune": {"rounds": [2]}}, "both varied and tuned"),
        ({"tune": {"simulation.sites": [2, 3]}}, "decides the data"),
        ({"seeds": 0}, "at least one seed"),
        ({"metric": "mse"}, "no metric 'mse'"),
        ({"jobs": 0}, "number of jobs"),
        ({"scheduler": ""}, "not a scheduler's address"),
    ],
)
def test_a_bad_request_writes_nothing(plan, tmp_path, arguments, message):
    with pytest.raises(VeilfedError, match=message):
        veilfed.sweep(plan, tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


def test_values_are_toml_or_bare_words():
    texts = ["a.b=1, 0.5,true", "c=fedavg,data/x.csv,2", "d=[8],[8, 8]", 'e={kind="iid"},"a,b"']
    assert parse_choices(texts) == {
        "a.b": [1, 0.5, True],
        "c": ["fedavg", "data/x.csv", 2],
        "d": [[8], [8, 8]],
        "e": [{"kind": "iid"}, "a,b"],
    }
    with pytest.raises(VeilfedError, match="not of the form"):
        parse_choices(["rounds"])


def test_baselines_are_shared_by_the_rows_that_they_fit(plan):
    vary = STRATEGIES | {"rounds": [1, 2], "privacy.enabled": [False]}
    names = [row.name for row in table_rows(veilfed.load_plan(plan), vary, True) if row.baseline]
    kinds = ("pooled, no privacy", "each site alone, no privacy")
    assert names == [f"{kind} (rounds={rounds})" for kind in kinds for rounds in (1, 2)]


def test_lists_without_quotes_stay_whole_among_the_values():
    assert parse_choices(["model.freeze=[a],[a, b]"]) == {"model.freeze": [["a"], ["a", "b"]]}


@pytest.mark.usefixtures("workers", "no_plots")
def test_numpy_values_vary_and_a_key_that_no_run_uses_is_named(plan, tmp_path, caplog):
    vary = {"aggregation.rank": np.arange(1, 3)}
    results = veilfed.sweep(plan, tmp_path / "a", vary=vary, **QUICK)
    assert [row["name"] for row in results["rows"]] == ["rank=1", "rank=2"]
    assert caplog.text.count("aggregation.rank has no effect") == 1
    caplog.clear()
    vary = {"aggregation.rank": [1], "aggregation.compression": ["none", "low-rank"]}
    veilfed.sweep(plan, tmp_path / "b", vary=vary, **QUICK)
    assert "no effect" not in caplog.text
