"""A simulation that an auditor watches. Sites and coordinator run their ordinary code."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, cast

import numpy as np

from dp.gate import Spend
from protocol import rounds_pb2 as wire
from protocol.link import Packet
from secure_agg.fixed_point import Grid
from veilfed.agreement.run_folder import RunFolder
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.federation.attempt import Attempt
from veilfed.federation.noise.base import Noise
from veilfed.federation.steps import Handler, Payload
from veilfed.federation.weights import Weights
from veilfed.simulation.simulation import Simulation
from veilfed.workloads.base import SiteWork, Turn
from veilfed.workloads.training.workload import Training

# Gets a site's name, the round, and the values of its vector, decoded from fixed point.
Watcher = Callable[[str, int, np.ndarray], None]


class WatchedNoise:
    """Stands in a job for its noise mode, and shows each vector as it leaves the gate."""

    def __init__(self, noise: Noise, watcher: Watcher) -> None:
        self._noise, self._watcher = noise, watcher
        self._last: dict[str, tuple[Attempt, Grid]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._noise, name)

    def vector(
        self, work: SiteWork, spend: Spend, turn: Turn, attempt: Attempt, weights: Weights
    ) -> np.ndarray:
        vector = self._noise.vector(work, spend, turn, attempt, weights)
        self._last[turn.site] = attempt, self.grid(attempt, turn.state)
        self.show(self._watcher, turn.site, vector.data)
        return vector

    def show(self, watcher: Watcher, site: str, vector: Payload) -> None:
        attempt, grid = self._last[site]
        values = attempt.values_of(np.frombuffer(vector, attempt.ring))
        watcher(site, attempt.round, grid.decode(values))


class ObservedSimulation(Simulation):
    """Set the attributes below before `play`. Watchers may be called from several threads."""

    absent: Collection[str] = ()  # sites that never answer
    on_release: Watcher | None = None  # sees a vector as it leaves the gate, before any mask
    on_upload: Watcher | None = None  # sees it as the coordinator receives it

    def play(self) -> dict[str, Any]:
        """Run, and keep only the summary."""
        if self.job.terms.asynchronous:
            raise VeilfedError(
                "Attacks watch synchronous rounds, which noise each update in the same way. Add "
                "--set aggregation.asynchronous=false."
            )
        watcher = self.on_release or (lambda *_: None)
        self._watched = WatchedNoise(self.job.noise, watcher)
        self.job.noise = cast(Noise, self._watched)
        with tempfile.TemporaryDirectory(prefix="veilfed-") as scratch:
            return self.run(RunFolder(Path(scratch) / "run"))

    @property
    def training(self) -> Training:
        return cast(Training, self.job.workload)

    def final_losses(self, records: Records) -> np.ndarray:
        learner = self.training.learner
        return learner.losses(self.final["model"], learner.prepare(records))

    def handler(self, name: str, scratch: Path, folder: RunFolder) -> Handler:
        if name in self.absent:
            return lambda request: None
        handle = super().handler(name, scratch, folder)

        def watched(request: Packet) -> Packet | None:
            reply = handle(request)
            if reply and self.on_upload and wire.Reply.FromString(reply.header).HasField("upload"):
                self._watched.show(self.on_upload, name, reply.payload)
            return reply

        return watched
