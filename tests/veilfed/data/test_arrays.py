import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import sparse

from veilfed.data.loading import load_inputs, load_records
from veilfed.data.records import Records, join_records
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan

TWO = TaskPlan(classes=2)


def saved(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def test_arrays_keep_their_shape_and_uint8_stays(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 1, 3, 4)
    records = load_records(saved(tmp_path, x=pixels, y=[[7], [3]]), TaskPlan(classes=[3, 7]))
    assert records.inputs.dtype == np.uint8
    assert np.array_equal(records.inputs, pixels)
    assert records.targets.tolist() == [1, 0]


def test_other_numbers_become_finite_float32_and_the_callers_array_is_untouched():
    x = np.array([[1, np.nan], [np.inf, 2]], dtype=np.float32)
    assert load_records((x, [0, 1]), TWO).inputs.tolist() == [[1, 0], [0, 2]]
    assert np.isnan(x[0, 1])
    assert load_inputs(np.array([4, 5]), TWO).dtype == np.float32


@pytest.mark.parametrize("labels", [[1, 0], [1.0, 0.0], [True, False], ["YES", "no"]])
def test_named_classes_take_positions_or_names(labels):
    records = load_records((np.zeros((2, 1)), labels), TaskPlan(classes=["no", "yes"]))
    assert records.targets.tolist() == [1, 0]


def test_named_inputs_and_person_ids(tmp_path):
    path = saved(tmp_path, x_words=[[1], [2], [3]], x_age=[0.5, 1, 2], y=[0, 1, 0], who=[9, 4, 9])
    records = load_records(path, TaskPlan(classes=2, id="who"))
    assert records.inputs["words"].tolist() == [[1], [3], [2]]
    assert (records.inputs["words"].dtype, records.inputs["age"].dtype) == (np.int64, np.float32)
    assert records.owners.tolist() == [0, 0, 1]


class Visits(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, at):
        return {"tokens": torch.tensor([at, 5]), "age": torch.ones(1).bfloat16()}, at % 2, "aab"[at]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        buffer = torch.zeros(1)
        return ((buffer.fill_(at), at) for at in range(2))


def test_torch_datasets():
    records = load_records(Visits(), TaskPlan(classes=2, id="person"))
    assert records.inputs["tokens"].tolist() == [[0, 5], [1, 5], [2, 5]]
    assert (records.units, records.targets.tolist()) == (2, [0, 1, 0])
    assert load_records(Stream(), TWO).inputs.tolist() == [[0], [1]]
    with pytest.raises(VeilfedError, match=r"set task\.id"):
        load_records(Visits(), TWO)


@pytest.mark.parametrize(
    ("arrays", "task", "message"),
    [
        ({"images": [1], "y": [0]}, TWO, "no array x"),
        ({"x": [1]}, TWO, "no labels"),
        ({"x": [1, 2], "y": [0]}, TWO, r"lengths \[2, 1\]"),
        ({"x": [], "y": []}, TWO, "at least one record"),
        ({"x": [1, 2], "y": [0, 5]}, TWO, r"y\[1\]: '5' is not one of"),
        ({"x": [1], "y": [[0, 1]]}, TWO, "one label a record"),
        ({"x": ["a"], "y": [0]}, TWO, "Give real numbers"),
        ({"x": np.array([{}]), "y": [0]}, TWO, "not of Python objects"),
        ({"x": [[1, 2]], "y": [0]}, TaskPlan(classes=2, shape=[3]), r"shape \(2,\)"),
        ({"x": [1], "y": [0]}, TaskPlan(classes=2, id="who"), "one person id a record"),
        ({"x": [1], "y": [[0, 2]]}, TaskPlan(kind="multilabel", classes=2), "0 or 1"),
    ],
)
def test_bad_arrays_get_one_clear_error(tmp_path, arrays, task, message):
    with pytest.raises(VeilfedError, match=message):
        load_records(saved(tmp_path, **arrays), task)


def test_an_array_over_the_limit_is_refused_by_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(VeilfedError, match="over the limit"):
        load_records(tmp_path / "data.npz", TWO)


def test_image_folders(tmp_path):
    images = {
        "cat/1.png": Image.new("L", (4, 2), 10),
        "Dog/deep/2.PNG": Image.fromarray(np.full((2, 4), 20 * 256, dtype=np.uint16)),
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True)
        image.save(tmp_path / name)
    (tmp_path / "cat/._1.png").write_text("a Mac's side file")
    records = load_records(tmp_path, TaskPlan(classes=["cat", "dog"]))
    assert records.inputs.shape == (2, 1, 2, 4)
    assert dict(zip(records.targets, records.inputs[:, 0, 0, 0], strict=True)) == pytest.approx(
        {0: 10 / 255, 1: 20 / 255}, abs=1e-3
    )

    Image.new("RGB", (9, 9)).save(tmp_path / "cat/3.jpg")
    with pytest.raises(VeilfedError, match=r"Set task\.shape"):
        load_records(tmp_path, TaskPlan(classes=["cat", "dog"]))
    resized = TaskPlan(classes=["cat", "dog"], shape=[3, 5, 6])
    assert load_records(tmp_path, resized).inputs.shape == (3, 3, 5, 6)
    (tmp_path / "cat/4.png").write_text("not an image")
    with pytest.raises(VeilfedError, match=r"4\.png cannot be read as an image"):
        load_records(tmp_path, resized)


def test_joined_records_keep_persons_apart_and_the_digest_sees_every_part():
    x, y, persons = np.arange(3.0)[:, None], np.array([0, 1, 0]), np.array([5, 2, 5])
    records = Records(x, y, persons)
    assert records.inputs[:, 0].tolist() == [1, 0, 2]
    assert join_records([records, records]).owners.tolist() == [0, 1, 1, 2, 3, 3]
    others = [Records(x + 1, y, persons), Records(x, 1 - y, persons), Records(x, y, np.arange(3))]
    assert len({each.digest() for each in [records, Records(x, y, persons), *others]}) == 4


def test_unscaled_floats_are_kept_with_a_warning_but_tokens_get_none(caplog):
    load_records((np.array([[900], [3]]), [0, 1]), TWO)
    assert not caplog.text
    records = load_records((np.array([[900.0, -60], [3, 1]]), [0, 1]), TWO)
    assert records.inputs.tolist() == [[900, -60], [3, 1]]
    assert "2 input values of a size above 50" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (torch.utils.data.DataLoader([(torch.ones(2), 0)] * 4), "Give its dataset"),
        ((sparse.eye(2), [0, 1]), "toarray"),
        ((np.eye(2), np.eye(2)), "argmax"),
        (torch.utils.data.Subset([{"x": [1.0], "label": 0}], [0]), "items are such tuples"),
    ],
)
def test_forms_from_other_libraries_are_told_what_to_give(source, message):
    with pytest.raises(VeilfedError, match=message):
        load_records(source, TWO)


def test_a_model_of_arrays_takes_a_frame_as_an_array():
    frame = pd.DataFrame({"a": [1.0, 2], "b": [3, 4]})
    assert load_inputs(frame, TaskPlan(classes=2, shape=(2,))).tolist() == [[1, 3], [2, 4]]


def test_one_image_is_a_record_and_a_lone_array_file_is_no_table(tmp_path):
    Image.new("L", (4, 2), 10).save(tmp_path / "scan.png")
    inputs = load_inputs(tmp_path / "scan.png", TaskPlan(classes=2, shape=(1, 2, 2)))
    assert inputs.tolist() == [[[[10, 10], [10, 10]]]]
    np.save(tmp_path / "x.npy", np.ones(3))
    with pytest.raises(VeilfedError, match="own dump"):
        load_inputs(tmp_path / "x.npy", TWO)


def pixels(folder, image, name="a.png", save=None, **keys):
    image.save(folder / name, **save or {})
    found = load_inputs(folder / name, TaskPlan(classes=2, **keys))[0]
    return found / 255 if found.dtype == np.uint8 else found


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_deep_scan_keeps_every_level(tmp_path, caplog, name):
    levels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    scan = Image.fromarray(levels)
    np.testing.assert_allclose(
        pixels(tmp_path, scan, name, window=[0, 4095])[0], levels / 4095, 1e-6
    )
    assert "task.window" not in caplog.text
    assert len(np.unique(pixels(tmp_path, scan, name))) == 4096 and "task.window" in caplog.text
    small = pixels(tmp_path, scan, name, window=[1024, 3071], shape=[3, 8, 8])
    assert small.shape == (3, 8, 8) and (small.min(), small.max()) == (0, 1)


def test_floats_need_a_window(tmp_path):
    scan = Image.fromarray(np.float32([[-1000, 0, 1000]]))
    assert pixels(tmp_path, scan, "a.tif", window=[-1000, 1000]).tolist() == [[[0, 0.5, 1]]]
    with pytest.raises(VeilfedError, match=r"task\.window"):
        pixels(tmp_path, scan, "a.tif")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_that_is_all_in_its_transparency_is_seen(tmp_path, mode):
    drawing = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255]]])).convert(mode)
    assert pixels(tmp_path, drawing)[0].tolist() == [[1, 0]]
    assert pixels(tmp_path, drawing, background=0.2)[0].tolist() == [[0.2, 0]]


@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_an_image_is_turned_upright(tmp_path, name, kind):
    stored, exif = np.arange(6, dtype=kind).reshape(2, 3), Image.Exif()
    exif[274] = 6
    found = pixels(tmp_path, Image.fromarray(stored), name, {"exif": exif}, window=[0, 255])
    np.testing.assert_allclose(255 * found[0], np.rot90(stored, -1), 1e-6)


def test_an_image_of_several_pages_is_refused(tmp_path):
    pages = [Image.new("L", (2, 2), shade) for shade in (0, 100, 200)]
    with pytest.raises(VeilfedError, match="3 pages"):
        pixels(tmp_path, pages[0], "a.tif", {"save_all": True, "append_images": pages[1:]})
