"""What training asks of each site, and which strategies are sound with the rest of a plan."""

from collections.abc import Mapping
from functools import partial

from veilfed.agreement.terms import Demand
from veilfed.errors import VeilfedError
from veilfed.plan.defaults import CLASSIFIERS
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import load_reference
from veilfed.workloads.training.strategies.base import Strategy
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
from veilfed.workloads.weighting import WEIGHTINGS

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
# Clips nothing, but as with any clip, a record on which the model raises is left out. A crash
# would tell the others of that record.
NO_CLIP = 1e12


def strategy_class(plan: Plan) -> type[Strategy]:
    """The class that runs the plan's rounds. For a user's own, this runs their code."""
    named = _named_class(plan)
    named.read_options(plan)
    objection = named.objection(plan) or _objection(plan, named)
    if objection:
        raise VeilfedError(
            f"Strategy {plan.aggregation.strategy!r} does not fit this plan: {objection}."
        )
    _check_one_step(plan)
    check_calibration(plan)
    return ServerStep if plan.one_step_rounds else named


def training_demand(plan: Plan, sizes: Mapping[str, int]) -> Demand:
    """From the plan's text alone: a user's code runs only after approval."""
    privacy, aggregation = plan.privacy, plan.aggregation
    if aggregation.asynchronous and privacy.noise == "shared":
        raise VeilfedError(
            "Asynchronous rounds need local noise: a share of the noise protects only a sum that "
            'all its sites computed for one model. Remove noise = "shared" or asynchronous = true.'
        )
    known = None if aggregation.own_strategy else strategy_class(plan)
    if plan.unit == "site":
        # The coordinator picks the cohort, so the sampling of sites amplifies nothing. One record
        # can turn a clipped update around, and twice the clip covers any change at all.
        return Demand(lambda size: (1.0, 1), 2 * privacy.clip, privacy.max_releases)
    weighting = aggregation.weights or (_named_class(plan).weights if known else "size")
    rule, held_out = WEIGHTINGS[weighting], privacy.validation_share
    if rule.signals and held_out == 0:
        raise VeilfedError(
            "FedDAAW weights sites by their accuracy, and privacy.validation_share = 0 turns that "
            'off. Remove it, which holds no record out either, or use strategy = "fedavg".'
        )
    unsent = {
        "accuracy": held_out == 0,
        "centre": held_out is not None or not plan.task.has_few_classes,
        "cosine": plan.one_step_rounds,  # no site has a model of its own making to compare
    }
    signals = tuple(name for name in ("accuracy", *rule.signals) if not unsent.get(name))

    def sums(size: int) -> tuple[float, int]:
        rate, steps = local_work(plan, sizes, size)
        if known:
            return rate, known.private_steps(plan, steps)
        return rate, aggregation.private_steps or steps

    scores = partial(rule.scored_releases, signals)
    return Demand(
        sums, privacy.clip, privacy.max_releases, weighting, signals, held_out or 0, scores
    )


def local_work(plan: Plan, sizes: Mapping[str, int], size: int) -> tuple[float, int]:
    """For a site of this declared size: the chance that a step takes a unit, and the steps."""
    if plan.one_step_rounds:
        return plan.training.sampling_rate(sum(sizes.values()) / len(sizes)), 1
    return plan.training.sampling_rate(size), plan.training.steps_for(size)


def weighs_by_size(plan: Plan, uses_size: bool) -> bool:
    """An undivided sum of gradients carries the site's size, whatever the rule."""
    return plan.one_step_rounds or (uses_size and plan.unit != "site")


def personal_clip(plan: Plan) -> float | None:
    """Clipping keeps a personal model's steps at the size that the learning rate was chosen for."""
    if not plan.privacy.enabled:
        return None
    return plan.privacy.clip if plan.clips_units else NO_CLIP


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
    if aggregation.asynchronous and named.memory_follows_sum:
        return "what its sites keep must stay in step with the sums, so they cannot be asynchronous"
    if plan.site_models and not issubclass(named, Distillation):
        return 'only "distillation" lets sites have models of their own'
    if plan.unit == "site":
        if issubclass(named, Scaffold):
            return 'unit = "site" would clip the controls, and part them from the sites\' own'
        if issubclass(named, Distillation):
            return 'outputs are not updates, so unit = "site" does not apply'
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


def check_calibration(plan: Plan) -> None:
    if not (rounds := plan.training.calibration_rounds):
        return
    if plan.task.kind not in CLASSIFIERS or plan.unit == "site":
        raise VeilfedError(
            "training.calibration_rounds is for a classifier whose unit of privacy is a record "
            "or a person. Remove it."
        )
    if rounds >= plan.rounds:
        raise VeilfedError(
            f"training.calibration_rounds is {rounds}, which leaves none of the {plan.rounds} "
            "rounds to train in. Lower it."
        )


def counts_steps(plan: Plan) -> bool:
    """Whether the gate counts a strategy's calls. A whole site's update is one, however made."""
    return plan.unit != "site"
