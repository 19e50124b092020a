"""The tables against plain references, their sensitivity, and the coverage of intervals."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score

from dp.queries import bounded_sum, row_masses
from tests.support.patients import patients, patients_task
from veilfed.data.loading import load_records
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.plan.loading import load_plan
from veilfed.plan.studies import PROBABILITY_EDGES
from veilfed.workloads.studies.study import Sum
from veilfed.workloads.studies.workload import study_maker

TABLE = patients()
CLASSIFIERS = {
    "binary": ({"classes": 2}, 2),
    "five classes": ({"classes": 5}, 5),
    "multilabel": ({"kind": "multilabel", "classes": 3}, 3),
}
MODELS = CLASSIFIERS | {"regression": ({"kind": "regression", "range": [10, 30]}, 1)}


def columns_of(table=TABLE, task=None, **asked):
    plan = load_plan({"task": task or patients_task(), "statistics": asked})
    return study_maker(plan)(), load_records(table, plan.task)


def scored(kind, count=4000, persons=None):
    """Calibrated outputs, labels drawn from them, and two subgroups."""
    task, width = MODELS[kind]
    task = task | {"label": "y", "columns": {"sex": {"categories": ["f", "m"]}}}
    plan = load_plan({"task": task, "model": {"weights": "x"}, "evaluation": {"by": "sex"}})
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(count, width))
    targets = (outputs + rng.gumbel(size=outputs.shape)).argmax(axis=1)
    if kind == "multilabel":
        targets = (rng.random(outputs.shape) < expit(outputs)).astype(np.float32)
    elif kind == "regression":
        targets = outputs[:, 0] + rng.normal(0.2, 0.5, count)
    inputs = {"outputs": outputs, "group": rng.integers(2, size=count)}
    return study_maker(plan)(), Records(inputs, targets, persons)


def counted(tally, records):
    query, masses = tally.query, row_masses(records.owners, len(records))
    vectors = tally.contributions(query, records, None)
    return query.bound * bounded_sum([vectors], masses, query.size, query.bound)


def estimates(tally, counts, deviation):
    return tally.result([Sum(tally.query, counts, deviation, ("a",))])


def exact(tally, records):
    return estimates(tally, counted(tally, records).round(9), 0)


def values(rows, key="count"):
    return [row[key]["value"] for row in rows]


def test_columns_match_pandas():
    results = exact(*columns_of(bins=8))
    columns = results["columns"]
    assert results["count"]["value"] == len(TABLE)
    for name in ("smoker", "ward", "ill"):
        found = {row["category"]: row["count"]["value"] for row in columns[name]["counts"]}
        assert found == TABLE[name].value_counts().to_dict()
        assert columns[name]["missing"]["value"] == TABLE[name].isna().sum()
    for name, edges in ("age", np.arange(20, 101, 10)), ("cost", np.logspace(0, 5, 9)):
        column, known = columns[name], TABLE[name].dropna()
        assert [row["from"] for row in column["histogram"]] == pytest.approx(edges[:-1])
        assert values(column["histogram"]) == np.histogram(known, edges)[0].tolist()
        assert column["missing"]["value"] == TABLE[name].isna().sum()
        assert column["mean"]["value"] == pytest.approx(known.mean(), rel=1e-6)
        for row in column["quantiles"]:
            assert row["quantile"]["low"] <= known.quantile(row["share"]) <= row["quantile"]["high"]


def test_finer_bins_give_finer_quantiles():
    column = exact(*columns_of(bins=200, columns=["cost"]))["columns"]["cost"]
    expected = TABLE["cost"].quantile([0.25, 0.5, 0.75]).tolist()
    assert values(column["quantiles"], "quantile") == pytest.approx(expected, rel=0.01)


def test_a_numeric_label_is_clamped_to_its_range():
    task = {"kind": "regression", "label": "age", "range": [40, 60]}
    task["columns"] = {"sex": {"categories": ["f", "m"]}, "ward": {"text": True}}
    columns = exact(*columns_of(task=task))["columns"]
    assert list(columns) == ["sex", "age"]
    assert columns["age"]["mean"]["value"] == pytest.approx(TABLE["age"].clip(40, 60).mean())


def test_a_log_scale_through_zero_is_read_back():
    task = patients_task(columns={"cost": {"range": [-1000, 50_000], "log": True}})
    table = TABLE.assign(cost=TABLE["cost"] - 500)
    mean = exact(*columns_of(table, task))["columns"]["cost"]["mean"]
    assert mean["value"] == pytest.approx(table["cost"].mean(), rel=1e-5)


def test_each_label_of_a_multilabel_task_is_a_column():
    task = {"kind": "multilabel", "classes": ["a", "b"]}
    tally = study_maker(load_plan({"task": task, "statistics": {}}))()
    records = Records(np.zeros((3, 2)), np.array([[1, 0], [1, 1], [1, 0]], np.float32))
    columns = exact(tally, records)["columns"]
    assert {name: values(c["counts"]) for name, c in columns.items()} == {"a": [0, 3], "b": [2, 1]}


def test_a_person_counts_once():
    results = exact(*columns_of(task=patients_task(id="patient")))
    assert results["count"]["value"] == pytest.approx(TABLE["patient"].nunique())
    mean_of_means = TABLE.groupby("patient")["age"].mean().mean()
    assert results["columns"]["age"]["mean"]["value"] == pytest.approx(mean_of_means)


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_classifier_figures_match_scikit_learn(kind):
    tally, records = scored(kind)
    results = exact(tally, records)
    assert [group["group"] for group in results["groups"]] == ["f", "m", None]
    assert results["groups"][2]["accuracy"] is None
    second = records.select_rows(records.inputs["group"] == 1)
    for figures, rows in (results["overall"], records), (results["groups"][1], second):
        outputs, targets = rows.inputs["outputs"], rows.targets
        if kind == "multilabel":
            chances, truths, right = expit(outputs), targets, (outputs > 0) == targets
        else:
            first = int(kind == "binary")
            truths = np.eye(outputs.shape[1])[targets][:, first:]
            chances, right = softmax(outputs, axis=1)[:, first:], outputs.argmax(1) == targets
        bins = np.digitize(chances, PROBABILITY_EDGES)
        assert figures["accuracy"]["value"] == pytest.approx(right.mean())
        assert figures["auc"]["value"] == pytest.approx(roc_auc_score(truths, chances), abs=0.003)
        for at, row in enumerate(figures["calibration"]):
            assert row["count"]["value"] == (bins == at).sum()
            if (bins == at).any():
                assert row["predicted"]["value"] == pytest.approx(chances[bins == at].mean())
                assert row["observed"]["value"] == pytest.approx(truths[bins == at].mean())


def test_regression_errors_are_in_the_labels_units():
    tally, records = scored("regression")
    predicted, true = (20 + 5 * v.clip(-2, 2) for v in (records.inputs["outputs"], records.targets))
    errors = predicted[:, 0] - true
    overall = exact(tally, records)["overall"]
    expected = [np.mean(errors**2), np.abs(errors).mean(), errors.mean()]
    assert [overall[name]["value"] for name in ("mse", "mae", "bias")] == pytest.approx(expected)


def largest_move(tally, records):
    whole, units = counted(tally, records), np.arange(records.units)
    return max(
        np.linalg.norm(whole - counted(tally, records.select_units(units != unit)))
        for unit in units
    )


@pytest.mark.parametrize("person", [None, "patient"])
def test_no_unit_moves_the_columns_by_more_than_the_sensitivity(person):
    table = patients(60)
    table.loc[:9, ["age", "cost"]] = 1e30
    table.loc[0, "patient"] = 999
    tally, records = columns_of(table, patients_task(id=person))
    assert largest_move(tally, records) == pytest.approx(tally.query.bound)


@pytest.mark.parametrize("persons", [None, np.arange(60) // 7])
@pytest.mark.parametrize("kind", MODELS)
def test_no_unit_moves_an_evaluation_by_more_than_the_sensitivity(kind, persons):
    tally, records = scored(kind, 60, persons)
    records.inputs["outputs"][:12:3, 0] = np.nan, np.inf, -np.inf, 1e30
    with np.errstate(all="ignore"):
        assert tally.query.bound / 3 < largest_move(tally, records) <= tally.query.bound + 1e-9


def coverage(tally, records, deviation, picks, trials=150):
    truth, counts = exact(tally, records), counted(tally, records)
    rng, held = np.random.default_rng(1), np.zeros(len(picks))
    for _ in range(trials):
        noised = counts + rng.normal(0, deviation, counts.size)
        results = estimates(tally, noised, deviation)
        held += [p(results)["low"] <= p(truth)["value"] <= p(results)["high"] for p in picks]
    return held / trials


def test_intervals_of_columns_hold_the_truth_19_times_in_20():
    picks = [
        lambda results: results["count"],
        lambda results: results["columns"]["age"]["mean"],
        lambda results: results["columns"]["age"]["histogram"][3]["count"],
        lambda results: results["columns"]["age"]["quantiles"][0]["quantile"],
    ]
    *exactly, quantile = coverage(*columns_of(columns=["age"], quantiles=[0.25]), 40, picks)
    assert all(0.9 <= share <= 0.99 for share in exactly) and quantile >= 0.95


def test_intervals_of_an_evaluation_hold_the_truth_19_times_in_20():
    picks = [
        lambda results: results["overall"]["accuracy"],
        lambda results: results["overall"]["auc"],
        lambda results: results["groups"][0]["auc"],
        lambda results: results["overall"]["calibration"][6]["observed"],
        lambda results: results["overall"]["calibration"][6]["predicted"],
    ]
    shares = coverage(*scored("binary"), 15, picks, trials=80)
    assert all(share >= 0.88 for share in shares) and shares.mean() <= 0.985


def test_figures_that_the_noise_drowns_are_withheld():
    tally, records = columns_of(patients(30))
    age = estimates(tally, counted(tally, records), 50)["columns"]["age"]
    assert age["mean"] is None and age["quantiles"][0]["quantile"] is None
    assert age["missing"] == {"value": 0, "low": 0, "high": pytest.approx(98, abs=0.01)}


def test_an_unknown_column_and_too_many_cells_are_refused():
    with pytest.raises(VeilfedError, match="Choose from 'age', 'cost'"):
        columns_of(columns=["sex"])
    wide = {f"c{at}": {"range": [0, 1]} for at in range(1000)}
    with pytest.raises(VeilfedError, match="fewer columns"):
        columns_of(task=patients_task(columns=wide), bins=1000)
