"""Draft a plan from a data dictionary: REDCap's, or a plain table of names, types and codes."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from veilfed.data.cells import is_padded
from veilfed.data.column_draft import leak_by_name
from veilfed.data.column_sample import is_named_as_id, names_persons, plain
from veilfed.data.numbers import readings
from veilfed.data.plan_text import BY_ID, NO_ID, Proposal, left_out, plan_text
from veilfed.data.table import FileLayout, Table, listing, quoted
from veilfed.data.table_files import read_table
from veilfed.errors import VeilfedError
from veilfed.plan.task import Value, comparable

# A larger file is a sample, whatever its columns are called.
MOST_BYTES = 8 << 20
# The columns of names and of types by which a dictionary is known. The first two are REDCap's.
_FORMS = (
    ("Variable / Field Name", "Field Type"),
    ("field_name", "field_type"),
    *((name, "type") for name in ("name", "variable", "column", "field")),
)
# The other columns, by the letters that their headings start with.
_HEADINGS = {
    "codes": ("choices", "selectchoices", "codes", "values", "categories", "levels"),
    "check": ("textvalidationtype",),
    "low": ("textvalidationmin", "min", "low"),
    "high": ("textvalidationmax", "max", "high"),
    "range": ("range",),
    "missing": ("missing",),
    "identifier": ("identifier",),
    "unit": ("unit", "fieldnote"),
    "shown_if": ("branchinglogic",),
}
_NUMBERS = ("int", "num", "float", "double", "decimal", "real", "continuous", "slider", "calc")
_UNANSWERED = re.compile(
    r"unknown|missing|refused|don.t know|not (known|recorded|asked|done)", re.I
)
_YES_OR_NO = ("yesno", "truefalse", "bool", "binary", "logical")
_RANGE = re.compile(r"[\[(]?\s*(-?[\d.]+?)\s*(?:\.\.|-|\u2013|to|,|;)\s*(-?[\d.]+)\s*[\])]?")

_PREFACE = """\
# Drafted from a data dictionary. Every party to a run reads this plan. A number outside its range
# is clamped, and a category that is not listed counts as missing. Where a range is far wider than
# most values, add typical = [low, high]: the model then learns far better.
"""


@dataclass(frozen=True)
class _Field:
    name: str
    type: str
    codes: str = ""
    check: str = ""
    low: str = ""
    high: str = ""
    range: str = ""
    missing: str = ""
    identifier: str = ""
    unit: str = ""
    shown_if: str = ""


def draft_from_dictionary(
    path: Path, label: str, kind: str | None, layout: FileLayout
) -> str | None:
    """None unless the file is a dictionary. A plain one must list the label."""
    small = os.path.isfile(path) and path.stat().st_size <= MOST_BYTES  # noqa: PTH113
    for form in _FORMS if small else ():
        fields, is_redcap = [], form in _FORMS[:2]
        with suppress(VeilfedError):
            fields = _fields(read_table(path, replace(layout, wanted=form)), *form)
        columns = {name: found for field in fields for name, found in _proposals(field, label)}
        names = [name for name in columns if comparable(name) == comparable(label)]
        if names:
            return _draft(
                str(path), fields, columns, label if label in names else names[0], kind, is_redcap
            )
        if fields and is_redcap:
            raise VeilfedError(f"{path} lists no field {label!r}, only {listing(list(columns))}.")
    return None


def _fields(table: Table, names: str, types: str) -> list[_Field]:
    found = {"name": names, "type": types}
    for heading in table.columns:
        letters = re.sub("[^a-z]", "", heading.casefold())
        for role, starts in _HEADINGS.items():
            if letters.startswith(starts):
                found.setdefault(role, heading)
    rows = zip(*(table.columns[heading].texts() for heading in found.values()), strict=True)
    fields = (_Field(**dict(zip(found, map(str.strip, row), strict=True))) for row in rows)
    return [field for field in fields if field.name and field.type != "descriptive"]


def _draft(
    place: str,
    fields: list[_Field],
    columns: dict[str, Proposal],
    label: str,
    kind: str | None,
    is_redcap: bool,
) -> str:
    target, why = columns.pop(label)
    if not target or (kind and (kind == "regression") != ("range" in target)):
        raise VeilfedError(
            f"{place}: the label {label!r} needs codes to be a class, or a range to be a quantity."
            + ("" if target else f" It {why[0]}.")
        )
    task: dict[str, Any] = {"kind": "classification", "label": label}
    if "range" in target:
        task |= {"kind": "regression", "range": target["range"]}
    else:
        task["classes"] = target["categories"]
    task |= {"missing": target["missing"]} if "missing" in target else {}
    # REDCap's first field names the record, which has a row for each event.
    ids = [fields[0].name] * is_redcap + [f.name for f in fields if f.type.casefold() == "id"]
    ids += [name for name in columns if is_named_as_id(name) and names_persons(name)]
    notes = {"label": why, "id": [NO_ID]}
    if person := next((name for name in ids if name in columns), None):
        del columns[person]
        task["id"] = person
        notes["id"] = [BY_ID]
    return plan_text(place, _PREFACE, task, notes, columns)


def _proposals(field: _Field, label: str) -> list[tuple[str, Proposal]]:
    if f"[{label}]" in field.shown_if:
        return [
            (field.name, left_out("is asked only for some outcomes, and so gives the label away"))
        ]
    if field.type == "checkbox" and not _is_identifier(field):
        # REDCap exports each box as a column, with an underscore for any sign in its code.
        boxes = {re.sub("[^a-z0-9]", "_", code.lower()): said for code, said in _codes(field.codes)}
        return [
            (f"{field.name}___{code}", Proposal({"categories": [0, 1]}, [said]))
            for code, said in boxes.items()
        ]
    keys, notes = _proposal(field, label)
    if keys:
        missing = [value for code, _ in _codes(field.missing) for value in _values(code)]
        # A number's codes are not amounts, and "unknown" is no outcome.
        for code, said in _codes(field.codes):
            if (said and "range" in keys and field.type != "calc") or (
                field.name == label and _UNANSWERED.fullmatch(said)
            ):
                missing.append(_value(code))
        if missing:
            keys["missing"] = missing
        if "categories" in keys:
            keys["categories"] = [code for code in keys["categories"] if code not in missing]
        notes += [field.unit] * bool(field.unit)
    return [(field.name, Proposal(keys, notes))]


def _proposal(field: _Field, label: str) -> Proposal:
    kind = (field.check if field.type == "text" and field.check else field.type).casefold()
    if _is_identifier(field):
        return left_out("is marked as an identifier")
    if kind.startswith(("date", "time")):
        return left_out("holds dates or times. Turn them into an age or a duration first")
    has_range = bool(field.range or (field.low and field.high))
    is_amount = kind in ("calc", "slider", "sql") or (has_range and kind.startswith(_NUMBERS))
    if not is_amount and len(codes := _codes(field.codes)) > 1:
        quote = any(is_padded(code) for code, _ in codes)
        values = list(dict.fromkeys(code if quote else _value(code) for code, _ in codes))
        said = ", ".join(f"{code} = {said}" for code, said in codes if said)
        return Proposal({"categories": values}, [said] * bool(said))
    if kind.startswith(_YES_OR_NO):
        return Proposal({"categories": [0, 1]}, [])
    if not (kind.startswith(_NUMBERS) or has_range):
        return left_out(f"is of type {quoted(kind)}, with no codes or range")
    if field.name != label and (leak := leak_by_name(field.name, label)):
        return left_out(leak)
    written = _RANGE.fullmatch(field.range or field.codes)
    ends = written.groups() if written else (field.low, field.high)
    if kind == "slider":
        ends = field.low or "0", field.high or "100"
    low, high = (_only_number(end) for end in ends)
    if not -1e300 < low < high < 1e300:
        fault = "a range that is not two plain numbers" if has_range else "no range"
        return left_out(f"is a number with {fault}. To use it, give it {{ range = [low, high] }}")
    return Proposal({"range": [plain(low), plain(high)]}, [])


def _is_identifier(field: _Field) -> bool:
    return field.identifier.casefold() in ("y", "yes", "true", "1")


def _only_number(text: str) -> float:
    """1,234 could be two."""
    found = readings(text)
    if "," not in text or len(set(found.values())) == 1:
        return next(iter(found.values()), math.nan)
    return math.nan


def _codes(text: str) -> list[tuple[str, str]]:
    """Codes and their meanings, from "1, Male | 2, Female", "1=yes; 0=no", "Y/N" or "a, b"."""
    gap = next((gap for gap in "|\n;," if gap in text), "/" if "=" not in text else ",")
    between = r"\s*[=:]\s*|(?<=^\d)\s+|(?<=^\d\d)\s+" if gap in ",/" else r"\s*[,=:]\s*"
    parts = [
        re.split(between, part.strip(), maxsplit=1) for part in text.split(gap) if part.strip()
    ]
    if gap == "," and parts and len(parts[0]) > 1:  # a part with no code goes on with a meaning
        parts = [part for part in parts if len(part) > 1]
    return [(part[0], "".join(part[1:])) for part in parts]


def _values(code: str) -> list[Value]:
    """One code, or those of a short span such as 97-99."""
    if (span := re.fullmatch(r"(\d{1,9}) ?- ?(\d{1,9})", code)) and int(span[2]) - int(
        span[1]
    ) < 100:
        return list(range(int(span[1]), int(span[2]) + 1))
    return [_value(code)]


def _value(code: str) -> Value:
    key = comparable(code)
    return plain(key) if isinstance(key, float) and not is_padded(code) else code
