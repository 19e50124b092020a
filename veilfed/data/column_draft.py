"""Propose how to encode one column of a public sample, and say what is in doubt."""

import math
import re
from typing import Any

import numpy as np

from veilfed.data.column import UNDECODED
from veilfed.data.column_sample import ColumnSample, name_words, plain
from veilfed.data.features import log_scale
from veilfed.data.numbers import MOST_FRACTION, NumberReader, is_limit, is_percentage
from veilfed.data.plan_text import Proposal, left_out
from veilfed.data.table import listing
from veilfed.plan.task import Value
from veilfed.text import count

MAX_PROPOSED_CATEGORIES = 100
# So few whole numbers are taken for codes, and up to the second figure they may be.
FEW_CODES, MAYBE_CODES = 5, 20
SKEWED = 1.5
OFTEN_MISSING = 0.05
MAX_NUMBER = 1e100

_CODE_WORDS = {"code", "cd", "icd", "dx", "diag", "diagnosis", "drg", "cpt", "type", "category"} | {
    "cat", "group", "region", "race", "ethnicity", "site", "centre", "center", "inst", "ward",
    "branch", "country", "state", "id",
}  # fmt: skip
_ONE_OUTCOME = "is filled in for one outcome only, and so gives the label away"
_SENTINEL = re.compile(r"-\d|-?(9+[5-9]|8{2,}|7{2,}|6{3,})(\.9+)?")
_EVENT_WORDS = {"death", "died", "dead", "deceased", "event", "status", "mortality", "alive"} | {
    "survived", "relapse", "recurrence", "censored", "censor", "cens", "churn", "default", "e",
}  # fmt: skip
_TIME_WORDS = {"time", "t", "days", "months", "years", "duration"}
_FOLLOW_UP_WORDS = {
    "futime",
    "fu",
    "followup",
    "follow",
    "survival",
    "surv",
    "survtime",
    "tte",
    "os",
    "pyears",
}


def propose_column(sample: ColumnSample, label: ColumnSample, numbers: NumberReader) -> Proposal:
    if reason := _reason_to_leave(sample, label):
        return left_out(reason)
    keys, notes = (
        _propose_numbers(sample, label, numbers) if _is_quantity(sample) else _categories(sample)
    )
    if sample.repeats_as_id:
        notes.append("repeats as an id does: if it names people, make it task.id")
    if keys and _is_time(sample) and len(label.counts) == 2:
        notes.append("remove it if it is known only once the label is")
    if keys and "categories" in keys and _gives_away(sample.codes, label):
        notes.append("gives the label away: remove it unless it is known beforehand")
    return Proposal(keys, notes)


def leak_by_name(name: str, label: str) -> str | None:
    own, of_events = set(name_words(name)), not _EVENT_WORDS.isdisjoint(name_words(label))
    ends = _TIME_WORDS | _EVENT_WORDS | {"to", "until", "last", "contact", *name_words(label)}
    until_event = (of_events or own >= set(name_words(label))) and own & _TIME_WORDS and own <= ends
    if own & _FOLLOW_UP_WORDS or until_event:
        return "looks like follow-up time, which is known only with the outcome"
    return None


def _reason_to_leave(sample: ColumnSample, label: ColumnSample) -> str | None:
    if not sample.cells.is_stored_numbers and sample.cells.holds(UNDECODED):
        return "has bytes that are not text in the file's encoding; --encoding states that"
    if sample.is_date:
        return "holds dates. Turn them into an age or a duration first"
    if sample.id_like:
        return "looks like an identifier"
    if sample.free_text:
        return "is free text; { text = true } would use it"
    if sample.numeric and (leak := leak_by_name(sample.name, label.name)):
        return leak
    gaps = sample.codes < 0 if sample.plain is None else np.isnan(sample.plain)
    if gaps.any() and _gives_away(gaps.astype(np.int64), label):
        return _ONE_OUTCOME
    return None


def _is_time(sample: ColumnSample) -> bool:
    return not {"time", "duration"}.isdisjoint(name_words(sample.name))


def _gives_away(codes: np.ndarray, label: ColumnSample) -> bool:
    """Whether these codes leave almost none of the errors of guessing the commonest label."""
    width, classes = int(codes.max()) + 2, len(label.counts)
    if width * classes > len(codes) / 5:
        return False
    table = np.bincount((codes + 1) * classes + label.codes, minlength=width * classes)
    errors = len(codes) - table.reshape(width, classes).max(axis=1).sum()
    return bool(errors < 0.02 * (len(codes) - label.counts.max()))


def _is_quantity(sample: ColumnSample) -> bool:
    if not sample.numeric or sample.is_padded:
        return False
    labels, values = sample.cells.labels, sample.values
    if values and sum(value in labels for value in values) > len(values) / 2:
        return False
    if not 0 < len(values) <= MAX_PROPOSED_CATEGORIES or sample.plain is None:
        return True
    named = name_words(sample.name)[-1] in _CODE_WORDS or "icd" in name_words(sample.name)
    if named or not sample.is_whole:
        return not named
    # A count has its values close together. Codes lie far apart, or are few and all common.
    different = np.unique(sample.plain[~np.isnan(sample.plain)])
    scattered = len(values) <= MAYBE_CODES and np.median(np.diff(different)) > 20
    return not ((scattered or len(values) <= FEW_CODES) and sample.common.all())


def _propose_numbers(sample: ColumnSample, label: ColumnSample, numbers: NumberReader) -> Proposal:
    if (stray := sample.words & ~sample.common).any() if sample.values else False:
        line = sample.table.lines[np.argmax(sample.codes == np.argmax(stray))]
        return left_out(f"holds numbers, but something else in line {line}")
    missing = list(sample.listed(sample.words)) if sample.values else []
    values, codes, notes = read_quantity(sample, numbers, missing)
    if codes and _gives_away(np.isnan(values).astype(np.int64), label):
        return left_out(_ONE_OUTCOME)
    known = values[np.abs(values) < MAX_NUMBER]
    if len(known) < 5 or np.ptp(known) < 1 / MAX_NUMBER:
        return left_out("has too few different numbers")
    keys = _propose_scale(known)
    if missing := missing + codes:
        keys["missing"] = missing
        notes.insert(0, f"{listing(missing)} taken for a missing value")
    if np.isnan(values).mean() >= OFTEN_MISSING:
        keys["flag_missing"] = True
    if mark := numbers.own_mark(sample.name):
        keys["decimal"] = mark
    if 0 < len(sample.values) <= MAYBE_CODES and sample.is_whole:
        notes.append("if these numbers are codes, list them as categories")
    return Proposal(keys, notes)


def read_quantity(
    sample: ColumnSample, numbers: NumberReader, missing: list[Value]
) -> tuple[np.ndarray, list[Value], list[str]]:
    """The numbers with NaN for a gap, the codes that stand for one, and notes."""
    values, notes = numbers.read(sample.name, missing), []
    if any(map(is_percentage, sample.values)):
        whole = np.nanmax(np.abs(values)) > 2 * MOST_FRACTION / 100
        values = numbers.read(sample.name, missing, [math.inf] * bool(whole))
        notes.append(f"in percent: 55% is {55 if whole else 0.55}")
    if any(map(is_limit, sample.values)):
        notes.append("a value past a limit, such as <0.01, counts as that limit")
    labelled = [float(code) for code in sample.cells.labels if _SENTINEL.fullmatch(code)]
    codes = sorted({*_sentinels(values, notes), *map(plain, labelled)})
    return np.where(np.isin(values, codes), np.nan, values), list(codes), notes


def _sentinels(values: np.ndarray, notes: list[str]) -> list[float]:
    """Codes such as -9999 and 999, at an end of the column and far from its other values."""
    different = np.unique(values[np.isfinite(values)])

    def codes_at(end: np.ndarray) -> int:
        flags = [bool(_SENTINEL.fullmatch(f"{value:.10g}")) for value in end[:6]]
        return [*flags, False].index(False)

    below, above = codes_at(different), codes_at(different[::-1])
    rest = different[below : len(different) - above]
    if len(rest) < 3:
        return []
    low, high, span = rest[0], rest[-1], rest[-1] - rest[0]
    lower, upper = different[:below], different[len(different) - above :]
    # Among values that are never negative, -1 and -9 are codes, unless they carry on a scale.
    apart = low >= 0 and (low > 0 or len(rest) > MAYBE_CODES)
    found = [v for v in lower if v < low - 2 * span or (apart and v < 0) or v + 3 <= 0 <= low]
    found += [v for v in upper if v > high + 2 * span]
    doubted = [plain(v) for v in upper if v not in found and v > high + span / 2]
    if doubted := doubted + [0] * bool(low == 0 and len(rest) > MAYBE_CODES and rest[1] > span / 5):
        notes.append(f"if {listing(doubted)} stands for a missing value, list it under missing")
    return list(map(plain, found))


def _categories(sample: ColumnSample) -> Proposal:
    if not sample.values:
        return left_out(
            "holds mostly rare values, as codes do" if len(sample.counts) else "is empty"
        )
    frequent = np.argsort(-sample.counts * sample.common, kind="stable")[:MAX_PROPOSED_CATEGORIES]
    chosen = sample.common & np.isin(np.arange(len(sample.values)), frequent)
    covered = sample.counts[chosen].sum()
    if 2 * covered < sample.counts.sum():
        return left_out("holds mostly rare values, as names and codes do")
    # One value still says something where many rows lack it, as a tick box does.
    if chosen.sum() == 1 and covered > (1 - OFTEN_MISSING) * len(sample.table):
        return left_out("is nearly constant")
    keys: dict[str, Any] = {"categories": list(sample.listed(chosen))}
    notes = gap_notes(sample, "category")
    if sample.numeric and not sample.cells.labels:
        notes.append("taken for codes; if the numbers are amounts, give a range")
    spelt = [value.casefold() for value in keys["categories"] if isinstance(value, str)]
    if any(value[0] in spelt for value in spelt if len(value) > 2 and value.isalpha()):
        notes.append("if some are one value, list that once and give the others in a mapping")
    if not chosen.all():
        notes.append(f"{count(int((~chosen).sum()), 'rare value')} not listed, and read as missing")
    return Proposal(keys | ({"flag_missing": True} if chosen.sum() == 1 else {}), notes)


def gap_notes(sample: ColumnSample, role: str) -> list[str]:
    notes = []
    if meant := [value for value in sample.values if value in ("NA", "-", "--")]:
        notes.append(f"{listing(meant)} taken for a {role}; remove it if it marks a gap")
    if sample.gap_words:
        notes.append(f"{listing(sample.gap_words)} taken for a gap; list it if it is a {role}")
    return notes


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


def _skew(values: np.ndarray) -> float:
    spread = values.std()
    return (
        abs(float((np.square(scaled := (values - values.mean()) / spread) * scaled).mean()))
        if spread
        else math.inf
    )
