"""Sign votes (Bernstein et al., 2018): each weight moves one fixed step, the majority's way."""

import numpy as np

from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.compressors.base import Compressor


class SignVote(Compressor):
    lossless = False
    carries_over = False
    bound = 1.0

    @property
    def ring(self) -> np.dtype:
        return np.dtype("<u2" if self.plan.bits == 16 else "<u1")

    def coarsen(self, vector: np.ndarray) -> np.ndarray:
        return np.sign(vector)

    def unpack(self, values: np.ndarray, state: Arrays) -> np.ndarray:
        return self.plan.sign_step * np.sign(values)
