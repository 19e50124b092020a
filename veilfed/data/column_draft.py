"""Look at one column of a public sample, and propose how to encode it."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from veilfed.data.cells import NumberReader, is_missing, readings
from veilfed.data.features import log_scale
from veilfed.data.table import Table, distinct
from veilfed.plan.task import Value, comparable

MAX_PROPOSED_CATEGORIES = 100
# A column with fewer different values is a code for a group, whatever its name says.
LEAST_IDS = 20
SKEWED = 1.5
OFTEN_MISSING = 0.05
MAX_NUMBER = 1e100

_PERSON_WORDS = {"patient", "subject", "person", "participant", "customer", "client", "user"} | {
    "member", "student", "employee", "account", "mrn", "ssn",
}  # fmt: skip
_ID_WORDS = {"id", "uid", "uuid", "guid", "pid", "key", "no", "nr", "nbr", "number", "index"}
_CONTACT_WORDS = {"name", "surname", "email", "phone", "zip", "zipcode", "postcode", "address"}


@dataclass(frozen=True)
class ColumnSample:
    table: Table
    name: str
    persons: np.ndarray | None = None

    @cached_property
    def _values(self) -> tuple[list[str], np.ndarray]:
        """One spelling of each value, and each row's position among them (-1 if it is missing)."""
        cells, codes = distinct(self.table.columns[self.name])
        spellings: dict[str | float, tuple[int, str]] = {}
        # "none" is as often an answer as a gap, so it may become a category.
        gaps = [is_missing(cell) and comparable(cell) != "none" for cell in cells]
        found = [
            -1 if gap else spellings.setdefault(comparable(cell), (len(spellings), cell.strip()))[0]
            for cell, gap in zip(cells, gaps, strict=True)
        ]
        return [cell for _, cell in spellings.values()], np.array(found)[codes]

    @property
    def values(self) -> list[str]:
        return self._values[0]

    @property
    def codes(self) -> np.ndarray:
        return self._values[1]

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.values))

    @cached_property
    def common(self) -> np.ndarray:
        """Flags the values that enough records, or persons, share to be named in a plan."""
        holders, units = self.counts, len(self.table)
        if self.persons is not None:
            units = int(self.persons.max()) + 1
            pairs = np.unique((self.codes * units + self.persons)[self.codes >= 0])
            holders = np.bincount(pairs // units, minlength=len(self.values))
        return holders >= (10 if units >= 500 else 5)

    @cached_property
    def words(self) -> np.ndarray:
        """Flags the values that are not numbers."""
        return np.array([not readings(value) for value in self.values], dtype=bool)

    @property
    def numeric(self) -> bool:
        """Numbers, but for a few words such as "unknown"."""
        numbers = int((~self.words).sum())
        return numbers > 2 and numbers > 4 * self.words.sum()

    @property
    def free_text(self) -> bool:
        spaces = sum(value.count(" ") for value in self.values)
        return len(self.values) > self.counts.sum() / 2 and spaces >= 2 * len(self.values)

    @cached_property
    def _name_words(self) -> list[str]:
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name).casefold()
        words = re.findall(r"[a-z]+", name) or [""]
        joined = words[-1].removesuffix("id")
        return [*words[:-1], joined, "id"] if joined in _PERSON_WORDS else words

    @property
    def names_persons(self) -> bool:
        return bool(_PERSON_WORDS & set(self._name_words))

    @property
    def named_as_id(self) -> bool:
        many = len(self.values) >= min(LEAST_IDS, len(self.table) / 2)
        return many and self._name_words[-1] in _ID_WORDS | _PERSON_WORDS

    @property
    def id_like(self) -> bool:
        if self.named_as_id or self.name.startswith("Unnamed: "):
            return True
        if len(self.values) < LEAST_IDS:
            return False
        if self._name_words[-1] in _CONTACT_WORDS:
            return True
        if not all(value.isdecimal() and len(value) < 100 for value in self.values):
            return False
        lengths = Counter(map(len, self.values))
        padded = any(len(value) > 2 and value.startswith("0") for value in self.values)
        numbers = [int(value) for value in self.values]
        counter = max(numbers) - min(numbers) < 1.5 * len(numbers)
        serial = len(lengths) == 1 and min(lengths) >= 7
        return padded or (self.counts.max() == 1 and (counter or serial))

    def listed(self, chosen: np.ndarray) -> dict[Value, int]:
        """The chosen values and their counts, in an order that tells nothing about the sample."""
        found: dict[Value, int] = {}
        for at in np.flatnonzero(chosen):
            key = comparable(self.values[at])
            found[plain(key) if isinstance(key, float) else self.values[at]] = int(self.counts[at])
        return dict(
            sorted(found.items(), key=lambda item: (type(item[0]) is str, comparable(item[0])))
        )


def propose_column(sample: ColumnSample, numbers: NumberReader) -> dict[str, Any] | str:
    """The column's keys for the plan, or the reason to leave it out."""
    if sample.id_like:
        return "looks like an identifier"
    if sample.free_text:
        return "is free text; { text = true } would use it"
    if not sample.numeric:
        return _propose_categories(sample)
    if (stray := sample.words & ~sample.common).any():
        line = sample.table.lines[np.argmax(sample.codes == np.argmax(stray))]
        return f"holds numbers, but something else in line {line}"
    missing = list(sample.listed(sample.words))
    values = numbers.read(sample.name, missing)
    known = values[np.abs(values) < MAX_NUMBER]
    if len(known) < 5 or np.ptp(known) < 1 / MAX_NUMBER:
        return "has too few different numbers"
    keys = _propose_scale(known)
    if missing:
        keys["missing"] = missing
    if np.isnan(values).mean() >= OFTEN_MISSING:
        keys["flag_missing"] = True
    return keys


def _propose_categories(sample: ColumnSample) -> dict[str, Any] | str:
    frequent = np.argsort(-sample.counts * sample.common, kind="stable")[:MAX_PROPOSED_CATEGORIES]
    chosen = sample.common & np.isin(np.arange(len(sample.values)), frequent)
    covered = sample.counts[chosen].sum()
    if 2 * covered < sample.counts.sum():
        return "holds mostly rare values, as names, dates and codes do"
    # One value still says something where many rows lack it, as a tick box does.
    if not chosen.any() or (
        chosen.sum() == 1 and covered > (1 - OFTEN_MISSING) * len(sample.table)
    ):
        return "is empty or nearly constant"
    keys: dict[str, Any] = {"categories": list(sample.listed(chosen))}
    return keys | {"flag_missing": True} if chosen.sum() == 1 else keys


def _propose_scale(values: np.ndarray) -> dict[str, Any]:
    low, high = outward_range(values)
    if values.min() > 0:
        # Rounded by its own size, so that a log scale can start above 0.
        low = max(low, _round_to(values.min(), _nice_step(values.min()), math.floor))
    logs = log_scale(values, low)
    log = _skew(values) > SKEWED and _skew(logs) < _skew(values) / 2
    scaled = logs if log else values
    ends = scaled.mean() + np.array([-1, 1]) * scaled.std()
    if log:
        ends = np.exp(ends) if low > 0 else np.sign(ends) * np.expm1(np.abs(ends))
    gap = ends[1] - ends[0]
    steps = [_nice_step((min(gap, abs(end) or gap) if log else gap) / 10) for end in ends]
    typical = [_round_to(end, step, round) for end, step in zip(ends, steps, strict=True)]
    return {"range": [low, high], "typical": typical} | ({"log": True} if log else {})


def outward_range(values: np.ndarray) -> list[float]:
    """Round ends around the values, so that the plan does not quote the most extreme records."""
    step = _nice_step(float(np.ptp(values)) / 5)
    return [_round_to(values.min(), step, math.floor), _round_to(values.max(), step, math.ceil)]


def _nice_step(size: float) -> float:
    """The largest of 1, 2 and 5 times a power of ten that is at most `size`."""
    power = 10.0 ** math.floor(math.log10(size))
    return max((factor * power for factor in (2, 5) if factor * power <= size), default=power)


def _round_to(value: float, step: float, rounding: Any) -> float:
    return plain(round(rounding(round(value / step, 9)) * step, 1 - math.floor(math.log10(step))))


def plain(number: float) -> float:
    """A whole number as an int, which a plan shows without a decimal point."""
    return int(number) if float(number).is_integer() and abs(number) < 2**53 else float(number)


def _skew(values: np.ndarray) -> float:
    spread = values.std()
    return abs(float((((values - values.mean()) / spread) ** 3).mean())) if spread else math.inf
