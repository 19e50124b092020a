"""Random views of images. A view is made of its own row and its own draws, and of nothing else."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from dp.randomness import Randomness
from veilfed.data.records import Records
from veilfed.errors import VeilfedError

WAYS = 4 * 2 * 2  # of turning and mirroring
MOST_SHIFT = 1 / 8  # of a side
MOST_BRIGHTNESS_CHANGE = 0.2


def check_augmentable(shape: object, names: Sequence[str]) -> None:
    if not (isinstance(shape, tuple) and len(shape) in (2, 3)):
        raise VeilfedError(
            f"training.augment takes images, and a record has the shape {shape}. Remove it."
        )
    if len(shape) == 3 and shape[2] <= 4 < shape[0]:
        raise VeilfedError(
            f"training.augment takes images with their channels first, and a record has the shape "
            f"{shape}. Save them as (channels, height, width)."
        )
    if "rotate" in names and shape[-2] != shape[-1]:
        raise VeilfedError(
            f'"rotate" in training.augment takes square images, and these are {shape[-2]} x '
            f"{shape[-1]}."
        )


def views_of(records: Records, names: Sequence[str], views: int, stream: Randomness) -> Records:
    """The views of one unit are one person's rows, so their mean gradient is clipped once.

    A mask moves with its image.
    """
    images, targets = (np.asarray(a).repeat(views, 0) for a in (records.inputs, records.targets))
    count, sides = len(images), images.shape[-2:]
    moving = [images, targets] if targets.ndim > 2 else [images]
    stacks = [each.reshape(count, math.prod(each.shape[1:-2]), *sides) for each in moving]
    # A row's views go through the ways to turn and mirror it, from a random one on. Their mean
    # then has less chance in it than that of independent draws, and so loses less to clipping.
    ways = (WAYS * stream.uniform(len(records))).astype(int)[:, None] + np.arange(views)
    if "rotate" in names:
        ways, turns = np.divmod(ways, 4)
        for planes, turn in product(stacks, (1, 2, 3)):
            chosen = turns.ravel() == turn
            planes[chosen] = np.rot90(planes[chosen], turn, (2, 3))
    for name, axis in (("flip", 3), ("flip_vertical", 2)):
        if name in names:
            ways, mirrored = np.divmod(ways, 2)
            for planes in stacks:
                chosen = mirrored.ravel() == 1
                planes[chosen] = np.flip(planes[chosen], axis)
    if "shift" in names:
        shares = stream.uniform(count), stream.uniform(count)
        stacks = [_shifted(planes, shares) for planes in stacks]
    if "brightness" in names:
        factors = 1 + MOST_BRIGHTNESS_CHANGE * (2 * stream.uniform(count) - 1)
        # One deep image makes floats of a whole folder, which must not change the others' views.
        levels = stacks[0] / np.float32(255) if images.dtype == np.uint8 else stacks[0]
        stacks[0] = levels * factors.astype(np.float32)[:, None, None, None]
    units = np.arange(len(records)) if records.persons is None else records.persons
    persons = units.repeat(views) if views > 1 else records.persons
    targets = stacks[1].reshape(targets.shape) if len(stacks) > 1 else targets
    return Records(stacks[0].reshape(images.shape), targets, persons)


def _shifted(planes: np.ndarray, shares: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """What moves into view is the mirror image of the edge."""
    count, sides = len(planes), planes.shape[2:]
    margins = [round(side * MOST_SHIFT) for side in sides]
    padded = np.pad(planes, [(0, 0), (0, 0), *((m, m) for m in margins)], "reflect")
    tops, lefts = (
        ((2 * m + 1) * share).astype(int) for m, share in zip(margins, shares, strict=True)
    )
    windows = np.lib.stride_tricks.sliding_window_view(padded, sides, (2, 3))
    return windows[np.arange(count), :, tops, lefts]
