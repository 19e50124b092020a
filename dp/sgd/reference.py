"""The slowest path, exact for any model: plain autograd on one unit at a time."""

from torch import Tensor

from dp.sgd.batch import Chunk, even_slices
from dp.sgd.gradients import Dense, add_clipped
from dp.sgd.objective import FlatGradient, Objective, trainable

# Bounds the memory that a person with very many rows can take.
MOST_ROWS = 16


class ReferencePath:
    kind, name = "autograd", "plain autograd"
    most_rows = 1

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.parameters = trainable(objective.model)

    def add(self, chunk: Chunk, clip: float, total: FlatGradient) -> int:
        parts = [(Dense(self._gradient(chunk)[None]), total.vector)]
        return add_clipped(parts, clip, chunk.weights)

    def checksums(self, chunk: Chunk) -> Tensor:
        return Dense(self._gradient(chunk)[None]).checksums()

    def _gradient(self, unit: Chunk) -> Tensor:
        gradient, records = FlatGradient(self.parameters), unit.records
        for part in even_slices(len(records), MOST_ROWS):
            share = self.objective.losses(records.rows(part)).sum() / len(records)
            gradient.add_gradient(share, self.parameters)
        return gradient.vector
