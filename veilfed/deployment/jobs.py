"""Building a run's model. It comes last in every start, because importing torch takes seconds."""

import logging
import os
from typing import Any

from veilfed.agreement.agreement import Agreement
from veilfed.agreement.terms import local_steps, sampling_rate
from veilfed.errors import VeilfedError
from veilfed.federation.job import Job
from veilfed.workloads.training.strategies.learner import Learner
from veilfed.workloads.training.terms import private_steps


def job_for(agreement: Agreement, model: Any, loss: Any, site: str | None = None) -> Job:
    """`site` is the one that will train with it, if any."""
    # Torch reads this when it is imported. Its idle threads otherwise spin, and parties that share
    # a machine then slow each other down several times over.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    plan = agreement.plan
    if plan.counts:
        from veilfed.workloads.studies.workload import CountingLearner

        return Job(agreement, CountingLearner(plan, site is not None))
    if model is not None and plan.model.name != "module":
        raise VeilfedError(
            'To pass a model from Python, the plan must say name = "module" under [model], so '
            "that sites know that their approval does not cover its code."
        )
    from veilfed.models.learner import TorchLearner

    rows = None if site is None or site in plan.site_models else _rows_a_round(agreement, site)
    learner = TorchLearner(plan, agreement.public_seed, model, loss, rows)
    return Job(agreement, learner if rows is None else _announced(learner))


def own_learner(job: Job, site: str) -> Learner:
    """The global model's learner, unless the plan gives the site a model of its own."""
    if site not in job.plan.site_models:
        return job.learner
    from veilfed.models.learner import TorchLearner

    rows = _rows_a_round(job.agreement, site)
    plan, seed = job.plan.for_site(site), job.agreement.public_seed
    return _announced(TorchLearner(plan, seed, rows_a_round=rows))


def _announced(learner: Any) -> Learner:
    for note in learner.notes:
        logging.getLogger("veilfed.models").warning("%s", note)
    return learner


def _rows_a_round(agreement: Agreement, site: str) -> float | None:
    """None without privacy, where nothing is clipped and no time is hidden."""
    plan, sizes = agreement.plan, agreement.roster.sizes
    if not plan.privacy.enabled:
        return None
    steps = private_steps(plan, local_steps(plan, sizes[site]))
    return steps * sampling_rate(plan, sizes, site) * sizes[site] * (plan.most_rows or 1)
