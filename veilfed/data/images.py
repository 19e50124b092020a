"""Read a folder of images, with one subfolder for each class."""

import math
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from veilfed.data.arrays import Arrays
from veilfed.data.limits import MAX_ARRAY_BYTES, MAX_IMAGE_PIXELS, check_limit
from veilfed.errors import VeilfedError
from veilfed.plan.task import TaskPlan

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
# Pillow goes by content, and hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
FULL_DEPTH = (0, 65535)


def image_files(folder: Path) -> list[Path]:
    """The images at any depth, in the order in which they are read. Hidden files are left out."""
    found = [
        path
        for path in [
            *folder.glob("*"),
            *(each for top in folder.glob("*/") for each in top.rglob("*")),
        ]
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    return sorted(found, key=lambda path: path.parts)


def read_images(folder: Path, task: TaskPlan, counts: Counter[str]) -> Arrays:
    """Images of the task's shape. Without one, they must all have the shape of the first.

    They are uint8 unless one is deeper; then all are floats on the scale that a model gives uint8.
    `folder` may also be one image, which has no label.
    """
    shape = task.shape
    files = [folder] if folder.is_file() else image_files(folder)
    if not files:
        raise VeilfedError(
            f"{folder} holds no images ({', '.join(SUFFIXES)}). Give a data file, or a folder "
            "with one subfolder of images for each class."
        )
    if shape is not None and (isinstance(shape, dict) or len(shape) != 3 or shape[0] not in (1, 3)):
        raise VeilfedError(
            f"{folder} holds images, so task.shape must be [1 or 3 channels, height, width]."
        )
    common = shape or _read_image(files[0], None, task, Counter()).shape
    check_limit(len(files) * math.prod(common), MAX_ARRAY_BYTES, "bytes of pixels", folder)
    pixels: np.ndarray = np.empty((len(files), *common), dtype=np.uint8)
    for at, path in enumerate(files):
        image = _read_image(path, shape, task, counts)
        if image.shape != common:
            raise VeilfedError(
                f"{path} has shape {list(image.shape)} and {files[0]} has {list(common)}. "
                "Set task.shape = [channels, height, width], and all are resized to it."
            )
        if image.dtype != np.uint8 and pixels.dtype == np.uint8:
            check_limit(4 * pixels.size, MAX_ARRAY_BYTES, "bytes of pixels", folder)
            pixels = pixels / np.float32(255)
        pixels[at] = image if image.dtype == pixels.dtype else image / np.float32(255)
    parts = [path.relative_to(folder).parts for path in files]
    labels = np.array([names[0] if len(names) > 1 else "" for names in parts])
    return Arrays(str(folder), pixels, labels)


def _read_image(
    path: Path, shape: tuple[int, ...] | None, task: TaskPlan, counts: Counter[str]
) -> np.ndarray:
    try:
        # Given a name, Pillow maps some files to memory, and then turns them wrongly.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as source,
            Image.open(source, formats=_FORMATS) as file,
        ):
            check_limit(file.width * file.height, MAX_IMAGE_PIXELS, "pixels", path)
            # A camera's further pictures in a JPEG are only previews.
            if (pages := getattr(file, "n_frames", 1)) > 1 and file.format != "MPO":
                raise ValueError(f"it has {pages} pages or frames: save each as a file of its own")
            is_deep = file.mode in ("I", "F") or file.mode.startswith("I;16")
            if task.window and not is_deep and any(";16" in str(tile.args) for tile in file.tile):
                raise ValueError("task.window cannot apply to 16-bit colour: save it as grey")
            image = ImageOps.exif_transpose(file)
            grey = shape[0] == 1 if shape else is_deep or image.mode in ("1", "L", "LA")
            if is_deep:
                image = _in_window(image, task, counts)
            else:
                image = _flattened(image, task, counts).convert("L" if grey else "RGB")
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise VeilfedError(
            f"{path} cannot be read as an image ({error}). Replace or remove it."
        ) from None
    if shape is not None:
        image = image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR)
    planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return planes.repeat(3, axis=0) if is_deep and not grey else planes


def _in_window(image: Image.Image, task: TaskPlan, counts: Counter[str]) -> Image.Image:
    """A grey image of over 8 bits, with the plan's window mapped to floats from 0 to 1."""
    if task.window is None and not image.mode.startswith("I;16"):
        raise ValueError("32-bit pixels have no fixed scale: set task.window = [black, white]")
    levels, (black, white) = np.asarray(image, np.float64), task.window or FULL_DEPTH
    if task.window is None and levels.max() < white / 4:
        advice = "set task.window, such as [0, 4095] for 12 bits"
        counts[f"images that use under a quarter of their 16 bits, and look dark ({advice})"] += 1
    shares = np.nan_to_num((levels - black) / (white - black)).clip(0, 1)
    return Image.fromarray(shares.astype(np.float32))


def _flattened(image: Image.Image, task: TaskPlan, counts: Counter[str]) -> Image.Image:
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    is_opaque = image.getchannel("A").getextrema() == (255, 255)
    counts["images with transparency (laid on task.background)"] += not is_opaque
    ground = Image.new("RGBA", image.size, (round(255 * task.background),) * 3)
    return Image.alpha_composite(ground, image)
