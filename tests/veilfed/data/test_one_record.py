"""With one line or item more or less, the data is refused or all others encode as before."""

import csv
import io
from collections import Counter
from itertools import pairwise

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from veilfed.data.loading import load_inputs, load_records
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=300)
NAMES = ["age", "note", "sick"]
AGE = {"age": {"range": [-2, 2]}}


def task(**changes):
    return TaskPlan(**{"label": "sick", "classes": ["no", "yes"], "columns": AGE} | changes)


def write(folder, lines):
    (folder / "data.csv").write_text("".join(f"{line}\n" for line in lines), newline="")
    return folder / "data.csv"


def workbook(folder, *sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(folder / "data.xlsx")
    return folder / "data.xlsx"


def units(source, plan):
    """Each unit's rows as a model gets them, or None if the data is refused."""
    try:
        records = load_records(source, plan)
    except VeilfedError:
        return None
    named = records.inputs if isinstance(records.inputs, dict) else {"": records.inputs}
    arrays = {name: a / 255 if a.dtype == np.uint8 else a for name, a in named.items()}
    rows = [
        (*((name, *a[at].astype(np.float32).flat) for name, a in arrays.items()), int(target))
        for at, target in enumerate(records.targets)
    ]
    starts = [*records.unit_starts, len(rows)]
    return Counter(tuple(rows[start:stop]) for start, stop in pairwise(starts))


def check_neighbours(fewer, more):
    if fewer is not None and more is not None:
        assert not fewer - more
        assert (more - fewer).total() <= 1


def check_each_removal(items, read, places=None):
    """Every item in turn is the added one, so also the first and a header."""
    whole = read(items)
    if whole is not None:
        for at in range(len(items)) if places is None else places:
            check_neighbours(read(items[:at] + items[at + 1 :]), whole)


def between_records(lines):
    """A line inside a quoted cell is no record of its own, but an edit of that cell."""
    for at in range(len(lines)):
        above = "\n".join([*lines[:at], "end"]).splitlines(keepends=True)
        splits = (csv.reader(above, delimiter=gap, skipinitialspace=True) for gap in ",;\t| ")
        if all(list(rows)[-1] == ["end"] for rows in splits):
            yield at


NOTES = ["ok", "ok", "a b", "5'10\"", '12"', '"dizzy', '"a,b"', '"a\nb"', '"\n"', '",', "", "1,5"]
CELLS = {
    "age": st.sampled_from(["1", "0.5", "-1", "", "1,5", "#1"]),
    "note": st.sampled_from([*NOTES, "a;b", "a|b", '"a\n1,b\nc"', '"', '""']),
    "sick": st.sampled_from(["no", "yes", "no", "yes", ""]),
}
GAPS = st.sampled_from([",", ",", ";", "\t", " ", ", ", "|"])
SCRAPS = st.lists(st.sampled_from([*'",;\t |#1', "no", *NAMES]), max_size=7).map("".join)


@st.composite
def tables(draw):
    """A plan, and lines that are mostly records of one form."""
    names = draw(st.permutations(draw(st.sampled_from([NAMES, ["note", "sick"]]))))
    gap, stated = draw(GAPS), draw(st.booleans())
    cells = st.tuples(*(CELLS[name] for name in names))
    odd = SCRAPS | st.builds(str.join, GAPS, cells | st.permutations(names))
    lines = draw(st.lists(cells.map(gap.join), min_size=1, max_size=4))
    lines = lines if stated else [gap.join(names), *lines]
    for line in draw(st.lists(odd, max_size=2)):
        lines.insert(draw(st.integers(0, len(lines))), line)
    columns = {"note": {"text": True, "length": 4}} | (AGE if "age" in names else {})
    header = names if stated else None
    return task(columns=columns, header=header, other_labels="skip"), lines


PAIR = task(columns={"note": {"categories": ["ok", "no"]}}, other_labels="skip")
BARE = PAIR.model_copy(update={"header": ["note", "sick"]})
LABEL_FIRST = PAIR.model_copy(update={"header": ["sick", "note"]})


@SEEDED
@given(tables())
@example((PAIR, ["note,sick", '"dizzy,no', "ok,yes", "5'10\",no"]))
@example((PAIR, ["note,sick", '"dizzy,no', '12",no', "ok,yes"]))
@example((PAIR, ["sick,note", "note,sick", "yes,no", "ok,no"]))
@example((BARE, ["sick,note", "yes,no", "ok,no"]))
@example((BARE, ["ok,yes", "note,sick", "ok,no"]))
@example((BARE, ["ok yes", "ok,no"]))
@example((BARE, ["ok no", "ok, yes", "ok, no"]))
@example((BARE, ["ok,no", ",yes"]))
@example((BARE, ['a,"b no', "ok, yes", "ok, no"]))
@example((LABEL_FIRST, ['no;"dizzy', "yes,ok", "no,5'10\""]))
@example((BARE, ["no|no", "ok;yes", "|;"]))
def test_one_line_of_text(tmp_path_factory, table):
    plan, lines = table
    folder = tmp_path_factory.getbasetemp()
    check_each_removal(lines, lambda some: units(write(folder, some), plan), between_records(lines))


@settings(SEEDED, max_examples=60)
@given(tables(), st.booleans())
@example((PAIR, ["sick,note", "note,sick", "ok,no"]), True)
@example((PAIR, ["note,sick", "Export,", "note,sick", "ok,no"]), True)
def test_one_line_of_text_with_no_label(tmp_path_factory, table, single):
    labelled, lines = table
    columns = {"note": labelled.columns["note"]} if single else labelled.columns
    plan, folder = TaskPlan(columns=columns, header=labelled.header), tmp_path_factory.getbasetemp()
    check_each_removal(lines, lambda some: units(write(folder, some), plan), between_records(lines))


SHEET_ROWS = st.lists(st.sampled_from(["no", "yes", "ok", None, "note", "sick"]), max_size=3)


@settings(SEEDED, max_examples=25)
@given(st.lists(st.tuples(st.booleans(), SHEET_ROWS), max_size=2), st.booleans())
@example([(False, ["sick", "note", "ok"])], False)
@example([(True, ["note", "sick", "ok"]), (True, ["no", "no"])], False)
@example([(False, [None, "yes"]), (False, ["ok", "no"])], True)
def test_one_row_of_a_workbook(tmp_path_factory, added, stated):
    rows = [(False, row) for row in [["note", "sick"], ["ok", "yes"], ["no", "no"]][stated:]]

    def read(some):
        sheets = [[row for second, row in some if second == which] for which in (False, True)]
        return units(workbook(tmp_path_factory.getbasetemp(), *sheets), BARE if stated else PAIR)

    check_each_removal(added[::-1] + rows, read)
    check_each_removal(rows + added, read)


TYPES = st.sampled_from([np.uint8, np.uint8, np.int64, np.int32, np.uint64, np.float32, bool, list])
LABELS = st.sampled_from([0, 1, 1.0, True, "yes", None, np.float32(1), torch.tensor(0)])
IDS = st.sampled_from([0, 0.5, 0.0, "a", 2**53, np.float32(0)])


@SEEDED
@given(st.lists(st.tuples(TYPES, LABELS, IDS), min_size=2, max_size=4), st.booleans())
def test_one_item_in_memory(drawn, as_dataset):
    items = [
        (
            [200, at] if kind is list else np.array([200, at]).astype(kind),
            label,
            f"a{at}" if who == "a" else who + at,
        )
        for at, (kind, label, who) in enumerate(drawn)
    ]
    plan = TaskPlan(classes=["no", "yes"], other_labels="skip", id="who")

    def read(some):
        return units(some if as_dataset else tuple(map(list, zip(*some, strict=True))), plan)

    check_each_removal(items, read)


@settings(SEEDED, max_examples=60)
@given(st.lists(st.sampled_from([0, 0, 0.5, None, 2**53, "7"]), min_size=2, max_size=4))
def test_one_row_of_a_frame(values):
    long = [2**53 + at for at in range(4)]
    columns = {"code": {"categories": [1, *long]}, "note": {"text": True, "length": 2}}
    values = [value + at if type(value) is int else value for at, value in enumerate(values)]
    rows = [{"code": value, "note": value, "sick": "no"} for value in values]
    check_each_removal(rows, lambda some: units(pd.DataFrame(some), task(columns=columns)))


@pytest.mark.parametrize("gap", [",", "\t"])
@pytest.mark.parametrize("place", range(3))
def test_an_open_quote_does_not_take_in_other_records(tmp_path, gap, place):
    def line(age, note, sick):
        return gap.join([*[age, sick][:place], note, *[age, sick][place:]])

    lines = [line(*NAMES), *[line("1", "fine", "no")] * 1000]
    lines[950] = line("1", "height 5'10\"", "no")
    assert load_records(write(tmp_path, lines), task()).inputs.tolist() == [[1]] * 1000
    lines.insert(10, line("1", '"dizzy', "no"))
    with pytest.raises(VeilfedError, match=r"line 952 reads as a record.* cell of line 11"):
        load_records(write(tmp_path, lines), task())


def test_two_rows_of_one_person_do_not_take_in_those_between(tmp_path):
    lines = ["who,note,age,sick", 'ann,"dizzy,1,no', "bob,ok,0,yes", 'ann,so, better",1,no']
    with pytest.raises(VeilfedError, match=r"line 3 reads as a record.* cell of line 2"):
        load_records(write(tmp_path, lines), task(id="who"))


def test_whole_rows_in_a_quoted_cell_are_refused_but_prose_is_not(tmp_path):
    top, plan = ["sick,note,age", 'no,"dizzy,1', "yes,ok,1"], task()
    with pytest.raises(VeilfedError, match=r"line 3 reads as a record.* cell of line 2"):
        load_records(write(tmp_path, [*top, 'no,better",1']), plan)
    assert len(load_records(write(tmp_path, [*top, "and", '45, better",1']), plan)) == 1


def test_a_quote_that_could_end_a_cell_needs_the_looks_of_a_record(tmp_path):
    assert len(load_records(write(tmp_path, [",".join(NAMES), '1,12",no']), task())) == 1
    with pytest.raises(VeilfedError, match="line 2 has a quote that ends a cell"):
        load_records(write(tmp_path, ["note,age,sick", '12",1,no']), task())


@pytest.mark.parametrize("names", [["note", "sick"], ["who", "note", "sick"], ["sick", "note"]])
@pytest.mark.parametrize("stated", [False, True])
def test_cells_that_span_lines_load(tmp_path, names, stated):
    notes = ["one\nline 2", "Hi,\n\nwell, then\r\nMay 3, 2024", '\nsaid "no"\n', ",\n5'10\" tall"]
    frame = pd.DataFrame({"who": "ann", "note": notes, "sick": "yes"})[names]
    frame.to_csv(tmp_path / "data.csv", index=False, header=not stated)
    plan = task(columns={"note": {"text": True, "length": 9}}, header=names if stated else None)
    assert load_records(tmp_path / "data.csv", plan).digest() == load_records(frame, plan).digest()


def test_a_name_may_span_lines(tmp_path):
    text = io.StringIO()
    csv.writer(text).writerows([["age\nin years", "sick"], [1, "yes"]])
    plan = task(columns={"age in years": AGE["age"]})
    assert load_records(write(tmp_path, [text.getvalue()]), plan).inputs.tolist() == [[1]]


def test_one_comma_does_not_change_the_separator(tmp_path):
    lines = ["1;no"] * 40 + ["1,5;yes"]
    plan = task(header=["age", "sick"])
    assert load_records(write(tmp_path, lines), plan).inputs[:, 0].tolist() == [1] * 40 + [1.5]


@pytest.mark.parametrize(
    ("lines", "separator"), [(["1,5;no", "1,5;yes"], ";"), (["1.5 no", "1,5 yes"], " ")]
)
def test_the_plan_settles_a_separator_that_is_in_doubt(tmp_path, lines, separator):
    path, header = write(tmp_path, lines), ["age", "sick"]
    with pytest.raises(VeilfedError, match=r"Set task\.separator"):
        load_records(path, task(header=header))
    records = load_records(path, task(header=header, separator=separator))
    assert records.inputs.tolist() == [[1.5], [1.5]]


@pytest.mark.parametrize(("short", "count"), [("1,no", 40), ("1,no", 1), ("1", 1), ("ok", 40)])
def test_short_first_rows_are_no_titles(tmp_path, short, count):
    with pytest.raises(VeilfedError, match=r"line 1 has \d cells where the table has 3"):
        load_records(write(tmp_path, [short] * count + ["1,ok,no"] * 9), task(header=NAMES))


@pytest.mark.parametrize(
    "top", [["|1x3 Cross validator"], ["Ward 3,,", ",,"], ["# by A, B", "# 2024"], ["sep=,"]]
)
def test_a_file_without_a_header_may_have_a_title(tmp_path, top):
    path = write(tmp_path, [*top, "1, ok, no", "2, ok, yes"])
    assert load_records(path, task(header=NAMES)).inputs.tolist() == [[1], [2]]


def test_a_first_row_with_gaps_is_a_record(tmp_path):
    plan = task(header=["sick", "age", "note"])
    path = workbook(tmp_path, [["yes", 1], ["no", 2, "ok"]])
    assert load_records(path, plan).inputs.tolist() == [[1], [2]]
    assert load_inputs(write(tmp_path, [",1,", "no,2,ok"]), plan).tolist() == [[1], [2]]


def test_a_file_to_predict_may_have_its_own_header(tmp_path):
    path = write(tmp_path, ["note;age", "ok;1"])
    assert load_inputs(path, task(header=NAMES)).tolist() == [[1]]


@pytest.mark.parametrize(
    ("lines", "changes", "message"),
    [
        (["1,no", "age,sick", "2,no"], {}, "line 1 reads as a record, but stands among the titles"),
        (["1,3", "age,sick", "2,0"], {"thresholds": [0]}, "line 1 reads as a record"),
        (["age,sick", "1,no", "sick,age"], {}, "line 3 names .* another order than line 1"),
        (["sick,age", "no,1"], {"header": ["age", "sick"]}, "another order than task.header"),
        (["age;sick", "age,sick", "1,no"], {}, "lines 2 and 1 could each be the header"),
    ],
)
def test_a_header_in_doubt_is_refused(tmp_path, lines, changes, message):
    with pytest.raises(VeilfedError, match=message):
        load_records(write(tmp_path, lines), task(**changes))


def test_a_missing_code_does_not_depend_on_how_other_numbers_are_spelt(tmp_path):
    plan = task(columns={"age": {"range": [-2, 2], "missing": ["inf", "1e3"]}})
    for other in ("1", "$1"):
        path = write(tmp_path, ["age,sick", "inf,no", "1e3,no", f"{other},no"])
        assert load_records(path, plan).inputs.tolist() == [[0], [0], [1]]


@pytest.mark.parametrize("kind", [torch.int64, torch.float32])
def test_one_item_of_another_type_does_not_turn_off_the_scaling(kind):
    images = [torch.full((1, 2, 2), 200, dtype=torch.uint8)] * 3
    two = TaskPlan(classes=2)
    assert load_records([(image, 0) for image in images], two).inputs.dtype == np.uint8
    images.append(images[0].to(kind))
    for source in ([(image, 0) for image in images], (images, [0] * 4)):
        with pytest.raises(VeilfedError, match=r"'uint8'.*give every record one type"):
            load_records(source, two)


def test_one_item_of_bytes_does_not_have_plain_flags_scaled():
    with pytest.raises(VeilfedError, match="give every record one type"):
        load_records([([True, False], 0), (np.uint8([1, 2]), 1)], TaskPlan(classes=2))


def test_whole_and_fractional_python_numbers_may_mix():
    for source in ([([40], 0), ([0.5], 1)], ([[40], [0.5]], [0, 1])):
        assert load_records(source, TaskPlan(classes=2)).inputs.tolist() == [[40], [0.5]]


def test_one_item_does_not_choose_the_inputs_of_the_others():
    items = [({"a": 1.0}, 0), ({"a": 1.0, "b": 2.0}, 1)]
    with pytest.raises(VeilfedError, match="differ in the names of their inputs"):
        load_records(items, TaskPlan(classes=2))


def test_each_label_is_a_name_or_a_position_by_itself():
    plan = TaskPlan(classes=["no", "yes"], other_labels="skip")
    assert load_records((np.zeros(4), [1, 0, "yes", None]), plan).targets.tolist() == [1, 0, 1]


@pytest.mark.parametrize("ids", [("aB3x", "Ab3X"), ("12.1", "12.10"), ("0123", "123"), ("a", "a ")])
def test_ids_count_as_written_unless_the_plan_says_otherwise(tmp_path, caplog, ids):
    path = write(tmp_path, ["who,age,sick", *(f"{who},1,no" for who in [*ids, ids[0]])])
    arrays = (np.zeros(3), [0, 0, 0], [*ids, ids[0]])
    for source, columns in ((path, AGE), (arrays, {})):
        caplog.clear()
        assert load_records(source, task(id="who", columns=columns, id_matching="loose")).units == 1
        assert not caplog.text
        assert load_records(source, task(id="who", columns=columns)).owners.tolist() == [0, 0, 1]
        assert f"only as {ids[1]!r} does from {ids[0]!r}" in caplog.text


@pytest.mark.parametrize(
    ("ids", "owners"),
    [
        ([7, 7.0, 7.5], [0, 0, 1]),
        ([7, 7.0, "a"], [0, 0, 1]),
        ([2**53, 2**53 + 1, 0.5], [0, 1, 2]),
        (torch.tensor([2**24, 2**24 + 1, 0], dtype=torch.float64), [0, 1, 2]),
    ],
)
def test_a_stored_id_counts_by_its_value(ids, owners):
    frame = pd.DataFrame({"who": np.asarray(ids, dtype=object), "age": 1, "sick": "no"})
    assert load_records(frame, task(id="who")).owners.tolist() == owners
    arrays = (np.zeros(3), [0, 0, 0], ids)
    assert load_records(arrays, task(id="who", columns={})).owners.tolist() == owners


def test_ids_that_a_float_has_rounded_are_refused(tmp_path):
    frame = pd.DataFrame({"who": [2**60, 2**60 + 1, 0.5], "age": 1, "sick": "no"})
    frame.to_parquet(tmp_path / "data.parquet")
    book = workbook(tmp_path, [list(frame), [1.5e17, 1, "no"]])
    sources = [(source, AGE) for source in (frame, tmp_path / "data.parquet", book)]
    for source, columns in [*sources, (([0], [0], np.float32([2**24])), {})]:
        with pytest.raises(VeilfedError, match="stored as a float"):
            load_records(source, task(id="who", columns=columns))
