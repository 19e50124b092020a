"""What a coordinator needs to resume, in one file that is replaced whole after each round."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy

from veilfed.agreement.files import write_atomically
from veilfed.errors import VeilfedError

FORMAT_VERSION = "1"


@dataclass
class Checkpoint:
    rounds_done: int = 0
    # By site, the last attempt whose sum held its vector.
    counted: dict[str, list[int]] = field(default_factory=dict)
    # The last round's log entry, in case a crash comes before it is logged.
    record: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path, stored: dict[str, bytes]) -> None:
        arrays = {key: np.frombuffer(value, np.uint8) for key, value in stored.items()}
        metadata = {"version": FORMAT_VERSION, "progress": json.dumps(vars(self))}
        write_atomically(path, safetensors.numpy.save(arrays, metadata))

    @classmethod
    def load(cls, path: Path) -> tuple[Self, dict[str, bytes]]:
        if not path.exists():
            return cls(), {}
        try:
            with safetensors.safe_open(path, "numpy") as file:
                if file.metadata()["version"] != FORMAT_VERSION:
                    raise VeilfedError(f"{path} is from a newer veilfed. Upgrade veilfed.")
                stored = {key: file.get_tensor(key).tobytes() for key in file.keys()}  # noqa: SIM118
                return cls(**json.loads(file.metadata()["progress"])), stored
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise VeilfedError(f"{path} is damaged. Restore it from a backup.") from None
