"""Training several simulated sites at once, each on one core."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from veilfed.models.learner import TorchLearner


class LearnerPerThread:
    """Stands for one learner, and gives each thread a copy of its own."""

    def __init__(self, learner: TorchLearner) -> None:
        self._learner, self._lock = learner, threading.Lock()
        self._local = threading.local()
        self._local.learner = learner

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._local, "learner"):
            with self._lock:
                self._local.learner = self._learner.copy()
        return getattr(self._local.learner, name)


@contextmanager
def cores_for_sites(learner: TorchLearner, cohort: int) -> Iterator[int]:
    """How many sites train at once. Small batches use cores better side by side than in turn.

    Each then sums in one order, so the model's bits do not depend on the number of cores.
    """
    cores = torch.get_num_threads()
    # Dropout draws from torch's one generator, so such a model trains at one site at a time.
    if cohort == 1 or learner.is_random:
        yield 1
        return
    torch.set_num_threads(1)
    try:
        yield min(cores, cohort)
    finally:
        torch.set_num_threads(cores)
