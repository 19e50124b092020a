"""A simulated site, with its dropouts and its slow rounds."""

from collections.abc import Callable, Sequence
from pathlib import Path

from dp.randomness import Randomness
from protocol import rounds_pb2 as wire
from protocol.keys import Identity
from protocol.link import Packet
from veilfed.agreement.entries import Consent
from veilfed.agreement.run_folder import RunFolder
from veilfed.data.records import Records
from veilfed.federation.job import Job
from veilfed.federation.protection import protection_for
from veilfed.federation.site.site import Site
from veilfed.federation.steps import Handler, Step
from veilfed.plan.simulation import SimulationPlan
from veilfed.workloads.base import Outcome

CONSENT = Consent("simulation", "An experiment on data that its author already holds.")


def simulated_site(
    job: Job,
    identity: Identity,
    records: Records,
    scratch: Path,
    on_finish: Callable[[Outcome], None],
) -> Site:
    """All follows from the agreement and its seed, so a site does the same wherever it is held.

    Its own state goes under `scratch`; the run folder gets the coordinator's copy.
    """
    name, seed = identity.name, Randomness.seeded(job.agreement.public_seed)
    folder, stream, pace = (
        RunFolder(scratch / name),
        seed.derive("site", name),
        _luck(job, name).pace,
    )
    return Site(
        job, identity, records, folder, stream, consent=CONSENT, on_finish=on_finish, pace=pace
    )


def handler_for(job: Job, site: Site) -> Handler:
    """The site with the plan's dropouts and stragglers."""
    return _luck(job, site.name).around(site.handle, job.workload.allows_partial_work)


def _luck(job: Job, site: str) -> "Unreliability":
    stream = Randomness.seeded(job.agreement.public_seed).derive("mishaps", site)
    return Unreliability(job.plan.simulation, stream, protection_for(job).steps)


class Unreliability:
    """A dropout vanishes at a random step. A straggler gets through a random share of its work."""

    def __init__(self, plan: SimulationPlan, randomness: Randomness, steps: Sequence[Step]) -> None:
        self._plan, self._randomness = plan, randomness
        self._steps = [step.request for step in steps if step is not Step.SNAPSHOT]
        self._computing = [step.request for step in steps if step.reply == "upload"]

    def pace(self, round_number: int, attempt: int) -> float:
        if not self._plan.stragglers:
            return 1.0
        coin, share = self._randomness.derive("straggler", round_number, attempt).uniform(2)
        return float(share) if coin < self._plan.stragglers else 1.0

    def around(
        self, handle: Callable[[Packet], Packet], partial_work: bool
    ) -> Callable[[Packet], Packet | None]:
        """A straggler that may not hand in partial work pays for its update and misses the sum."""
        if not (self._plan.dropouts or self._plan.stragglers):
            return handle

        def unreliable(packet: Packet) -> Packet | None:
            request = wire.Request.FromString(packet.header)
            step, when = request.WhichOneof("step"), (request.round, request.attempt)
            coin, place = self._randomness.derive("dropout", *when).uniform(2)
            if coin < self._plan.dropouts and step == self._steps[int(place * len(self._steps))]:
                return None
            reply = handle(packet)
            late = step in self._computing and not partial_work and self.pace(*when) < 1
            return None if late else reply

        return unreliable
