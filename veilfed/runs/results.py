"""Digests of a run's results, which the parties sign in their closing entries."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from veilfed.runs.folder import RunFolder, keyed


def result_digest(model: np.ndarray, key: bytes | None = None) -> str:
    """Of the trained values alone, which every party has to the bit. Its file may differ."""
    return keyed(hashlib.sha256(np.ascontiguousarray(model, "<f4").data).hexdigest(), key)


def summary_digest(summary: Mapping[str, Any]) -> str:
    """The same for a summary as it is made and as it is read back."""
    return _digest({key: value for key, value in summary.items() if key != "version"})


def site_models_digest(folder: RunFolder) -> str | None:
    """One digest over all the models that simulated sites left in the folder."""
    digests = {}
    for path in folder.path.glob("sites/*/*.safetensors"):
        with path.open("rb") as file:
            name = path.relative_to(folder.path).as_posix()
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return _digest(digests) if digests else None


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
