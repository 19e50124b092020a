"""Statistics and evaluations through real sites: the gate, the masks, the ledger and the audit."""

import json
import shutil

import numpy as np
import pytest
import tomli_w
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

import veilfed
from tests.support.federation import Federation, blobs, entries, silence
from tests.support.patients import patients, patients_task
from veilfed.audit.verification import audit_run
from veilfed.errors import VeilfedError
from veilfed.models.prediction import predict

TABLE, HELD_OUT = patients(), patients(2000, seed=1)
PLAIN = {"privacy.enabled": False}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patients")
    TABLE.to_csv(folder / "patients.csv", index=False)
    HELD_OUT.to_csv(folder / "held_out.csv", index=False)
    tables = {
        "rounds": 8,
        "task": patients_task(),
        "model": {"name": "linear"},
        "simulation": {"data": "patients.csv", "test": "held_out.csv", "sites": 5},
    }
    (folder / "plan.toml").write_text(tomli_w.dumps(tables))
    return folder / "plan.toml"


@pytest.fixture(scope="module")
def trained(plan):
    veilfed.simulate(plan, plan.parent / "trained", seed=3)
    return plan.parent / "trained"


def holds(estimate, truth):
    return estimate["low"] <= truth <= estimate["high"]


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_without_noise_the_sum_is_the_pooled_count(tmp_path, noise):
    """The sites differ in size, and with no test file nothing is held out."""
    plan = {"task": patients_task(), "simulation": {"partition": "quantity"}}
    overrides = PLAIN | {"privacy.noise": noise}
    results = veilfed.statistics(plan, tmp_path, seed=1, overrides=overrides, data=TABLE)
    assert results["epsilon"] is None
    assert results["count"]["value"] == pytest.approx(len(TABLE), abs=0.02)
    assert results["columns"]["age"]["mean"]["value"] == pytest.approx(TABLE["age"].mean(), 1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"privacy.noise": "shared"},
        {"aggregation.protection": "masks+he"},
        {"task.id": "patient"},
    ],
    ids=str,
)
def test_one_release_a_site_with_the_noise_that_the_ledger_claims(tmp_path, plan, overrides):
    def run(name, more):
        asked = {"statistics.bins": 1000, "privacy.epsilon": 1.0} | overrides | more
        results = veilfed.statistics(plan, tmp_path / name, seed=1, overrides=asked)
        file = next((tmp_path / name).rglob("sums.safetensors"))
        return results, load_file(file)["1/values"]

    (results, noised), (_, exact) = run("private", {}), run("plain", PLAIN)
    assert audit_run(tmp_path / "private").ok
    ledgers = list((tmp_path / "private" / "ledgers").iterdir())
    assert len(ledgers) == results["sites_counted"] == 5
    for ledger in ledgers:
        (spend,) = entries(ledger, "spend")
        (release,) = spend["releases"]
        assert (release["sampling_rate"], release["steps"]) == (1, 1)
        assert spend["epsilon"] == results["epsilon"] == pytest.approx(1, abs=0.02)

    # One count, two numeric columns of two tables each, and three columns of categories.
    sensitivity, honest = 8**0.5, 3 if "privacy.noise" in overrides else 1
    claimed = release["noise_multiplier"] * sensitivity * (5 / honest) ** 0.5
    assert results["noise_deviation"] == pytest.approx(claimed)
    assert np.std(noised - exact) == pytest.approx(claimed, rel=0.06)


def counting_federation(tmp_path):
    plan = veilfed.load_plan({"task": {"classes": 2}, "statistics": {}})
    return Federation(tmp_path, plan, {f"s{at}": blobs(1000 * at, at) for at in (1, 2, 3, 4)})


def test_a_dropout_is_left_out_of_the_counts_and_the_noise(tmp_path):
    federation = counting_federation(tmp_path)
    federation.run(silence("s2", "announce"))
    results = veilfed.read_results(federation.folder.path)
    assert (results["sites"], results["sites_counted"]) == (4, 3)
    assert abs(results["count"]["value"] - 8000) < 4 * results["noise_deviation"] < 20


def test_counts_that_do_not_fit_are_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("veilfed.simulation.simulation.declared_size", lambda units: 10)
    federation = counting_federation(tmp_path)
    federation.run()
    assert veilfed.read_results(federation.folder.path)["count"]["value"] < 9000
    assert "Some counts are too low" in caplog.text


def test_a_failed_sum_gives_an_error_and_not_zeros(tmp_path):
    federation = counting_federation(tmp_path)
    federation.run(
        lambda _, request, packet, handle: None if request.survivors.names else handle(packet)
    )
    with pytest.raises(VeilfedError, match="ended with no sum"):
        veilfed.read_results(federation.folder.path)


@pytest.mark.parametrize(
    ("by", "more"), [("smoker", {}), ("sex", {"evaluation.categories": ["f", "m"]})]
)
def test_an_evaluation_agrees_with_the_models_predictions(tmp_path, plan, trained, by, more):
    results = veilfed.evaluate(plan, tmp_path, model=trained, by=by, overrides=more)
    predicted = predict(trained, HELD_OUT)
    assert audit_run(tmp_path).ok and results["epsilon"] <= 3
    parts = [(results["overall"], np.ones(len(HELD_OUT), bool))]
    parts += [(g, (HELD_OUT[by] == g["group"]).to_numpy()) for g in results["groups"][:2]]
    for figures, rows in parts:
        labels = HELD_OUT["ill"].to_numpy()[rows]
        accuracy = np.mean(predicted["prediction"][rows] == labels)
        auc = roc_auc_score(labels == "yes", predicted["probability_yes"][rows])
        for name, truth in ("count", rows.sum()), ("accuracy", accuracy), ("auc", auc):
            width = figures[name]["high"] - figures[name]["low"]
            assert abs(figures[name]["value"] - truth) < width < 0.4 * truth


def test_an_evaluation_takes_the_records_that_its_run_held_out(tmp_path):
    plan, data = {"rounds": 2, "task": {"classes": 3}}, blobs(1000, classes=3, features=2)
    summary = veilfed.simulate(plan, tmp_path / "run", data=data, overrides=PLAIN)
    results = veilfed.evaluate(
        plan, tmp_path / "out", model=tmp_path / "run", data=data, overrides=PLAIN
    )
    assert results["overall"]["count"]["value"] == pytest.approx(200, abs=0.01)
    assert results["overall"]["accuracy"]["value"] == pytest.approx(
        summary["test"]["accuracy"], 1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": None}, "needs a model"),
        ({"by": "age"}, "categories"),
        ({"by": "sex"}, r"not in \[task.columns\]"),
        ({"by": "ill", "overrides": {"evaluation.categories": ["no"]}}, "both label and"),
        ({"by": "ward", "overrides": {"evaluation.categories": ["a"]}}, "Remove evaluation.cat"),
        ({"overrides": {"evaluation.edges": [0.5, 0.2]}}, "edges must rise"),
        ({"overrides": {"task.classes": ["yes", "no"]}}, "task.classes in the plan is not"),
        ({"overrides": {"privacy.unit": "site"}}, "cannot hide a whole site"),
        ({"overrides": {"statistics.bins": 3}}, "Keep one"),
    ],
)
def test_a_bad_evaluation_is_refused_before_anything_is_written(
    tmp_path, plan, trained, arguments, message
):
    with pytest.raises(VeilfedError, match=message):
        veilfed.evaluate(plan, tmp_path / "out", **{"model": trained} | arguments)
    assert not (tmp_path / "out").exists()


def test_the_commands_run_a_plan_and_read_a_folder(tmp_path, plan, trained, command):
    odd = "task.columns.smoker.categories=['[bold]no', 'yes']"
    code, shown, _ = command("stats", plan, "--out", tmp_path / "a", "--set", odd, "--seed", 1)
    assert code == 0 and "[bold]no" in shown and "50% quantile" in shown
    assert command("stats", tmp_path / "a")[:2] == (0, shown)
    results = json.loads(command("stats", tmp_path / "a", "--json")[1])
    assert holds(results["columns"]["age"]["mean"], TABLE["age"].mean())

    code, shown, _ = command(
        "evaluate", plan, "--model", trained, "--by", "ward", "--out", tmp_path / "b"
    )
    assert code == 0 and all(word in shown for word in ("auc", "north", "(missing)", "observed"))

    shutil.copy(trained / "model.safetensors", tmp_path / "b")
    (tmp_path / "a" / "sums.safetensors").write_bytes(b"junk")
    for arguments, message in [
        (["stats", plan], "Add --out"),
        (["stats", tmp_path / "nothing"], "no plan or run folder"),
        (["stats", trained], "training run"),
        (["stats", tmp_path / "a"], "damaged"),
        (["evaluate", tmp_path / "b"], "damaged"),
        (["evaluate", tmp_path / "b", "--by", "ward"], "only read"),
        (["evaluate", plan, "--model", tmp_path / "a", "--out", tmp_path / "c"], "not a model"),
    ]:
        code, _, error = command(*arguments)
        assert code == 1 and message in error
