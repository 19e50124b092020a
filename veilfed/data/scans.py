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

from veilfed.data.limits import MAX_VOXELS, check_limit
from veilfed.errors import VeilfedError

NIFTI_SUFFIXES, DICOM_SUFFIXES = (".nii.gz", ".nii"), (".dcm", ".dicom")


class Scan(NamedTuple):
    levels: np.ndarray  # (slices, channels, height, width), in the scanner's own units
    patient: str | None = None
    grid: np.ndarray | None = None  # from a voxel's indices to its place in the body
    is_colour: bool = False
    is_inverted: bool = False  # whether the lowest level is shown as white


def read_nifti(path: Path) -> Scan:
    """Axial slices, from the feet up, as a radiologist sees them. A fourth axis is the channels."""
    with _reading(path, "nibabel") as nibabel:
        image = nibabel.load(path, mmap=False)
        shape = (*image.shape, 1, 1)[: max(4, image.ndim)]
        if (
            image.ndim < 2
            or min(shape) < 1
            or math.prod(shape[4:]) > 1
            or image.get_data_dtype().kind not in "iuf"
        ):
            raise ValueError(
                f"it has the shape {image.shape} and the type {image.get_data_dtype()}"
            )
        check_limit(math.prod(shape), MAX_VOXELS, "voxels", path)
        levels, grid = image.get_fdata(dtype=np.float32).reshape(shape[:4], order="A"), image.affine
        turn = nibabel.io_orientation(grid)
        if shape[2] > 1 or turn[2, 0] == 2:  # a single slice stays in its own plane
            levels = nibabel.apply_orientation(levels, turn)
            grid = grid @ nibabel.orientations.inv_ornt_aff(turn, shape[:3])
    return Scan(levels[::-1, ::-1].transpose(2, 3, 1, 0), grid=grid)


def read_dicom(path: Path) -> Scan:
    with _reading(path, "pydicom") as pydicom:
        file = pydicom.dcmread(path, defer_size=1024)
        if "Rows" not in file:
            raise ValueError("it holds no image")
        shape = int(file.get("NumberOfFrames") or 1), file.Rows, file.Columns, file.SamplesPerPixel
        check_limit(math.prod(shape), MAX_VOXELS, "voxels", path)
        levels, kind = file.pixel_array, file.PhotometricInterpretation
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
