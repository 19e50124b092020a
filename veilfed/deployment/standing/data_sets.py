"""A site's named data sets. Locations, credentials and snapshots stay in its home."""

import os
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import Field, ValidationError

from dp.account import Balance
from dp.errors import DpError
from protocol.keys import check_name
from veilfed.agreement.decisions import DataSet, Decisions
from veilfed.agreement.files import read_json, write_atomically, write_json
from veilfed.agreement.offer import Offer
from veilfed.data.arrays import Arrays, read_npz
from veilfed.data.image_folders import read_images
from veilfed.data.loading import report_counts
from veilfed.data.snapshots import LABEL, Snapshot
from veilfed.data.sql import read_query
from veilfed.data.table import NUMBER, FileLayout, Table, quoted
from veilfed.data.table_files import is_table_folder, read_table
from veilfed.deployment.home import Home, Place, checked_note, person
from veilfed.deployment.rosters import DOUBTED_FACTOR, REFUSED_FACTOR, is_off
from veilfed.errors import VeilfedError
from veilfed.models.feature_cache import FEATURES_FOLDER, remove_unused
from veilfed.plan.loading import describe_error, plain
from veilfed.plan.mapping import load_mapping
from veilfed.plan.section import Section
from veilfed.plan.task import Interval, Shape, TaskPlan, Value
from veilfed.text import listed

MAX_DATA_SETS = 100
USUAL_ROWS_A_PERSON = 16
# A file that changed more lately than this may still be being written.
SETTLING_SECONDS = 30
SNAPSHOT, SOURCE, LAST_READING = "snapshot.safetensors", "source.json", "last-reading.json"


class DataSource(Section):
    version: Literal[1] = 1
    file: str | None = None
    sql: str | None = None
    query: str | None = None
    decimal: Literal[".", ","] | None = None
    id_matching: Literal["exact", "loose"] = "exact"
    shape: Shape | None = None
    window: Interval | None = None
    refresh_hours: float = Field(default=24, gt=0)

    def read(self, columns: Sequence[str], id_column: str | None) -> Table | Arrays:
        """Without `columns`, this only finds out what columns there are."""
        ids = [id_column] if id_column else []
        layout = FileLayout([*ids, *columns], keep_all=True)
        if columns:
            codes = ids * (self.id_matching == "exact")
            layout = replace(layout, has_ids=bool(ids), codes=codes, unlabelled=True)
        if self.file is None:
            return replace(read_query(str(self.sql), str(self.query), layout), decimal=self.decimal)
        if not (path := Path(self.file)).exists():
            raise VeilfedError(f"There is no data at {path}. Check the path.")
        if path.suffix.lower() == ".npz":
            return read_npz(path, id_column)
        if not path.is_dir() or is_table_folder(path):
            return read_table(path, layout, self.decimal)
        if self.shape is None:
            raise VeilfedError(f"{path} is a folder of images. Give --shape, such as 3,64,64.")
        counts = Counter[str]()
        task = TaskPlan(classes=[0, 1], id=id_column, shape=self.shape, window=self.window)
        images = read_images(path, task, counts)
        report_counts(images.place, counts)
        return images

    def changed_at(self) -> float | None:
        """Of a file, and of the one that a mapping names."""
        with suppress(OSError, VeilfedError):
            paths = [Path(self.file)] if self.file else []
            if paths and paths[0].suffix.lower() == ".toml":
                paths.append(paths[0].parent / load_mapping(paths[0]).file)
            return max((path.stat().st_mtime for path in paths), default=None)
        return None


def add_dataset(
    name: str,
    *,
    size: int,
    file: Place | None = None,
    sql: str | None = None,
    query: str | None = None,
    id: str | None = None,
    rows: int | None = None,
    test_share: float = 0.0,
    group: str | None = None,
    columns: Sequence[str] = (),
    codes: Mapping[str, Sequence[Value]] | None = None,
    by: str | None = None,
    home: Place | None = None,
    **reading: Any,
) -> list[str]:
    """Offer records to the federation under a name. Returns remarks for the operator alone.

    Give a `file`, or a database's `sql` URL and a `query`. `reading` may hold `decimal`,
    `id_matching`, `refresh_hours` and, for images, `shape` and `window`.
    """
    check_name(name)
    place, who = Home.at(home), person(by)
    if (file is None) == (sql is None) or (sql is None) != (query is None):
        raise VeilfedError(
            "Give either --file, or --query with the database's URL in --sql or VEILFED_SQL."
        )
    if not id and (test_share or rows):
        raise VeilfedError("--test-share and --rows need --id, the column that names a person.")
    location = None if file is None else str(Path(file).expanduser().absolute())
    source = _checked(DataSource, file=location, sql=sql, query=query, **reading)
    most_rows = rows or size * (USUAL_ROWS_A_PERSON if id else 1)
    public = {"id": id, "test_share": test_share, "codes": plain(codes or {})}
    offer = _checked(Offer, size=size, rows=most_rows, columns=list(columns), **public)

    def check(balance: Balance) -> None:
        _check_may_add(Decisions.of(balance), name, offer, group)

    check(place.decisions().balance)
    changed, offer = source.changed_at(), _with_columns(offer, source)
    snapshot, remarks = _take(place, name, offer, source)
    offer = offer.model_copy(update={"shape": snapshot.shape})
    data_set = DataSet(offer, group, f"{name}-{secrets.token_hex(4)}")
    folder = folder_of(place, data_set)
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    folder.mkdir(mode=0o700)
    try:
        write_json(folder / SOURCE, source.model_dump(), private=True)
        snapshot.save(folder / SNAPSHOT)
        _note_reading(folder, changed, None)
        about = {"data": name, "group": group, "folder": folder.name}
        place.open_account().record("data set", check, who=who, offer=offer.model_dump(), **about)
    except (VeilfedError, DpError):
        shutil.rmtree(folder)
        raise
    return remarks


def refresh_dataset(name: str, *, home: Place | None = None) -> list[str]:
    """Read the source again. If that fails, runs go on with the last snapshot."""
    place = Home.at(home)
    data_set = named(place.decisions(), name)
    folder = folder_of(place, data_set)
    source = source_of(folder)
    with FileLock(folder / "refresh.lock"):
        changed = source.changed_at()
        remove_unused(folder / FEATURES_FOLDER)
        try:
            snapshot, remarks = _take(place, name, data_set.offer, source)
            if snapshot.shape != data_set.offer.shape:
                raise VeilfedError(f"Its records no longer have the shape {data_set.offer.shape}.")
            snapshot.save(folder / SNAPSHOT)
        except VeilfedError as error:
            _note_reading(folder, changed, str(error))
            raise VeilfedError(
                f"{name} was not refreshed, and keeps its last snapshot. {error}"
            ) from None
        _note_reading(folder, changed, None)
    return remarks


def remove_dataset(
    name: str, *, reason: str, by: str | None = None, home: Place | None = None
) -> None:
    """Stop offering a data set. Its snapshot is deleted, and its rules end."""
    place = Home.at(home)
    folder = folder_of(place, named(place.decisions(), name))

    def check(balance: Balance) -> None:
        named(decisions := Decisions.of(balance), name)
        if runs := [run for run, e in decisions.open_requests().items() if e["data"] == name]:
            raise VeilfedError(f"Run {listed(runs)} uses {name}. Let it end, or withdraw from it.")

    about = {"who": person(by), "data": name, "reason": checked_note("--reason", reason)}
    place.open_account().record("data set removal", check, **about)
    shutil.rmtree(folder, ignore_errors=True)


def named(decisions: Decisions, name: str) -> DataSet:
    if name not in decisions.data_sets:
        raise VeilfedError(
            f"This site offers no data set {name!r:.80}. It offers {listed(decisions.data_sets)}."
        )
    return decisions.data_sets[name]


def folder_of(home: Home, data_set: DataSet) -> Path:
    return home.path / "datasets" / data_set.folder


def source_of(folder: Path) -> DataSource:
    return _checked(DataSource, **read_json(folder / SOURCE))


def last_reading(folder: Path) -> dict[str, Any]:
    """Its `time`, and its `error` if it failed. Both depend on records, and stay at the site."""
    return read_json(folder / LAST_READING)


def is_stale(folder: Path) -> bool:
    source, last, now = source_of(folder), last_reading(folder), time.time()
    changed = source.changed_at()
    if changed is not None and abs(now - changed) < SETTLING_SECONDS:
        return False
    return changed != last["changed"] or now - last["time"] > 3600 * source.refresh_hours


def pin_snapshot(home: Home, data_set: DataSet, digest: str) -> Path:
    """A run keeps the snapshot that it began with. A refresh replaces only the name."""
    pinned = home.private_folder(digest) / SNAPSHOT
    if not pinned.exists():
        current = folder_of(home, data_set) / SNAPSHOT
        try:
            os.link(current, pinned)
        except OSError:  # some disks have no links
            write_atomically(pinned, current.read_bytes(), private=True)
    return pinned


def _checked(model: Any, **fields: Any) -> Any:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise VeilfedError(describe_error(error, model)) from None


def _check_may_add(decisions: Decisions, name: str, offer: Offer, group: str | None) -> None:
    if name in decisions.data_sets:
        raise VeilfedError(
            f"This site already offers {name}. Use `veilfed dataset refresh` to read it again, or "
            "remove it first to change how it is offered."
        )
    if len(decisions.data_sets) >= MAX_DATA_SETS:
        raise VeilfedError(f"A site offers at most {MAX_DATA_SETS} data sets. Remove one.")
    if group is not None and group not in decisions.balance.groups:
        raise VeilfedError(f"No group {group!r} is declared. Use `veilfed account --group` first.")
    if offer.id in offer.columns:
        raise VeilfedError(f"{offer.id!r} names a person, and is never on offer. Leave it out.")
    for entry in decisions.approvals.values() if offer.test_share else ():
        trained = entry.get("data") == name and entry["workload"] == "training"
        released = trained and decisions.balance.runs[entry["nonce"]].released
        if released and (offer.test_share > entry["test_share"] or offer.id != entry["id"]):
            raise VeilfedError(
                f"Run {entry['run'][:16]} trained on records of {name} that this test share "
                f"would hold. Keep its id and a share of at most {entry['test_share']:g}."
            )


def _with_columns(offer: Offer, source: DataSource) -> Offer:
    """The names are fixed now, so that a later export can offer no more."""
    is_arrays = source.file and (source.shape or source.file.lower().endswith(".npz"))
    if (
        not offer.columns
        and not is_arrays
        and isinstance(found := source.read((), offer.id), Table)
    ):
        columns = [name for name in found.columns if name != offer.id]
        if doubtful := [name for name in columns if NUMBER.fullmatch(name)] or not columns:
            raise VeilfedError(
                f"{found.place} has no other column, or no header: {quoted(doubtful)} would be "
                "published as columns. Name the columns with --columns, or in a mapping."
            )
        offer = offer.model_copy(update={"columns": columns})
    for name in offer.codes.keys() - {*offer.columns, *[LABEL] * bool(is_arrays)}:
        raise VeilfedError(f"--codes names {name!r}, which is not among {listed(offer.columns)}.")
    return offer


def _take(home: Home, name: str, offer: Offer, source: DataSource) -> tuple[Snapshot, list[str]]:
    data = source.read(offer.columns, offer.id)
    task = TaskPlan(classes=[0, 1], id=offer.id, id_matching=source.id_matching)
    snapshot = Snapshot(
        data, offer.columns if isinstance(data, Table) else [LABEL], task, offer.codes
    )
    found = f"{name} holds {snapshot.units:,} {'people' if offer.id else 'records'}"
    if is_off(offer.size, snapshot.units, REFUSED_FACTOR):
        raise VeilfedError(f"{found}, but its declared size is {offer.size:,}. Check both.")
    if offer.id and snapshot.rows > offer.rows:
        raise VeilfedError(
            f"{found} in {snapshot.rows:,} rows, and {offer.rows:,} are declared. Give a round "
            "figure above that as --rows."
        )
    if offer.test_share:
        snapshot.hold_out(offer.test_share, _test_secret(home))
    remarks = [f"{found}, and declares {offer.size:,}."]
    if is_off(offer.size, snapshot.units, DOUBTED_FACTOR):
        remarks.append(
            "That is far off. Its weight and its answers' times follow the declared size."
        )
    if offer.id and offer.rows > 4 * snapshot.rows:
        remarks.append(
            f"It has {snapshot.rows:,} rows, and runs wait as if it had {offer.rows:,}. With a "
            "round figure as --rows, they can be many times faster."
        )
    for column in (c for c in offer.columns if c not in offer.codes and isinstance(data, Table)):
        if {text.strip() for text in data.columns[column].distinct[0]} - {""} == {"1", "2"}:  # type: ignore[union-attr]
            remarks.append(
                f"{column!r} holds only 1 and 2, which an analyst could take for 0 and 1. To "
                f"have such runs refused, add the data set with --codes {column}=1,2."
            )
    return snapshot, remarks


def _test_secret(home: Home) -> bytes:
    """One for all of a site's data sets, so that a person is held out of all or none."""
    path = home.path / "test-share.key"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            entries = home.decisions().balance.history
            if any(e["kind"] == "data set" and e["offer"]["test_share"] for e in entries):
                raise VeilfedError(
                    f"{path} is missing, and a new one would hold out records that were trained "
                    "on. Restore it from a backup."
                )
            write_atomically(path, secrets.token_bytes(32), private=True)
    return path.read_bytes()


def _note_reading(folder: Path, changed: float | None, error: str | None) -> None:
    reading = {"version": 1, "time": time.time(), "changed": changed, "error": error}
    write_json(folder / LAST_READING, reading, private=True)
