"""Reading a plan from TOML, with overrides, and saying what is wrong with it."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from veilfed.errors import VeilfedError
from veilfed.plan.as_study import as_study
from veilfed.plan.plan import Plan
from veilfed.plan.task import NO_LABEL

MAX_PLAN_BYTES = 4 * 2**20
PATH_KEYS = ("simulation.data", "simulation.test", "model.weights", "aggregation.public_data")
SETTINGS_TABLES = ("training", "privacy", "aggregation", "simulation")
# The ways to choose a model, each with the keys that belong to it alone.
MODEL_SOURCES = {
    "name": ("name", "hidden", "norm", "pieces", "pairs"),
    "factory": ("factory",),
    "lora": ("lora",),
    "backbone": ("backbone", "resolution", "top_blocks", "top_rank"),
}
# tomllib takes quadratic time over the parts of one dotted key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_BARE_LIST = re.compile(r"\[([^\[\]{}]+)\]")
_LINE_NUMBER = re.compile(r"\(at line (\d+),")
# pydantic puts the branch of a union that it tried among the keys.
_UNION_BRANCH = re.compile(r"str|int|float|bool|(list|tuple|dict)\[.*")
_EXPECTED = {
    "list_type": "it should be a list, in square brackets",
    "tuple_type": "it should be a list, in square brackets",
    "string_type": "it should be text, in quotes",
    "model_type": "it should be a table of keys and values",
}

PlanSource = Plan | Mapping[str, Any] | Path | str


def load_plan(
    source: PlanSource, overrides: Mapping[str, Any] | None = None, *, with_table: str | None = None
) -> Plan:
    """Check a plan given as a file, TOML text, a dict or a Plan; overrides have dotted keys.

    `with_table` names a table, such as "statistics", that is added empty if the plan lacks it.
    """
    if isinstance(source, Plan):
        tables, folder, name = source.model_dump(exclude_unset=True), source.folder, "plan"
    elif isinstance(source, Mapping):
        tables, folder, name = plain(source), Path.cwd(), "plan"
    elif isinstance(source, str) and "\n" in source:
        tables, folder, name = (
            _parse(source.encode(errors="replace"), "The text"),
            Path.cwd(),
            "plan",
        )
    else:
        tables, folder, name = read_toml(Path(source)), Path(source).absolute().parent, str(source)
    changes = dict(_dotted(plain(overrides or {})))
    _drop_replaced_model(tables, changes)
    for key, value in changes.items():
        _override(tables, key, _locate(value, folder) if key in PATH_KEYS else value)
    if with_table and tables.get(with_table) is None:
        tables[with_table] = {}
    if "folder" in tables:
        raise VeilfedError(f"{name}: unknown key 'folder'. Paths start at the plan's own folder.")
    try:
        plan = as_study(_with_tokenizer(Plan.model_validate({**tables, "folder": folder})))
    except ValidationError as error:
        raise VeilfedError(f"{name}: {describe_error(error, Plan)}") from None
    if not plan.task.has_label and (plan.study_table is None or plan.evaluation):
        raise VeilfedError(f"{name}: {NO_LABEL}")
    return plan


def _with_tokenizer(plan: Plan) -> Plan:
    """A text backbone reads its own tokens."""
    text, backbone = plan.task.text_column, plan.model.backbone
    if not (text and backbone) or text.tokenizer == backbone:
        return plan
    if text.tokenizer:
        raise VeilfedError("model.backbone brings its own tokenizer. Remove the column's.")
    own = text.model_copy(update={"tokenizer": backbone})
    columns = {name: own if column.text else column for name, column in plan.task.columns.items()}
    return plan.with_values("task", columns=columns)


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """Turn `section.key=value` texts into overrides."""
    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise VeilfedError(f"{setting!r} is not of the form section.key=value.")
        overrides[key.strip()] = parse_value(value.strip())
    return overrides


def parse_value(text: str) -> Any:
    """A TOML value, a list of bare words, or else the bare word or path as a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # A shell takes the quotes off ["a","b"].
        if bare := _BARE_LIST.fullmatch(text):
            return [parse_value(word.strip()) for word in bare[1].split(",")]
        return text


def plain(value: Any) -> Any:
    """A copy with only the types that TOML has, in place of paths, tuples and numpy's values."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def describe_error(error: ValidationError, model: type[BaseModel], prefix: str = "") -> str:
    """One sentence on the first fault. An unknown key comes first, as it often causes the rest."""
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    parts = [str(part) for part in fault["loc"]]
    if fault["type"] == "extra_forbidden":
        key = ".".join(parts)
        return f"unknown key {prefix + key!r}. {_suggest(key, list(_keys(model)), prefix)}"
    key = ".".join(part for part in parts if not _UNION_BRANCH.fullmatch(part))
    if fault["type"] == "missing":
        return f"{prefix + key!r} is missing."
    if fault["type"] == "value_error":
        reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
        return f"{prefix + key}: {reason}." if prefix + key else f"{reason}."
    reason = _EXPECTED.get(fault["type"]) or fault["msg"].replace("Input should", "it should")
    return f"{prefix + key} is {fault['input']!r:.80}, but {reason[0].lower()}{reason[1:]}."


def read_toml(path: Path, what: str = "plan") -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_PLAN_BYTES + 1), path, what)
    except OSError as error:
        raise VeilfedError(f"Cannot read the {what} {path}: {error.strerror}.") from None


def _parse(content: bytes, place: Path | str, what: str = "plan") -> dict[str, Any]:
    text = ""
    try:
        if len(content) > MAX_PLAN_BYTES:
            raise VeilfedError(
                f"{place} is over the limit of {MAX_PLAN_BYTES:,} bytes for a {what}."
            )
        text = content.decode("utf-8-sig")
        if _LONG_KEY.search(text):
            raise VeilfedError(f"{place} nests its keys too deeply for a {what}.")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise VeilfedError(f"{place} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise VeilfedError(f"{place} is not valid TOML: {error}.{_line_of(error, text)}") from None
    except RecursionError:
        raise VeilfedError(f"{place} nests its values too deeply for a {what}.") from None


def _line_of(error: ValueError, text: str) -> str:
    """With escapes, since a curly quote or a no-break space looks like the plain one."""
    found = _LINE_NUMBER.search(str(error))
    line = text.split("\n")[int(found[1]) - 1].rstrip("\r") if found else ""
    return f" The line is {line[:200]!a}." if line else ""


def _dotted(overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A table of settings changes only the keys that it names: a budget must not revert unseen."""
    for key, value in overrides.items():
        if key in SETTINGS_TABLES and isinstance(value, dict):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        else:
            yield key, value


def _drop_replaced_model(tables: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """An override that chooses the model replaces the plan's choice, which it could not unset."""
    model = tables.get("model")
    chosen = {
        key.split(".")[1]
        for key, value in changes.items()
        if key.startswith("model.") and value is not None
    }
    for source, keys in MODEL_SOURCES.items():
        if isinstance(model, dict) and chosen & (MODEL_SOURCES.keys() - {source}):
            for key in keys:
                model.pop(key, None)


def _override(tables: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        tables = tables.setdefault(section, {})
        if not isinstance(tables, dict):
            raise VeilfedError(f"Cannot set {key!r}: {section!r} is a value, not a table.")
    tables[last] = value


def _locate(value: Any, folder: Path) -> Any:
    """A path typed outside the plan may also start at the working folder."""
    if isinstance(value, list):
        return [_locate(item, folder) for item in value]
    if not isinstance(value, str):
        return value
    # A shell leaves the ~ in key=~/file alone. os.path, unlike pathlib, raises for no odd name.
    path = os.path.expanduser(value)  # noqa: PTH111
    elsewhere = os.path.exists(path) and not os.path.exists(folder / path)  # noqa: PTH110
    return str(Path(path).absolute()) if elsewhere else path


def _keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            if not field.exclude:
                yield prefix + name
                yield from _keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from _keys(argument, prefix)


def _suggest(key: str, known: list[str], prefix: str) -> str:
    table, _, name = key.rpartition(".")
    # Under a map such as task.columns, the user's own name stands between the table and its keys.
    own_tables = (table, table.rpartition(".")[0]) if table.count(".") else (table,)
    siblings = sorted({k.rpartition(".")[2] for k in known if k.rpartition(".")[0] in own_tables})
    elsewhere = [k for k in known if k.rpartition(".")[2] == name]
    close = difflib.get_close_matches(name.lower(), siblings, n=1, cutoff=0.8 if elsewhere else 0.6)
    if close:
        return f"Did you mean {close[0]!r}?"
    if elsewhere:
        return f"Did you mean {prefix + elsewhere[0]!r}?"
    return f"The keys there are: {', '.join(siblings)}." if siblings else "No keys go there."
