"""Registering a data set, and what a run reads of its snapshot."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import veilfed
from tests.support.patients import patients, patients_task
from veilfed.data.loading import load_records
from veilfed.data.snapshots import load_snapshot
from veilfed.deployment.home import Home
from veilfed.deployment.standing.data_sets import SNAPSHOT, folder_of, last_reading
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan

TABLE = patients(300)
TASK = TaskPlan(**patients_task())
ODD = [
    "",
    "NA",
    "x",
    "1e999",
    "-inf",
    "1,5",
    "55%",
    "<3",
    "yes",
    "0x10",
    "1_0",
    "9" * 500,
    "nan(1)",
    " 7 ",
    "a|b",
]


@pytest.fixture
def home(tmp_path):
    veilfed.keygen("site", budget=10, home=tmp_path / "home")
    return Home(tmp_path / "home")


def add(home, name="data", size=300, **options):
    if "sql" not in options:
        options.setdefault("file", "data.csv")
    return veilfed.add_dataset(name, size=size, home=home.path, **options)


def read(home, task=TASK, name="data", held_out=None):
    folder = folder_of(home, home.decisions().data_sets[name])
    return load_snapshot(folder / SNAPSHOT, task, Path(), held_out)


def database(table):
    with closing(sqlite3.connect("records.db")) as connection:
        table.to_sql("patients", connection, index=False)
    return {"sql": "sqlite:///records.db", "query": "SELECT * FROM patients WHERE ill LIKE '%'"}


@pytest.mark.parametrize(
    "source", ["csv", "european", "titled", "parquet", "xlsx", "mapping", "sql"]
)
def test_a_snapshot_reads_as_the_clean_file_does(home, source):
    options = {"file": Path(f"data.{source if source in ('parquet', 'xlsx') else 'csv'}")}
    match source:
        case "parquet":
            TABLE.to_parquet(options["file"])
        case "xlsx":
            TABLE.to_excel(options["file"], index=False)
        case "european":
            TABLE.rename(columns=str.upper).to_csv("data.csv", sep=";", decimal=",", index=False)
        case "titled":
            Path("data.csv").write_text("Export of the ward\n\n" + TABLE.to_csv(index=False))
        case "mapping":
            TABLE.assign(age=TABLE.age * 4).rename(columns={"age": "q"}).to_csv(
                "data.csv", index=False
            )
            Path("own.toml").write_text(
                'file = "data.csv"\ncolumns.age = { name = "q", scale = 0.25 }'
            )
            options = {"file": "own.toml"}
        case "sql":
            options = database(TABLE)
        case _:
            TABLE.to_csv("data.csv", index=False)
    add(home, **options)
    assert read(home).digest() == load_records(TABLE, TASK).digest()
    assert len(home.decisions().data_sets["data"].offer.columns) == len(TABLE.columns)


def test_no_plan_fails_on_a_record_and_none_changes_another(home):
    rng, clean = np.random.default_rng(0), TABLE.head(40).astype(object)
    odd = pd.DataFrame({name: rng.permutation(ODD) for name in clean})
    clean.to_csv("clean.csv", index=False)
    pd.concat([clean, odd]).to_csv("data.csv", index=False)
    add(home, "clean", 40, file="clean.csv")
    add(home, size=50)
    inputs = [
        {"range": [0, 1], "strict": True},
        {"range": [1, 1e6], "log": True, "missing": ["x", 7], "decimal": ","},
        {"categories": ["yes", 55], "strict": True},
        {"text": True, "length": 4},
    ]
    for _ in range(60):
        label, other, *rest = rng.permutation(list(clean)).tolist()
        targets = [
            {"label": label, "classes": ["no", "yes"]},
            {"label": label, "classes": 2, "thresholds": [50]},
            {"label": label, "kind": "regression", "range": [0, 100]},
            {"label": label, "kind": "multilabel", "classes": ["a", "no"]},
            {"kind": "multilabel", "classes": [label, other]},
            {"kind": "survival", "time": label, "event": other, "times": [50]},
            {},
        ]
        columns = {rest[0]: inputs[rng.integers(4)], rest[1]: inputs[rng.integers(3)]}
        task = TaskPlan(columns=columns, **targets[rng.integers(len(targets))])
        alone, together = read(home, task, "clean"), read(home, task)
        assert together.select_rows(slice(len(alone))).digest() == alone.digest()


def test_the_test_share_outlasts_new_exports_and_holds_across_data_sets(home):
    task = TaskPlan(label="patient", kind="regression", range=(0, 1000), columns=TASK.columns)

    def persons(name, held_out):
        return set(read(home, task, name, held_out).targets.tolist())

    table = patients(3000).assign(key=lambda rows: rows.patient)
    table.to_csv("data.csv", index=False)
    add(home, size=1000, id="key", test_share=0.3)
    held, trained = persons("data", True), persons("data", False)
    assert not held & trained and len(held) / len(held | trained) == pytest.approx(0.3, abs=0.06)
    table.sample(2500, random_state=0).to_csv("data.csv", index=False)
    veilfed.refresh_dataset("data", home=home.path)
    add(home, "other", 1000, id="key", test_share=0.3, **database(table))
    assert persons("data", True) < held == persons("other", True)
    assert "key" not in home.decisions().data_sets["data"].offer.columns
    (home.path / "test-share.key").unlink()
    with pytest.raises(VeilfedError, match="Restore it from a backup"):
        veilfed.refresh_dataset("data", home=home.path)


def test_a_bad_export_leaves_the_last_snapshot(home):
    TABLE.to_csv("data.csv", index=False)
    add(home, codes={"ill": ["no", "yes"]})
    before = read(home).digest()
    for table, cause in [
        (TABLE.head(20), "holds 20 records"),
        (TABLE.drop(columns="ward"), "no column 'ward'"),
        (TABLE.assign(ill=2), "outside the column's categories"),
    ]:
        table.to_csv("data.csv", index=False)
        with pytest.raises(VeilfedError, match=cause):
            veilfed.refresh_dataset("data", home=home.path)
        assert cause in last_reading(folder_of(home, home.decisions().data_sets["data"]))["error"]
        assert read(home).digest() == before


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (TABLE, {"test_share": 0.2}, "need --id"),
        (TABLE, {"id": "cost"}, "names no person"),
        (TABLE, {"id": "sex", "size": 2}, "above that as --rows"),
        (TABLE, {"id": "patient", "columns": ["patient"]}, "never on offer"),
        (TABLE, {"group": "children"}, "No group"),
        (TABLE, {"codes": {"died": [0, 1]}}, "not among"),
        (TABLE.assign(cost="1,234"), {}, "could be 1234 or 1.234"),
        (TABLE.set_axis(TABLE.iloc[0].astype(str), axis=1), {}, "no header"),
        (TABLE, {"file": "missing.csv"}, "There is no data"),
        (TABLE, {"sql": "sqlite:///none.db", "query": "SELECT * FROM x"}, "no such table"),
        (TABLE, {"sql": "what:secret", "query": "SELECT 1"}, "as SQLAlchemy does"),
        (TABLE, {"sql": "nosuch://ana:secret@localhost/x", "query": "SELECT 1"}, "failed"),
    ],
)
def test_the_operator_is_told_what_is_wrong(home, table, options, cause):
    table.to_csv("data.csv", index=False)
    with pytest.raises(VeilfedError, match=cause) as raised:
        add(home, **options)
    assert "secret" not in str(raised.value) and not home.decisions().data_sets


def test_the_account_holds_no_location_and_removal_deletes_the_copy(home, command):
    source = database(TABLE.assign(died=1 + (TABLE.ill == "yes")))
    options = "--sql", source["sql"], "--query", source["query"], "--home", home.path
    code, out, _ = command("dataset", "add", "data", "--size", 300, *options)
    assert code == 0 and "--codes died=1,2" in out
    assert "records.db" not in home.account.read_text()
    assert all(not path.stat().st_mode & 0o077 for path in home.path.glob("datasets/*/s*"))
    assert command("dataset", "remove", "data", "--reason", "Over", "--home", home.path)[0] == 0
    assert not any(home.path.glob("datasets/*"))


def test_the_operator_hears_of_words_among_numbers(home, caplog):
    TABLE.assign(age=["about 54", "NA", *TABLE.age[2:]]).to_csv("data.csv", index=False)
    add(home)
    assert "1 among the numbers of 'age'" in caplog.text and "'cost'" not in caplog.text
