"""Federated learning with differential privacy, secure aggregation and an auditable ledger.

Names are imported on first use, so that the command line and the audit start without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from veilfed.attacks.suite import attack as attack
    from veilfed.audit.verification import audit_folder as audit_folder
    from veilfed.data.draft import draft_plan as draft_plan
    from veilfed.deployment.account import change_account as change_account
    from veilfed.deployment.account import withdraw as withdraw
    from veilfed.deployment.approval import approve as approve
    from veilfed.deployment.coordinator_process import run_coordinator as run_coordinator
    from veilfed.deployment.demo import run_demo as run_demo
    from veilfed.deployment.identity import keygen as keygen
    from veilfed.deployment.identity import recover as recover
    from veilfed.deployment.identity import renew_keys as renew_keys
    from veilfed.deployment.rosters import make_roster as make_roster
    from veilfed.deployment.site_process import check_site as check_site
    from veilfed.deployment.site_process import run_site as run_site
    from veilfed.deployment.status import status as status
    from veilfed.errors import VeilfedError as VeilfedError
    from veilfed.models.prediction import load_model as load_model
    from veilfed.models.prediction import predict as predict
    from veilfed.plan.loading import load_plan as load_plan
    from veilfed.plan.plan import Plan as Plan
    from veilfed.reports.pages import write_report as write_report
    from veilfed.reports.pages import write_statement as write_statement
    from veilfed.simulation.budget import budget as budget
    from veilfed.simulation.simulation import simulate as simulate
    from veilfed.simulation.studies import evaluate as evaluate
    from veilfed.simulation.studies import run_study as run_study
    from veilfed.simulation.studies import statistics as statistics
    from veilfed.sweeps.sweep import sweep as sweep
    from veilfed.workloads.base import Contribution as Contribution
    from veilfed.workloads.studies.study import Query as Query
    from veilfed.workloads.studies.study import Study as Study
    from veilfed.workloads.studies.study import Sum as Sum
    from veilfed.workloads.study_results import read_results as read_results
    from veilfed.workloads.training.strategies.base import Strategy as Strategy
    from veilfed.workloads.training.work import Average as Average
    from veilfed.workloads.training.work import Work as Work

__version__ = "0.2.0.dev0"
SOFTWARE = f"veilfed {__version__}"

_HOMES = {
    "Average": "workloads.training.work",
    "Contribution": "workloads.base",
    "Query": "workloads.studies.study",
    "Study": "workloads.studies.study",
    "Sum": "workloads.studies.study",
    "run_study": "simulation.studies",
    "Plan": "plan.plan",
    "Strategy": "workloads.training.strategies.base",
    "VeilfedError": "errors",
    "Work": "workloads.training.work",
    "evaluate": "simulation.studies",
    "attack": "attacks.suite",
    "audit_folder": "audit.verification",
    "budget": "simulation.budget",
    "draft_plan": "data.draft",
    "approve": "deployment.approval",
    "change_account": "deployment.account",
    "withdraw": "deployment.account",
    "check_site": "deployment.site_process",
    "run_site": "deployment.site_process",
    "run_coordinator": "deployment.coordinator_process",
    "keygen": "deployment.identity",
    "renew_keys": "deployment.identity",
    "recover": "deployment.identity",
    "make_roster": "deployment.rosters",
    "status": "deployment.status",
    "run_demo": "deployment.demo",
    "load_model": "models.prediction",
    "load_plan": "plan.loading",
    "predict": "models.prediction",
    "read_results": "workloads.study_results",
    "statistics": "simulation.studies",
    "simulate": "simulation.simulation",
    "sweep": "sweeps.sweep",
    "write_report": "reports.pages",
    "write_statement": "reports.pages",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'veilfed' has no attribute {name!r}")
    from veilfed.errors import one_kind_of_error

    found = getattr(importlib.import_module(f"veilfed.{_HOMES[name]}"), name)
    return found if isinstance(found, type) else one_kind_of_error()(found)


def __dir__() -> list[str]:
    return __all__
