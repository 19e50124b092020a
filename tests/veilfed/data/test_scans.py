import gzip
import io

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom.dataset import Dataset

from tests.support.scans import WINDOW, phantom, save_dicom, save_nifti, save_phantoms
from veilfed.data.image_folders import mask_files
from veilfed.data.loading import load_named_inputs, load_records
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan
from veilfed.workloads.pacing import scans_allowance

LEVELS, MASK = phantom(np.random.default_rng(0))


def task(**keys):
    return TaskPlan(
        **{"kind": "segmentation", "classes": 2, "id": "patient", "window": WINDOW} | keys
    )


def classes(**keys):
    return task(kind="classification", classes=["ill", "well"], **keys)


def shown(volume):
    """Each slice with the patient's front at the top, and their left on the right."""
    return np.stack([volume[::-1, ::-1, at].T for at in range(volume.shape[2])])


def shares(levels):
    return (levels.clip(-100, 300) + 100) / 400


def save_case(folder, name="a.nii", levels=LEVELS, mask=MASK):
    save_nifti(folder / "images" / name, levels)
    save_nifti(folder / "masks" / name, mask)


def test_slices_are_rows_in_the_window_and_a_folder_is_one_patient(tmp_path):
    for name in ("a/first.nii.gz", "a/second.nii", "b.NII"):
        save_case(tmp_path, name)
    records = load_records(tmp_path, task())
    assert list(records.persons) == [0] * 6 + [1] * 3
    np.testing.assert_allclose(records.inputs[6:, 0], shares(shown(LEVELS)), atol=1e-6)
    np.testing.assert_array_equal(records.targets[6:], shown(MASK))
    origins = load_named_inputs(tmp_path, task())[1]
    assert (origins["file"][4], origins["slice"][4]) == ("a/second.nii", 1)


def test_the_decathlons_folders_and_another_orientation_give_the_same_records(tmp_path):
    save_case(tmp_path / "plain")
    turned = nibabel.Nifti1Image(LEVELS, np.eye(4)).as_reoriented([[2, -1], [0, 1], [1, -1]])
    save_nifti(tmp_path / "other/imagesTr/a.nii.gz", np.asarray(turned.dataobj), turned.affine)
    save_nifti(tmp_path / "other/labelsTr/a.nii", MASK.astype(np.float32))
    (tmp_path / "other/imagesTr/._a.nii.gz").write_bytes(b"from a Mac")
    plain, other = (load_records(tmp_path / name, task()) for name in ("plain", "other"))
    assert plain.digest() == other.digest()


def test_a_mask_is_resized_with_its_image_and_keeps_its_values(tmp_path):
    save_case(tmp_path, levels=300 * MASK.astype(np.int16), mask=7 * MASK)
    records = load_records(tmp_path, task(shape=(1, 32, 48), classes=[0, 7], window=(0, 300)))
    np.testing.assert_array_equal(records.targets, shown(MASK).repeat(2, 1).repeat(3, 2))
    assert np.mean((records.inputs[:, 0] > 0.5) == records.targets) > 0.98


def test_a_fourth_axis_is_the_channels(tmp_path):
    save_case(tmp_path, levels=np.stack([LEVELS, -LEVELS], -1))
    found = load_records(tmp_path, task(shape=(2, 16, 16))).inputs
    np.testing.assert_allclose(found[:, 1], shares(shown(-LEVELS)), atol=1e-6)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "1"])
def test_pictures_take_their_masks_as_people_save_them(tmp_path, mode):
    for part, image in {"images": 90 * MASK[..., 1], "masks": 255 * MASK[..., 1]}.items():
        (tmp_path / part).mkdir()
        picture = Image.fromarray(image).convert(mode if part == "masks" else "L")
        picture.save(tmp_path / part / ("a.png" if part == "masks" else "a.bmp"))
    records = load_records(tmp_path, task(id=None, classes=[0, 1 if mode == "1" else 255]))
    np.testing.assert_array_equal(records.targets[0], MASK[..., 1])


def test_dicom_is_rescaled_and_its_patient_id_is_the_unit(tmp_path):
    planes = shown(LEVELS)
    stored, rescaled = (
        (planes + 1024).astype(np.uint16),
        {"RescaleIntercept": -1024, "RescaleSlope": 1},
    )
    shared, rescaling = Dataset(), Dataset()
    rescaling.update(rescaled)
    shared.PixelValueTransformationSequence = [rescaling]
    save_dicom(tmp_path / "ill/x/1.dcm", stored[0], "A", **rescaled)
    save_dicom(tmp_path / "ill/y/IM0001", stored[1], "A", "MONOCHROME1", **rescaled)
    save_dicom(tmp_path / "well/x/1.dcm", stored, "B", SharedFunctionalGroupsSequence=[shared])
    (tmp_path / "ill/notes.txt").write_text("No scan")
    records = load_records(tmp_path, classes())
    assert list(records.persons) == list(records.targets) == [0, 0, 1, 1, 1]
    expected = [shares(planes[0]), 1 - shares(planes[1]), *shares(planes)]
    np.testing.assert_allclose(records.inputs[:, 0], expected, atol=1e-6)


def test_colour_dicom_needs_no_window(tmp_path):
    colours = np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype=np.uint8)
    save_dicom(tmp_path / "ill/1.dcm", colours, "A", "RGB")
    found = load_records(tmp_path, classes(window=None)).inputs[0]
    np.testing.assert_allclose(found, colours.transpose(2, 0, 1) / 255, atol=1e-6)


def test_one_more_patient_leaves_the_others_as_they_were(tmp_path):
    before = load_records(save_phantoms(tmp_path, 3), task(shape=(1, 8, 8)))
    save_case(tmp_path, "z.nii", np.full((40, 30, 5), np.nan, np.float32), np.ones((40, 30, 5)))
    after = load_records(tmp_path, task(shape=(1, 8, 8)))
    assert after.select_units(np.arange(3)).digest() == before.digest()
    assert np.isfinite(after.inputs).all()


@pytest.mark.parametrize(
    ("spoil", "keys", "cause"),
    [
        (None, {"id": None}, "so that the patient is the unit"),
        (None, {"kind": "classification"}, 'Set task.kind = "segmentation"'),
        (None, {"shape": (16, 16, 3)}, "one slice's"),
        (None, {"window": None}, r"Set task\.window"),
        (None, {"classes": [0, 2]}, "a mask holds 1, and the plan's classes stand for"),
        (lambda f: (f / "masks/a.nii").unlink(), {}, "has no mask of the same name"),
        (lambda f: (f / "masks").rename(f / "truth"), {}, "and a folder `masks`"),
        (lambda f: save_nifti(f / "masks/a.nii.gz", MASK), {}, "are masks of one image"),
        (lambda f: save_nifti(f / "masks/a.nii", MASK[..., :2]), {}, "has 2 x 1 planes"),
        (lambda f: save_nifti(f / "masks/a.nii", MASK, np.diag([-1, 1, 1, 1])), {}, "does not lie"),
        (lambda f: (f / "images/a.nii").write_bytes(b"text"), {}, "cannot be read as a scan"),
        (lambda f: (f / "images/0.dcm").write_bytes(b"text"), {}, "DICOM files beside other"),
        (lambda f: save_case(f, levels=LEVELS[..., :0]), {}, "cannot be read as a scan"),
        (lambda f: save_case(f, "b.nii", LEVELS[:8], MASK[:8]), {}, r"Set task\.shape"),
    ],
)
def test_a_fault_is_named(tmp_path, spoil, keys, cause):
    save_case(tmp_path)
    if spoil:
        spoil(tmp_path)
    with pytest.raises(VeilfedError, match=cause):
        load_records(tmp_path, task(**keys))


def test_a_header_that_claims_too_much_is_refused_unread(tmp_path):
    save_case(tmp_path)
    header = nibabel.Nifti1Header()
    header.set_data_shape((30_000, 30_000, 30_000))
    (tmp_path / "images/a.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(VeilfedError, match="limit of 500,000,000 voxels"):
        load_records(tmp_path, task())


def test_a_scan_or_picture_without_a_patient_is_refused(tmp_path):
    save_dicom(tmp_path / "scans/ill/1.dcm", MASK[..., 0], " ")
    (tmp_path / "pictures/ill").mkdir(parents=True)
    Image.fromarray(MASK[..., 0]).save(tmp_path / "pictures/ill/1.png")
    for name, cause in {"scans": "has no PatientID", "pictures": "names no person"}.items():
        with pytest.raises(VeilfedError, match=cause):
            load_records(tmp_path / name, classes())


def test_the_operator_is_told_who_counts_as_a_patient(tmp_path, caplog):
    for name in ("p17_t1.nii", "p17_t2.nii", "p18.nii"):
        save_case(tmp_path, name)
    load_records(tmp_path, task())
    assert "3 files are taken as 3 patients" in caplog.text and "start alike" in caplog.text


def test_a_single_slice_is_turned_as_a_volume_is(tmp_path):
    flipped = (each[::-1, ::-1, 1:2] for each in (LEVELS, MASK))
    for part, values in zip(("images", "masks"), flipped, strict=True):
        save_nifti(tmp_path / part / "a.nii", values, np.diag([-1, -1, 1, 1]))
    np.testing.assert_array_equal(load_records(tmp_path, task()).targets, shown(MASK)[1:2])


def test_the_time_for_reading_scans_follows_the_plans_voxels_and_not_its_shape():
    usual, small = (
        scans_allowance(task(shape=(1, 8, 8), **k), 100) for k in ({}, {"voxels": 1000})
    )
    assert usual > 20 * small > 0
    assert scans_allowance(task(shape=(1, 8, 8), window=None), 100) == 0


@pytest.mark.parametrize(
    "turn", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]], [[1, -1], [2, 1], [0, 1]]]
)
def test_a_mask_that_is_written_lies_on_its_scans_own_grid(tmp_path, turn):
    levels, mask = (each[:14].repeat(2, 0).repeat(2, 1) for each in (LEVELS, MASK))
    for part, values in {"images": levels, "masks": mask}.items():
        turned = nibabel.Nifti1Image(values, np.diag([2, 3, 4, 1])).as_reoriented(turn)
        save_nifti(tmp_path / part / "p/a.nii", np.asarray(turned.dataobj), turned.affine)
    small = task(shape=(1, 16, 14))
    found = load_named_inputs(tmp_path, small)[1] | {
        "prediction": load_records(tmp_path, small).targets
    }
    ((name, content),) = mask_files(tmp_path, small, found)
    written = nibabel.Nifti1Image.from_bytes(gzip.decompress(content))
    assert name == "p/a.nii.gz" and np.array_equal(written.affine, turned.affine)
    np.testing.assert_array_equal(written.dataobj, turned.dataobj)


def test_a_pictures_mask_is_written_at_its_own_size(tmp_path):
    Image.fromarray(np.zeros((4, 6), np.uint8)).save(path := tmp_path / "a.bmp")
    small = np.arange(6, dtype=np.uint8).reshape(1, 2, 3)
    ((name, content),) = mask_files(path, task(), {"prediction": small})
    assert name == "a.png"
    np.testing.assert_array_equal(
        Image.open(io.BytesIO(content)), small[0].repeat(2, 0).repeat(2, 1)
    )
