"""The coordinator's side of one round."""

from collections.abc import Callable

from dp.ledger import Entry
from dp.randomness import Randomness
from feddaaw.selection import draw
from protocol import rounds_pb2 as wire
from secure_agg.errors import Aborted
from veilfed.data.tasks import task_for
from veilfed.federation.coordinator.record import RunRecord
from veilfed.federation.members import Conversation
from veilfed.federation.protection.base import Summing
from veilfed.workloads.base import Metrics, Shape
from veilfed.workloads.weighting import round_results


def play_round(
    run: RunRecord,
    shape: Shape,
    available: list[str],
    talk_in: Callable[[tuple[int, int]], Conversation],
    randomness: Randomness,
    test: Callable[[int], Metrics | None],
) -> Entry:
    """One try at the next round. Returns its entry in the log."""
    job, protection = run.job, run.protection

    # Choose who takes part, and fix what they are asked.
    when = run.begin_attempt()
    chances = _draw_cohort(run, available, when, randomness)
    cohort, payload, talk = list(chances), protection.payload(), talk_in(when)
    attempt = job.attempt(when, cohort, payload, shape)
    announcements = {s: wire.Announce(cohort=cohort, briefing=run.briefing(s)) for s in cohort}

    # Add up their vectors, and have the workload make the next state of the sum.
    summing = Summing(attempt, announcements, payload, talk)
    try:
        protection.collect(summing)
        overflowed = protection.apply(summing)
    except Aborted as error:
        return run.end_attempt(
            {"chances": chances, "outcome": "failed", "reason": str(error)}, talk
        )

    # Record what the survivors signed.
    spends = {site: run.members[site].spend for site in summing.weights}
    done = {"outcome": "done", "overflowed": overflowed, "test": test(attempt.round)}
    figures = round_results(task_for(job.plan.task), spends)
    return run.end_attempt({"chances": chances, **done, **figures}, talk)


def _draw_cohort(
    run: RunRecord, available: list[str], when: tuple[int, int], randomness: Randomness
) -> dict[str, float]:
    """The cohort, with each site's chance of being drawn first."""
    candidates, at_hand = [run.members[site].candidate() for site in available], set(available)
    chances = run.job.workload.weighting.probabilities(candidates, when[0])
    uniforms = randomness.derive("cohort", *when).uniform(len(run.members))
    size = min(run.job.terms.quorum.cohort, len(available))
    drawn = draw(chances, size, uniforms[[site in at_hand for site in run.members]])
    return {available[index]: float(chances[index]) for index in drawn}
