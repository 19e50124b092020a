"""A site's side of one round."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from dp.errors import BudgetError
from dp.gate import Gate
from dp.ledger import Entry
from dp.randomness import Randomness
from feddaaw.standing import Standing, update
from protocol import rounds_pb2 as wire
from secure_agg.errors import PeerError
from veilfed.federation.attempt import Attempt
from veilfed.federation.job import Job
from veilfed.federation.protection.base import Exchanges, SiteEnd
from veilfed.federation.steps import Message, Payload
from veilfed.federation.weights import Weights, to_note
from veilfed.workloads.base import SiteWork, State, Turn
from veilfed.workloads.memory import Memory
from veilfed.workloads.pacing import Unpaced
from veilfed.workloads.weighting import read_signal

MAX_ATTEMPTS_A_ROUND = 10_000
# Other hardware moves a model's sketch by far less than this share, and other tensors by far more.
SKETCH_TOLERANCE = 0.1


class Misfit(PeerError):
    """This site can take no part in the run."""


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

    def remember(self, entry: Entry) -> None:
        if "signals" in entry:
            self.standing = update(self.standing, read_signal(entry["signals"]))

    def read_state(self, briefing: wire.Briefing, payload: Payload, rounds_done: int) -> State:
        own, given = self.job.workload.sketch, list(briefing.sketch)
        most = SKETCH_TOLERANCE * math.hypot(*own)
        if given and not (len(given) == len(own) and math.dist(own, given) <= most):
            raise Misfit(
                f"The model of {self.name} computes something other than the coordinator's. Use "
                "the same versions of its libraries, or give its frozen tensors in model.weights."
            )
        return self.protection.open(briefing, payload, rounds_done)

    def read_memory(self, briefing: wire.Briefing) -> Memory:
        memory = Memory.load(self.private)
        memory.settle((briefing.counted_round, briefing.counted_attempt))
        return memory


def play_round(site: SiteParts, when: tuple[int, int], announced: Message) -> Exchanges[None]:
    """Each `yield` inside is a reply to the coordinator, which resumes it with the next request."""
    job, gate, work, protection = site.job, site.gate, site.work, site.protection
    briefing = announced.content.briefing

    # Check the announcement against the terms, and record the attempt before anything is sent.
    attempt, state = _read_announcement(site, when, announced)
    try:
        gate.enter(when[0], when[1], attempt.share, **protection.entry_fields(), **_load(job))
    except BudgetError as error:
        raise PeerError(str(error)) from None

    # Learn who else is there, and with that the weights.
    notes = yield from protection.prepare(attempt, to_note(site.standing))
    weights = Weights(job.workload, attempt, notes)

    # Compute on the records. The spend is on disk when the gate's block ends.
    memory, randomness = site.read_memory(briefing), site.randomness.derive(*when)
    turn = Turn(site.name, *when, state, site.standing, memory, randomness, site.pace(*when))
    with gate.release(randomness) as spend:
        spend.declare(binding=attempt.binding.hex(), left=[], engine=work.engine)
        try:
            work.before_release(turn)
            vector = job.noise.vector(work, spend, turn, attempt, weights)
        finally:
            site.pacer.wait()  # before the ledger notes the time
    site.remember(gate.last_spend)
    memory.save()

    # Only now does the vector leave.
    protection.protect(vector)
    del vector, turn, memory, state, announced  # all of a simulation's sites wait here at once
    yield from protection.send(attempt, weights)


def _read_announcement(
    site: SiteParts, when: tuple[int, int], announced: Message
) -> tuple[Attempt, State]:
    job, quorum, cohort = site.job, site.job.terms.quorum, list(announced.content.cohort)
    if not (1 <= when[0] <= job.plan.rounds and 1 <= when[1] <= MAX_ATTEMPTS_A_ROUND):
        raise PeerError(f"The plan has no round {when[0]}, attempt {when[1]}.")
    if not quorum.min_sites <= len(cohort) <= quorum.cohort:
        raise PeerError(
            f"The cohort has {len(cohort)} sites, and the plan asks for "
            f"{quorum.min_sites} to {quorum.cohort}."
        )
    if site.name not in cohort or len(job.terms.sizes.keys() & cohort) != len(cohort):
        raise PeerError(f"The cohort is not {site.name} and other, distinct sites of the roster.")
    state = site.read_state(announced.content.briefing, announced.payload, when[0] - 1)
    if (shape := job.workload.shape(state)) is None or not shape.size:
        raise PeerError("The announcement asks nothing.")
    attempt = job.attempt(when, cohort, announced.payload, shape)
    job.noise.grid(attempt, state)  # raises now, when it costs nothing
    return attempt, state


def _load(job: Job) -> dict[str, float]:
    if "load" not in job.terms.leaves or job.agreement.simulated:
        return {}
    cpu = min(1.0, psutil.getloadavg()[0] / (psutil.cpu_count() or 1))
    return {"cpu": cpu, "memory": psutil.virtual_memory().percent / 100}
