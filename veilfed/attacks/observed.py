"""A simulation that an auditor watches. Sites and coordinator run their ordinary code."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from protocol import rounds_pb2 as wire
from protocol.link import Packet
from secure_agg.fixed_point import Grid
from veilfed.agreement.run_folder import RunFolder
from veilfed.data.records import Records
from veilfed.federation.site.site import Site
from veilfed.simulation.local_link import Handler
from veilfed.simulation.simulation import Simulation

# Gets a site's name, the round, and the values of its vector, decoded from fixed point.
Watcher = Callable[[str, int, np.ndarray], None]


class ObservedSimulation(Simulation):
    """Set the attributes below before `play`. Watchers may be called from several threads."""

    absent: Collection[str] = ()  # sites that never answer
    on_release: Watcher | None = None  # sees a vector as it leaves the gate, before any mask
    on_upload: Watcher | None = None  # sees it as the coordinator receives it

    def play(self) -> dict[str, Any]:
        """Run, and keep only the summary."""
        self._grids: dict[str, tuple[int, Grid]] = {}
        with tempfile.TemporaryDirectory(prefix="veilfed-") as scratch:
            return self.run(RunFolder(Path(scratch) / "run"))

    def final_losses(self, records: Records) -> np.ndarray:
        return self._learner.losses(self._final, self._learner.prepare(records))

    def site(self, name: str, scratch: Path, folder: RunFolder) -> Site:
        site = super().site(name, scratch, folder)
        release = site._release

        # A deployed site must have no way to hand out its unmasked vector, so there is no hook.
        def watched(now: Any) -> np.ndarray:
            vector = release(now)
            self._grids[name] = now.attempt.round, now.grid
            self._show(self.on_release, name, vector)
            return vector

        site._release = watched  # type: ignore[method-assign]
        return site

    def handler(self, name: str, scratch: Path, folder: RunFolder) -> Handler:
        if name in self.absent:
            return lambda request: None
        handle = super().handler(name, scratch, folder)

        def watched(request: Packet) -> Packet | None:
            reply = handle(request)
            if reply and self.on_upload and wire.Reply.FromString(reply.header).HasField("upload"):
                vector = np.frombuffer(reply.payload, self.job.compressor.ring)
                self._show(self.on_upload, name, vector)
            return reply

        return watched

    def _show(self, watcher: Watcher | None, site: str, vector: np.ndarray) -> None:
        if watcher:
            round_number, grid = self._grids[site]
            watcher(site, round_number, grid.decode(vector[: self.job.compressor.size]))
