"""The additive model: what it learns and explains, and what one record can add."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch

import veilfed
from secure_agg.errors import PeerError
from tests.support.deployment import Deployment
from tests.support.patients import patients, patients_task
from veilfed.data.loading import load_records
from veilfed.deployment.loopback import COORDINATOR
from veilfed.errors import VeilfedError
from veilfed.simulation.simulation import Simulation
from veilfed.workloads.additive.queries import Asked

CURVES = {
    "age": lambda age: ((age - 50) / 25) ** 2,
    "dose": lambda dose: 0.4 * np.log(dose),
    "hour": lambda hour: np.sin(hour / 3),
    "noise": lambda noise: 0 * noise,
}
WARDS = {"$a$<b>": 0.8, "east": 0.0, "west": -0.5}
COLUMNS = {
    "age": {"range": [0, 120], "typical": [35, 65]},
    "dose": {"range": [0.1, 1000], "log": True, "flag_missing": True},
    "hour": {"range": [0, 24]},
    "noise": {"range": [-5, 5]},
    "ward": {"categories": list(WARDS)},
}
ADDITIVE = {"name": "additive"}


def made_up(count, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.uniform(15, 85, count),
            "dose": np.exp(rng.uniform(-1, 5, count)),
            "hour": rng.uniform(0, 24, count),
            "noise": rng.normal(size=count),
            "ward": rng.choice(list(WARDS), count),
        }
    )
    logits = sum(curve(table[name]) for name, curve in CURVES.items()) + table.ward.map(WARDS) - 2.5
    crossed = logits + np.sign(table.age - 50) * np.sign(table.hour - 12)
    return table.assign(
        ill=(logits + rng.logistic(size=count) > 0).astype(int),
        cost=100 * (logits + rng.normal(size=count)),
        crossed=100 * (crossed + rng.normal(size=count) / 2),
        grade=np.digitize(logits + rng.logistic(size=count), [-2, 0.5]),
    )


def plan_for(label, **model):
    target = {"kind": "regression", "range": [-1000, 1000]}
    target = {"ill": {"classes": 2}, "grade": {"classes": 3}}.get(label, target)
    return {"task": {"label": label, "columns": COLUMNS, **target}, "model": ADDITIVE | model}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("additive"), made_up(25_000)
    return {
        label: veilfed.simulate(plan_for(label), folder / label, seed=1, data=table)
        for label in ("ill", "cost")
    }


@pytest.mark.parametrize("label, unit", [("ill", 1), ("cost", 100)])
def test_explain_recovers_known_curves_in_their_own_units(runs, label, unit):
    table, found = made_up(2000, seed=1), veilfed.explain(runs[label].folder)
    terms = {term["term"]: term for term in found["terms"]}
    for name, curve in CURVES.items():
        term, truth = terms[name], curve(table[name]) - curve(table[name]).mean()
        (effects,), points = term["effects"].values(), term["curve_points"]
        learnt = np.interp(table[name], term["value"][:points], effects[:points]) / unit
        assert np.sqrt(np.mean((learnt - truth) ** 2)) < 0.13
        assert term["importance"] / unit == pytest.approx(truth.abs().mean(), abs=0.08)
    (levels,) = terms["ward"]["effects"].values()
    assert np.divide(levels[:3], unit) == pytest.approx([0.7, -0.1, -0.6], abs=0.1)
    assert [name for name in terms if not terms[name]["clear"]] == ["noise"]


def test_the_risks_are_right_and_the_run_verifies(runs):
    test = runs["ill"]["test"]
    assert test["mean_risk"] == pytest.approx(test["observed_rate"], rel=0.08)
    assert 0.88 < test["calibration_slope"] < 1.12
    audit = veilfed.write_report(runs["ill"].folder)
    assert audit.verdict == "verified" and 2.9 < audit.guarantee <= 3
    assert "What the model has learnt" in (runs["ill"].folder / "report.html").read_text()


@pytest.mark.parametrize("label", ["ill", "cost"])
def test_the_reasons_add_up_to_what_predict_and_the_module_give(runs, label):
    table, folder = made_up(3, seed=2), runs[label].folder
    table.loc[1, ["age", "dose", "ward"]] = None
    predicted = veilfed.predict(folder, table)
    for row in range(3):
        found = veilfed.explain(folder, table, row + 1)
        (total,) = found["baseline"].values()
        total += sum(sum(reason["effect"].values()) for reason in found["record"]["reasons"])
        if label == "ill":
            assert 1 / (1 + np.exp(-total)) == pytest.approx(predicted["probability_1"][row], 1e-4)
        else:
            assert total == pytest.approx(predicted["prediction"][row], abs=0.01)
        values = {reason["term"]: reason["value"] for reason in found["record"]["reasons"]}
        assert values["age"] == (None if row == 1 else pytest.approx(table.age[row], abs=1e-3))
    features = load_records(table, veilfed.load_plan(plan_for(label)).task).inputs
    assert veilfed.load_model(folder)(torch.from_numpy(features)).shape == (3, 1 + (label == "ill"))


def test_the_command_prints_draws_and_refuses(runs, command, tmp_path):
    folder, file = runs["ill"].folder, tmp_path / "new.csv"
    made_up(3).to_csv(file, index=False)
    code, printed, _ = command("explain", folder, "--plot", tmp_path / "curves.svg")
    assert code == 0 and "$a$<b>" in printed and (tmp_path / "curves.svg").exists()
    code, printed, _ = command("explain", folder, file, "--row", 3, "--json")
    assert json.loads(printed)["record"]["row"] == 3
    assert "Give 1 to 3" in command("explain", folder, file, "--row", 4)[2]
    found = veilfed.explain(folder, file)
    assert "<b>" not in found._repr_html_().partition("<table>")[2] and found.plot().axes
    assert set(found.table["term"]) == set(COLUMNS)


def test_another_model_or_a_damaged_one_is_not_explained(tmp_path):
    table, short = made_up(500), {"rounds": 6}
    veilfed.simulate(plan_for("ill") | short, tmp_path / "a", data=table)
    (tmp_path / "a" / "model.safetensors").write_bytes(b"nothing")
    with pytest.raises(VeilfedError, match="damaged"):
        veilfed.explain(tmp_path / "a")
    veilfed.simulate(plan_for("ill", name="linear") | short, tmp_path / "b", data=table)
    with pytest.raises(VeilfedError, match=r"model\.name=additive"):
        veilfed.explain(tmp_path / "b")


def test_a_pair_learns_what_no_curve_can(tmp_path):
    table, errors = made_up(10_000), []
    for pairs in [], [["age", "hour"]]:
        plan = plan_for("crossed", pairs=pairs) | {"rounds": 15}
        summary = veilfed.simulate(plan, tmp_path / str(len(pairs)), seed=1, data=table)
        errors.append(summary["test"]["mse"])
    assert errors[1] < 0.6 * errors[0]
    found = veilfed.explain(summary.folder)
    assert "age x hour" in repr(found) and len(found.plot().axes) == 7  # with the colour bar


@pytest.mark.parametrize(
    "overrides",
    [
        {"privacy.noise": "shared"},
        {"aggregation.protection": "masks+he"},
        {"aggregation.cohort": 3, "simulation.dropouts": 0.05},
        {"privacy.enabled": False},
    ],
    ids=str,
)
def test_several_classes_are_learnt_in_each_mode(tmp_path, overrides):
    plan, table = plan_for("grade") | {"rounds": 12}, made_up(8000)
    summary = veilfed.simulate(plan, tmp_path, seed=1, data=table, overrides=overrides)
    assert summary["test"]["auc"] > 0.66
    assert veilfed.audit_folder(tmp_path).verdict == "verified"
    assert len(veilfed.explain(tmp_path)["baseline"]) == 3


@pytest.mark.parametrize("label", ["ill", "grade", "cost"])
@pytest.mark.parametrize("asked", Asked)
def test_a_row_is_short_enough_and_is_its_own(label, asked):
    """Under any knots and model, and held to sharing a record between knots by interpolation."""
    rng, table = np.random.default_rng(0), made_up(300)
    table.loc[::7, ["dose", "ward"]] = None
    table.loc[::11, ["age", "cost"]] = 1e9
    simulation = Simulation(plan_for(label, pairs=[["ward", "dose"]]), seed=0, data=table)
    workload = simulation.job.workload
    state, records = workload.first_state(), workload.placed(simulation.data.test)
    knots = np.maximum(state["knots"], rng.random(len(state["knots"])) < 0.1)
    state |= {"knots": knots * rng.uniform(0.1, 1, len(knots)), "asked": np.array([asked])}
    state["model"] = rng.normal(size=state["model"].shape)

    def dense(part):
        ((amounts, cells),) = workload.rows(state, part)
        vectors = np.zeros((len(part), workload.shape(state).size))
        np.put_along_axis(vectors, cells, amounts, axis=1)
        assert (np.diff(cells) > 0).all()
        return vectors

    vectors = dense(records)
    assert 0.5 < np.linalg.norm(vectors, axis=1).max() <= 1 + 1e-6
    assert np.array_equal(vectors[5:6], dense(records.select_rows(slice(5, 6))))
    if asked is Asked.COUNTS:
        places, kept = records.inputs["nodes"] + records.inputs["beyond"], np.flatnonzero(knots)
        shares = [np.interp(places, kept, unit).sum(axis=1) for unit in np.eye(len(kept))[:-1]]
        found = vectors[:, : len(kept) - 1] * workload.histograms.count_length
        assert found == pytest.approx(np.transpose(shares), abs=1e-4)


def test_a_site_refuses_knots_that_leave_a_term_open():
    workload = Simulation(plan_for("ill"), seed=0, data=made_up(100)).job.workload
    state = workload.for_sites(workload.first_state())
    workload.unpack(workload.pack(state), whole=False)
    for change in {"knots": 0 * state["knots"]}, {"asked": state["asked"] + 9}:
        with pytest.raises(PeerError, match="malformed"):
            workload.unpack(workload.pack(state | change), whole=False)


@pytest.mark.parametrize(
    "overrides, cause",
    [
        ({"model.pairs": [["age", "height"]]}, "'height', which is not in"),
        ({"model.pairs": [["age", "hour"], ["hour", "age"]]}, "repeats itself"),
        ({"aggregation.strategy": "scaffold"}, "aggregation.strategy does not apply"),
        ({"aggregation.asynchronous": True}, "asynchronous does not apply"),
        ({"rounds": 3}, "at least 5 rounds"),
        ({"model.hidden": [3]}, "takes no hidden"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_cause(tmp_path, overrides, cause):
    with pytest.raises(VeilfedError, match=cause):
        veilfed.simulate(plan_for("ill"), tmp_path, data=made_up(100), overrides=overrides)


def test_it_trains_and_explains_without_torch(tmp_path):
    patients(600).to_csv(tmp_path / "patients.csv", index=False)
    tables = {"task": patients_task(id="patient"), "simulation": {"data": "patients.csv"}}
    (tmp_path / "plan.toml").write_text(tomli_w.dumps(tables | {"model": ADDITIVE}))
    script = (
        "import sys, veilfed; veilfed.simulate('plan.toml', 'run'); veilfed.explain('run'); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_deployed_sites_all_get_the_coordinators_model(tmp_path):
    with Deployment(tmp_path, rounds=7, model=ADDITIVE, training={}) as parties:
        for site in parties.sizes:
            parties.approve(site)
        assert parties.complete()["status"] == "finished"
        hub = parties.run(COORDINATOR)
        assert veilfed.audit_folder(hub.path).verdict == "verified"
        assert veilfed.explain(parties.run("a").path) == veilfed.explain(hub.path)


def test_a_label_that_is_mostly_zero_keeps_its_mean(tmp_path):
    """A bound of a few mean errors would slide towards the median."""
    table, rng = made_up(20_000), np.random.default_rng(0)
    table["cost"] = (rng.random(len(table)) < table["age"] / 300) * rng.exponential(50, len(table))
    overrides = {"task.range": [0, 1000], "privacy.epsilon": 8, "rounds": 24}
    veilfed.simulate(plan_for("cost"), tmp_path, seed=1, data=table, overrides=overrides)
    (baseline,) = veilfed.explain(tmp_path)["baseline"].values()
    assert baseline == pytest.approx(table["cost"].mean(), rel=0.2)


def test_a_label_range_that_is_far_too_wide_costs_little(tmp_path, runs):
    wide, table = {"task.range": [-200_000, 200_000]}, made_up(25_000)
    summary = veilfed.simulate(plan_for("cost"), tmp_path, seed=1, data=table, overrides=wide)
    assert summary["test"]["mse"] < 1.05 * runs["cost"]["test"]["mse"]


def test_a_regression_on_categories_alone_fits_an_encrypted_round(tmp_path):
    table = made_up(4000).assign(y=lambda rows: rows.ward.map(WARDS))
    task = {"kind": "regression", "label": "y", "range": [-2, 2]}
    plan = {
        "rounds": 6,
        "task": task | {"columns": {"ward": COLUMNS["ward"]}},
        "model": ADDITIVE,
        "aggregation": {"protection": "masks+he"},
        "simulation": {"sites": 3},
    }
    summary = veilfed.simulate(plan, tmp_path / "run", data=table, seed=0)
    assert (summary["status"], summary["failed_attempts"]) == ("finished", 0)
