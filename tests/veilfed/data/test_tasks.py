import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy.special import expit, logit, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve
from statsmodels.discrete.discrete_model import Logit
from torch.nn import functional

from veilfed.data.loading import load_records
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.plan.loading import load_plan
from veilfed.plan.task import TaskPlan

PLANS = {
    "binary": TaskPlan(classes=["no", "yes"], class_weights=[0.1, 1]),
    "classes": TaskPlan(classes=5),
    "multilabel": TaskPlan(kind="multilabel", classes=["a", "b", "c"], class_weights=[0.2, 1, 0.5]),
    "regression": TaskPlan(kind="regression", range=[100, 500]),
}


def example(name, count=400):
    task, rng = task_for(PLANS[name]), np.random.default_rng(0)
    # Rounded, so that ranks have ties.
    outputs = rng.normal(size=(count, task.outputs)).round(1).astype(np.float32)
    if name == "regression":
        return task, outputs, rng.uniform(-2, 2, count).astype(np.float32)
    if name == "multilabel":
        return task, outputs, (outputs + rng.normal(size=outputs.shape) > 1).astype(np.float32)
    return task, outputs, (outputs + rng.gumbel(size=outputs.shape)).argmax(axis=1)


@pytest.mark.parametrize("name", ["binary", "classes", "multilabel"])
def test_metrics_agree_with_scikit_learn(name):
    task, outputs, targets = example(name)
    found = task.metrics(outputs, targets)
    if name == "multilabel":
        auc = metrics.roc_auc_score(targets, outputs)
        balanced = np.mean(list(map(metrics.balanced_accuracy_score, targets.T, outputs.T > 0)))
    else:
        chances = torch.tensor(outputs).double().softmax(1).numpy()
        auc = metrics.roc_auc_score(np.eye(task.outputs)[targets], chances)
        balanced = metrics.balanced_accuracy_score(targets, outputs.argmax(axis=1))
    assert found["auc"] == pytest.approx(auc, abs=1e-3)
    assert found["balanced_accuracy"] == pytest.approx(balanced)


def test_auc_is_left_out_where_one_class_is_absent():
    task, outputs, _ = example("binary")
    assert "auc" not in task.metrics(outputs, np.zeros(len(outputs), dtype=np.int64))


def test_regression_reports_in_the_labels_units_against_unclamped_labels():
    task = task_for(PLANS["regression"])
    outputs, targets = np.array([[0.0], [9.0]]), task.scaled(np.array([310.0, 530.0]))
    assert task.predictions(outputs)["prediction"].tolist() == [300, 500]
    assert task.metrics(outputs, targets)["mse"] == pytest.approx((10**2 + 30**2) / 2, rel=1e-5)


@pytest.mark.parametrize("name", PLANS)
def test_the_loss_is_torchs_own_with_one_value_a_record(name):
    task, outputs, targets = example(name)
    x, y = torch.tensor(outputs), torch.tensor(targets)
    if name == "regression":
        expected = functional.mse_loss(x[:, 0], y, reduction="none") / 2
    elif name == "multilabel":
        expected = functional.binary_cross_entropy_with_logits(x, y, reduction="none").sum(1)
    else:
        expected = functional.cross_entropy(x, y, reduction="none")
    torch.testing.assert_close(task.loss(x, y), expected)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e38])
def test_scores_stay_between_0_and_1_whatever_the_model_says(name, value):
    task, outputs, targets = example(name)
    outputs[::2, 0] = value
    scores = task.score(outputs, targets)
    assert scores.shape == (len(targets),)
    assert ((scores >= 0) & (scores <= 1)).all()
    assert set(task.groups(targets)) == set(range(task.group_count))


@pytest.mark.parametrize("name", PLANS)
def test_a_model_that_knows_nothing_scores_chance(name):
    task, outputs, targets = example(name, 20_000)
    blind = outputs[::-1] * (name != "regression")
    assert task.score(blind, targets).mean() == pytest.approx(task.chance, abs=0.02)


def test_class_weights_follow_the_target():
    assert task_for(PLANS["binary"]).weights(np.array([1, 0])) == pytest.approx([1, 0.1])
    flags = np.array([[1, 0, 1], [0, 0, 0]], dtype=np.float32)
    assert task_for(PLANS["multilabel"]).weights(flags) == pytest.approx([0.5, 0.2])


def test_predictions_name_the_classes():
    found = task_for(PLANS["binary"]).predictions(np.log([[1.0, 3.0]]))
    assert (found["prediction"][0], found["probability_yes"][0]) == ("yes", pytest.approx(0.75))
    several = task_for(PLANS["multilabel"]).predictions(np.array([[1.0, -1.0, 2.0]]))
    assert several["prediction"].tolist() == ["a|c"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"classes": None}, "needs its classes"),
        ({"classes": [1, "1"]}, "twice"),
        ({"classes": 10**9}, "at most"),
        ({"kind": "regression", "classes": None}, "public range"),
        ({"class_weights": [1]}, "one weight for each"),
        ({"class_weights": [1, 8]}, "less than or equal to 1"),
        ({"thresholds": [0, 1]}, "one fewer"),
        ({"label": None}, "label column"),
        ({"label": "age"}, "both label and an input"),
        ({"columns": {"age": {}}}, "exactly one of"),
        ({"columns": {"age": {"range": [5, 5]}}}, "low below high"),
        ({"columns": {"age": {"range": [1, 5], "log": True, "typical": [0, 2]}}}, "above 0"),
    ],
)
def test_a_task_that_contradicts_itself_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        TaskPlan(**{"label": "y", "classes": 2, "columns": {"age": {"range": [0, 1]}}} | keys)


def test_answers_follow_the_decision_rule_and_scores_do_not():
    outputs, targets = np.log([[0.9, 0.1], [0.75, 0.25], [0.4, 0.6]]), np.array([0, 1, 1])
    for rule in {"decision_threshold": 0.2}, {"decision_weights": [1, 4]}:
        task = task_for(TaskPlan(classes=2, **rule))
        assert task.plan.yes_from == 0.2
        answers = task.predictions(outputs)["prediction"]
        assert (answers.tolist(), answers.dtype) == ([0, 1, 1], np.int64)
        assert task.metrics(outputs, targets)["accuracy"] == 1
        assert task.score(outputs, targets).tolist() == [1, 0, 1]
    several = task_for(TaskPlan(kind="multilabel", classes=["a", "b"], decision_threshold=0.2))
    assert several.predictions(np.array([[-1.0, -2.0]]))["prediction"].tolist() == ["a"]
    weighted = task_for(TaskPlan(kind="multilabel", classes=2, decision_weights=[0.2, 1]))
    assert weighted.decisions(np.array([[-0.1, -1.5], [0.1, -1.7]])).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"classes": 3, "decision_threshold": 0.2}, "needs two classes"),
        ({"classes": 3, "decision_weights": [1, 2]}, "one weight for each"),
        ({"classes": 2, "decision_weights": [1, 2], "decision_threshold": 0.2}, "keep one"),
        ({"kind": "regression", "range": [0, 1], "decision_weights": [1, 2]}, "do not apply"),
    ],
)
def test_a_decision_rule_must_fit_the_task(keys, reason):
    with pytest.raises(ValidationError, match=reason):
        TaskPlan(**keys)


def test_only_a_study_can_do_without_a_label(tmp_path):
    task = {"columns": {"age": {"range": [0, 100]}}}
    (tmp_path / "data.csv").write_text("age,died\n50,\n,yes\n70,no\n")
    plan = load_plan({"task": task, "study": {"name": "own:Study"}})
    assert len(load_records(tmp_path / "data.csv", plan.task)) == 3
    assert load_plan({"task": task}, with_table="statistics").statistics
    for rest in {}, {"evaluation": {}, "model": {"weights": "w"}}:
        with pytest.raises(VeilfedError, match="a model needs a label"):
            load_plan({"task": task, **rest})


@pytest.mark.parametrize("sharpness", [0.2, 1, 8])
def test_the_figures_of_two_classes_agree_with_scikit_learn_and_statsmodels(sharpness):
    rng = np.random.default_rng(0)
    logits = rng.normal(-3, 1.5, 3000).round(1)
    targets = (logits > rng.logistic(size=3000)).astype(int)
    logits = (logits + 3) * sharpness - 2
    task = task_for(TaskPlan(classes=2, decision_threshold=0.15))
    outputs, chances = np.column_stack([0 * logits, logits]), expit(logits)
    answers = chances >= 0.15
    expected = {
        "auc": metrics.roc_auc_score(targets, logits),
        "auprc": metrics.average_precision_score(targets, logits),
        "brier": metrics.brier_score_loss(targets, chances),
        "mean_risk": chances.mean(),
        "observed_rate": targets.mean(),
        "calibration_slope": slope_of(targets, logits),
        "sensitivity": metrics.recall_score(targets, answers),
        "specificity": metrics.recall_score(targets, answers, pos_label=0),
        "ppv": metrics.precision_score(targets, answers),
        "npv": metrics.precision_score(targets, answers, pos_label=0),
    }
    found = task.metrics(outputs, targets)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    observed, predicted = calibration_curve(targets, chances, n_bins=10, strategy="quantile")
    points = task.calibration(outputs, targets)
    assert [point["observed"] for point in points] == pytest.approx(observed)
    assert [point["predicted"] for point in points] == pytest.approx(predicted)


def slope_of(truths, logits):
    return Logit(truths, np.column_stack([np.ones(len(logits)), logits])).fit(disp=0).params[1]


def test_several_classes_are_each_set_against_the_rest():
    task, outputs, targets = example("classes")
    found, chances = task.metrics(outputs, targets), softmax(outputs.astype(float), axis=1)
    truths = np.eye(5)[targets]
    assert found["auprc"] == pytest.approx(metrics.average_precision_score(truths, chances))
    assert found["brier"] == pytest.approx(5 * metrics.mean_squared_error(truths, chances))
    slope = slope_of(truths.ravel(), logit(chances).ravel())
    assert found["calibration_slope"] == pytest.approx(slope, rel=1e-4)


def test_a_figure_that_does_not_exist_is_left_out():
    task, targets = task_for(TaskPlan(classes=2)), np.array([0, 0, 1, 1])
    for logits in [-4, -3, -2, -1], [-1, -1, -1, -1]:
        found = task.metrics(np.column_stack([np.zeros(4), logits]), targets)
        assert not {"calibration_slope", "ppv"} & found.keys()
        assert found["sensitivity"] == 0
