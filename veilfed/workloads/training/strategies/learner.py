"""A model as the rest of veilfed sees it: functions of one flat float32 vector."""

from pathlib import Path
from typing import Protocol

import numpy as np

from veilfed.data.records import Records
from veilfed.models.layout import Layout


class Learner(Protocol):
    @property
    def layout(self) -> Layout: ...

    @property
    def has_features(self) -> bool:
        """Whether `prepare` does any work."""

    @property
    def engine(self) -> str | None:
        """Whose per-record gradients and clipping `gradient_sum` uses."""

    def example(self) -> Records:
        """A few made-up records."""

    def sketch(self) -> list[float]:
        """A few numbers that are close for two parties if their models compute the same."""

    def start(self) -> np.ndarray: ...

    def prepare(self, records: Records) -> Records:
        """Apply the model's fixed features, each record on its own."""

    def gradient_sum(
        self, at: np.ndarray, records: Records, clip: float | None, seed: int
    ) -> np.ndarray:
        """The sum of the units' gradients, each clipped. A non-finite one counts as zero."""

    def outputs(self, at: np.ndarray, records: Records) -> np.ndarray: ...

    def losses(self, at: np.ndarray, records: Records) -> np.ndarray: ...

    def backpropagate(
        self, at: np.ndarray, records: Records, output_gradients: np.ndarray
    ) -> np.ndarray: ...

    def save(self, at: np.ndarray, path: Path, metadata: dict[str, str] | None = None) -> None: ...
