"""Read one NIfTI or DICOM file as slices."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veilfed.data.images import resized
from veilfed.data.limits import MAX_VOXELS, check_limit
from veilfed.errors import VeilfedError

NIFTI_SUFFIXES, DICOM_SUFFIXES = (".nii.gz", ".nii"), (".dcm", ".dicom", ".ima")


class Scan(NamedTuple):
    levels: np.ndarray  # (slices, channels, height, width), in the scanner's own units
    patient: str | None = None
    grid: np.ndarray | None = None  # from a voxel's indices to its place in the body
    is_colour: bool = False
    is_inverted: bool = False  # whether the lowest level is shown as white


def read_nifti(path: Path) -> Scan:
    """Axial slices, from the feet up, as a radiologist sees them. A fourth axis is the channels."""
    with _reading(path, "nibabel") as nibabel:
        image, shape, turn = _opened(nibabel, path)
        levels = image.get_fdata(dtype=np.float32).reshape(shape, order="A")
        levels = nibabel.apply_orientation(levels, turn)
        grid = image.affine @ nibabel.orientations.inv_ornt_aff(turn, shape[:3])
    return Scan(levels[::-1, ::-1].transpose(2, 3, 1, 0), grid=grid)


def as_nifti(masks: np.ndarray, source: Path) -> bytes:
    """Masks of the slices that `read_nifti` gave, as a .nii file on the source's own grid."""
    with _reading(source, "nibabel") as nibabel:
        image, shape, turn = _opened(nibabel, source)
        width, height, _ = np.array(shape[:3])[np.argsort(turn[:, 0])]
        volume = resized(masks, (height, width), is_mask=True).transpose(2, 1, 0)[::-1, ::-1]
        back = nibabel.orientations.ornt_transform(nibabel.io_orientation(np.eye(4)), turn)
        volume = nibabel.apply_orientation(volume, back).reshape(image.shape[:3])
        return bytes(nibabel.Nifti1Image(volume, image.affine, dtype=volume.dtype).to_bytes())


def _opened(nibabel: Any, path: Path) -> tuple[Any, tuple[int, ...], np.ndarray]:
    """With its shape on four axes, and how to turn it upright."""
    image = nibabel.load(path, mmap=False)
    if not hasattr(image, "affine"):
        raise ValueError("it holds a surface or a matrix, and no volume")
    shape, kind = (*image.shape, 1, 1)[: max(4, image.ndim)], image.get_data_dtype()
    if image.ndim < 2 or min(shape) < 1 or math.prod(shape[4:]) > 1 or kind.kind not in "iuf":
        raise ValueError(f"it has the shape {image.shape} and the type {kind}")
    check_limit(math.prod(shape), MAX_VOXELS, "voxels", path)
    turn = nibabel.io_orientation(image.affine)
    stays = shape[2] == 1 and turn[2, 0] != 2  # a single slice keeps its own plane
    return image, shape[:4], nibabel.io_orientation(np.eye(4)) if stays else turn


def has_dicom_mark(path: Path) -> bool:
    """Scanners and archives seldom give their files a suffix. DICOMDIR is only their index."""
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError as error:
        raise VeilfedError(f"Cannot read {path}: {error.strerror}.") from None


def read_dicom(path: Path) -> Scan:
    with _reading(path, "pydicom") as pydicom:
        if not has_dicom_mark(path):
            raise ValueError("it lacks the header of a DICOM file")
        file = pydicom.dcmread(path, defer_size=1024)
        if "Rows" not in file:
            raise ValueError("it holds no image")
        shape = int(file.get("NumberOfFrames") or 1), file.Rows, file.Columns, file.SamplesPerPixel
        check_limit(math.prod(shape), MAX_VOXELS, "voxels", path)
        levels, kind = _pixels(file, path), file.PhotometricInterpretation
        if kind == "PALETTE COLOR":
            levels, shape = pydicom.pixels.apply_color_lut(levels, file), (*shape[:3], 3)
        if is_colour := shape[3] == 3:
            levels = levels / (2 ** (8 * levels.itemsize if "PAL" in kind else file.BitsStored) - 1)
        else:
            frames = enumerate(levels.reshape(shape[:3]))
            scale = pydicom.pixels.apply_modality_lut
            levels = np.array(
                [scale(each, _rescaling(file, at)) for at, each in frames], np.float32
            )
        levels = levels.astype(np.float32, copy=False).reshape(shape).transpose(0, 3, 1, 2)
        patient = str(file.get("PatientID") or "")
    return Scan(levels, patient, is_colour=is_colour, is_inverted=kind == "MONOCHROME1")


def _pixels(file: Any, path: Path) -> np.ndarray:
    try:
        return np.asarray(file.pixel_array)
    except (RuntimeError, NotImplementedError):
        if not (syntax := file.file_meta.TransferSyntaxUID).is_compressed:
            raise
        raise VeilfedError(
            f"{path} is compressed as {syntax.name}, which no installed decoder can read. Run "
            "`pip install python-gdcm`, or export the scans without compression."
        ) from None


def _rescaling(file: Any, frame: int) -> Any:
    """An enhanced file has it with each frame, or with what the frames share."""
    own = list(file.get("PerFrameFunctionalGroupsSequence", ()))[frame : frame + 1]
    for group in (*own, *file.get("SharedFunctionalGroupsSequence", ())):
        for rescaling in group.get("PixelValueTransformationSequence", ()):
            return rescaling
    return file


@contextmanager
def _reading(path: Path, library: str) -> Iterator[Any]:
    try:
        module = import_module(library)
    except ImportError:
        raise VeilfedError(f"{path} needs {library}: pip install 'veilfed[imaging]'.") from None
    logging.getLogger(library).propagate = False  # its remarks quote the files
    try:
        with warnings.catch_warnings(action="ignore"):
            yield module
    except (VeilfedError, MemoryError):
        raise
    except Exception as error:  # both libraries raise many kinds for a bad file
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise VeilfedError(
            f"{path} cannot be read as a scan ({cause}). Replace or remove it."
        ) from None
