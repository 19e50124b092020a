"""All that a site's round works with, and its checks of what the coordinator shows it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from dp.errors import BudgetError
from dp.gate import Gate, Spend
from dp.ledger import Entry
from dp.randomness import Randomness
from feddaaw.standing import Standing, update
from protocol import rounds_pb2 as wire
from secure_agg.errors import PeerError
from veilfed.federation.ancestry import SeenHistory
from veilfed.federation.job import Job
from veilfed.federation.protection.base import SiteEnd
from veilfed.federation.steps import Payload
from veilfed.workloads.base import SiteWork, State, Turn
from veilfed.workloads.memory import Memory
from veilfed.workloads.pacing import Unpaced
from veilfed.workloads.weighting import read_signal

MAX_ATTEMPTS_A_ROUND = 10_000
# Other hardware moves a model's sketch by far less than this share, and other tensors by far more.
SKETCH_TOLERANCE = 0.1


class Misfit(PeerError):
    """This site can take no part in the run."""


@contextmanager
def refusing() -> Iterator[None]:
    """Around the gate's checks of a request, which tell nothing of records."""
    try:
        yield
    except BudgetError as error:
        raise PeerError(str(error)) from None


@dataclass
class SiteParts:
    name: str
    job: Job
    gate: Gate
    work: SiteWork
    protection: SiteEnd
    pacer: Unpaced
    private: Path  # the folder of what nobody else may see
    randomness: Randomness
    pace: Callable[[int, int], float]
    standing: Standing = field(default_factory=Standing)
    history: SeenHistory = field(default_factory=SeenHistory)
    last_weighed: Entry = field(default_factory=dict)

    def remember(self, entry: Entry) -> None:
        self.history.remember(entry)
        if "quality" in entry:
            self.last_weighed = entry
        if "signals" in entry:
            self.standing = update(self.standing, read_signal(entry["signals"], entry["round"]))

    def check_serial(self, when: tuple[int, int]) -> None:
        if not (1 <= when[0] <= self.job.plan.rounds and 1 <= when[1] <= MAX_ATTEMPTS_A_ROUND):
            raise PeerError(f"The plan has no round {when[0]}, attempt {when[1]}.")

    def check_sketch(self, given: Sequence[float]) -> None:
        own = self.job.workload.sketch
        most = SKETCH_TOLERANCE * math.hypot(*own)
        if given and not (len(given) == len(own) and math.dist(own, given) <= most):
            raise Misfit(
                f"The model of {self.name} computes something other than the coordinator's. Use "
                "the same versions of its libraries, or give its frozen tensors in model.weights."
            )

    def read_state(self, briefing: wire.Briefing, payload: Payload, rounds_done: int) -> State:
        self.check_sketch(briefing.sketch)
        return self.protection.open(briefing, payload, rounds_done)

    def read_memory(self, briefing: wire.Briefing) -> Memory:
        memory = Memory.load(self.private)
        memory.settle((briefing.counted_round, briefing.counted_attempt))
        return memory

    def turn(
        self,
        when: tuple[int, int],
        state: State,
        briefing: wire.Briefing,
        peers: Mapping[str, Standing],
    ) -> Turn:
        memory, randomness = self.read_memory(briefing), self.randomness.derive(*when)
        cohort = {**peers, self.name: self.standing}
        return Turn(self.name, *when, state, cohort, memory, randomness, self.pace(*when))

    @contextmanager
    def release(self, turn: Turn, share: float | None, **entered: str) -> Iterator[Spend]:
        """Around all work on the records. The spend is on disk when the block ends."""
        fields = entered | self.protection.entry_fields() | self._load()
        with refusing():
            self.remember(self.gate.enter(turn.round, turn.attempt, share, **fields))
        with self.gate.release(turn.randomness) as spend:
            spend.declare(left=[], engine=self.work.engine)
            try:
                self.work.before_release(turn)
                yield spend
            finally:
                self.pacer.wait()  # before the ledger notes the time
        self.remember(self.gate.last_spend)
        turn.memory.save()

    def _load(self) -> dict[str, float]:
        if "load" not in self.job.terms.leaves or self.job.agreement.simulated:
            return {}
        cpu = min(1.0, psutil.getloadavg()[0] / (psutil.cpu_count() or 1))
        return {"cpu": cpu, "memory": psutil.virtual_memory().percent / 100}
