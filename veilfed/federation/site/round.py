"""A site's side of one round."""

from protocol import rounds_pb2 as wire
from secure_agg.errors import PeerError
from veilfed.federation.protection.base import Exchanges
from veilfed.federation.site.parts import SiteParts
from veilfed.federation.site.updates import FreshUpdates
from veilfed.federation.weights import Weights, to_note


def play_round(
    site: SiteParts, updates: FreshUpdates, when: tuple[int, int], opening: wire.Open
) -> Exchanges[None]:
    """Each `yield` inside is a reply to the coordinator, which resumes it with the next request."""
    job = site.job

    # Check the cohort against the terms, and exchange keys with it. This much costs nothing.
    cohort = _read_opening(site, when, opening)
    updates.check_open(when)
    summing = site.protection.join(when, cohort)
    announced = yield from summing.prepare(to_note(site.standing))

    # Bind those keys to one state. Who else is there decides the weights.
    state = site.read_state(announced.content.briefing, announced.payload, when[0] - 1)
    if (shape := job.workload.shape(state)) is None or not shape.size:
        raise PeerError("The announcement asks nothing.")
    attempt = job.attempt(when, cohort, updates.digest(when[0], announced), shape)
    job.noise.grid(attempt, state)  # raises now, when it costs nothing
    weights = Weights(job.workload, attempt, summing.accept(announced.content, attempt, state))

    # The noised vector comes through the gate, with its spend on disk.
    turn = site.turn(when, state, announced.content.briefing, weights.standings)
    summing.protect(updates.vector(turn, attempt, weights))

    # Only now does it leave.
    del turn, state, announced  # all of a simulation's sites wait here at once
    yield from summing.send(attempt, weights)


def _read_opening(site: SiteParts, when: tuple[int, int], opening: wire.Open) -> list[str]:
    terms, quorum, cohort = site.job.terms, site.job.terms.quorum, list(opening.cohort)
    site.check_serial(when)
    if not quorum.min_sites <= len(cohort) <= quorum.cohort:
        raise PeerError(
            f"The cohort has {len(cohort)} sites, and the plan asks for "
            f"{quorum.min_sites} to {quorum.cohort}."
        )
    if site.name not in cohort or len(terms.sizes.keys() & cohort) != len(cohort):
        raise PeerError(f"The cohort is not {site.name} and other, distinct sites of the roster.")
    site.check_sketch(opening.sketch)
    return cohort
