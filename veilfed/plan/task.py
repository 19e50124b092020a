"""The plan's [task] table: what is predicted, and the public facts that encode a record."""

import math
import unicodedata
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from veilfed.plan.section import Section, optional

MAX_CLASSES = 100_000
# Each class that is scored apart adds a noised count; with many, the noise drowns a small site.
FEW_CLASSES = 3
MAX_CATEGORIES = 10_000
MAX_COLUMNS = 50_000
MAX_TIMES = 100
MAX_TARGETS = 1000
MAX_MASK_CLASSES = 256
MAX_LENGTH = 1_000_000
USUAL_VOXELS = 25_000_000  # about 100 slices of CT
MAX_TOKENS = 16_384
MAX_BUCKETS = 1 << 22
NO_LABEL = (
    'a model needs a label. Under [task], name its column and its classes, such as label = "died" '
    'and classes = ["no", "yes"]. Only a study can do without.'
)

_HEADLINES = {
    "regression": "mse",
    "survival": "c_index",
    "segmentation": "dice",
    "next-token": "perplexity",
}

Value = str | int | float | bool
Interval = tuple[float, float]
Shape = tuple[Annotated[int, Field(ge=1)], ...]


def written(value: object) -> str:
    """The form in which a cell and a plan's value match first. The number 1.0 is written 1."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value).strip()


def comparable(value: object) -> str | float:
    """The looser form. Letter case and spacing do not count, and 1, 1.0 and "1" are one value."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split()).casefold()
    try:
        number = float(text)
    except ValueError:
        return text
    # Codes such as "1e3", "nan" or a 20-digit number must stay apart from their neighbours.
    plain = abs(number) < 2**53 and "_" not in text and ("e" not in text or type(value) is float)
    return number if plain else text


def _check_distinct(values: Iterable[Value], what: str) -> None:
    seen = set()
    for value in values:
        if written(value) in seen:
            raise ValueError(f"{what} lists {value!r} twice")
        seen.add(written(value))


def _check_interval(interval: Interval | None, what: str) -> None:
    if interval is not None and not 0 < interval[1] - interval[0] < 1e300:
        raise ValueError(f"{what} must be [low, high] with low below high")


class Column(Section):
    """One input column: a number with a range, a category, or text."""

    range: Interval | None = None
    typical: Interval | None = None
    log: bool = False
    categories: Annotated[list[Value], Field(min_length=1, max_length=MAX_CATEGORIES)] | None = None
    missing: list[Value] = Field(default=[], max_length=MAX_CATEGORIES)
    flag_missing: bool = False
    strict: bool = False  # a file is refused if many of its values are not the column's
    decimal: Literal[".", ","] | None = None
    text: bool = False
    length: int = Field(default=512, ge=1, le=MAX_TOKENS)
    buckets: int = Field(default=1 << 15, ge=2, le=MAX_BUCKETS)
    tokenizer: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.range is not None) + (self.categories is not None) + self.text != 1:
            raise ValueError(
                "give exactly one of range = [low, high], categories = [...] and text = true"
            )
        _check_interval(self.range, "range")
        _check_interval(self.typical, "typical")
        _check_distinct(self.categories or [], "categories")
        if self.range is None and (self.log or self.typical or self.decimal):
            raise ValueError("log, typical and decimal need a range")
        if self.range and self.typical:
            (low, high), (first, last) = self.range, self.typical
            if last < low or first > high:
                raise ValueError("typical lies outside range")
            if self.log and first <= 0 < low:
                raise ValueError("on the log scale of a range above 0, typical must be above 0")
        if self.text and (self.missing or self.flag_missing):
            raise ValueError("missing and flag_missing do not apply to text")
        if not self.text and self.tokenizer:
            raise ValueError("tokenizer needs text = true")
        return self

    @property
    def width(self) -> int:
        """How many numbers this column adds to a record's features."""
        if self.text:
            return 0
        count = len(self.categories) if self.categories else 1
        return (1 if count == 2 else count) + self.flag_missing


class FileKeys(Section):
    """How a table's file is written. A site's mapping can state these in the plan's place."""

    header: Annotated[list[str], Field(min_length=1, max_length=MAX_COLUMNS)] | None = None
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    separator: Literal[",", ";", "\t", "|", " "] | None = None
    encoding: str | None = None

    @field_validator("header")
    @classmethod
    def _names_differ(cls, names: list[str] | None) -> list[str] | None:
        _check_distinct(names or [], "it")
        return names

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        try:
            b"a".decode(name or "utf-8", "ignore")
        except (LookupError, ValueError):
            raise ValueError(f'{name!r} is unknown. Try "windows-1252" or "utf-16"') from None
        return name


class TaskPlan(FileKeys):
    kind: Literal[
        "classification", "multilabel", "regression", "survival", "segmentation", "next-token"
    ] = "classification"
    label: str | None = None
    classes: Annotated[list[Value], Field(max_length=MAX_CLASSES)] | None = None
    other_labels: Literal["refuse", "skip"] = "refuse"
    missing: list[Value] = Field(default=[], max_length=MAX_CATEGORIES)
    thresholds: list[float] | None = None
    range: Interval | None = None
    # In place of label and range, for a regression with several targets.
    ranges: dict[str, Interval] | None = optional(min_length=2, max_length=MAX_TARGETS)
    class_weights: list[Annotated[float, Field(gt=0, le=1)]] | None = None
    # The chances are never bent towards a rare outcome. These keys turn them into an answer.
    decision_threshold: float | None = Field(default=None, gt=0, lt=1)
    decision_weights: list[Annotated[float, Field(gt=0)]] | None = None
    # Of a survival task: two columns, what the second holds without and with the event, and the
    # ends of the intervals for which chances are predicted.
    time: str | None = None
    event: str | None = None
    event_values: tuple[Value, Value] | None = None
    times: Annotated[list[float], Field(min_length=1, max_length=MAX_TIMES)] | None = None
    id: str | None = None
    id_matching: Literal["exact", "loose"] = "exact"
    columns: dict[str, Column] = Field(default={}, max_length=MAX_COLUMNS)
    shape: Shape | dict[str, Shape] | None = None
    max_length: int | None = optional(ge=1, le=MAX_LENGTH)  # of sequences of unequal length
    window: Interval | None = None
    # Of one patient's files. It limits nothing, and sets the time that a site allows to read them.
    voxels: int = optional(USUAL_VOXELS, ge=1, le=10**10)
    background: float = Field(default=1.0, ge=0, le=1)

    @field_validator("classes", mode="before")
    @classmethod
    def _count_means_numbers(cls, value: Any) -> Any:
        if type(value) is int:
            if value > MAX_CLASSES:
                raise ValueError(f"at most {MAX_CLASSES:,} classes are supported")
            return list(range(value))
        return value

    @model_validator(mode="after")
    def _check_survival(self) -> Self:
        if self.kind != "survival":
            if self.time or self.event or self.event_values or self.times:
                raise ValueError('time, times, event and event_values need kind = "survival"')
            return self
        if self.label or self.classes or self.range or self.thresholds or self.class_weights:
            raise ValueError(
                "survival has time and event in place of label, classes, range, thresholds and "
                "class_weights"
            )
        if self.columns and not (self.time and self.event):
            raise ValueError('survival needs two columns, such as time = "days" and event = "died"')
        if not self.times:
            raise ValueError(
                "survival needs the times for which to predict, such as times = [365, 730, 1825]"
            )
        rising = all(low * (1 + 1e-6) < high for low, high in pairwise(self.times))
        if not (rising and self.times[0] > 1e-15 and self.times[-1] < 1e15):
            raise ValueError("times must rise, from above 0 to below 1e15")
        _check_distinct(self.event_values or (), "event_values")
        return self

    @model_validator(mode="after")
    def _check_dense(self) -> Self:
        if not self.is_dense:
            return self
        if self.label or self.range or self.thresholds or self.class_weights:
            raise ValueError(f"{self.kind} takes no label, range, thresholds or class_weights")
        if self.kind == "next-token":
            if self.classes or not (self.text_column and self.text_column.tokenizer):
                raise ValueError(
                    'next-token takes no classes, and a column { text = true, tokenizer = "NAME" }'
                )
        elif self.columns or self.max_length or isinstance(self.shape, dict):
            raise ValueError("segmentation takes one image a record, and no columns")
        elif self.other_labels == "skip" or self.missing:
            raise ValueError("segmentation takes no other_labels or missing: list each mask value")
        elif len(self.classes or ()) > MAX_MASK_CLASSES:
            raise ValueError(f"segmentation takes at most {MAX_MASK_CLASSES} classes")
        return self

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.ranges and (self.kind != "regression" or self.label or self.range):
            raise ValueError('ranges needs kind = "regression", in place of label and range')
        if not self.has_label or self.kind in ("survival", "next-token"):
            return self
        if self.kind == "regression":
            if self.range is None and not self.ranges:
                raise ValueError("regression needs the label's public range = [low, high]")
            for name, interval in (self.ranges or {}).items():
                _check_interval(interval, f"the range of {name!r}")
            if self.classes or self.thresholds or self.class_weights:
                raise ValueError("classes, thresholds and class_weights do not apply to regression")
            _check_interval(self.range, "range")
            return self
        if self.range is not None:
            raise ValueError('range is for a numeric label; add kind = "regression"')
        least = 1 if self.kind == "multilabel" else 2
        if self.classes is None or len(self.classes) < least:
            raise ValueError(f'{self.kind} needs its classes, such as classes = ["no", "yes"]')
        _check_distinct(self.classes, "classes")
        if self.class_weights is not None and len(self.class_weights) != len(self.classes):
            raise ValueError(
                f"class_weights needs one weight for each of the {len(self.classes)} classes"
            )
        if self.thresholds is not None:
            rising = all(low < high for low, high in pairwise(self.thresholds))
            fits = self.kind == "classification" and len(self.thresholds) == len(self.classes) - 1
            if not (rising and fits):
                raise ValueError(
                    "thresholds must rise, and number one fewer than a classification's classes"
                )
        return self

    @model_validator(mode="after")
    def _check_decision(self) -> Self:
        threshold, weights = self.decision_threshold, self.decision_weights
        if threshold and weights:
            raise ValueError("decision_threshold and decision_weights do one job: keep one of them")
        if threshold and not self.has_yes_or_no:
            raise ValueError(
                "decision_threshold needs two classes or a multi-label task. For more classes, "
                "give decision_weights"
            )
        if weights is not None and self.kind not in ("classification", "multilabel"):
            raise ValueError(f"decision_weights do not apply to {self.kind}")
        if weights is not None and len(weights) != len(self.classes or []):
            raise ValueError("decision_weights needs one weight for each of the classes")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        _check_interval(self.window, "window")
        if not self.columns:
            return self
        if self.max_length:
            raise ValueError("max_length is for arrays. A text column has its own length")
        if self.has_label and not (self.label_columns or self.is_dense):
            raise ValueError('a table needs the name of its label column: label = "..."')
        roles: dict[str, str] = {}
        named = [("label", name) for name in self.label_columns]
        named += [("id", self.id)] if self.id else []
        for role, name in named + [("an input", name) for name in self.columns]:
            if written(name) in roles:
                raise ValueError(f"column {name!r} is both {roles[written(name)]} and {role}")
            roles[written(name)] = role
        if sum(column.text for column in self.columns.values()) > 1:
            raise ValueError("only one column can be text; join the others into it")
        return self

    @property
    def has_label(self) -> bool:
        """A table that is only studied may say nothing at all of a label."""
        stated = (self.label, self.classes, self.range, self.thresholds, self.class_weights)
        silent = self.kind == "classification" and all(value is None for value in stated)
        return not (silent and self.columns)

    @property
    def is_dense(self) -> bool:
        """Whether a record has a label for each of its pixels or tokens."""
        return self.kind in ("segmentation", "next-token")

    @property
    def most_slices(self) -> int:
        """Of one patient, going by `voxels`; or 0 if the plan is not one for scans."""
        if not (self.id and self.window and isinstance(self.shape, tuple)):
            return 0
        return math.ceil(self.voxels / math.prod(self.shape))

    @property
    def headline(self) -> str:
        """The test metric that stands for a run."""
        return "relative_mse" if self.ranges else _HEADLINES.get(self.kind, "accuracy")

    @property
    def has_yes_or_no(self) -> bool:
        """Whether each answer is a yes or a no. Of two classes, the second is the yes."""
        return self.kind == "multilabel" or self.outcome is not None

    @property
    def outcome(self) -> Value | None:
        """Of two classes, the one whose risk is meant."""
        is_binary = self.kind == "classification" and len(self.classes or ()) == 2
        return self.classes[1] if self.classes and is_binary else None

    @property
    def yes_from(self) -> float | None:
        """The chance from which the answer is yes, if the plan's rule has a single one."""
        if not self.has_yes_or_no or (self.decision_weights and self.kind == "multilabel"):
            return None
        no, yes = self.decision_weights or (1, 1)
        return self.decision_threshold or no / (no + yes)

    @property
    def label_columns(self) -> list[str]:
        """A multi-label task without `label` has one yes-or-no column for each class."""
        if self.time and self.event:
            return [self.time, self.event]
        if self.label is not None:
            return [self.label]
        if self.ranges:
            return list(self.ranges)
        return [str(name) for name in self.classes or []] if self.kind == "multilabel" else []

    def each_target(self) -> dict[str, Self]:
        """A regression for each of the `ranges`."""
        return {
            name: self.model_copy(update={"label": name, "range": interval, "ranges": None})
            for name, interval in (self.ranges or {}).items()
        }

    @property
    def encoded_width(self) -> int:
        """How many numbers a table's record becomes."""
        inputs = sum(column.width + column.length * column.text for column in self.columns.values())
        if self.kind == "next-token":
            return 2 * inputs
        return inputs + (
            len(self.classes or ()) if self.kind == "multilabel" else max(2, len(self.ranges or ()))
        )

    @property
    def has_few_classes(self) -> bool:
        return self.kind == "classification" and 0 < len(self.classes or ()) <= FEW_CLASSES

    @property
    def text_column(self) -> Column | None:
        return next((column for column in self.columns.values() if column.text), None)


def is_error(metric: str) -> bool:
    """Whether less is better."""
    return metric.endswith(("mse", "mae", "brier", "loss", "perplexity"))
