"""Digests of a run's results, which the coordinator signs in its closing entry."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from veilfed.runs.folder import RunFolder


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
