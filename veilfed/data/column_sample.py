"""What one column of a public sample looks like."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from veilfed.data.cells import TRUTH_WORDS, is_missing, is_padded
from veilfed.data.column import USUAL_GAPS, Cells
from veilfed.data.numbers import readings
from veilfed.data.table import Table
from veilfed.plan.task import Value, comparable

# A column with fewer different values is a code for a group, whatever its name says.
LEAST_IDS = 20
# A column's looks are judged on this many rows. With more values than that, none can be listed.
LOOKED_AT = 2000

_PERSON_WORDS = {"patient", "subject", "person", "participant", "customer", "client", "user"} | {
    "member", "student", "employee", "account", "mrn", "ssn", "nhs", "resident", "donor",
    "respondent", "borrower", "beneficiary", "individual", "pid", "eid",
}  # fmt: skip
# These name a person only before a word for an id: pat_id, USUBJID, custno.
_SHORT_WORDS = {"pat", "pt", "subj", "usubj", "cust", "acct", "emp", "bene", "record", "study"}
_ID_WORDS = ("id", "uid", "uuid", "guid", "key", "no", "nr", "nbr", "num", "number", "index")
_PLACE_WORDS = {"hospital", "site", "centre", "center", "clinic", "ward", "branch", "region"} | {
    "doctor", "physician", "provider", "surgeon", "practice", "facility", "product", "store",
}  # fmt: skip
_CONTACT_WORDS = {"name", "surname", "email", "phone", "zip", "zipcode", "postcode", "address"}
_DATE_WORDS = {"date", "dt", "dob", "born", "birthday", "admitted", "discharged", "datum"}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){{1,2}}"
    rf"|\d\d?\.?[- /]?{_MONTH}[- /]?(\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}}"
    rf"|(19|20)\d\d[-/](0[1-9]|1[012])|{_MONTH}[- /](\d\d){{1,2}}"
    rf"|(19|20)\d\d(0[1-9]|1[012])([012]\d|3[01]))([t :]\s?\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
# Seconds since 1970, from 2001 to 2036.
_SECONDS = (1e9, 2.1e9)
# A spreadsheet counts days from 1900. These are 2000 to 2039, and 1910 to 2039.
_RECENT_DAYS, _ANY_DAYS = (36_526, 51_135), (3654, 51_135)


def name_words(name: str) -> list[str]:
    """PatientID, patient_id and patientid all give "patient" and "id"."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()) or [""]
    for ending in _ID_WORDS:
        if (stem := words[-1].removesuffix(ending)) != words[-1] and (
            stem in _PERSON_WORDS | _SHORT_WORDS
        ):
            return [*words[:-1], stem, ending]
    return words


def names_persons(name: str) -> bool:
    words = name_words(name)
    short = words[-1] in _ID_WORDS and not _SHORT_WORDS.isdisjoint(words)
    return short or not _PERSON_WORDS.isdisjoint(words)


def is_named_as_id(name: str) -> bool:
    return name_words(name)[-1] in {*_ID_WORDS, *_PERSON_WORDS}


@dataclass
class ColumnSample:
    table: Table
    name: str
    persons: np.ndarray | None = None
    is_label: bool = False

    @property
    def cells(self) -> Cells:
        return self.table.columns[self.name]

    @cached_property
    def first_values(self) -> list[str]:
        return [cell.strip() for cell in self.cells.head(LOOKED_AT) if not is_missing(cell)]

    @cached_property
    def plain(self) -> np.ndarray | None:
        """Its numbers, if it holds nothing else."""
        return self.cells.plain_numbers(".", USUAL_GAPS)

    @cached_property
    def _is_measured(self) -> bool:
        """So many plain numbers that their text need not be looked at."""
        many = len(self.first_values) > LOOKED_AT / 8 and not self.is_label
        return many and not self.is_padded and self.plain is not None

    @cached_property
    def _values(self) -> tuple[list[str], np.ndarray]:
        """One spelling of each value, and each row's position among them (-1 if it is missing)."""
        cells, codes = self.cells.distinct
        meant, alike = self._meant_words(cells), len(cells) <= 10 * LOOKED_AT
        spellings: dict[str | float, tuple[int, str]] = {}

        def position(cell: str) -> int:
            if is_missing(cell) and cell not in meant:
                return -1
            key = comparable(cell) if alike and not is_padded(cell) else cell
            return spellings.setdefault(key, (len(spellings), cell))[0]

        found = np.array([position(cell.strip()) for cell in cells])
        return [cell for _, cell in spellings.values()], found[codes]

    def _meant_words(self, cells: list[str]) -> set[str]:
        """The words for a gap that are more likely values here."""
        if len(cells) > LOOKED_AT:
            return set()
        gaps = {cell.strip() for cell in cells if is_missing(cell)}
        others = {cell.strip() for cell in cells} - gaps
        meant = {gap for gap in gaps if gap.casefold() == "none"}
        if any(re.fullmatch(r"\d?\++|\+/?-|±", other) for other in others):
            meant |= gaps & {"-", "--", "\u2013"}
        are_codes = all(re.fullmatch("[A-Z]{2,4}", other) for other in others)
        if are_codes and len(others) > 1 and TRUTH_WORDS.keys().isdisjoint(map(str.lower, others)):
            meant |= gaps & {"NA"}
        return meant | (gaps & {"-"} if self.is_label and len(others) == 1 else set())

    @property
    def values(self) -> list[str]:
        return [] if self._is_measured else self._values[0]

    @cached_property
    def codes(self) -> np.ndarray:
        if self.plain is None or not self._is_measured:
            return self._values[1]
        return np.where(np.isnan(self.plain), -1, np.unique(self.plain, return_inverse=True)[1])

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes[self.codes >= 0])

    @cached_property
    def gap_words(self) -> list[str]:
        """Those that could as well be values, among the cells that are taken as missing."""
        dropped = self.cells.take(np.flatnonzero(self.codes < 0)).distinct[0]
        return sorted({cell.strip() for cell in dropped} & {"-", "--", "NA", "N/A", "na", "n/a"})

    @cached_property
    def common(self) -> np.ndarray:
        """Flags the values that enough records, or persons, share to be named in a plan."""
        holders, units = self.counts, len(self.table)
        if self.persons is not None:
            units = int(self.persons.max()) + 1
            pairs = np.unique((self.codes * units + self.persons)[self.codes >= 0])
            holders = np.bincount(pairs // units, minlength=len(self.counts))
        return holders >= (10 if units >= 500 else 5)

    @cached_property
    def words(self) -> np.ndarray:
        """Flags the values that are not numbers."""
        return np.array([not readings(value) or is_missing(value) for value in self.values], bool)

    @cached_property
    def numeric(self) -> bool:
        """Numbers, but for a few words such as "unknown"."""
        if self._is_measured:
            return True
        if sum(not readings(value) for value in self.first_values[:200]) > 100:
            return False
        numbers = int((~self.words).sum())
        return numbers > 2 and numbers > 4 * self.words.sum()

    @cached_property
    def is_padded(self) -> bool:
        return any(is_padded(value) and value.isalnum() for value in self.first_values)

    @cached_property
    def is_whole(self) -> bool:
        return self.plain is not None and not np.any(np.nan_to_num(self.plain, posinf=0.5) % 1)

    @cached_property
    def free_text(self) -> bool:
        first = self.first_values
        wordy = sum(value.count(" ") for value in first) >= 2 * len(first)
        return wordy and not self.is_date and len(self.counts) > self.counts.sum() / 2

    @cached_property
    def is_date(self) -> bool:
        if _mostly(bool(_DATE.fullmatch(value)) for value in self.first_values[:200]):
            return True
        if self.plain is None or len(self.first_values) < LEAST_IDS:
            return False
        named = not _DATE_WORDS.isdisjoint(name_words(self.name))
        low, high = _ANY_DAYS if named else _RECENT_DAYS
        least, most = np.nanmin(self.plain), np.nanmax(self.plain)
        if _SECONDS[0] <= least and most <= _SECONDS[1] and not is_named_as_id(self.name):
            return True
        return bool(low <= least and most <= high and (named or self.is_whole))

    @cached_property
    def named_as_id(self) -> bool:
        least = min(LEAST_IDS, len(self.table) / 2)
        return is_named_as_id(self.name) and len(self.counts) >= least

    @cached_property
    def id_like(self) -> bool:
        if self.named_as_id or self.name.startswith("Unnamed: "):
            return True
        if len(self.first_values) < LEAST_IDS:
            return False
        if name_words(self.name)[-1] in _CONTACT_WORDS:
            return True
        if self.plain is None or not self.is_whole or len(self.counts) < self.counts.sum():
            return False
        least, most = np.nanmin(self.plain), np.nanmax(self.plain)
        serial = least >= 1e6 and len(f"{least:.0f}") == len(f"{most:.0f}")
        return bool(self.is_padded or serial or most - least < 1.5 * len(self.counts))

    @cached_property
    def comes_in_runs(self) -> bool:
        """Whether the rows of each value stand together, as one person's mostly do."""
        return bool(1 + np.count_nonzero(np.diff(self.codes)) <= 1.1 * len(self.counts))

    @cached_property
    def repeats_as_id(self) -> bool:
        """Many values that are no measurements, each in a few rows."""
        if (self.numeric and not self.is_whole) or self.is_date or self.free_text:
            return False
        rows = len(self.table)
        if not max(LEAST_IDS, rows / 100) <= len(self.counts) <= 0.95 * self.counts.sum():
            return False
        if self.plain is None or self.is_padded:
            return True
        # Few quantities have so many digits, and all the same number of them.
        least, most = np.nanmin(self.plain), np.nanmax(self.plain)
        return self.comes_in_runs or bool(
            least >= 1e4 and len(f"{least:.0f}") == len(f"{most:.0f}")
        )

    @cached_property
    def may_name_persons(self) -> bool:
        """Whether to take it for their id, though its name does not say so."""
        if not _PLACE_WORDS.isdisjoint(name_words(self.name)) or not len(self.counts):
            return False
        if self.named_as_id:
            return bool(self.counts.max() > 1)
        if not self.repeats_as_id or self.codes.min() < 0:
            return False
        if self.numeric and not self.is_padded:  # which may be a sorted quantity
            return self.comes_in_runs and name_words(self.name)[-1].endswith(_ID_WORDS)
        lengths = set(map(len, self.first_values))
        alike = len(lengths) == 1 and min(lengths) >= 6 and all(map(str.isalnum, self.first_values))
        return self.comes_in_runs or (alike and len(self.counts) >= len(self.table) / 10)

    def listed(self, chosen: np.ndarray) -> dict[Value, int]:
        """The chosen values and their counts, in an order that tells nothing about the sample."""
        found: dict[Value, int] = {}
        for at in np.flatnonzero(chosen):
            text = self.cells.labels.get(self.values[at], self.values[at])
            key = text if self.is_padded else comparable(text)
            value = plain(key) if isinstance(key, float) else text
            found[value] = found.get(value, 0) + int(self.counts[at])

        def order(value: Value) -> tuple[bool, str | float, str]:
            key = "" if value == "-" else comparable(value)  # before "+"
            return isinstance(key, str), key, str(value)

        return {value: found[value] for value in sorted(found, key=order)}


def plain(number: float) -> float:
    """A whole number as an int, which a plan shows without a decimal point."""
    return int(number) if float(number).is_integer() and abs(number) < 2**53 else float(number)


def _mostly(flags: Iterable[bool]) -> bool:
    found = list(flags)
    return sum(found) > 0.9 * len(found)
