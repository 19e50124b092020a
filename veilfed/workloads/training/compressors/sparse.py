"""Random-k and top-k. All sites send the same places, since a site's own choice would leak."""

import math

import numpy as np

from veilfed.workloads.base import SERVER
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.compressors.base import Compressor

SUPPORT = "compressor/support"
AGE, SPEED = SERVER + "compressor/age", SERVER + "compressor/speed"


class RandomK(Compressor):
    """Walks through a common random order, so that every place gets its turn."""

    lossless = False

    @property
    def size(self) -> int:
        return math.ceil(self.plan.keep * self.full_size)

    def start(self) -> Arrays:
        return {SUPPORT: self._turn(0)}

    def pack(self, vector: np.ndarray, state: Arrays) -> np.ndarray:
        return vector.take(state[SUPPORT], mode="clip")

    def unpack(self, values: np.ndarray, state: Arrays) -> np.ndarray:
        vector = np.zeros(self.full_size, values.dtype)
        vector.put(state[SUPPORT], values, mode="clip")
        return vector

    def advance(self, mean: np.ndarray, state: Arrays, round_number: int) -> None:
        state[SUPPORT] = self._turn(round_number)

    def _turn(self, turn: int) -> np.ndarray:
        order = np.argsort(self.public.derive("order").uniform(self.full_size), kind="stable")
        places = order.take(np.arange(turn * self.size, (turn + 1) * self.size), mode="wrap")
        return np.sort(places).astype(np.uint32)


class TopK(RandomK):
    """Sends the places where, going by earlier sums, the sites have most left to send."""

    def start(self) -> Arrays:
        # The largest speed stands for a place that has not been seen, so each comes up once.
        speed = np.full(self.full_size, np.finfo(np.float32).max, np.float32)
        return super().start() | {AGE: np.ones(self.full_size, np.float32), SPEED: speed}

    def advance(self, mean: np.ndarray, state: Arrays, round_number: int) -> None:
        support, speed, age = state[SUPPORT], state[SPEED].copy(), state[AGE] + 1
        latest = np.abs(mean) / state[AGE][support]
        unseen = speed[support] == np.finfo(np.float32).max
        speed[support] = np.where(unseen, latest, speed[support] / 2 + latest / 2)
        age[support] = 1
        # The floor lets a place that once stood still come up again.
        backlog = (speed.astype(np.float64) + 0.1 * float(latest.mean())) * age
        chosen = np.argpartition(-backlog, self.size - 1)[: self.size]
        state.update({SUPPORT: np.sort(chosen).astype(np.uint32), SPEED: speed, AGE: age})
