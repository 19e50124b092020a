"""From a plan to its terms, which need neither torch nor the user's code, and to its workload."""

import os
from typing import Any

from veilfed.agreement.agreement import Agreement
from veilfed.agreement.terms import Demand, RunTerms
from veilfed.workloads.base import Workload
from veilfed.workloads.studies.workload import StudyWorkload
from veilfed.workloads.training.terms import training_demand


def terms_of(agreement: Agreement) -> RunTerms:
    plan, sizes = agreement.plan, agreement.roster.sizes
    if plan.study_table is None:
        return RunTerms(plan, sizes, training_demand(plan, sizes))
    # A query is one sum over every unit, in units of its bound.
    releases = plan.rounds * plan.study_table.attempts
    return RunTerms(plan, sizes, Demand(lambda size: (1.0, 1), 1.0, releases))


def workload_for(
    agreement: Agreement, model: Any = None, loss: Any = None, site: str | None = None
) -> Workload:
    """`site` is the deployed site that will compute with it, if any."""
    if not agreement.simulated:
        # Torch reads this when it is imported. Its idle threads otherwise spin, and parties that
        # share a machine then slow each other down several times over.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if agreement.plan.study_table:
        return StudyWorkload(terms_of(agreement), deployed=site is not None)
    from veilfed.workloads.training.workload import Training

    return Training(terms_of(agreement), agreement, model, loss, site)
