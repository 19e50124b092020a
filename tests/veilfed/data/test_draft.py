import re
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
    assert (task.classes, task.class_weights) == (["no", "yes"], None)
    odds = 1.4 * records.targets.sum() / (ROWS - records.targets.sum())
    assert task.decision_threshold == round(odds / (1 + odds), 2)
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
    if "x" in task.columns and task.columns["x"].range:
        values = [value for value in values if value not in task.columns["x"].missing]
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


def test_a_frame_is_drafted_as_its_file_is_and_the_text_is_a_plan(tmp_path, clinic):
    plan = load_plan(draft_plan(clinic, "sick"))
    assert plan.task == drafted(tmp_path, clinic, "sick")[1]
    assert plan.simulation.data is None
    with pytest.raises(VeilfedError, match="of type ndarray, is not a table"):
        draft_plan(clinic.to_numpy(), "sick")
    with pytest.raises(VeilfedError, match="The text is not valid TOML"):
        load_plan("[task]\nclasses 2")


def line_on(text, name):
    return next(line for line in text.splitlines() if re.match(f'(# Left out: )?"?{name}"? ', line))


def sample(**columns):
    """Each list is dealt at random over the rows."""
    rng = np.random.default_rng(1)
    columns = {"age": np.arange(30, 90), "y": [0, 1]} | columns
    dealt = {
        k: v if len(v) == ROWS else rng.choice(np.array(v, object), ROWS)
        for k, v in columns.items()
    }
    return pd.DataFrame(dealt)


VISITS = np.arange(ROWS) // 3


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("USUBJID", np.random.default_rng(0).permutation([f"01-7-{n}" for n in VISITS])),
        ("patno", VISITS + 17),
        ("record_id", VISITS),
        ("lopnr", VISITS),
        ("NHI", [f"ZAB{1000 + n % 200}" for n in range(ROWS)]),
        ("Fall", [f"K{number}" for number in VISITS]),
        ("akte", [f"{number:06}" for number in VISITS]),
    ],
)
def test_a_repeated_person_id_is_found_by_its_name_or_its_runs(tmp_path, name, ids):
    _, task, records = drafted(
        tmp_path, sample(**{name: ids, "hospital_id": np.arange(ROWS) % 300}), "y"
    )
    assert (task.id, records.units) == (name, 200)


@pytest.mark.parametrize("ids", [VISITS + 500_000, [f"K{n % 200}" for n in range(ROWS)]])
def test_a_column_that_may_be_an_id_gets_a_note(tmp_path, ids):
    text, task, _ = drafted(tmp_path, sample(ref=ids), "y")
    assert task.id is None and "per row" in text and "make it task.id" in line_on(text, "ref")


@pytest.mark.parametrize(
    ("name", "cells", "categories"),
    [
        ("dx", ["042", "0042", "42", "V30"], ["0042", "042", "42", "V30"]),
        ("main", [486, 4280, 5849, 25000, 41401, 99591], [486, 4280, 5849, 25000, 41401, 99591]),
        ("drg_code", list(range(100, 130)), list(range(100, 130))),
        ("pain", [1, 2, 3, 4], [1, 2, 3, 4]),
        ("region", ["NA", "EU", "APAC"], ["APAC", "EU", "NA"]),
        ("dip", ["-", "1+", "2+", ""], ["-", "1+", "2+"]),
    ],
)
def test_codes_become_categories_and_every_cell_finds_its_own(tmp_path, name, cells, categories):
    frame = sample(**{name: cells})
    _, task, records = drafted(tmp_path, frame, "y")
    assert task.columns[name].categories == categories
    known = frame[name] != ""
    found = records.inputs[known, 1:].argmax(axis=1)
    assert [categories[at] for at in found] == frame[name][known].tolist()


def test_a_word_that_is_taken_for_a_gap_gets_a_note(tmp_path):
    frame = sample(smoker=["yes", "no", "NA"], y=["-", "+", "++", ""])
    text, task, _ = drafted(tmp_path, frame, "y")
    assert "'NA' taken for a gap" in line_on(text, "smoker")
    assert task.classes == ["-", "+", "++"] and "left out" in line_on(text, "label")


@pytest.mark.parametrize(
    ("codes", "missing"),
    [
        ([-9999], [-9999]),
        ([-9, -8], [-9, -8]),
        ([999, 998], [998, 999]),
        ([99], []),
        ([999.9], [999.9]),
    ],
)
def test_codes_for_a_missing_number_stay_out_of_the_range(tmp_path, codes, missing):
    frame = sample(age=[*range(30, 90), *codes * 3])
    column = drafted(tmp_path, frame, "y")[1].columns["age"]
    assert column.missing == missing and 20 <= column.range[0] < column.range[1] <= 100
    _, task, records = drafted(tmp_path, frame, "age")
    assert task.missing == missing and len(records) == (~frame["age"].isin(missing)).sum()


def test_limits_percentages_and_each_columns_own_decimal_mark(tmp_path):
    frame = sample(
        egfr=[*range(40, 90), *[">90"] * 20],
        psa=[*np.arange(2, 200) / 10, "<0.1"],
        fill=[f"{n}%" for n in range(100)],
        dose=[f"{n},25" for n in range(50)],
        mass=np.arange(1001, 4000, 7) / 1000,
    )
    text, task, _ = drafted(tmp_path, frame, "y")
    assert task.columns["egfr"].range == (40, 90) and "limit" in line_on(text, "psa")
    assert task.columns["fill"].range == (0, 100) and "55% is 55" in line_on(text, "fill")
    assert (task.columns["dose"].decimal, task.columns["mass"].decimal) == (",", ".")


@pytest.mark.parametrize(
    "form", ["%d %b %Y", "%d%b%y", "%B %d, %Y", "%d.%m.%Y %H:%M", "%Y%m%d", "%Y-%m", "%b-%y", None]
)
def test_dates_are_known_as_such(tmp_path, form):
    days = pd.date_range("2021-01-01", periods=300, freq="3D")
    cells = days.strftime(form) if form else (days - pd.Timestamp("1899-12-30")).days
    assert "holds dates" in line_on(drafted(tmp_path, sample(seen=cells), "y")[0], "seen")


def test_what_is_known_only_with_the_outcome_is_left_out(tmp_path):
    frame = sample(time=range(1, 900), fu_days=range(1, 900), wait_time=range(1, 900))
    frame["cause"] = np.where(frame["y"], np.resize(["heart", "lung"], ROWS), "")
    frame["last_age"] = np.where(frame["y"], frame["age"], -9)
    frame["days_to_last_contact"] = frame["time"]
    text, task, _ = drafted(tmp_path, frame.rename(columns={"y": "died"}), "died")
    assert list(task.columns) == ["age", "wait_time"] and "known only" in line_on(text, "wait_time")
    assert "follow-up" in line_on(text, "time") and "one outcome" in line_on(text, "cause")


def test_every_column_of_the_sample_is_in_the_draft_or_in_a_note(tmp_path):
    frame = sample(a=[0, 1], b=[0, 1], c=[1.5, 2.5], d=[1.5, 2.5], e=[0, 1], f=["Zürich", "Bern"])
    frame.columns = ["age", "y", "sym___1", "sym____1", "Weight", "Weight", "", "city"]
    frame.to_csv(path := tmp_path / "sample.csv", index=False, encoding="cp1252")
    text = draft_plan(path, "y")
    assert list(tomllib.loads(text)["task"]["columns"]) == ["age", "sym___1", "sym____1"]
    assert "2 columns" in line_on(text, "Weight") and "no name" in text
    assert "--encoding" in line_on(text, "city")
    task = load_plan(tomllib.loads(draft_plan(path, "y", encoding="cp1252"))).task
    assert task.columns["city"].categories == ["Bern", "Zürich"] and len(load_records(path, task))


REDCAP = """\
Variable / Field Name,Form Name,Field Type,Field Label,"Choices, Calculations, OR Slider Labels",\
Text Validation Type OR Show Slider Number,Text Validation Min,Text Validation Max,Identifier?
study_no,a,text,Number,,,,,
surname,a,text,Name,,,,,y
intro,a,descriptive,Welcome,,,,,
age,a,text,Age,,integer,18,100,
weight,a,text,Weight,,number_1dp,,,
sex,a,radio,Sex,"1, Male, or unsure | 2, Female",,,,
sym,a,checkbox,Signs,"1, Cough | -1, None",,,,
pain,a,slider,Pain,Mild | Severe,,,,
seen,a,text,Date,,date_ymd,,,
bmi,a,calc,BMI,[weight]/2 | 3,,,,
died,a,yesno,Died,,,,,
"""
PLAIN = """\
Codebook of the study

Name;Type;Range;Codes;Missing
patient_id;text;;;
age;integer;18-100;;999
sex;category;;1=Male, 2=Female, 9=Unknown;9
dx;category;;042|0042|V30;
temperature;number;-5.5 to 40;;
score;ordinal;0-80;;97-99
height;integer;100-220;999=Not done;
school;category;;1 None, 2 Secondary, vocational, 3 Higher;
insured;binary;;Y/N;
time_to_died;number;0-900;;
died;category;;0=No, 1=Yes, 9=Unknown;
"""


def from_dictionary(folder, text, label="died"):
    (folder / "dictionary.csv").write_text(text)
    drafted = draft_plan(folder / "dictionary.csv", label)
    return drafted, load_plan(tomllib.loads(drafted)).task


def test_a_redcap_dictionary_gives_a_plan_that_reads_the_export(tmp_path):
    text, task = from_dictionary(tmp_path, REDCAP)
    assert list(task.columns) == ["age", "sex", "sym___1", "sym____1", "pain"]
    assert (task.id, task.classes, task.columns["pain"].range) == ("study_no", [0, 1], (0, 100))
    for name, why in {
        "surname": "identifier",
        "weight": "no range",
        "seen": "dates",
        "bmi": "no range",
    }.items():
        assert why in line_on(text, name)
    export = pd.DataFrame([[7, 59, 2, 0, 1, 50, 1]], columns=[task.id, *task.columns, "died"])
    assert load_records(export, task).inputs.tolist() == [[0, 1, -1, 1, 0]]
    with pytest.raises(VeilfedError, match="lists no field 'dead'"):
        from_dictionary(tmp_path, REDCAP, "dead")
    with pytest.raises(VeilfedError, match="needs codes"):
        from_dictionary(tmp_path, REDCAP, "weight")


def test_a_plain_dictionary(tmp_path):
    _, task = from_dictionary(tmp_path, PLAIN)
    assert (task.id, task.classes, task.missing) == ("patient_id", [0, 1], [9])
    assert {
        name: column.model_dump(exclude_unset=True) for name, column in task.columns.items()
    } == {
        "age": {"range": (18, 100), "missing": [999]},
        "sex": {"categories": [1, 2], "missing": [9]},
        "dx": {"categories": ["042", "0042", "V30"]},
        "temperature": {"range": (-5.5, 40)},
        "score": {"range": (0, 80), "missing": [97, 98, 99]},
        "height": {"range": (100, 220), "missing": [999]},
        "school": {"categories": [1, 2, 3]},
        "insured": {"categories": ["Y", "N"]},
    }
    task = from_dictionary(tmp_path, PLAIN, "age")[1]
    assert (task.kind, task.range, task.missing) == ("regression", (18, 100), [999])
