"""A standing site reads each changed source again by itself."""

import math
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from veilfed.agreement.decisions import Decisions
from veilfed.deployment.home import Home
from veilfed.deployment.standing import data_sets
from veilfed.errors import VeilfedError

STALE_LOOK_SECONDS = 10.0


@dataclass
class Refresher:
    """It reads in a process of its own, whose time and memory no run shares."""

    home: Path
    _process: "subprocess.Popen[bytes] | None" = None
    _looked: float = -math.inf
    _tried: dict[str, float] = field(default_factory=dict)

    def look(self, decisions: Decisions) -> None:
        now = time.monotonic()
        if now - self._looked < STALE_LOOK_SECONDS or (
            self._process and self._process.poll() is None
        ):
            return
        self._looked = now
        for name, data_set in decisions.data_sets.items():
            with suppress(VeilfedError):  # it was removed just now
                # A refresh that crashes leaves no note of having been tried.
                rested = now - self._tried.get(name, -math.inf) > 6 * STALE_LOOK_SECONDS
                if rested and data_sets.is_stale(data_sets.folder_of(Home(self.home), data_set)):
                    command = [
                        "-m",
                        "veilfed",
                        "dataset",
                        "refresh",
                        name,
                        "--home",
                        str(self.home),
                    ]
                    self._process = subprocess.Popen(
                        [sys.executable, *command], stdin=subprocess.DEVNULL
                    )
                    self._tried[name] = now
                    return

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
