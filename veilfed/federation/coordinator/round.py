"""The coordinator's side of one round."""

from collections.abc import Callable
from typing import Any

from dp.ledger import Entry
from secure_agg.errors import Aborted
from veilfed.data.tasks import task_for
from veilfed.federation.ancestry import digest_of
from veilfed.federation.coordinator.cohorts import DrawnCohorts
from veilfed.federation.coordinator.record import RunRecord
from veilfed.federation.protection.base import Summing
from veilfed.workloads.base import Shape
from veilfed.workloads.progress import round_results


def play_round(
    run: RunRecord,
    shape: Shape,
    summing: Summing,
    cohorts: DrawnCohorts,
    measure: Callable[[int], dict[str, Any]],
) -> Entry:
    """One try at the next round, with the cohort of `summing`. Returns its entry in the log."""
    job, protection, when = run.job, run.protection, summing.talk.when

    # Fix what the sites are asked.
    run.begin_attempt(when)
    payload = protection.payload()
    state = digest_of(payload)
    summing.attempt = job.attempt(when, summing.cohort, run.bound_state(state), shape)

    try:
        # Exchange keys, unless they rode on the last round.
        summing.preparation.complete()
        if not summing.talk.is_taken_up:
            summing.require(cohorts.able(summing))

        # Add up the vectors, and have the workload make the next state of the sum.
        summing.collect(run.briefing, payload, lambda: cohorts.look_ahead(summing))
        overflowed = protection.apply(summing)
    except Aborted as error:
        return run.end_attempt(summing, {"outcome": "failed", "reason": str(error)})

    # Record what the survivors signed.
    run.add_state(state, summing.weight_lines)
    releases = {site: run.members[site].release for site in summing.weights}
    done = {"outcome": "done", "overflowed": overflowed, **measure(when[0])}
    return run.end_attempt(summing, done | round_results(task_for(job.plan.task), releases))
