"""Which of the plan's values a cell is, if any. That never depends on another cell."""

import re
from collections.abc import Sequence

import numpy as np

from veilfed.data.column import Cells
from veilfed.errors import VeilfedError
from veilfed.plan.task import Value, comparable, written

MISSING_WORDS = frozenset(
    {"", "?", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "n.a.", "nan", "<na>", "null"}
    | {"none", "\\n", "#n/a", "#nv", "#getting_data", "nat"}
)
TRUTH_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
MISSING, UNKNOWN = -1, -2

# A spreadsheet's errors, and the further missing values of Stata and SAS.
_MISSING_FORMS = re.compile(r"#[a-z/0]+[!?]|err:5\d\d|\.[a-z_]")
_PADDED = re.compile(r"[+-]?0\d")
_EXACT_BELOW: dict[type, int] = {np.float16: 2**11, np.float32: 2**24}


def is_missing(cell: str) -> bool:
    text = cell.strip().casefold()
    return text in MISSING_WORDS or (text[0] in "#e." and bool(_MISSING_FORMS.fullmatch(text)))


def is_padded(cell: str) -> bool:
    """Whether it has leading zeros, which count in a code."""
    return bool(_PADDED.match(cell))


def check_code(value: object, place: str) -> None:
    is_whole = isinstance(value, float | np.floating) and value.is_integer()
    if is_whole and abs(float(value)) >= _EXACT_BELOW.get(type(value), 2**53):  # type: ignore[arg-type]
        raise VeilfedError(
            f"{place}: {value} is stored as a float, which loses the last digits of so long an id "
            "or code. Store these as text or as integers."
        )


class Matcher:
    """What is written the same matches first. A looser match counts only if it is the only one."""

    def __init__(self, values: Sequence[Value], missing: Sequence[Value] = ()) -> None:
        places = [*enumerate(values), *((MISSING, value) for value in missing)]
        self._exact = {written(value): at for at, value in places}
        self._loose: dict[str | float, list[tuple[int, Value]]] = {}
        for at, value in places:
            self._loose.setdefault(comparable(value), []).append((at, value))

    def position(self, cell: str) -> int:
        """Among the values, or MISSING or UNKNOWN."""
        if (found := self._exact.get(text := cell.strip())) is not None:
            return found
        alike = self._loose.get(key := comparable(text))
        if alike is None and is_missing(text):
            return MISSING
        if alike is None and isinstance(key, str):
            # A code may be saved as TRUE or as 1,0, and a word with a full stop.
            others = TRUTH_WORDS.get(key, key), comparable(key.replace(",", ".")), key.rstrip(".")
            alike = next(filter(None, map(self._loose.get, others)), None)
        # A number may gain or lose leading zeros. Among codes in quotes, they make another code.
        padded = isinstance(key, float) and is_padded(text)
        places = {at for at, value in alike or () if not (padded and isinstance(value, str))}
        return MISSING if MISSING in places else places.pop() if len(places) == 1 else UNKNOWN

    def positions(self, cells: Cells) -> np.ndarray:
        """Labelled values count by their labels if more of those match than of their codes."""
        texts, codes = cells.distinct
        by_code, by_label = (
            sum(self.position(text) >= 0 for text in side)
            for side in (cells.labels, cells.labels.values())
        )
        if by_label > by_code:
            texts = [cells.labels.get(text, text) for text in texts]
        return np.array(list(map(self.position, texts)), dtype=np.int32).take(codes)


def positions(cells: Cells, values: Sequence[Value], missing: Sequence[Value] = ()) -> np.ndarray:
    return Matcher(values, missing).positions(cells)
