"""From the names in a plan to classes, refusing combinations that would be unsound."""

from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import load_reference
from veilfed.workloads.training.compressors.base import Compressor
from veilfed.workloads.training.compressors.low_rank import LowRank
from veilfed.workloads.training.compressors.sign import SignVote
from veilfed.workloads.training.compressors.sparse import RandomK, TopK
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.strategies.counting import Counting
from veilfed.workloads.training.strategies.distillation import Distillation
from veilfed.workloads.training.strategies.ditto import Ditto
from veilfed.workloads.training.strategies.feddaaw import FedDaaw, FedDaawPaper
from veilfed.workloads.training.strategies.fednova import FedNova
from veilfed.workloads.training.strategies.fedopt import FedAdam, FedYogi
from veilfed.workloads.training.strategies.fedprox import FedProx
from veilfed.workloads.training.strategies.fine_tune import FineTune
from veilfed.workloads.training.strategies.local_layers import FedBn, FedPer, FedRep
from veilfed.workloads.training.strategies.per_fedavg import PerFedAvg
from veilfed.workloads.training.strategies.pfedme import PFedMe
from veilfed.workloads.training.strategies.qfedavg import QFedAvg
from veilfed.workloads.training.strategies.scaffold import Scaffold
from veilfed.workloads.training.strategies.server_step import ServerStep
from veilfed.workloads.weighting import AsInThePaper, BySignals, BySize

STRATEGIES: dict[str, type[Strategy]] = {
    "feddaaw": FedDaaw,
    "feddaaw-paper": FedDaawPaper,
    "fedavg": Strategy,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fednova": FedNova,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "qfedavg": QFedAvg,
    "fedbn": FedBn,
    "fedper": FedPer,
    "fedrep": FedRep,
    "ditto": Ditto,
    "per-fedavg": PerFedAvg,
    "pfedme": PFedMe,
    "fine-tune": FineTune,
    "distillation": Distillation,
}
COMPRESSORS: dict[str, type[Compressor]] = {
    "none": Compressor,
    "sign": SignVote,
    "random-k": RandomK,
    "top-k": TopK,
    "low-rank": LowRank,
}
WEIGHTINGS: dict[str, type[BySize]] = {
    "size": BySize,
    "feddaaw": BySignals,
    "feddaaw-paper": AsInThePaper,
}


def strategy_class(plan: Plan) -> type[Strategy]:
    """The class that runs the plan's rounds. For a user's own, this runs their code."""
    if plan.counts:
        return Counting
    named = _named_class(plan)
    named.read_options(plan)
    objection = named.objection(plan) or _objection(plan, named)
    if objection:
        raise VeilfedError(
            f"Strategy {plan.aggregation.strategy!r} does not fit this plan: {objection}."
        )
    _check_one_step(plan)
    return ServerStep if plan.one_step_rounds else named


def private_steps(plan: Plan, local_steps: int) -> int:
    """The terms follow from the plan's text alone: a user's code runs only after approval."""
    if plan.aggregation.own_strategy:
        return plan.aggregation.private_steps or local_steps
    return strategy_class(plan).private_steps(plan, local_steps)


def weighting_class(plan: Plan) -> type[BySize]:
    """A site that is its own unit of privacy releases no signals, so its weight is fixed."""
    if plan.unit == "site":
        return BySize
    usual = "size" if plan.aggregation.own_strategy else _named_class(plan).weights
    return WEIGHTINGS[plan.aggregation.weights or usual]


def _named_class(plan: Plan) -> type[Strategy]:
    name = plan.aggregation.strategy
    if name in STRATEGIES:
        return STRATEGIES[name]
    if not plan.aggregation.own_strategy:
        raise VeilfedError(
            f"There is no strategy {name!r}. Choose one of {', '.join(STRATEGIES)}, "
            'or name your own as "module:Class".'
        )
    found = load_reference(plan.folder, name)
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise VeilfedError(f"{name} is not a subclass of veilfed.Strategy.")
    return found


def _objection(plan: Plan, named: type[Strategy]) -> str | None:
    aggregation = plan.aggregation
    if aggregation.private_steps and not aggregation.own_strategy:
        return "private_steps is for a strategy of your own; this one counts its steps itself"
    if plan.site_models and not issubclass(named, Distillation):
        return 'only "distillation" lets sites have models of their own'
    if plan.unit == "site":
        if named.scalars:
            return 'with unit = "site" only the clipped vector may leave, and it sends more'
        if named.personal == "private":
            return 'with unit = "site" the layers that a site keeps would be trained without noise'
        if aggregation.weights not in (None, "size") or named.weights == "feddaaw-paper":
            return 'with unit = "site" a site releases no signals to weight it by'
    if plan.privacy.noise == "shared" and (aggregation.compression, aggregation.bits) != (
        "none",
        32,
    ):
        return "a share of noise is private only in the exact sum, so it cannot be compressed"
    if plan.one_step_rounds and named not in (Strategy, FedDaaw, FedDaawPaper):
        return (
            'with noise = "shared" a round is one gradient step, and nothing else may be '
            'derived from it at a site. Use "feddaaw" or "fedavg", or noise = "local"'
        )
    return None


def _check_one_step(plan: Plan) -> None:
    training = plan.training
    if not plan.one_step_rounds:
        return
    if training.local_epochs is not None:
        remedy = "Remove training.local_epochs"
    elif "local_steps" in training.model_fields_set and training.local_steps != 1:
        remedy = f"Set training.local_steps to 1, not {training.local_steps}"
    else:
        return
    raise VeilfedError(
        'With noise = "shared" a round is one step, as later ones would start from an '
        f"under-noised model. {remedy}, and raise rounds."
    )
