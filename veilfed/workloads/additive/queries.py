"""What a record adds to the three histograms that boosting asks for.

A record lies between two *knots* of each term, and is shared between them. The knots are those
of the model's nodes that have enough records near them. The intercept's takes all records.
"""

import math
from enum import IntEnum

import numpy as np

from dp.queries import RowVectors
from veilfed.data.metrics import sigmoid, softmax, worst_squared_error
from veilfed.data.records import Records
from veilfed.data.tasks import SPAN
from veilfed.models.additive import AdditiveLayout, Places
from veilfed.plan.task import TaskPlan
from veilfed.workloads.base import State

TAIL_POWER = 4


class Asked(IntEnum):
    COUNTS, CURVATURE, RESIDUALS = range(3)


class Histograms:
    """A row's length is at most 1. Its weight follows from its inputs and the model alone, so a
    model that is right leaves sums of residuals that are zero on average."""

    def __init__(self, task: TaskPlan, layout: AdditiveLayout) -> None:
        self._kind, self._layout = task.kind, layout
        self.exclusive = task.kind == "classification" and layout.logits > 1
        # A row of curvature is weighted as one of residuals is, and then scaled up to its bound.
        self.curvature_scale = 1.0 if task.kind == "regression" else 2.0

    def size(self, state: State) -> int:
        """The cells of the knots, and then those of the labels or of the size of their errors."""
        knots, logits = int(np.count_nonzero(state["knots"])), self._layout.logits
        if asked_in(state) is Asked.COUNTS:
            return knots + logits
        return knots * logits + 2 * (self._kind == "regression")

    def rows(self, state: State, places: Places, targets: np.ndarray) -> RowVectors:
        cells, shares = _between_knots(state["knots"], places)
        knots, logits = int(np.count_nonzero(state["knots"])), self._layout.logits
        if asked_in(state) is Asked.COUNTS:
            labels = self._truths(targets) / (SPAN if self._kind == "regression" else 1)
            amounts = np.hstack([shares, labels / (1 if self.exclusive else math.sqrt(logits))])
            more = np.broadcast_to(knots + np.arange(logits), labels.shape)
            return RowVectors(amounts / self.count_length, np.hstack([cells, more]))
        model = state["model"]
        outputs = self._layout.outputs_at(model, model[-1], places)[:, -logits:]
        residuals, curvature = self._residuals(state, outputs, self._truths(targets))
        own = residuals if asked_in(state) is Asked.RESIDUALS else self.curvature_scale * curvature
        shares *= state["knots"][state["knots"] != 0][cells]
        squares = np.einsum("ij,ij->i", shares, shares)
        if self._kind == "regression":  # the errors' sizes and their tail set their bound
            sizes = shares[:, -1:] * np.abs(residuals) ** [1, TAIL_POWER]
            amounts = np.hstack([shares * own, sizes])
            amounts /= np.sqrt(squares + 2 * shares[:, -1] ** 2)[:, None]
            return RowVectors(amounts, np.hstack([cells, cells[:, -1:] + [1, 2]]))
        amounts = shares[:, :, None] * (own / np.sqrt(squares)[:, None])[:, None]
        cells = cells[:, :, None] * logits + np.arange(logits) if logits > 1 else cells
        return RowVectors(amounts.reshape(len(own), -1), cells.reshape(len(own), -1))

    @property
    def count_length(self) -> float:
        return math.sqrt(len(self._layout.terms) + 2)

    def _truths(self, targets: np.ndarray) -> np.ndarray:
        if self.exclusive:
            return (targets[:, None] == np.arange(self._layout.logits)).astype(np.float64)
        return targets.reshape(len(targets), -1).clip(-SPAN, SPAN).astype(np.float64)

    def _residuals(
        self, state: State, outputs: np.ndarray, truths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """With their derivatives, both over the longest that the residuals could be."""
        if self._kind == "regression":
            errors = (truths - outputs) / state["reach"]
            return errors.clip(-1, 1), (np.abs(errors) < 1).astype(np.float64)
        if self.exclusive:
            chances = softmax(outputs)
            squares = worst_squared_error(chances)
        else:
            chances = sigmoid(outputs)
            squares = (np.maximum(chances, 1 - chances) ** 2).sum(axis=1, keepdims=True)
        longest = np.sqrt(squares)
        return (truths - chances) / longest, chances * (1 - chances) / longest


def places_in(placed: Records) -> Places:
    assert isinstance(placed.inputs, dict)
    return placed.inputs["nodes"], placed.inputs["beyond"]


def asked_in(state: State) -> Asked:
    return Asked(int(state["asked"][0]))


def _between_knots(knots: np.ndarray, places: Places) -> tuple[np.ndarray, np.ndarray]:
    """Each row's rising cells, and its share in each."""
    (nodes, beyond), kept = places, np.flatnonzero(knots)
    below = (np.cumsum(knots != 0) - 1).clip(0, len(kept) - 2)
    gaps = kept[below + 1] - kept[below]
    upper = (((np.arange(len(knots)) - kept[below]) / gaps)[nodes]) + beyond / gaps[nodes]
    cells = np.full((len(nodes), 2 * nodes.shape[1] + 1), len(kept) - 1)
    shares = np.ones(cells.shape)
    cells[:, :-1:2] = below[nodes]
    cells[:, 1::2] = cells[:, :-1:2] + 1
    shares[:, :-1:2], shares[:, 1::2] = 1 - upper, upper
    return cells, shares
