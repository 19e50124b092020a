import tomllib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veilfed.data.draft import draft_plan
from veilfed.data.loading import load_records
from veilfed.errors import VeilfedError
from veilfed.plan.loading import load_plan

ROWS = 600


def drafted(folder, frame, label, **options):
    frame.to_csv(folder / "sample.csv", index=False)
    text = draft_plan(folder / "sample.csv", label, **options)
    plan = load_plan(tomllib.loads(text))
    return text, plan.task, load_records(plan.simulation.data, plan.task)


@pytest.fixture
def clinic():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "row": np.arange(ROWS),
            "PatientID": [f"P{number:04}" for number in np.arange(ROWS) // 6],
            "visit_id": rng.permutation(ROWS) * 977,
            "ward_id": rng.integers(2, size=ROWS),
            "age": rng.uniform(23.4, 78.6, ROWS).round(1),
            "cost": rng.lognormal(7, 1.5, ROWS).round(2),
            "weight": np.where(
                rng.random(ROWS) < 0.2, "unknown", rng.integers(50, 99, ROWS).astype(str)
            ),
            "job": ["astronaut"] * 6 + list(rng.choice(["cook", "Nurse", "nurse "], ROWS - 6)),
            "note": [f"seen by doctor number {number}" for number in range(ROWS)],
            "day": pd.date_range("2020-01-01", periods=ROWS).astype(str),
            "sick": np.where(np.arange(ROWS) % 10, "no", "yes"),
        }
    )


def test_a_draft_names_what_is_safe_and_useful(tmp_path, clinic):
    text, task, records = drafted(tmp_path, clinic, "sick")
    assert list(task.columns) == ["ward_id", "age", "cost", "weight", "job"]
    assert (task.id, records.units, len(records)) == ("PatientID", 100, ROWS)
    assert (task.classes, task.class_weights) == (["no", "yes"], [0.16, 1])
    assert task.columns["age"].range == (20, 80)
    assert task.columns["cost"].log
    assert not task.columns["age"].log
    assert task.columns["weight"].missing == ["unknown"]
    assert [name.lower() for name in task.columns["job"].categories] == ["cook", "nurse"]
    # Six rows, but one person.
    assert "astronaut" not in text
    assert "doctor" not in text


def test_drafted_numbers_are_centred_and_scaled(tmp_path, clinic):
    _, _, records = drafted(tmp_path, clinic[["age", "cost", "sick"]], "sick")
    np.testing.assert_allclose(records.inputs.mean(axis=0), 0, atol=0.15)
    np.testing.assert_allclose(records.inputs.std(axis=0), 1, atol=0.15)


def test_the_label_decides_the_kind(tmp_path, clinic):
    assert drafted(tmp_path, clinic, "age")[1].range == (20, 80)
    clinic["stage"] = np.arange(ROWS) % 4
    assert drafted(tmp_path, clinic, "stage")[1].classes == [0, 1, 2, 3]
    assert drafted(tmp_path, clinic, "stage", kind="regression")[1].range == (0, 3)


def test_a_rare_label_is_not_named_and_the_sample_still_loads(tmp_path, clinic):
    text, _, records = drafted(tmp_path, clinic, "job")
    assert "astronaut" not in text
    assert len(records) == ROWS - 6


def test_free_text_is_used_when_there_is_nothing_else(tmp_path, clinic):
    assert drafted(tmp_path, clinic[["note", "sick"]], "sick")[1].columns["note"].text


def test_odd_names_and_values_stay_text(tmp_path):
    name, values = 'a."b"\n[privacy]\\', ["\x1b[2J", 'é"\nepsilon = 9']
    frame = pd.DataFrame({name: values * 20, name + "x": 1, "y": [0, 1] * 20})
    text, task, records = drafted(tmp_path, frame, "y")
    assert "\x1b" not in text
    assert task.columns[name].categories == values
    assert records.inputs[:2, 0].tolist() == [-1, 1]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.floats(-1e12, 1e12) | st.floats(1e-9, 1e-3), min_size=3, max_size=20, unique=True)
)
def test_a_drafted_range_holds_the_sample(tmp_path_factory, values):
    frame = pd.DataFrame({"x": values * 20, "flag": 0, "y": 0})
    frame["flag"] = frame["y"] = np.arange(len(frame)) % 2
    _, task, records = drafted(tmp_path_factory.getbasetemp(), frame, "y", decimal=".")
    assert np.isfinite(records.inputs).all()
    if "x" in task.columns:
        (low, high), slack = task.columns["x"].range, np.ptp(values) * 1e-8
        assert low - slack <= min(values) <= max(values) <= high + slack


@pytest.mark.parametrize(
    ("columns", "label", "message"),
    [
        (["age", "sick"], "sik", "Did you mean 'sick'"),
        (["row", "day", "sick"], "sick", "no column to learn from.*row looks like an identifier"),
        (["age", "note"], "note", "too rare to be classes"),
    ],
)
def test_a_sample_that_gives_no_plan_says_why(tmp_path, clinic, columns, label, message):
    with pytest.raises(VeilfedError, match=message):
        drafted(tmp_path, clinic[columns], label)


def test_labels_that_list_classes_become_multilabel_and_keep_the_records_without_any(tmp_path):
    signs = ["", "cough", "fever | cough", "fever"] * 25 + ["rare|cough"]
    frame = pd.DataFrame({"age": np.arange(101) % 40 + 0.5, "signs": signs})
    text, task, records = drafted(tmp_path, frame, "signs")
    assert (task.kind, task.classes) == ("multilabel", ["cough", "fever"])
    assert records.targets[:4].tolist() == [[0, 0], [1, 0], [1, 1], [0, 1]]
    assert "rare" not in text
    assert drafted(tmp_path, frame, "signs", kind="classification")[1].kind == "classification"


def test_a_frame_as_the_sample_and_a_draft_as_a_path_are_explained(clinic):
    with pytest.raises(VeilfedError, match="must be a file"):
        draft_plan(clinic, "sick")
    with pytest.raises(VeilfedError, match="a plan's text"):
        load_plan("[task]\nclasses = 2")
