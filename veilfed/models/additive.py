"""An additive model's shape: a curve or a set of levels for each column, and a table for a pair.

Each is a *term*, with values at a public grid of *nodes*. All terms' nodes lie end to end, and a
record has one place among each term's. The code serves numpy and torch alike, as `xp`.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from veilfed.data.features import scale_numbers
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.plan.defaults import CLASSIFIERS
from veilfed.plan.plan import Plan
from veilfed.plan.task import Column, TaskPlan

# A stored model's values lie on these grids, so they never change.
CURVE_PIECES, PAIR_PIECES = 256, 12
MAX_PAIR_NODES, MAX_VALUES = 600, 2**20

FILE_HEADER = {"veilfed_version": "1"}

Array = Any
Places = tuple[Array, Array]


@dataclass(frozen=True)
class Axis:
    """A column's nodes: its categories or steps across its range, then one for a missing value.

    A number that has no flag for that reads as the middle of its typical values.
    """

    name: str
    column: Column
    start: int  # among a record's features
    pieces: int

    @cached_property
    def ends(self) -> tuple[float, float]:
        """Of a number's feature."""
        low, high = scale_numbers(np.array(self.column.range, float), self.column).tolist()
        return low, max(high, low + 1e-6)

    @property
    def curve_nodes(self) -> int:
        return self.pieces + 1 if self.column.range else 0

    @property
    def nodes(self) -> int:
        if self.column.categories:
            return len(self.column.categories) + 1
        return self.curve_nodes + self.column.flag_missing

    def place(self, features: Array) -> Array:
        """From 0 to the last node, and between two nodes only on a curve."""
        own, count = features[:, self.start :], len(self.column.categories or ())
        if count > 2:
            return own[:, :count].argmax(1) + count * ~own[:, :count].any(1) + 0 * own[:, 0]
        if count:
            return (own[:, 0] > 0) + count * (own[:, 0] == 0) + 0 * own[:, 0]
        low, high = self.ends
        place = ((own[:, 0] - low) * (self.pieces / (high - low))).clip(0, self.pieces)
        if not self.column.flag_missing:
            return place
        return place * (own[:, 1] == 0) + (self.pieces + 1) * (own[:, 1] != 0)


@dataclass(frozen=True)
class Term:
    axes: tuple[Axis, ...]
    span: slice  # among all nodes

    @property
    def name(self) -> str:
        return " x ".join(axis.name for axis in self.axes)

    @property
    def curve_nodes(self) -> int:
        """How many of its first nodes lie on one curve."""
        return self.axes[0].curve_nodes if len(self.axes) == 1 else 0

    def place(self, features: Array) -> Array:
        if len(self.axes) == 1:
            return self.axes[0].place(features)
        first, second = (axis.place(features).round() for axis in self.axes)
        return first * self.axes[1].nodes + second


class AdditiveLayout:
    """Two classes have one logit."""

    def __init__(self, plan: Plan) -> None:
        task = plan.task
        has_one_label = task.kind in (*CLASSIFIERS, "regression") and not task.ranges
        if not task.columns or task.text_column or not has_one_label:
            raise VeilfedError(
                "An additive model predicts classes or a number, from a table whose "
                "[task.columns] are numbers and categories. Choose another model."
            )
        self.outputs = task_for(task).outputs
        self.logits = 1 if (task.kind, self.outputs) == ("classification", 2) else self.outputs
        groups = [(axis,) for axis in axes_of(task)] + _pairs(task, plan.model.pairs)
        sizes = [int(np.prod([axis.nodes for axis in axes])) for axes in groups]
        ends = list(accumulate(sizes))
        self.nodes = ends[-1]
        self.terms = [
            Term(axes, slice(end - size, end))
            for axes, size, end in zip(groups, sizes, ends, strict=True)
        ]
        if self.nodes * self.logits > MAX_VALUES:
            raise VeilfedError(
                f"This additive model would have {self.nodes * self.logits:,} values, over the "
                f"limit of {MAX_VALUES:,}. Use fewer columns or classes."
            )

    def places(self, features: Array, xp: Any = np) -> Places:
        """For each record and term: a node, and the share of the way from it to the next."""
        nodes, shares = [], []
        for term in self.terms:
            place = xp.nan_to_num(term.place(features))
            node = xp.floor(place).clip(0, term.span.stop - term.span.start - 2)
            nodes.append(xp.asarray(node, dtype=xp.int32) + term.span.start)
            shares.append(xp.asarray(place - node, dtype=xp.float32))
        return xp.stack(nodes, 1), xp.stack(shares, 1)

    def outputs_at(self, values: Array, intercept: Array, places: Places, xp: Any = np) -> Array:
        logits = intercept + effects_at(values, places).sum(1)
        return logits if self.logits == self.outputs else xp.hstack([xp.zeros_like(logits), logits])


def effects_at(values: Array, places: Places) -> Array:
    """What each term adds to each logit: an array of (records, terms, logits)."""
    nodes, shares = places
    below = values[nodes]
    return below + shares[:, :, None] * (values[nodes + 1] - below)


def axes_of(task: TaskPlan, pieces: int = CURVE_PIECES) -> list[Axis]:
    starts = accumulate((column.width for column in task.columns.values()), initial=0)
    named = zip(task.columns.items(), starts, strict=False)
    return [Axis(name, column, start, pieces) for (name, column), start in named]


def _pairs(task: TaskPlan, pairs: tuple[tuple[str, str], ...]) -> list[tuple[Axis, ...]]:
    axes = {axis.name: axis for axis in axes_of(task, PAIR_PIECES)}
    for at, pair in enumerate(pairs):
        for name in set(pair) - axes.keys():
            raise VeilfedError(f"model.pairs names {name!r}, which is not in [task.columns].")
        if len(set(pair)) < 2 or set(pair) in map(set, pairs[:at]):
            raise VeilfedError(f"model.pairs repeats itself at {list(pair)}. Remove that pair.")
        if axes[pair[0]].nodes * axes[pair[1]].nodes > MAX_PAIR_NODES:
            raise VeilfedError(
                f"The pair {list(pair)} has over {MAX_PAIR_NODES} cells. Use fewer categories."
            )
    return [(axes[first], axes[second]) for first, second in pairs]
