"""A small plan on disk for sweeps, and workers that need no process."""

import numpy as np

from tests.support.federation import blobs
from veilfed import SOFTWARE
from veilfed.errors import VeilfedError
from veilfed.simulation.workers import guarded

PLAN = """
rounds = 2
task = { classes = 2 }
model = { factory = "fragile:build" }
training = { local_steps = 2, batch_size = 40, learning_rate = 0.5 }
simulation = { data = "data.npz", sites = 3, partition = "dirichlet" }
"""

# Takes down the process that builds it, once for each time that the file "crash" is made.
FACTORY = """
import os
import torch

def build(shape, outputs):
    print("building")
    try:
        os.remove({crash!r})
    except FileNotFoundError:
        return torch.nn.Linear(shape[0], outputs)
    os._exit(1)
"""


def write_plan(folder):
    x, y = blobs(600)
    np.savez(folder / "data.npz", x=x + np.random.default_rng(1).normal(size=x.shape), y=y)
    (folder / "fragile.py").write_text(FACTORY.format(crash=str(folder / "crash")))
    (folder / "plan.toml").write_text(PLAN)
    return folder / "plan.toml"


class InlineWorkers:
    """One worker in this process, which keeps the tasks that it did."""

    def __init__(self):
        self.requests = []

    def each(self, tasks):
        for place, task in enumerate(tasks):
            self.requests.append(task)
            try:
                yield place, guarded(SOFTWARE, task)
            except VeilfedError as error:
                yield place, error

    def close(self):
        pass
