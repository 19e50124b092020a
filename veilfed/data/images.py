"""Read a folder of images, with one subfolder for each class."""

import math
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from veilfed.data.arrays import Arrays
from veilfed.data.limits import MAX_ARRAY_BYTES, MAX_IMAGE_PIXELS, check_limit
from veilfed.data.records import InputShape
from veilfed.errors import VeilfedError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
# Pillow goes by content, and hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")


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


def read_images(folder: Path, shape: InputShape | None) -> Arrays:
    """uint8 images of `shape`. Without one, they must all have the shape of the first.

    `folder` may also be one image, which has no label.
    """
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
    common = shape or _read_image(files[0], None).shape
    check_limit(len(files) * math.prod(common), MAX_ARRAY_BYTES, "bytes of pixels", folder)
    pixels = np.empty((len(files), *common), dtype=np.uint8)
    for at, path in enumerate(files):
        image = _read_image(path, shape)
        if image.shape != common:
            raise VeilfedError(
                f"{path} has shape {list(image.shape)} and {files[0]} has {list(common)}. "
                "Set task.shape = [channels, height, width], and all are resized to it."
            )
        pixels[at] = image
    parts = [path.relative_to(folder).parts for path in files]
    labels = np.array([names[0] if len(names) > 1 else "" for names in parts])
    return Arrays(str(folder), pixels, labels)


def _read_image(path: Path, shape: tuple[int, ...] | None) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            check_limit(file.width * file.height, MAX_IMAGE_PIXELS, "pixels", path)
            image = ImageOps.exif_transpose(file)
            if image.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no fixed scale")
            if image.mode.startswith("I;16"):
                # Pillow's own conversion clamps at 255, which turns a scan white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            grey = shape[0] == 1 if shape else image.mode in ("1", "L", "LA")
            image = image.convert("L" if grey else "RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise VeilfedError(
            f"{path} cannot be read as an image ({error}). Replace or remove it."
        ) from None
    if shape is not None:
        image = image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
