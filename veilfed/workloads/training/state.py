"""The state that rounds pass on: the model, the fixed-point bound and what strategies keep."""

from collections.abc import Mapping

import numpy as np

from secure_agg.errors import PeerError
from veilfed.workloads.base import SERVER, State

BOUND = "bound"
AVERAGE = SERVER + "average"


class StateFormat:
    """A state as its arrays' bytes, end to end. Both ends know their names, types and shapes."""

    def __init__(self, example: Mapping[str, np.ndarray]) -> None:
        # The widest types go first, so that every array stays aligned.
        keys = sorted(example, key=lambda key: (-example[key].itemsize, key))
        self._arrays = [(k, example[k].dtype.newbyteorder("<"), example[k].shape) for k in keys]
        self.bytes = sum(array.nbytes for array in example.values())

    def pack(self, state: Mapping[str, np.ndarray]) -> bytes:
        return b"".join(np.ascontiguousarray(state[k], dtype).data for k, dtype, _ in self._arrays)

    def unpack(self, payload: bytes) -> State:
        """Read-only views of the payload."""
        raw = np.frombuffer(payload, np.uint8)
        if raw.size != self.bytes:
            raise PeerError(f"The model has {raw.size:,} bytes, and the plan's has {self.bytes:,}.")
        state, start = {}, 0
        for key, dtype, shape in self._arrays:
            array = np.ndarray(shape, dtype, raw, start)
            array.flags.writeable = False
            state[key], start = array, start + array.nbytes
        if not is_finite(state):
            raise PeerError("The model holds NaN or infinity.")
        return state


def is_finite(state: Mapping[str, np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in state.values())
