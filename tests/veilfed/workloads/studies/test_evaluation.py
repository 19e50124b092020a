"""An evaluation's figures against the exact ones of the same records, and their intervals."""

import numpy as np
import pytest
from scipy.special import expit

import veilfed
from dp.queries import bounded_sum, row_masses
from tests.support.federation import blobs, small_plan
from veilfed.data.records import Records
from veilfed.data.tasks import task_for
from veilfed.plan.loading import load_plan
from veilfed.workloads.studies.evaluation import evaluation_for
from veilfed.workloads.studies.study import Sum

# What the bins may cost. All other figures are exact.
BINNED = {"auc": 0.003, "auprc": 0.02, "calibration_slope": 0.05}
# In a cell, with the default budget and four sites.
USUAL_NOISE = 4.6


def evaluated(task, outputs, targets):
    """A function from the noise's deviation to the estimates, and the exact figures."""
    plan = load_plan({"task": task | {"shape": [1]}, "model": {"weights": "x"}, "evaluation": {}})
    tally, rng = evaluation_for(plan), np.random.default_rng(1)
    query, rows = tally.query, len(targets)
    records = Records({"outputs": outputs, "group": np.zeros(rows, int)}, targets)
    vectors = tally.contributions(query, records, None)
    total = query.bound * bounded_sum([vectors], row_masses(None, rows), query.size, query.bound)

    def estimates(noise):
        noised = total.round(9) + rng.normal(0, noise, query.size)
        return tally.result([Sum(query, noised, noise, ("a",))])["overall"]

    return estimates, task_for(plan.task).metrics(outputs, targets)


def rare_outcome(rows):
    rng = np.random.default_rng(0)
    logits = rng.normal(-3.8, 1.4, rows)
    targets = (rng.random(rows) < expit(logits)).astype(np.int64)
    outputs = np.column_stack([0 * logits, 1.3 * logits + 1])
    return evaluated({"classes": 2, "decision_threshold": 0.07}, outputs, targets)


def several(kind):
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(3000, 3))
    targets = (outputs + rng.gumbel(size=outputs.shape)).argmax(axis=1)
    task = {"classes": 3, "decision_weights": [1, 2, 3]}
    if kind == "multilabel":
        targets = (rng.random(outputs.shape) < expit(outputs)).astype(np.float32)
        task = {"kind": kind, "classes": 3, "decision_threshold": 0.3}
    return evaluated(task, 0.7 * outputs, targets)


@pytest.mark.parametrize(("kind", "least"), [("two", 11), ("classes", 5), ("multilabel", 5)])
def test_without_noise_the_figures_are_those_of_a_test_set(kind, least):
    estimates, exact = rare_outcome(20_000) if kind == "two" else several(kind)
    found = estimates(0)
    assert len(found.keys() & exact.keys()) == least
    for name in found.keys() & exact.keys():
        assert found[name]["value"] == pytest.approx(exact[name], abs=BINNED.get(name, 1e-9)), name


def test_sixty_events_give_an_auc_and_intervals_that_cover():
    estimates, exact = rare_outcome(1300)
    assert 50 <= 1300 * exact["observed_rate"] <= 70
    trials = [estimates(USUAL_NOISE) for _ in range(60)]
    for name in "auc", "auprc", "brier", "mean_risk", "sensitivity", "ppv":
        held = [each[name]["low"] <= exact[name] <= each[name]["high"] for each in trials]
        assert np.mean(held) >= 0.85, name
    assert np.median([each["auc"]["low"] for each in trials]) > 0.7
    assert estimates(20 * USUAL_NOISE)["auc"] is None


@pytest.mark.parametrize("factor", [1, 2])
def test_a_survival_model_is_held_to_the_events_that_it_expects(factor):
    rng, task = np.random.default_rng(0), {"kind": "survival", "times": [10]}
    outputs = np.column_stack([rng.normal(1.5, 2, 20_000), np.zeros(20_000)])
    hazards = task_for(load_plan({"task": task}).task).hazards(outputs)[:, 0] / 10
    times, ends = rng.exponential(1 / (factor * hazards)), rng.uniform(0, 20, 20_000)
    targets = np.column_stack([np.minimum(times, ends), times <= ends]).astype(np.float32)
    found = evaluated(task, outputs, targets)[0](0)
    assert found["observed_to_expected"]["value"] == pytest.approx(factor, rel=0.03)
    assert found["events"]["value"] == pytest.approx((times <= np.minimum(ends, 10)).sum())


def test_an_evaluation_takes_its_runs_threshold_and_shows_itself(tmp_path, command):
    data, plain = blobs(1000, features=1), small_plan(privacy__enabled=False)
    rule = {"task.decision_threshold": 0.1}
    run = veilfed.simulate(plain, tmp_path / "run", data=data, overrides=rule, seed=10)
    found = veilfed.evaluate(plain, tmp_path / "out", model=run, data=data)
    auprc = found["overall"]["auprc"]  # with this seed, rounding could turn its interval round
    assert auprc["low"] <= auprc["value"] <= auprc["high"]
    for name in "sensitivity", "specificity", "brier":
        assert found["overall"][name]["value"] == pytest.approx(run["test"][name], abs=1e-3)
    estimates = found.table.set_index("metric").estimate
    assert estimates["brier"] == pytest.approx(run.table.loc["brier", "(all)"], abs=1e-3)
    assert "yes from a chance of 0.1" in repr(found) and "<table>" in found._repr_html_()

    arguments = "evaluate", found.folder, "--plot", tmp_path / "plot.svg"
    assert command(*arguments)[0] == 0
    assert "Observed rate" in (tmp_path / "plot.svg").read_text()
    assert "already exists" in command(*arguments)[2]


def test_chances_on_the_threshold_count_with_their_answer():
    targets = np.arange(100) % 2
    for rule, sensitivity in ({}, 0), ({"decision_threshold": 0.5}, 1):
        found = evaluated({"classes": 2, **rule}, np.zeros((100, 2)), targets)[0](0)
        assert found["sensitivity"]["value"] == pytest.approx(sensitivity)
        assert found["auc"]["value"] == pytest.approx(0.5)


def test_the_intervals_allow_for_chances_that_crowd_near_zero():
    rng = np.random.default_rng(0)
    logits = rng.normal(-2.5, 1.4, 50_000)
    targets = (rng.random(len(logits)) < expit(logits)).astype(np.int64)
    estimates, exact = evaluated({"classes": 2}, np.column_stack([0 * logits, 3 * logits]), targets)
    found = estimates(0)
    assert found["auc"]["low"] < exact["auc"] < found["auc"]["high"] < 0.9
    assert found["calibration_slope"]["value"] == pytest.approx(1 / 3, abs=0.03)
