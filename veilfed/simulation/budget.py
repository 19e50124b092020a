"""Sets a plan up as far as needed to forecast it, with a roster, declared sizes or its own data."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from protocol.keys import Identity
from protocol.roster import MAX_SITES, Roster
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.pinned_files import pinned_files
from veilfed.deployment.rosters import agree
from veilfed.errors import VeilfedError
from veilfed.federation.job import Job, job_for
from veilfed.federation.protection import protection_for
from veilfed.plan.loading import PlanSource, load_plan
from veilfed.plan.model import for_module
from veilfed.plan.plan import Plan
from veilfed.reports.forecast import Duration, Forecast, Traffic
from veilfed.simulation.simulation import Simulation
from veilfed.workloads.pacing import SLACK, scans_allowance


def budget(
    plan: PlanSource,
    *,
    roster: Path | str | None = None,
    sizes: Sequence[int] = (),
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
    data: Any = None,
    test: Any = None,
    model: Any = None,
    timed: bool = False,
) -> Forecast:
    """Forecast the noise, epsilon and traffic of a plan. Nothing is trained or spent.

    The sites are those of the `roster` file, or have these declared `sizes`, or else are those
    that a simulation with this `seed` would have. `data`, `test` and `model` are as in `simulate`.
    With `timed`, a few steps on made-up records also tell how long a training would take here.
    """
    plan = load_plan(plan, overrides)
    if roster is not None and sizes:
        raise VeilfedError("A roster already declares the sizes. Give one of the two.")
    if data is not None and (roster is not None or sizes):
        raise VeilfedError("The data already gives the sites' sizes. Leave it out, or the sizes.")
    if model is not None and not plan.study_table:
        plan = plan.model_copy(update={"model": for_module(plan.model)})
    tested = 0
    if roster is not None:
        job = job_for(agree(plan, roster), model)
    elif sizes:
        job = job_for(Agreement.create(plan, stand_in_roster(sizes), pinned_files(plan)), model)
    elif data is not None or _has_data(plan):
        simulation = Simulation(plan, seed=seed, model=model, data=data, test=test)
        job, tested = simulation.job, simulation.data.test.units
    else:
        data = plan.simulation.data
        lack = (
            f"the plan's [simulation] data, {data!r:.200}, is not here"
            if data
            else "the plan has no [simulation] data to take them from"
        )
        raise VeilfedError(
            f"The noise depends on the sites' declared sizes, and {lack}. "
            "Give --roster FILE, or --size N once for each site; from Python, also data=..."
        )
    duration = _duration(job, tested) if timed else None
    return Forecast(job.agreement, job.terms, _traffic(job), roster is not None, duration)


def _duration(job: Job, tested: int) -> Duration | None:
    if job.plan.study_table or job.plan.model.name == "additive":
        return None
    from veilfed.workloads.training.duration import feature_seconds, training_seconds
    from veilfed.workloads.training.workload import Training

    workload, terms = job.workload, job.terms
    assert isinstance(workload, Training)
    waiting = SLACK if terms.private else 1
    site = waiting * max(training_seconds(terms, workload.learner).values())
    with workload.side_by_side() as threads:
        features = feature_seconds(terms, workload.learner)
        each = training_seconds(terms, workload.learner, tested)
    testing = each.pop("")
    turns = math.ceil(terms.quorum.cohort / threads) / terms.quorum.cohort
    together = testing + max(turns * sum(each.values()), *each.values())
    units = sum(terms.sizes.values()) + tested
    largest = max(terms.sizes.values())
    reading = scans_allowance(job.plan.task, largest) * terms.private
    return Duration(together, features * units, site, waiting * features * largest, reading)


def _has_data(plan: Plan) -> bool:
    data = plan.simulation.data or []
    return any(
        (plan.folder / path).exists() for path in ([data] if isinstance(data, str) else data)
    )


def stand_in_roster(sizes: Sequence[int]) -> Roster:
    if len(sizes) > MAX_SITES:
        raise VeilfedError(f"A roster holds at most {MAX_SITES:,} sites, not {len(sizes):,}.")
    named = {f"site-{number}": size for number, size in enumerate(sizes, 1)}
    cards = [Identity.generate(name).card for name in named]
    return Roster.create(Identity.generate("coordinator").card, cards, named)


def _traffic(job: Job) -> Traffic:
    """Of the first round."""
    workload, cohort = job.workload, list(job.terms.sizes)[: job.terms.quorum.cohort]
    state = workload.first_state()
    shape, protection = workload.shape(state), protection_for(job)
    assert shape
    size, state_bytes = job.attempt((1, 1), cohort, b"", shape).size, protection.state_bytes(state)
    # Ahead of an asynchronous sum a site gets one model to train on, and another with the sum.
    up, down = protection.vector_bytes(size), state_bytes * (1 + job.terms.asynchronous)
    sent, received = protection.extra_bytes(size, state)
    totals = len(cohort) * down + sent, len(cohort) * up + received
    return Traffic(len(state["model"]) if "model" in state else shape.size, up, down, *totals)
