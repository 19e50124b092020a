"""Read a folder of pictures or scans: with a subfolder for each class, or beside their masks."""

import gzip
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from veilfed.data import images
from veilfed.data.arrays import Arrays
from veilfed.data.labels import mask_positions
from veilfed.data.limits import MAX_ROWS, MAX_STORED_BYTES, check_limit
from veilfed.data.scans import (
    DICOM_SUFFIXES,
    NIFTI_SUFFIXES,
    Scan,
    as_nifti,
    has_dicom_mark,
    read_dicom,
    read_nifti,
)
from veilfed.data.stored_rows import RowWriter, blocks
from veilfed.data.table import listing
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan

SUFFIXES = (*images.SUFFIXES, *NIFTI_SUFFIXES, *DICOM_SUFFIXES)
# With the names that the Medical Segmentation Decathlon uses.
IMAGE_FOLDERS, MASK_FOLDERS = ("images", "imagestr"), ("masks", "labels", "labelstr")
GRID_TOLERANCE = 0.05  # in millimetres
_NUMBERED = re.compile(r"\D*\d+(?=[-_ .])")

log = logging.getLogger(__name__)


def suffix_of(path: Path) -> str:
    """Empty unless the name is a picture's or a scan's."""
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), "")


def image_files(folder: Path) -> list[Path]:
    """The images at any depth, in the order in which they are read. Hidden files are left out."""
    found = [
        path
        for path in [
            *folder.glob("*"),
            *(each for top in folder.glob("*/") for each in top.rglob("*")),
        ]
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
        and (suffix_of(path) or has_dicom_mark(path))
    ]
    return sorted(found, key=lambda path: path.parts)


def read_images(place: Path, task: TaskPlan, counts: Counter[str], labelled: bool = True) -> Arrays:
    """A record for each picture or slice, of the task's shape or else of the first one's.

    They are uint8 unless one is deeper; then all are floats on the scale that a model gives uint8.
    `place` may also be one file, which has no label.
    """
    has_masks, folder = task.kind == "segmentation", _image_folder(place, task)
    if labelled and not has_masks and _looks_segmented(place, task):
        raise VeilfedError(f'{place} holds images and masks. Set task.kind = "segmentation".')
    files = [folder] if folder.is_file() else image_files(folder)
    _check_files(place, files, task, labelled)
    masks = _Masks(place, folder, task) if has_masks and labelled else None
    pixels, slices, labels, ids = _Pixels(), list[int](), list[str](), list[str]()
    for path in files:
        scan = _read_scan(path, task, counts)
        pixels.add(path, _fitted(scan.levels, task, path))
        slices.append(len(scan.levels))
        check_limit(pixels.rows.size, MAX_STORED_BYTES, "bytes of pixels", place)
        if masks:
            masks.add(path, scan)
        parts = _parts(path, folder)
        labels.append(parts[0] if len(parts) > 1 else "")
        ids.append(_patient(path, scan, parts[not has_masks :]) if task.id and labelled else "")
    check_limit(sum(slices), MAX_ROWS, "records", place)
    if labelled:
        _doubt_units(place, [_parts(path, folder)[not has_masks :] for path in files], ids, task)
    names = np.array([path.relative_to(folder).as_posix() for path in files], dtype=object)
    origins = {"file": names.repeat(slices)} if folder.is_dir() else {}
    if max(slices) > 1:
        origins["slice"] = np.concatenate([np.arange(count) for count in slices])
    return Arrays(
        str(place),
        pixels.rows.finish(),
        masks.rows.finish() if masks else np.repeat(labels, slices),
        np.repeat(ids, slices) if task.id else None,
        are_encoded=True,
        origins=origins,
    )


def mask_files(
    place: Path, task: TaskPlan, found: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, bytes]]:
    """Predicted masks as files of their images' names and sizes: NIfTI for NIfTI, and else PNG."""
    folder, masks = _image_folder(place, task), found["prediction"]
    names = found.get("file", [""] * len(masks))
    starts = [at for at, name in enumerate(names) if not at or name != names[at - 1]]
    for start, own in zip(starts, np.split(masks, starts[1:]), strict=True):
        path = folder / names[start]
        name = "/".join(_parts(path, folder if names[start] else folder.parent))
        if suffix_of(path) in NIFTI_SUFFIXES:
            yield f"{name}.nii.gz", gzip.compress(as_nifti(own, path), 6, mtime=0)
            continue
        sides = _read_scan(path, task, Counter()).levels.shape[2:]
        for at, mask in enumerate(images.resized(own, sides, is_mask=True)):
            yield f"{name}{f'-{at}' * (len(own) > 1)}.png", images.as_png(mask)


def _image_folder(place: Path, task: TaskPlan) -> Path:
    return (_subfolder(place, IMAGE_FOLDERS) if task.kind == "segmentation" else None) or place


def _looks_segmented(place: Path, task: TaskPlan) -> bool:
    names = {each.name.lower() for each in place.glob("*/")}
    names -= {str(name).lower() for name in task.classes or ()}
    return bool(names & {*IMAGE_FOLDERS} and names & {*MASK_FOLDERS})


def _subfolder(place: Path, names: tuple[str, ...]) -> Path | None:
    found = sorted(each for each in place.glob("*/") if each.name.lower() in names)
    if len(found) > 1:
        raise VeilfedError(f"{place} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def _parts(path: Path, folder: Path) -> tuple[str, ...]:
    """Of its path, without the suffix."""
    return (*path.relative_to(folder).parts[:-1], path.name[: -len(suffix_of(path)) or None])


def _check_files(place: Path, files: list[Path], task: TaskPlan, labelled: bool) -> None:
    if not files:
        raise VeilfedError(
            f"{place} holds no images ({', '.join(SUFFIXES)}). Give a data file, or a folder "
            "with one subfolder of images for each class."
        )
    shape, suffixes = task.shape, {suffix_of(path) or DICOM_SUFFIXES[0] for path in files}
    channels = shape[0] if isinstance(shape, tuple) and len(shape) == 3 else None
    if shape is not None and not (
        channels in (1, 3) or (channels and suffixes <= {*NIFTI_SUFFIXES})
    ):
        raise VeilfedError(
            f"{place} holds images, so task.shape must be [1 or 3 channels, height, width]."
        )
    if labelled and suffixes & {*DICOM_SUFFIXES} and suffixes - {*DICOM_SUFFIXES}:
        raise VeilfedError(
            f"{place} holds DICOM files beside other images. The two name their patients "
            "differently, so one patient could count as two. Keep one format."
        )
    if labelled and not task.id and not suffixes <= {*images.SUFFIXES}:
        raise VeilfedError(
            f'{place} holds scans, and one patient gives many slices. Add id = "patient" under '
            "[task], or --id patient to a data set, so that the patient is the unit of privacy."
        )


def _read_scan(path: Path, task: TaskPlan, counts: Counter[str]) -> Scan:
    """With levels as a model takes them."""
    if (suffix := suffix_of(path)) in images.SUFFIXES:
        return Scan(images.read_picture(path, task, counts)[None])
    scan = (read_nifti if suffix in NIFTI_SUFFIXES else read_dicom)(path)
    if scan.is_colour:
        return scan
    if task.window is None:
        raise VeilfedError(
            f"{path} has the scanner's own levels. Set task.window = [black, white] from public "
            "knowledge, such as [-160, 240] for soft tissue in CT."
        )
    levels = images.windowed(scan.levels, task.window)
    counts["scans of nearly one shade in task.window (check it)"] += bool(np.ptp(levels) < 0.02)
    return scan._replace(levels=1 - levels if scan.is_inverted else levels)


def _fitted(levels: np.ndarray, task: TaskPlan, path: Path) -> np.ndarray:
    if not isinstance(shape := task.shape, tuple):
        return levels
    if levels.shape[1] != shape[0] and (levels.shape[1], shape[0]) != (1, 3):
        raise VeilfedError(
            f"task.shape is one slice's [channels, height, width], and so has {shape[0]} channels, "
            f"but {path} has {levels.shape[1]}."
        )
    return images.resized(levels, shape[1:]).repeat(shape[0] // levels.shape[1], axis=1)


def _patient(path: Path, scan: Scan, parts: tuple[str, ...]) -> str:
    """A DICOM file names its patient. Otherwise a folder does, or a volume's own name."""
    if scan.patient is not None:
        if not scan.patient.strip():
            raise VeilfedError(f"{path} has no PatientID. Give each patient a pseudonym there.")
        return scan.patient
    if len(parts) < (1 if suffix_of(path) in NIFTI_SUFFIXES else 2):
        if not parts:
            return path.name  # outside any class, so it is left out
        raise VeilfedError(
            f"{path} names no person, which task.id asks for. Put each person's pictures in a "
            "folder of their own."
        )
    return parts[0]


def _doubt_units(place: Path, names: list[tuple[str, ...]], ids: list[str], task: TaskPlan) -> None:
    """Only the operator can know who is who, so this tells them what was taken."""
    if not task.id:
        if task.is_dense and any(len(parts) > 1 for parts in names):
            log.warning(
                "%s has subfolders. If each is one person, set task.id: without it, the guarantee "
                "covers a single picture.", place,
            )  # fmt: skip
        return
    patients = list(dict.fromkeys(ids))
    stems = Counter(found[0] for each in patients if (found := _NUMBERED.match(each)))
    alike = [p for p in patients if (found := _NUMBERED.match(p)) and stems[found[0]] > 1]
    doubt = (
        f" Some names start alike, as {listing(alike[:2])} do. If those are one patient, put "
        "their files in one folder."
    )
    log.warning(
        "%s: %s files are taken as %s patients, such as %s.%s This stays at this site.",
        place, f"{len(ids):,}", f"{len(patients):,}", listing(patients[:3]), doubt * bool(alike),
    )  # fmt: skip


class _Pixels:
    def __init__(self) -> None:
        self.rows = RowWriter()
        self._first: tuple[Path, tuple[int, ...]] | None = None
        self._are_deep = False

    def add(self, path: Path, levels: np.ndarray) -> None:
        first, shape = self._first = self._first or (path, levels.shape[1:])
        if levels.shape[1:] != shape:
            raise VeilfedError(
                f"{path} has shape {list(levels.shape[1:])} and {first} has {list(shape)}. "
                "Set task.shape = [channels, height, width], and all are resized to it."
            )
        if levels.dtype != np.uint8 and not self._are_deep:
            earlier, self.rows, self._are_deep = self.rows, RowWriter(), True
            for block in blocks(earlier.finish()) if earlier.size else ():
                self.add(path, block)
        is_scaled = self._are_deep and levels.dtype == np.uint8
        self.rows.add(levels / np.float32(255) if is_scaled else levels)


class _Masks:
    """A mask has its image's path and name, in a folder of its own, and with any suffix."""

    def __init__(self, place: Path, image_folder: Path, task: TaskPlan) -> None:
        folder = _subfolder(place, MASK_FOLDERS)
        if folder is None or image_folder == place:
            raise VeilfedError(
                f"For segmentation, {place} needs a folder `images`, and a folder `masks` whose "
                "files have the same names."
            )
        self._folder, self._image_folder, self._task = folder, image_folder, task
        self._paths: dict[tuple[str, ...], Path] = {}
        for path in image_files(folder):
            if (other := self._paths.setdefault(_parts(path, folder), path)) != path:
                raise VeilfedError(f"{other} and {path} are masks of one image. Keep one.")
        self.rows = RowWriter()

    def add(self, image: Path, scan: Scan) -> None:
        path = self._paths.get(_parts(image, self._image_folder))
        if path is None:
            raise VeilfedError(
                f"{image} has no mask of the same name in {self._folder}. Only their extensions "
                "may differ. Add one, even if it is empty, or remove the image."
            )
        if (suffix := suffix_of(path)) in images.SUFFIXES:
            mask = Scan(images.read_mask(path)[None, None])
        else:
            mask = (read_nifti if suffix in NIFTI_SUFFIXES else read_dicom)(path)
        (count, _, *sides), found = scan.levels.shape, mask.levels.shape
        if found != (count, 1, *sides):
            raise VeilfedError(
                f"{path} has {found[0]} x {found[1]} planes of {found[2]} x {found[3]} pixels, and "
                f"its image needs {count} x 1 of {sides[0]} x {sides[1]}."
            )
        first, second = (np.zeros((4, 4)) if s.grid is None else s.grid for s in (scan, mask))
        if not np.allclose(first, second, atol=GRID_TOLERANCE):
            raise VeilfedError(
                f"{path} does not lie where {image} does. Save a NIfTI image's mask as NIfTI, with "
                "the image's own affine, and other masks as PNG."
            )
        shape = self._task.shape
        values = mask.levels[:, 0]
        values = images.resized(values, shape[1:], True) if isinstance(shape, tuple) else values
        self.rows.add(mask_positions(values, self._task, str(path)))
