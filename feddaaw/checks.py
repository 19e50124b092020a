"""Checks for numbers that arrive from peers."""

import dataclasses
from typing import Any, TypeVar

from feddaaw.errors import FeddaawError

Record = TypeVar("Record")

# Above any real count or bytes a second, and safe to square.
LARGEST = 10**12
# The most classes whose outputs have a centre.
MOST_CENTRED = 3


def check_number(name: str, value: object, low: float, high: float = LARGEST) -> None:
    """Refuse anything but a number from `low` to `high`; NaN fails the comparison."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise FeddaawError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}")


def check_whole(name: str, value: object) -> None:
    if type(value) is not int or not 0 <= value <= LARGEST:
        raise FeddaawError(
            f"{name} must be a whole number from 0 to {LARGEST:g}, not {value!r:.40}"
        )


def check_counts(counts: object) -> None:
    """Refuse anything but a list of (right, wrong) pairs. Noise can make either negative."""
    if not isinstance(counts, list) or not counts:
        raise FeddaawError("counts must be a list of pairs")
    for pair in counts:
        if not isinstance(pair, list) or len(pair) != 2:
            raise FeddaawError("counts must be a list of pairs")
        for count in pair:
            check_number("a count", count, -LARGEST)


def checked_centre(name: str, centre: object) -> tuple[float, ...]:
    if not isinstance(centre, list | tuple) or len(centre) not in (0, *range(2, MOST_CENTRED + 1)):
        raise FeddaawError(f"{name} must be a list of 2 to {MOST_CENTRED} numbers, or empty")
    for value in centre:
        check_number(name, value, -LARGEST)
    return tuple(centre)


def from_fields(kind: type[Record], fields: Any) -> Record:
    """The inverse of `dataclasses.asdict` for parsed JSON: exactly the fields of `kind`."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    if not isinstance(fields, dict) or fields.keys() != set(names):
        raise FeddaawError(f"a {kind.__name__} must have exactly the fields {', '.join(names)}")
    return kind(**fields)
