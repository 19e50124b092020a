"""Write a drafted plan, with a comment on all that it drops or doubts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from veilfed.errors import VeilfedError
from veilfed.plan.loading import load_plan
from veilfed.text import printable

BY_ID = "the guarantee covers all rows of one id; remove this if they are not people"
NO_ID = (
    "No column was taken for a person's id, so the guarantee is per row. If one person can have "
    'several rows, add id = "COLUMN".'
)


class Proposal(NamedTuple):
    """A column's keys. With none it is left out, and the first note says why."""

    keys: dict[str, Any] | None
    notes: list[str]


def left_out(reason: str) -> Proposal:
    return Proposal(None, [reason])


def plan_text(
    place: str,
    preface: str,
    task: Mapping[str, Any],
    task_notes: Mapping[str, Sequence[str]],
    columns: Mapping[str, Proposal],
    simulation: Mapping[str, Any] | None = None,
) -> str:
    """A note on a key that `task` lacks gets a line of its own."""
    kept = {name: keys for name, (keys, _) in columns.items() if keys}
    reasons = [
        f"{_key(name)} {'; '.join(why)}" for name, (keys, why) in columns.items() if not keys
    ]
    if not kept:
        raise VeilfedError(
            f"{place} has no column to learn from. " + "".join(f"{why}. " for why in reasons[:10])
        )
    load_plan({"task": {**task, "columns": kept}})
    alone = [note for key, notes in task_notes.items() if key not in task for note in notes]
    tables = {
        "task": [_line(key, value, task_notes.get(key, ())) for key, value in task.items()]
        + [_comment(note) for note in alone],
        "task.columns": [_line(name, keys, columns[name].notes) for name, keys in kept.items()]
        + [_comment(f"Left out: {reason}.") for reason in reasons],
        "privacy": [_line("epsilon", 3.0), _line("delta", 1e-5)],
        "simulation": [_line(key, value) for key, value in (simulation or {}).items()],
    }
    parts = (f"\n[{name}]\n" + "\n".join(body) + "\n" for name, body in tables.items() if body)
    return preface + "".join(parts)


# tomli-w writes no comments, and gives each column a table and each list item a line of its own.
def _line(key: str, value: Any, notes: Sequence[str] = ()) -> str:
    return f"{_key(key)} = {_toml(value)}" + (f"  {_comment('; '.join(notes))}" if notes else "")


def _comment(text: str) -> str:
    return f"# {printable(text)}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(_line(key, item) for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    if isinstance(value, str):
        escaped = value.replace("\\", "\\\\").replace('"', '\\"')
        return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in escaped) + '"'
    return repr(value).lower()
