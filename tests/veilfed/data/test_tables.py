import gzip
import logging

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veilfed.data import limits, table
from veilfed.data.loading import load_inputs, load_records
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan

COLUMNS = {"blood pressure": {"range": [0, 4000]}, "pain": {"categories": ["mild", "none", "a, b"]}}
PLAIN = 'blood pressure,pain,sick\n1500.5,mild,yes\n,none,no\n3000,"a, b",no\n'
FEATURES = [
    [-0.4995, 2 / 3, -1 / 3, -1 / 3],
    [0, -1 / 3, 2 / 3, -1 / 3],
    [1, -1 / 3, -1 / 3, 2 / 3],
]
ROWS = [[1500.5, "mild", "yes"], [None, "none", "no"], [3000, "a, b", "no"]]
NAMES = ["blood pressure", "pain", "sick"]


def task(**changes):
    return TaskPlan(**{"label": "sick", "classes": ["no", "yes"], "columns": COLUMNS} | changes)


def write(folder, text, name="data.csv"):
    path = folder / name
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def check_plain(records):
    np.testing.assert_allclose(records.inputs, FEATURES, atol=1e-6)
    assert records.inputs.dtype == np.float32
    assert records.targets.tolist() == [1, 0, 0]


def numbers(folder, cells, **changes):
    """The values read from one column, recovered from their encoding."""
    path = write(folder, "x;sick\n" + "".join(f"{cell};no\n" for cell in cells))
    column = {"range": [-1e7, 1e7], "typical": [-1e6, 1e6]}
    return load_inputs(path, task(columns={"x": column}, **changes))[:, 0].astype(float) * 1e6


FORMS = {
    "plain": PLAIN,
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "semicolons": "blood pressure;pain;sick\n1500,5;mild;yes\n?;none;no\n3000;a, b;no",
    "tabs": "blood pressure\tpain\tsick\n1 500.5\tmild\tyes\nN/A\tnone\tno\n3000\ta, b\tno",
    "spaces": '"blood pressure" pain sick\n1500.5   mild yes\n? none no\n3000 "a, b" no',
    "letter case": PLAIN.upper().replace("BLOOD ", "Blood_"),
    "title and gaps": "Ward 3, spring\n\n" + PLAIN.replace("yes\n", "yes\n,,\n\n# checked\n"),
    "padding": PLAIN.replace(",", ", ").replace("\n", " ,\n").replace("a,  b", "a, b"),
    "other columns": 'n,sick,pain,blood pressure,n\n1,yes,mild,"1,500.5",\n2,no,none,NA,\n'
    '3,no,"a, b","$3,000",\n',
    "joined files": PLAIN.replace("yes\n", "yes\nblood pressure,pain,sick\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, form):
    check_plain(load_records(write(tmp_path, FORMS[form]), task()))


@pytest.mark.parametrize("top", ["", "Ward 3\n", "blood pressure,pain,sick\n"])
def test_the_plan_names_the_columns_of_a_file_without_a_header(tmp_path, top):
    path = write(tmp_path, top + PLAIN.partition("\n")[2], "ward.data")
    check_plain(load_records(path, task(header=NAMES)))


def test_gzip_parquet_and_data_frames(tmp_path):
    frame = pd.DataFrame(ROWS, columns=NAMES)
    frame.to_parquet(tmp_path / "data.parquet")
    packed = write(tmp_path, gzip.compress(PLAIN.encode()), "data.csv.gz")
    for source in (frame, tmp_path / "data.parquet", packed):
        check_plain(load_records(source, task()))


def test_a_workbook_is_searched_for_its_table(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "data.xlsx"
    book.active.append(["Read me"])
    sheet = book.create_sheet("2024")
    for row in [["Ward 3"], [], NAMES, *ROWS]:
        sheet.append(row)
    book.save(path)
    check_plain(load_records(path, task()))
    book.copy_worksheet(sheet)["C4"] = "no"
    book.save(path)
    with pytest.raises(VeilfedError, match="several sheets"):
        load_records(path, task())
    check_plain(load_records(path, task(sheet="2024")))


def test_a_stored_number_is_never_in_doubt():
    frame = pd.DataFrame({"x": [1.234, 2.0], "sick": ["no", "yes"]})
    plan = task(columns={"x": {"range": [-2, 2]}}, decimal=",")
    np.testing.assert_allclose(load_inputs(frame, plan)[:, 0], [1.234, 2])


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1,234", "2,5-"], None, [1.234, -2.5]),
        (["1,234", "2.5"], None, [1234, 2.5]),
        (["1.234", "2.345"], None, [1.234, 2.345]),
        (["1.234", "7", "0.125"], None, [1.234, 7, 0.125]),
        (["1.234", "7"], ",", [1234, 7]),
        (["1.234", "7"], ".", [1.234, 7]),
        (["1,234", "7"], ".", [1234, 7]),
        (["1.234.567", "1.234,5"], None, [1234567, 1234.5]),
        (["\u22125", "(12)", "1'200", "3 €", ".7", "1E3"], None, [-5, -12, 1200, 3, 0.7, 1000]),
    ],
)
def test_spellings_of_numbers(tmp_path, cells, decimal, expected):
    np.testing.assert_allclose(numbers(tmp_path, cells, decimal=decimal), expected, rtol=1e-5)


@pytest.mark.parametrize("cells", [["1,234", "7"], ["1.234", "7"], ["1.234", "2,5"]])
def test_a_number_that_could_be_two_is_refused(tmp_path, cells):
    with pytest.raises(VeilfedError, match=r"line 2, column 'x'.* could be .*task\.decimal"):
        numbers(tmp_path, cells)


CELLS = ["1,234", "1.234", "2,5", "2.5", "7", "?", "1,234.5", "1.234,5", "1.234.567", "inf", "1e2"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(CELLS), min_size=2, max_size=4), st.sampled_from([None, ".", ","]))
def test_no_record_changes_how_another_is_read(tmp_path_factory, cells, decimal):
    folder = tmp_path_factory.getbasetemp()
    try:
        with_last = numbers(folder, cells, decimal=decimal)
        without = numbers(folder, cells[:-1], decimal=decimal)
    except VeilfedError:
        return
    assert with_last[:-1].tolist() == without.tolist()


def test_missing_and_outlying_values_follow_the_rules_and_are_counted(tmp_path, caplog):
    columns = {
        "chol": {"range": [100, 300], "missing": [0, "refused"], "flag_missing": True},
        "sex": {"categories": [0, 1]},
    }
    text = "chol,sex,sick\n0.0,1.0,2\n900,0,0\nRefused,7,1\n150,?,0\n200,1,?\n"
    with caplog.at_level(logging.WARNING, "veilfed"):
        records = load_records(write(tmp_path, text), task(columns=columns, thresholds=[0]))
    assert records.inputs.tolist() == [[0, 1, 1], [2, 0, -1], [0, 1, 0], [-1, 0, 0]]
    assert records.targets.tolist() == [1, 0, 1, 0]
    for count in ("2 missing in 'chol'", "1 outside the range", "1 not among", "1 without a label"):
        assert count in caplog.text


def test_log_scales_and_typical_intervals(tmp_path):
    columns = {
        "a": {"range": [1, 10_000], "log": True},
        "b": {"range": [-99, 99], "log": True},
        "c": {"range": [0, 1000], "typical": [10, 20]},
    }
    path = write(tmp_path, "a,b,c\n10,-9,10\n0,0,25\n1000,99,1000\n")
    expected = [[-1, -1, -1], [-2, 0, 2], [1, 2, 6]]
    np.testing.assert_allclose(load_inputs(path, task(columns=columns)), expected, atol=1e-6)


def test_an_id_column_joins_a_persons_rows(tmp_path):
    path = write(tmp_path, "who,x,sick\nann,0,no\nbob,1,yes\nann,2,no\n")
    records = load_records(path, task(id="who", columns={"x": {"range": [-2, 2]}}))
    assert (records.units, records.owners.tolist()) == (2, [0, 0, 1])
    assert records.select_units(np.array([0])).inputs[:, 0].tolist() == [0, 2]


def test_multilabel_from_columns_or_from_lists(tmp_path):
    path = write(tmp_path, "x,a,b,all\n0,1,no,A\n0,TRUE,yes,b| a\n0,0,0,\n0,?,1,?\n")
    shared = {"kind": "multilabel", "classes": ["a", "b"], "columns": {"x": {"range": [0, 1]}}}
    for label in (None, "all"):
        records = load_records(path, task(label=label, **shared))
        assert records.targets.tolist() == [[1, 0], [1, 1], [0, 0]]


def test_other_labels_can_be_skipped(tmp_path):
    check_plain(load_records(write(tmp_path, PLAIN + "5,mild,maybe\n"), task(other_labels="skip")))


@pytest.mark.parametrize(
    ("name", "content", "changes", "message"),
    [
        ("a.csv", PLAIN.replace("pain", "pian"), {}, "no column 'pain'.*Did you mean 'pian'"),
        ("a.csv", "63,1,3\n41,0,2\n", {"label": "13"}, "If it has no header"),
        ("a.csv", PLAIN.replace("yes", "maybe"), {}, "line 2, column 'sick': 'maybe' is not one"),
        ("a.csv", PLAIN.replace("3000", "high"), {}, "line 4, .*'high' is not a number"),
        ("a.csv", PLAIN.replace("3000", "3_000"), {}, "is not a number"),
        ("a.csv", PLAIN.replace("3000", "\x1b[2J"), {}, r"'\\x1b\[2J'"),
        ("a.csv", PLAIN.replace('"', ""), {}, "line 4 has 4 cells where the table has 3"),
        ("a.csv", PLAIN + "12,mi", {}, "line 5 has 2 cells"),
        ("a.csv", PLAIN.replace("mild", '"mild'), {}, "line 2 cannot be read.*quotes"),
        ("a.csv", "pain,pain,blood pressure,sick\n1,1,1,no", {}, "more than one column"),
        ("a.csv", PLAIN.partition("\n")[2], {}, r"task\.header"),
        ("a.csv", "1,2\n3,4\n", {"header": NAMES}, "no row with the 3 cells"),
        ("a.csv", PLAIN.partition("\n")[0], {}, "no records"),
        ("a.csv", "\n\n", {}, "is empty"),
        ("a.csv", PLAIN.encode("utf-16"), {}, "Save it as UTF-8"),
        ("a.csv", "id,pain,blood pressure,sick\n,none,1,no", {"id": "id"}, "names no person"),
        ("a.csv", PLAIN, {"columns": {}}, r"\[task\.columns\]"),
        ("a.csv.gz", gzip.compress(PLAIN.encode())[:-12], {}, "cannot be read"),
        ("a.xlsx", PLAIN, {}, "not a readable xlsx"),
        ("a.parquet", PLAIN, {}, "not a readable Parquet"),
        ("a.xls", PLAIN, {}, "Save the data as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_bad_files_get_one_clear_error(tmp_path, name, content, changes, message):
    with pytest.raises(VeilfedError, match=message):
        load_records(write(tmp_path, content, name), task(**changes))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(VeilfedError, match=r"no data at .*gone\.csv"):
        load_records(tmp_path / "gone.csv", task())


def test_limits_on_lines_and_rows(tmp_path, monkeypatch):
    endless = gzip.compress((PLAIN + "9" * (limits.MAX_LINE_CHARACTERS + 1)).encode(), 1)
    with pytest.raises(VeilfedError, match="characters in a line"):
        load_records(write(tmp_path, endless, "a.csv.gz"), task())
    monkeypatch.setattr(table, "MAX_ROWS", 3)
    with pytest.raises(VeilfedError, match="limit of 3 rows"):
        load_records(write(tmp_path, PLAIN), task())


def test_without_a_label_a_padded_title_is_passed_over_and_a_record_is_not(tmp_path):
    columns = {"age": {"range": [0, 99]}, "sex": {"categories": ["F", "M"]}}
    task, path = TaskPlan.model_validate({"columns": columns}), tmp_path / "a.csv"
    path.write_text("Ward 3,\n,\nage,sex\n50,F\n,M\n")
    assert len(load_records(path, task)) == 2
    path.write_text(",F\nage,sex\n50,F\n")
    with pytest.raises(VeilfedError, match="line 1 reads as a record"):
        load_records(path, task)
