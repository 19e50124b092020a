"""Records on disk are held to the same records in memory."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import veilfed
from tests.support.scans import WINDOW, save_phantoms
from veilfed.data import arrays, stored_rows
from veilfed.data.loading import load_records
from veilfed.data.records import Records, join_records
from veilfed.data.stored_rows import gathered, is_stored
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan
from veilfed.workloads.pacing import MadeUp

RNG = np.random.default_rng(0)
IMAGES, MASKS = RNG.normal(size=(60, 1, 12, 12)), RNG.integers(2, size=(60, 12, 12))
IMAGES[3, 0, 0, 0] = np.nan
LABELS, IDS = RNG.integers(2, size=60), RNG.integers(25, size=60)
SEGMENTS = {"kind": "segmentation", "classes": 2, "id": "id"}


@pytest.fixture
def shrink(monkeypatch):
    def to(held=2000, block=700):
        monkeypatch.setattr(stored_rows, "MOST_HELD_BYTES", held)
        for module in (stored_rows, arrays):
            monkeypatch.setattr(module, "BLOCK_BYTES", block)

    return to


def test_any_selection_reads_and_writes_as_an_array_does(shrink):
    shrink()
    plain = IMAGES.copy()
    stored = gathered(np.array_split(IMAGES, 7))
    for seed in range(50):
        rng = np.random.default_rng(seed)
        first = rng.choice([rng.permutation(60)[:40], np.arange(10, 50)])
        rows = [rng.random(40) < 0.5, slice(*sorted(rng.integers(41, size=2))), [3, 3, 4]][seed % 3]
        assert is_stored(stored[first][rows])
        np.testing.assert_array_equal(np.asarray(stored[first][rows]), plain[first][rows])
        stored[first[:9]] = plain[first[:9]] = rng.normal(size=(9, 1, 12, 12))


def npz(folder, save=np.savez, x=IMAGES, **more):
    save(folder / "data.npz", x=x, **{"y": MASKS, "id": IDS} | more)
    return folder / "data.npz"


def pictures(folder):
    for at, image in enumerate(RNG.integers(256, size=(30, 12, 12), dtype=np.uint8)):
        (folder / str(at % 2)).mkdir(exist_ok=True)
        deep = image.astype(np.uint16) * 257 if at == 7 else image
        Image.fromarray(deep).save(folder / f"{at % 2}/{at}.png")
    return folder


def mapped(folder):
    np.save(folder / "x.npy", IMAGES)
    return np.load(folder / "x.npy", mmap_mode="r"), LABELS


SOURCES = {
    "npz": (npz, SEGMENTS),
    "compressed": (lambda f: npz(f, np.savez_compressed, (IMAGES > 0).astype(np.uint8)), SEGMENTS),
    "dataset": (lambda _: list(zip(torch.tensor(IMAGES), MASKS, IDS, strict=True)), SEGMENTS),
    "named": (
        lambda _: [({"a": x, "b": x[0]}, y) for x, y in zip(IMAGES, LABELS, strict=True)],
        {},
    ),
    "sequences": (
        lambda f: npz(f, x=IMAGES.reshape(720, 12), y=LABELS[:30], lengths=[10, 38] * 15),
        {"max_length": 20},
    ),
    "mapped": (mapped, {}),
    "pictures": (pictures, {}),
    "scans": (lambda f: save_phantoms(f, 9), SEGMENTS | {"window": WINDOW}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_source_gives_the_same_records_on_disk(tmp_path, shrink, name):
    make, keys = SOURCES[name]
    source, task = make(tmp_path), TaskPlan(**{"classes": 2} | keys)
    held = load_records(source, task)
    shrink()
    stored = load_records(source, task)
    inputs = stored.inputs
    assert any(map(is_stored, inputs.values() if isinstance(inputs, dict) else [inputs]))
    assert stored.digest() == held.digest()
    assert join_records([stored, held]).digest() == join_records([held, held]).digest()


@pytest.mark.parametrize(
    ("task", "more", "jobs"),
    [
        (SEGMENTS, {"training": {"augment": ["flip", "shift"]}}, None),
        (
            {"classes": 2, "id": "id"},
            {"simulation": {"sites": 3, "partition": {"kind": "features"}}},
            1,
        ),
    ],
)
def test_a_run_gives_the_same_model(tmp_path, shrink, task, more, jobs):
    data = npz(tmp_path, y=MASKS if "kind" in task else LABELS)
    plan = {"rounds": 2, "task": task, "simulation": {"sites": 3}} | more
    plan["training"] = {"local_steps": 2, "batch_size": 8} | plan.get("training", {})
    veilfed.simulate(plan, tmp_path / "held", seed=0, data=data)
    shrink()
    veilfed.simulate(plan, tmp_path / "stored", seed=0, data=data, jobs=jobs)
    first, second = ((tmp_path / n / "model.safetensors").read_bytes() for n in ("held", "stored"))
    assert first == second


def test_a_dataset_is_never_whole_in_memory(shrink):
    shrink(1 << 20, 1 << 18)
    items = ((np.full((128, 128), at, np.float32), at % 2) for at in range(500))
    tracemalloc.start()
    try:
        records = load_records(items, TaskPlan(classes=2))
        records.digest()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < records.inputs.nbytes / 8
    assert np.asarray(records.select_units(np.array([499])).inputs).min() == 499


def test_items_that_differ_late_are_refused(shrink):
    shrink()
    items = [
        (image.astype(np.uint8 if at > 40 else np.float32), 0) for at, image in enumerate(MASKS)
    ]
    with pytest.raises(VeilfedError, match="type"):
        load_records(items, TaskPlan(classes=2))


def test_a_disk_that_cannot_be_used_is_named(shrink, tmp_path, monkeypatch):
    shrink()
    (tmp_path / "file").touch()
    monkeypatch.setenv("VEILFED_CACHE", str(tmp_path / "file/cache"))
    with pytest.raises(VeilfedError, match="Set VEILFED_CACHE"):
        load_records(npz(tmp_path), TaskPlan(**SEGMENTS))


def test_the_time_for_reading_follows_from_the_declared_size():
    made_up = MadeUp(Records(np.zeros((4, 1, 128, 128), np.float32), np.zeros(4)), 4)
    assert made_up.reading_seconds(50, 1000) == 0
    assert made_up.reading_seconds(50, 10_000) > 50 * 4 * 65_536 / 400e6
