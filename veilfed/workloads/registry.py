"""From a plan to its terms, which need neither torch nor the user's code, and to its workload."""

import os
from typing import Any

from veilfed.agreement.agreement import Agreement
from veilfed.agreement.terms import Demand, RunTerms
from veilfed.errors import VeilfedError
from veilfed.workloads.additive.terms import additive_demand
from veilfed.workloads.additive.workload import AdditiveTraining
from veilfed.workloads.base import Workload
from veilfed.workloads.studies.workload import StudyWorkload
from veilfed.workloads.training.terms import training_demand


def terms_of(agreement: Agreement) -> RunTerms:
    plan, sizes = agreement.plan, agreement.roster.sizes
    if plan.study_table is None:
        is_additive = plan.model.name == "additive"
        demand = additive_demand(plan) if is_additive else training_demand(plan, sizes)
        return RunTerms(plan, sizes, demand)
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
        return StudyWorkload(terms_of(agreement), site is not None, model)
    if agreement.plan.model.name == "additive":
        if model is not None or loss is not None:
            raise VeilfedError("An additive model takes no module or loss. Leave them out.")
        return AdditiveTraining(terms_of(agreement))
    from veilfed.workloads.training.workload import Training

    return Training(terms_of(agreement), agreement, model, loss, site)
