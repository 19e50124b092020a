"""Figures, lists and other people's text, made fit to read."""

import math
from collections.abc import Iterable

MAX_LENGTH = 300


def one_line(text: str) -> str:
    """Short and printable, so that it cannot pass for a line of our own."""
    return printable(text[:MAX_LENGTH])


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[str], most: int = 8) -> str:
    names = list(items)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest or "nothing"


def rounded_up(epsilon: float | None) -> str:
    """An epsilon for reading, never shown as less than it is."""
    return "none" if epsilon is None else f"{math.ceil(round(epsilon * 1000, 6)) / 1000:.3f}"


def readable(value: object) -> str:
    """A column's value, or those of a pair of columns."""
    if isinstance(value, list):
        return " and ".join(map(readable, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return "(missing)" if value is None else str(value)
