"""Building a run's model. It comes last in every start, because importing torch takes seconds."""

import os
from typing import Any

from veilfed.errors import VeilfedError
from veilfed.federation.job import Job
from veilfed.runs.agreement import Agreement
from veilfed.strategies.learner import Learner


def job_for(agreement: Agreement, model: Any, loss: Any) -> Job:
    # Torch reads this when it is imported. Its idle threads otherwise spin, and parties that share
    # a machine then slow each other down several times over.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    plan = agreement.plan
    if plan.counts:
        from veilfed.analytics.learner import CountingLearner

        return Job(agreement, CountingLearner(plan))
    if model is not None and plan.model.name != "module":
        raise VeilfedError(
            'To pass a model from Python, the plan must say name = "module" under [model], so '
            "that sites know that their approval does not cover its code."
        )
    from veilfed.models.learner import TorchLearner

    return Job(agreement, TorchLearner(plan, agreement.public_seed, model, loss))


def own_learner(job: Job, site: str) -> Learner:
    """The global model's learner, unless the plan gives the site a model of its own."""
    if site not in job.plan.site_models:
        return job.learner
    from veilfed.models.learner import TorchLearner

    return TorchLearner(job.plan.for_site(site), job.agreement.public_seed)
