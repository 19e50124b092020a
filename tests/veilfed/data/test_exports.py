"""Tables as clinics and banks export them: typed files, codes, mappings and the quick reader."""

import datetime
import sqlite3
from contextlib import closing
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import veilfed
from tests.support.patients import patients, patients_task
from veilfed.data import delimited, plain_lines
from veilfed.data.column import Cells
from veilfed.data.loading import load_inputs, load_records
from veilfed.data.table import FileLayout
from veilfed.data.table_files import read_table
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan


def task(column, **changes):
    return TaskPlan(**{"label": "y", "classes": [0, 1], "columns": {"x": column}} | changes)


def write(folder, content, name="data.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def categories(source, listed, **column):
    """Each row's category, or None."""
    found = load_inputs(source, task({"categories": [*listed, "pad", "more"], **column}))
    return [listed[row.argmax()] if row.any() else None for row in found]


def numbers(source, low=-2, high=2, **column):
    found = load_inputs(source, task({"range": [low, high], "flag_missing": True, **column}))
    return np.where(found[:, 1], np.nan, (found[:, 0].astype(float) + 2) / 4 * (high - low) + low)


def of_cells(folder, cells):
    return write(folder, "x\ty\n" + "".join(f"{cell}\t0\n" for cell in cells), "data.tsv")


def parquet(folder, array):
    pq.write_table(pa.table({"x": array}), folder / "data.parquet")
    return folder / "data.parquet"


def workbook(folder, cells, number_format="General"):
    book = openpyxl.Workbook()
    for row in (["x", "y"], *([cell, 0] for cell in cells)):
        book.active.append(row)
        book.active.cell(book.active.max_row, 1).number_format = (
            number_format if row[1] == 0 else "@"
        )
    book.save(folder / "data.xlsx")
    return folder / "data.xlsx"


def test_one_table_in_every_format_gives_the_same_model(tmp_path):
    frame = patients(300).drop(columns="patient")
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.astype({"cost": "float32"}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "parts.parquet").mkdir()
    for at in range(3):
        frame[100 * at : 100 * at + 100].to_parquet(tmp_path / f"parts.parquet/part-{at}.parquet")
    coded = frame.assign(smoker=frame["smoker"].map({"no": 2.0, "yes": 1.0}))
    labels = {"variable_value_labels": {"smoker": {1: "Yes", 2: "No"}}}
    pyreadstat.write_dta(coded.astype({"smoker": int}), tmp_path / "a.dta", **labels)
    pyreadstat.write_sav(
        coded.fillna({"cost": -9}), tmp_path / "a.sav", missing_ranges={"cost": [-9]}, **labels
    )
    pyreadstat.write_xport(frame.rename(columns=str.upper), tmp_path / "a.xpt")
    plan = {"rounds": 2, "task": patients_task(), "simulation": {"sites": 3}}
    sources, models = [frame, *sorted(tmp_path.iterdir())], set()
    for at, source in enumerate(sources):
        veilfed.simulate(plan, tmp_path / f"run-{at}", seed=1, data=source)
        models.add((tmp_path / f"run-{at}/model.safetensors").read_bytes())
    assert (len(sources), len(models)) == (8, 1)


@pytest.mark.parametrize("kind", ["float32", "Float32", "float16"])
def test_a_short_float_is_the_number_that_was_written(tmp_path, kind):
    frame = pd.DataFrame({"x": [99.9, 0.1], "y": [6.4, 6.5]}).astype(kind)
    frame.to_parquet(tmp_path / "a.parquet")
    sources = [frame, tmp_path / "a.parquet"]
    if kind == "float32":
        frame.to_stata(tmp_path / "a.dta")
        sources.append(tmp_path / "a.dta")
    for source in sources:
        assert load_records(source, task({"range": [0, 1]}, thresholds=[6.4])).targets.tolist() == [
            0,
            1,
        ]
        assert np.isnan(numbers(source, missing=[99.9])).tolist() == [True, False]
        assert categories(source, [0.1, 99.9]) == [99.9, 0.1]
    arrays = np.ones((2, 1)), frame["y"].to_numpy(kind.lower())
    assert load_records(arrays, TaskPlan(classes=2, thresholds=[6.4])).targets.tolist() == [0, 1]


DAY = datetime.datetime(2024, 1, 1)


@pytest.mark.parametrize(
    ("array", "listed"),
    [
        (
            pa.array([Decimal(0), Decimal(100), Decimal("1.5")], pa.decimal128(20, 10)),
            [0, 100, 1.5],
        ),
        (pa.array([b"F", b"M  ", "é".encode()]), ["F", "M", "é"]),
        (pa.array([DAY, DAY.replace(hour=9)]), ["2024-01-01", "2024-01-01 09:00:00"]),
        (pa.array([DAY.date()]), ["2024-01-01"]),
        (pa.array([True, False]), [1, 0]),
        (pa.array(["b", "a"]).dictionary_encode(), ["b", "a"]),
        (pa.array([2**62 + 1, 2**62]), [2**62 + 1, 2**62]),
    ],
)
def test_stored_values_find_their_categories(tmp_path, array, listed):
    with_gap = pa.concat_arrays([array, pa.nulls(1, array.type)])
    assert categories(parquet(tmp_path, with_gap), listed) == [*listed, None]
    assert categories(pd.DataFrame({"x": array.to_pandas()}), listed) == listed


def test_a_workbooks_dates_percentages_errors_and_formulas(tmp_path):
    assert categories(workbook(tmp_path, [DAY], "yyyy-mm-dd"), ["2024-01-01"]) == ["2024-01-01"]
    shares = workbook(tmp_path, [0.55, None, "#SPILL!"], "0.0%")
    assert numbers(shares) == pytest.approx([0.55, np.nan, np.nan], nan_ok=True)
    assert numbers(shares, 0, 100)[0] == pytest.approx(55)
    with pytest.raises(VeilfedError, match="cell A3 is a formula with no saved value"):
        numbers(workbook(tmp_path, [1, "=1+1"]))


def test_value_labels_or_codes_match_whichever_the_plan_lists(tmp_path):
    frame, path = pd.DataFrame({"x": [1, 2, "a", 3]}, dtype=object), tmp_path / "a.dta"
    labels = {"x": {1: "Male", 2: "Female", "a": "Refused"}}
    pyreadstat.write_dta(
        frame, path, variable_value_labels=labels, missing_user_values={"x": ["a"]}
    )
    assert categories(path, ["female", "male"]) == ["male", "female", None, None]
    mapping = write(tmp_path, 'file = "a.dta"\ncolumns.x.missing = ["male"]', "site.toml")
    assert categories(mapping, [1, 2, 3]) == [None, 2, None, 3]
    assert categories(path, [1, 2, 3]) == [1, 2, None, 3]
    assert numbers(path, 0, 4) == pytest.approx([1, 2, np.nan, 3], nan_ok=True)


def test_a_folder_of_parquet_files_keeps_its_partitions_as_written(tmp_path):
    for name, numbers_in in (
        ("x=042", [1]),
        ("x=0042", [0.0]),
        ("x=a%2Fb", [1]),
        ("_staging", [9]),
    ):
        (tmp_path / name).mkdir()
        pq.write_table(pa.table({"y": numbers_in}), tmp_path / name / "part.parquet")
    assert categories(tmp_path, ["042", "0042", "a/b"]) == ["0042", "042", "a/b"]
    assert load_records(tmp_path, task({"categories": ["042"]})).targets.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("listed", "cells", "found"),
    [
        (["042", "0042"], ["0042", "042", "42", "00042"], ["0042", "042", None, None]),
        (["042", "1882"], ["0042", "42", "01882", "1882.0"], [None, "042", None, "1882"]),
        ([1, 2], ["01", "2.0", "1,0", "TRUE"], [1, 2, 1, 1]),
        (["250.1", "250.10"], ["250.10", "250.1", "250.100"], ["250.10", "250.1", None]),
        (["mg", "Mg", "ml"], ["Mg", "mg", "MG", "ML"], ["Mg", "mg", None, "ml"]),
        (["<=50K", "NA", "-"], ["<=50K.", "na", "-", "N/A"], ["<=50K", "NA", "-", None]),
    ],
)
def test_what_is_written_the_same_matches_first(tmp_path, listed, cells, found):
    assert categories(of_cells(tmp_path, cells), listed) == found


def test_columns_that_differ_as_written_are_two(tmp_path):
    names = ["sym___1", "sym____1", "Weight", "weight"]
    plan = task(None, columns={name: {"range": [-2, 2]} for name in names})
    path = write(tmp_path, "weight,sym____1,SYM___1,Weight\n2,1,-1,0\n")
    assert load_inputs(path, plan).tolist() == [[-1, 1, 0, 2]]
    with pytest.raises(VeilfedError, match="no column 'sym___1'"):
        load_inputs(write(tmp_path, "weight,sym____1,Weight\n2,1,0\n"), plan)


def test_limits_percentages_and_a_spreadsheets_errors(tmp_path, caplog):
    path = of_cells(tmp_path, ["1.5+", "< 0.01", "≤-1", "55%", "#NAME?", "#CALC!", ".b"])
    assert numbers(path) == pytest.approx(
        [1.5, 0.01, -1, 0.55, *[np.nan] * 3], abs=1e-6, nan_ok=True
    )
    assert numbers(path, 0, 100)[3] == pytest.approx(55)
    assert "3 past a limit in 'x'" in caplog.text and "55% is 0.55" in caplog.text


def test_a_column_can_have_its_own_decimal_mark(tmp_path):
    path = write(tmp_path, 'w,x\n"1,5",2.5\n"1,250",1.125\n')
    both = {name: {"range": [-2, 2]} for name in "wx"}
    with pytest.raises(VeilfedError, match="this column's decimal"):
        load_inputs(path, task(None, columns=both))
    both["w"]["decimal"] = ","
    assert load_inputs(path, task(None, columns=both)).tolist() == [[1.5, 2], [1.25, 1.125]]


def test_rows_that_start_with_their_name(tmp_path):
    lines = '"x" "y"\n"1" 0.5 1\n"2" NA 0\n'
    for gap in " \t,":
        records = load_records(write(tmp_path, lines.replace(" ", gap)), task({"range": [-2, 2]}))
        assert (records.inputs.tolist(), records.targets.tolist()) == ([[0.5], [0]], [1, 0])
    for shifted in ("x,y\n1,5,1\n1,7,0\n", "x,y\n1,5,1\n2,0\n", "x,y\n1,5,1\n2,0,\n"):
        with pytest.raises(VeilfedError, match="row name, but line 3"):
            numbers(write(tmp_path, shifted))


def test_a_cell_that_only_starts_with_quoted_words(tmp_path):
    cells = ['"Great" film', '"a" and "b" too', "plain", 'so "good"']
    assert categories(of_cells(tmp_path, cells), cells) == cells


def test_bytes_that_do_not_decode_matter_only_where_they_are_used(tmp_path):
    path = write(tmp_path, "x,größe,city\n1,2,Bern\n0,3,Zürich\n".encode("cp1252"))
    assert numbers(path).tolist() == [1, 0]
    for name, column in (
        ("city", {"categories": ["Zürich"]}),
        ("city", {"text": True}),
        ("größe", {"range": [0, 9]}),
    ):
        with pytest.raises(VeilfedError, match="not text in its encoding"):
            load_inputs(path, task(None, columns={name: column}))
        assert len(load_inputs(path, task(None, columns={name: column}, encoding="cp1252"))) == 2
    with pytest.raises(ValueError, match="is unknown"):
        task({"text": True}, encoding="zlib")


def test_a_format_that_is_not_read_is_named(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        database.execute("create table a (x)")
    parquet(tmp_path, [1]).rename(tmp_path / "b.csv")
    named = {"a.db": "an SQLite database", "b.csv": "End its name with .parquet"}
    named |= {write(tmp_path, "x", "c.rds").name: "an R data file"}
    named |= {
        write(tmp_path, "x,y\n1,2", f"d.{end}").name: "not a readable S"
        for end in ("dta", "sav", "xpt", "sas7bdat")
    }
    for name, words in named.items():
        with pytest.raises(VeilfedError, match=words):
            numbers(tmp_path / name)


MAPPING = """
file = "export.csv"
encoding = "utf-16"
decimal = ","

[columns]
age = { name = "Monate", scale = 0.08333333333333333, missing = [-9, "k. A."] }
cost = "Kosten"
smoker = { name = "Raucher", values = { 1 = "yes", 2 = "no" } }
ill = { name = "Befund", values = { positiv = "yes", negativ = "no" } }
ward = { values = { Nord = "north", "Süd" = "south" } }
"""


def test_a_mapping_gives_a_sites_export_the_plans_names_values_and_units(tmp_path):
    frame, plan = patients(200).drop(columns="sex"), TaskPlan(**patients_task(id="patient"))
    frame.loc[:9, "age"] = None
    export = pd.DataFrame(
        {
            "Befund": frame["ill"].map({"yes": "Positiv", "no": "negativ"}),
            "Monate": (12 * frame["age"]).astype(object).fillna(pd.Series([-9, "k. A."] * 100)),
            "Kosten": frame["cost"],
            "Raucher": frame["smoker"].map({"yes": 1.0, "no": 2.0}),
            "ward": frame["ward"].replace({"north": "Nord", "south": "Süd"}),
            "age": "of something else",
            "patient": frame["patient"],
        }
    )
    export.to_csv(tmp_path / "export.csv", sep=";", decimal=",", encoding="utf-16", index=False)
    lines, expected = [], load_records(frame, plan)
    found = load_records(write(tmp_path, MAPPING, "site.toml"), plan, on_line=lines.append)
    np.testing.assert_allclose(found.inputs, expected.inputs, atol=1e-6)
    assert found.targets.tolist() == expected.targets.tolist()
    assert found.owners.tolist() == expected.owners.tolist()
    assert "age (from 'Monate'): numbers from" in lines[2] and "WRONG" not in "".join(lines)

    careless = MAPPING.replace("scale = 0.08333333333333333, ", "").replace(', "Süd" = "south"', "")
    load_records(write(tmp_path, careless, "site.toml"), plan, on_line=lines.append)
    wrong = [line for line in lines if "WRONG" in line]
    assert len(wrong) == 2 and "Check the unit" in wrong[0] and "'Süd'" in wrong[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('file = "gone.csv"', "gone.csv cannot be read"),
        ('file = "site.toml"', "no column 'x'"),
        ('file = "data.csv"\ncolumns.x = "z"', "no column 'z'"),
        ('file = "data.csv"\ncolumns.x.vales = {}', "unknown key.*values"),
        ('file = "data.csv"\ncolumns.x.scale = 2', "no number in the plan"),
        ("[task]", "is a plan"),
        ("", "'file' is missing"),
    ],
)
def test_a_bad_mapping_gets_one_clear_error(tmp_path, text, message):
    write(tmp_path, "x,y\n1,0\n")
    with pytest.raises(VeilfedError, match=message):
        categories(write(tmp_path, text, "site.toml"), [1])


CELLS = [
    "1",
    "2.5",
    "1.234",
    "2,5",
    "1,234",
    "",
    " 7",
    "7 ",
    "NA",
    "-3e2",
    "+4",
    "inf",
    "<1",
    "1_0",
    "0x10",
    ".5",
]
ODD = [
    '"a;b"',
    '" a"',
    '""',
    '"a""b"',
    '"a\nb"',
    '5"',
    "x",
    "y",
    "é",
    "\udce9",
    "\xa0",
    "#",
    "\0",
    "a;b",
    "\ufeff1",
]


def test_the_quick_reader_gives_what_the_careful_one_does(tmp_path, monkeypatch):
    quick = []

    def outcome(path, least, decimal):
        monkeypatch.setattr(delimited, "QUICK_FROM_BYTES", least)
        found = []
        try:
            table = read_table(path, FileLayout(["x", "y"]))
            quick.append(type(table.columns["x"]) is not Cells)
            found = [table.lines.tolist(), *(cells.texts() for cells in table.columns.values())]
            plan = task(
                {"range": [-4e3, 4e3]},
                kind="regression",
                classes=None,
                range=[-4e3, 4e3],
                decimal=decimal,
            )
            records = load_records(path, plan)
        except VeilfedError as error:
            return found, str(error)
        return found, records.inputs.tolist(), records.targets.tolist()

    cell = st.sampled_from(CELLS * 3 + ODD)

    @settings(derandomize=True, deadline=None, database=None, max_examples=500)
    @given(
        st.lists(
            st.tuples(cell, cell, cell).map(";".join)
            | st.sampled_from(["1;1;1", "2;2;2", "", "; ;", "# note", "x;n;y"]),
            min_size=1,
            max_size=4,
        ),
        st.sampled_from(["x;n;y", "Title\n\nx;n;y", '\ufeff"x";"n\nm";"y"']),
        st.sampled_from(["\n", "\r\n", "\r"]),
        st.sampled_from([None, ".", ","]),
    )
    def check(lines, header, end, decimal):
        monkeypatch.setattr(plain_lines, "FIRST_LINES", 1 + len(header) % 2 * len(lines))
        path = write(tmp_path, end.join([header, *lines, ""]).encode(errors="surrogateescape"))
        assert outcome(path, 0, decimal) == outcome(path, 2**30, decimal)

    check()
    assert sum(quick) > 100


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.lists(st.tuples(*[st.sampled_from(CELLS)] * 2), min_size=1, max_size=4),
    st.sampled_from([None, ".", ","]),
)
def test_plain_numbers_are_those_that_each_cell_gives(tmp_path_factory, rows, decimal):
    path = write(
        tmp_path_factory.getbasetemp(), "w;x;n\n" + "".join(f"{w};{x};0\n" for w, x in rows)
    )
    plan = task(None, columns={name: {"range": [-4e3, 4e3]} for name in "wx"}, decimal=decimal)

    def outcome():
        try:
            return load_inputs(path, plan).tolist()
        except VeilfedError as error:
            return str(error)

    quickly = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cells, "plain_numbers", lambda *_: None)
        assert quickly == outcome()


def test_a_code_for_a_gap_is_compared_with_the_cells_number(tmp_path):
    for more in ([], ["n/a"]):
        assert np.isnan(numbers(of_cells(tmp_path, ["1e+20", *more]), missing=[1e20])).all()
    path = write(tmp_path, "x;y\n99.000;0\n99;0\n1,250;0\nLOD;0\n")
    mapping = 'file = "data.csv"\ncolumns.x = { decimal = ",", missing = [99], values.LOD = 0.05 }'
    expected = pytest.approx([2, np.nan, 1.25, 0.05], nan_ok=True)
    assert numbers(write(tmp_path, mapping, "site.toml")) == expected
    assert numbers(path, decimal=",", missing=[99, "LOD"])[:3].tolist() == pytest.approx(
        [2, np.nan, 1.25], nan_ok=True
    )


def test_a_list_of_classes_that_is_declared_missing_is_no_label(tmp_path):
    path = write(tmp_path, "x,y\n1,a|b\n1,unknown\n1,\n")
    plan = task({"range": [0, 1]}, kind="multilabel", classes=["a", "b"])
    mapped = write(tmp_path, 'file = "data.csv"\ncolumns.y.missing = ["unknown"]', "site.toml")
    for source, own in ((mapped, plan), (path, plan.model_copy(update={"missing": ["unknown"]}))):
        assert load_records(source, own).targets.tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        (["id,x,y", '1,A,"open,0', "2,B,b,1", "3,C,c,1", '4,A,shut",0'], "classification"),
        (["id,x,y", 'A,"open,0', "B,b,", "C,c,", 'A,shut",0'], "multilabel"),
    ],
)
def test_one_persons_quotes_cannot_take_in_the_rows_of_others(tmp_path, lines, kind):
    with pytest.raises(VeilfedError, match="reads as a record"):
        load_records(write(tmp_path, "\n".join(lines)), task({"text": True}, id="id", kind=kind))


def test_an_item_or_a_part_of_another_type_leaves_short_floats_as_they_were(tmp_path):
    items = [(np.ones(1), label) for label in (np.float32(0.1), 0.5)]
    assert load_records(items, TaskPlan(classes=2, thresholds=[0.1])).targets.tolist() == [0, 1]
    for name, kind in (("a", pa.float32()), ("b", pa.float64())):
        pq.write_table(pa.table({"x": pa.array([123456790.0], kind)}), tmp_path / f"{name}.parquet")
        assert np.isnan(numbers(tmp_path, missing=[123456790])).all()


def test_odd_arrow_values_are_read_or_named(tmp_path):
    assert categories(parquet(tmp_path, pa.array(["a"], pa.string_view())), ["a"]) == ["a"]
    for array in (pa.array([2**30], pa.date32()), pa.array([b"\xe9"]).view(pa.string())):
        with pytest.raises(VeilfedError, match="column 'x' holds a value that cannot be read"):
            categories(parquet(tmp_path, array), ["a"])
    with pytest.raises(VeilfedError, match="is not a number"):
        numbers(of_cells(tmp_path, ["1" + " " * 10**6 + "2"]))
