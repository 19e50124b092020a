"""The slowest path, exact for any model: plain autograd on one unit at a time."""

import torch

from dp.sgd.batch import Chunk, even_slices
from dp.sgd.gradients import Dense, add_clipped
from dp.sgd.objective import FlatGradient, Objective, trainable

# Bounds the memory that a person with very many rows can take.
MOST_ROWS = 16


class ReferencePath:
    name = "one record at a time"
    most_rows = MOST_ROWS

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.parameters = trainable(objective.model)

    def add(self, chunk: Chunk, clip: float, total: FlatGradient) -> int:
        left_out = 0
        for index in range(chunk.units):
            records, _, weights = chunk.unit(index)
            gradient = FlatGradient(self.parameters)
            for part in even_slices(len(records), MOST_ROWS):
                share = self.objective.losses(records.rows(part)).sum() / len(records)
                gradient.add_gradient(share, self.parameters)
            with torch.no_grad():
                parts = [(Dense(gradient.vector[None]), total.vector)]
                left_out += add_clipped(parts, clip, weights)
        return left_out
