"""A run's encoder and estimator, in scikit-learn's own tools."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import metrics
from sklearn.base import clone
from sklearn.calibration import CalibrationDisplay
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import veilfed
from veilfed.errors import VeilfedError
from veilfed.models import prediction
from veilfed.models.estimator import load_encoder, load_estimator

COLUMNS = {
    "dose": {"range": [0, 10], "flag_missing": True},
    "arm": {"categories": ["a", "b"]},
    "ward": {"categories": [1, 2, 3]},
}
_rng = np.random.default_rng(0)
X = pd.DataFrame({"dose": _rng.uniform(0, 10, 600), "arm": _rng.choice(["a", "b"], 600)})
X["ward"] = _rng.integers(1, 4, 600)
LEVEL = X.dose + _rng.logistic(size=600)
# The plan's order of the classes is not the sorted one.
Y = pd.Series(np.where(LEVEL > 7, "dead", "well"))


def train(folder, labels, **task):
    plan = {"rounds": 4, "task": {"label": "y", "columns": COLUMNS, **task}}
    frame = X.assign(y=labels)
    return veilfed.simulate(plan, folder, seed=0, data=frame, test=frame)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return train(folder, Y, classes=["well", "dead"], decision_threshold=0.3)


def test_scorers_give_the_runs_own_test_metrics(run):
    estimator = load_estimator(run)
    assert estimator.classes_.tolist() == ["dead", "well"]
    for scorer, name in ("roc_auc", "auc"), ("accuracy", "accuracy"), ("neg_log_loss", "loss"):
        found = abs(metrics.get_scorer(scorer)(estimator, X, Y))
        assert found == pytest.approx(run["test"][name], rel=1e-4)
    assert (estimator.predict(X) == veilfed.predict(run, X)["prediction"]).all()
    folds = cross_val_score(estimator, X, Y, cv=3)
    assert folds.mean() == pytest.approx(run["test"]["accuracy"])


def test_a_clone_takes_a_threshold_of_its_own(run):
    estimator = load_estimator(run)
    strict, chances = clone(estimator).set_params(threshold=0.6), estimator.predict_proba(X)[:, 0]
    assert ((strict.predict(X) == "dead") == (chances >= 0.6)).all()
    assert ((estimator.predict(X) == "dead") == (chances >= 0.3)).all()


def test_inspection_builds_the_model_once(run, monkeypatch):
    estimator = load_estimator(run)
    monkeypatch.delattr(prediction, "assemble")
    found = permutation_importance(estimator, X, Y, scoring="roc_auc", n_repeats=2, random_state=0)
    assert found.importances_mean[0] > 0.2 > 5 * np.abs(found.importances_mean[1:]).max()
    (curve,) = partial_dependence(estimator, X, ["dose"], grid_resolution=3)["average"]
    assert curve[0] > curve[1] > curve[2]
    axes = Figure().subplots()
    shown = CalibrationDisplay.from_estimator(estimator, X, Y, pos_label="dead", ax=axes)
    assert shown.y_prob.mean() == pytest.approx(run["test"]["mean_risk"], rel=1e-4)


def test_the_encoder_names_its_features_and_heads_a_pipeline(run):
    encoder, whole = load_encoder(run), load_estimator(run)
    row = pd.DataFrame({"ward": [2], "arm": ["b"], "dose": [np.nan]})
    found = clone(encoder).set_output(transform="pandas").transform(row).iloc[0].to_dict()
    wards = {"ward=1": -1 / 3, "ward=2": 2 / 3, "ward=3": -1 / 3}
    assert found == pytest.approx({"dose": 0, "dose is missing": 1, "arm=b": 1, **wards})
    pipeline = make_pipeline(encoder, load_estimator(run, encoded=True))
    assert np.array_equal(pipeline.predict_proba(X), whole.predict_proba(X))
    assert np.array_equal(whole.predict_proba(X.to_numpy()), whole.predict_proba(X))
    assert "Encoder" in pipeline._repr_html_()
    assert make_pipeline(encoder, LogisticRegression()).fit(X, Y).score(X, Y) > 0.8
    with pytest.raises(VeilfedError, match="needs 3 values a row"):
        whole.predict(encoder.transform(X))


def test_a_regression_is_a_regressor(tmp_path):
    run = train(tmp_path, LEVEL, kind="regression", range=[-10, 20])
    estimator = load_estimator(run)
    assert estimator.score(X, LEVEL) == pytest.approx(1 - run["test"]["relative_mse"], rel=1e-4)
    assert not hasattr(estimator, "predict_proba")
    with pytest.raises(VeilfedError, match="A threshold needs"):
        load_estimator(run, threshold=0.5)
