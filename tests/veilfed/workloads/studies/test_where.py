"""A study's filter, against pandas, and on text that is no filter."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import veilfed
from tests.support.studies import COLUMNS, cohort, study_plan, unmasked
from veilfed.data.loading import load_records
from veilfed.plan.where import MAX_LENGTH, MAX_NESTING
from veilfed.workloads.studies.columns import made_up_records, readable_columns
from veilfed.workloads.studies.selection import selector

TABLE = cohort(600).rename(columns={"marker": "the marker"})
RENAMED = {"the marker" if name == "marker" else name: c for name, c in COLUMNS.items()}
TASK = veilfed.load_plan(study_plan("crosstab", RENAMED)).task
RECORDS, READABLE = load_records(TABLE, TASK), readable_columns(TASK)
AGE, MARKER, STAGE, TREATED = TABLE.age, TABLE["the marker"], TABLE.stage, TABLE.arm == "treated"


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("age >= 65", AGE >= 65),
        ("age = 60", AGE == 60),
        ("50 < age <= 60.0", (AGE > 50) & (AGE <= 60)),
        ("age > 70 or age < 50 and arm == 'treated'", (AGE > 70) | ((AGE < 50) & TREATED)),
        ('(age > 70 | age < 50) & !(arm != "Treated")', ((AGE > 70) | (AGE < 50)) & TREATED),
        ("age in [59, 61] AND died == true", AGE.isin([59, 61]) & (TABLE.died == 1)),
        ("stage >= 2", STAGE >= 2),
        ("`the marker` > stage", MARKER > STAGE),
        (f"`the marker` == {MARKER.dropna().iloc[0]}", MARKER.dropna().iloc[0] == MARKER),
        ("stage is missing", STAGE.isna()),
        ("`the marker` is not missing", MARKER.notna()),
        # A comparison with a missing value does not hold, and nor does its opposite.
        ("stage != 1", STAGE > 1),
        ("stage not in (1, 2)", STAGE == 3),
        ("not `the marker` > 4", MARKER <= 4),
        ("stage == 1 or age > -1", AGE > -1),
    ],
)
def test_it_selects_what_pandas_does(where, expected):
    assert expected.any()
    assert selector(where, READABLE)(RECORDS).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("__import__('os').system('true')", "expected a comparison"),
        ("age > 60 60", "expected 'and', 'or' or the end at '60'"),
        ("age >", "at its end"),
        ("", "at its end"),
        ("age < 1e999", "expected a column, a number"),
        ("'age' > 60", "compares two values"),
        ("weight > 60", "names 'weight'.*Choose from 'age'"),
        ("arm == treated", "Put text in quotes"),
        ("arm == 'placebo'", "not among its categories"),
        ("arm > 1", "treats 'arm' as a number"),
        ("age > '60'", "without quotes"),
        ("age > 1" + " " * MAX_LENGTH, "over the limit"),
        ("(" * 900 + "age > 1" + ")" * 900, f"nested more than {MAX_NESTING} deep"),
        ("not " * 400 + "age > 1", "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_filter_is_refused_before_any_record_is_read(where, message):
    with pytest.raises(veilfed.VeilfedError, match=message):
        unmasked(study_plan("crosstab", where=where), cohort(40))


WORDS = ["age", "stage", "arm", "'treated'", "1", "-2.5", "1e300", "==", "<", "!=", "and", "or"]
WORDS += ["not", "in", "is", "missing", *"()[],`\u0663"]


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*WORDS, "age > 60", "stage in [1]", "9" * 400]), max_size=8))
def test_a_filter_that_is_accepted_fails_on_no_record(words):
    try:
        selects = selector(" ".join(words), READABLE)
    except (ValueError, veilfed.VeilfedError):
        return
    for records in (RECORDS, made_up_records(TASK, missing=True), RECORDS.select_rows(slice(0))):
        assert selects(records).shape == (len(records),)


def test_a_persons_weight_goes_to_the_rows_that_are_selected():
    table = cohort(600).assign(age=np.arange(600) % 3, stage=1)
    plan = study_plan("crosstab", id="person", privacy={"enabled": False}, where="age == 0")
    study, sites = unmasked(plan, table)
    assert study.sums(sites, 0)[0].values.sum() == pytest.approx(200)


def test_a_study_of_your_own_is_filtered_and_knows_its_site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "by_site.py").write_text(
        "import numpy, veilfed\n"
        "class Count(veilfed.Study):\n"
        "    def ask(self, sums): return None if sums else veilfed.Query(len(self.sizes), 1)\n"
        "    def contribution(self, query, row): return numpy.eye(query.size)[self.site]\n"
        "    def result(self, sums): return dict(zip(self.sizes, sums[0].values.round()))\n"
    )
    study = {"name": "by_site:Count", "where": "age > 60"}
    plan = {"task": {"columns": COLUMNS}, "study": study, "privacy": {"enabled": False}}
    sites = {"north": cohort(100), "east": cohort(300)}
    found = veilfed.run_study(plan, "run", data=sites)["result"]
    assert found == {name: (own.age > 60).sum() for name, own in sites.items()}
