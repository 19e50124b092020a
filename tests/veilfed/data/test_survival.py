"""The survival task: its labels, its loss and its metrics, against plain references."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from statsmodels.duration.survfunc import SurvfuncRight

import veilfed
from veilfed.data.loading import load_records
from veilfed.data.metrics import concordance, rate_by
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.models.estimator import load_estimator
from veilfed.plan.task import TaskPlan

KEYS = {"kind": "survival", "time": "days", "event": "died", "times": [2, 5, 10]}
KEYS["columns"] = {"age": {"range": [-2, 2]}}
TASK = task_for(TaskPlan(**KEYS))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5), st.booleans()), min_size=1))
def test_the_c_index_counts_every_pair(rows):
    pairs = [
        (np.sign(risk - other) + 1) / 2
        for risk, time, event in rows
        for other, later, ended in rows
        if event and (later > time or (later == time and not ended))
    ]
    found = concordance(*map(np.array, zip(*rows, strict=True)))
    assert found == (pytest.approx(np.mean(pairs)) if pairs else None)


def test_the_observed_rate_is_kaplan_meiers():
    rng = np.random.default_rng(0)
    times, events = rng.integers(20, size=300), rng.random(300) < 0.6
    curve = SurvfuncRight(times, events)
    assert 1 - rate_by(10, times, events) == pytest.approx(curve.surv_prob[curve.surv_times == 10])


def test_the_loss_is_the_likelihood_of_the_predicted_chances():
    outputs = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    targets = np.array([[0, 1], [2, 1], [3.5, 1], [3.5, 0], [10, 1], [11, 1]], np.float32)
    _, *chances = TASK.predictions(outputs).values()
    summed = -np.log([np.ones(6), *chances]).T
    expected = [
        np.interp(time, [0, 2, 5, 10], own) - (0 if at is None else np.log(np.diff(own)[at]))
        for time, own, at in zip(targets[:, 0], summed, [0, 0, 1, None, 2, None], strict=True)
    ]
    found = TASK.loss(torch.tensor(outputs), torch.tensor(targets))
    assert found.tolist() == pytest.approx(expected, rel=1e-5)
    assert TASK.metrics(outputs, targets)["loss"] == pytest.approx(np.mean(expected))


def test_the_score_is_bounded_and_a_constant_model_earns_chance():
    targets = np.array([[1, 1], [1, 0], [20, 1], [5, 0]], np.float32)
    with np.errstate(all="ignore"):
        wild = TASK.score(np.array([[np.nan], [np.inf], [-np.inf], [1e30]]).repeat(4, 1), targets)
    assert ((wild >= 0) & (wild <= 1)).all()
    scores, groups = TASK.score(np.ones((4, 4)), targets), TASK.groups(targets)
    assert (np.bincount(groups, scores) / np.bincount(groups)).mean() == pytest.approx(TASK.chance)


def test_a_record_needs_a_time_and_an_event():
    frame = pd.DataFrame({"age": 0, "days": [3, None, -1, 7, 0], "died": [2, 2, 1, None, 1]})
    task = TaskPlan(**KEYS, event_values=[1, 2])
    assert load_records(frame, task).targets.tolist() == [[3, 1], [0, 0]]
    arrays = np.zeros((5, 1)), frame[["days", "died"]].to_numpy()
    bare = TaskPlan(kind="survival", times=[5], event_values=[1, 2])
    assert load_records(arrays, bare).targets.tolist() == [[3, 1], [0, 0]]
    with pytest.raises(VeilfedError, match=r"row 1.*event_values"):
        load_records(frame, TASK.plan)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"times": None}, "needs the times"),
        ({"times": [5, 5]}, "must rise"),
        ({"times": [0, 5]}, "must rise"),
        ({"event": None}, "two columns"),
        ({"event": "age"}, "both label and an input"),
        ({"classes": 2}, "in place of label"),
        ({"kind": "classification"}, "need kind"),
    ],
)
def test_a_bad_survival_task_is_explained(keys, reason):
    with pytest.raises(ValidationError, match=reason):
        TaskPlan(**KEYS | keys)


def test_a_private_run_learns_known_hazards(tmp_path):
    rng = np.random.default_rng(0)
    age = rng.uniform(-2, 2, 4000)
    times, ends = rng.exponential(20 / np.exp(age)), rng.uniform(0, 25, 4000)
    frame = pd.DataFrame({"age": age, "days": np.minimum(times, ends), "died": times <= ends})
    plan = {
        "rounds": 8,
        "task": KEYS,
        "simulation": {"partition": "dirichlet"},
    }
    run = veilfed.simulate(plan, tmp_path, seed=0, data=frame, test=frame)
    best = concordance(age, frame.days.to_numpy(), frame.died.to_numpy())
    assert run["test"]["c_index"] > best - 0.01 and veilfed.audit_folder(run).ok
    assert run["site_tests"]["metric"] == "c_index"
    found = veilfed.predict(run, frame)
    for end in KEYS["times"]:
        assert np.abs(found[f"survival_{end}"] - np.exp(-end * np.exp(age) / 20)).mean() < 0.05
    score = load_estimator(run).score(frame, frame[["days", "died"]])
    assert score == pytest.approx(run["test"]["c_index"], abs=1e-4)
