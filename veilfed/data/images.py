"""Read one picture or mask, in the formats that Pillow knows."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image, ImageFile, ImageOps

from veilfed.data.limits import MAX_IMAGE_PIXELS, check_limit
from veilfed.errors import VeilfedError
from veilfed.plan.task import Interval, TaskPlan

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
# Pillow goes by content, and hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
FULL_DEPTH = (0, 65535)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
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
            yield file
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise VeilfedError(
            f"{path} cannot be read as an image ({error}). Replace or remove it."
        ) from None


def read_mask(path: Path) -> np.ndarray:
    """Its values as they are. Those of a palette are its indices."""
    with _opened(path) as file:
        if file.format in ("JPEG", "MPO"):
            raise ValueError("JPEG changes a mask's values: save it as PNG")
        values = np.asarray(ImageOps.exif_transpose(file))
        if values.ndim == 3:
            colours = values[..., : 3 if values.shape[2] > 2 else 1]
            if (colours != colours[..., :1]).any():
                raise ValueError(
                    "a mask has one number a pixel: save it as grey, or with a palette"
                )
            values = values[..., 0]
    return values


def as_png(mask: np.ndarray) -> bytes:
    content = io.BytesIO()
    Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16)).save(content, "PNG")
    return content.getvalue()


def read_picture(path: Path, task: TaskPlan, counts: Counter[str]) -> np.ndarray:
    """As (channels, height, width), at its own size: uint8 or, if it is deeper, from 0 to 1."""
    shape = cast(tuple[int, ...] | None, task.shape)
    with _opened(path) as file:
        is_deep = file.mode in ("I", "F") or file.mode.startswith("I;16")
        if task.window and not is_deep and any(";16" in str(tile.args) for tile in file.tile):
            raise ValueError("task.window cannot apply to 16-bit colour: save it as grey")
        image = ImageOps.exif_transpose(file)
        grey = shape[0] == 1 if shape else is_deep or image.mode in ("1", "L", "LA")
        if is_deep:
            image = _in_window(image, task, counts)
        else:
            image = _flattened(image, task, counts).convert("L" if grey else "RGB")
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
    return Image.fromarray(windowed(levels, (black, white)))


def windowed(levels: np.ndarray, window: Interval) -> np.ndarray:
    black, white = window
    return (
        np.nan_to_num((levels - black) / (white - black), copy=False).clip(0, 1).astype(np.float32)
    )


def resized(planes: np.ndarray, sides: tuple[int, ...], is_mask: bool = False) -> np.ndarray:
    """Along the last two axes. A mask takes the value of the nearest pixel."""
    if planes.shape[-2:] == sides:
        return planes
    if is_mask:
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for new, old in zip(sides, planes.shape[-2:], strict=True)
        )
        return planes[..., rows[:, None], columns]
    each = [
        np.asarray(Image.fromarray(plane).resize((sides[1], sides[0]), Image.Resampling.BILINEAR))
        for plane in planes.reshape(-1, *planes.shape[-2:])
    ]
    return np.reshape(each, (*planes.shape[:-2], *sides))


def _flattened(image: Image.Image, task: TaskPlan, counts: Counter[str]) -> Image.Image:
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    is_opaque = image.getchannel("A").getextrema() == (255, 255)
    counts["images with transparency (laid on task.background)"] += not is_opaque
    ground = Image.new("RGBA", image.size, (round(255 * task.background),) * 3)
    return Image.alpha_composite(ground, image)
