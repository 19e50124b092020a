"""A site's privacy terms, worked out from the plan and the declared sizes alone."""

import math
from collections.abc import Mapping

from dp.accountant import calibrate
from dp.mechanism import Mechanism
from dp.terms import Terms
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.plan.quorum import quorum_for
from veilfed.workloads.training.terms import private_steps, weighting_class

# By default a site's validation budget is spread over no more releases than this.
VALIDATION_RELEASES = 50
FAILED_ATTEMPT_SHARE = 0.02
# Standard deviations of a site's count of joins that the default cap allows for.
LUCK = 1.5
# Without privacy nothing is spent, so no site ever retires.
NO_CAP = 10**9


def release_cap(plan: Plan, sites: Mapping[str, int]) -> int:
    """How many releases a site makes before it retires."""
    if not plan.privacy.enabled:
        return NO_CAP
    if plan.privacy.max_releases:
        return plan.privacy.max_releases
    chance = quorum_for(plan, sites).cohort / len(sites)
    expected = plan.rounds * chance
    joins = min(plan.rounds, math.ceil(expected + LUCK * math.sqrt(expected * (1 - chance))))
    return joins + math.ceil(FAILED_ATTEMPT_SHARE * joins)


def sampling_rate(plan: Plan, sizes: Mapping[str, int], site: str) -> float:
    """The chance that a step takes a given record or person."""
    declared = sum(sizes.values()) / len(sizes) if plan.one_step_rounds else sizes[site]
    return plan.training.sampling_rate(declared)


def local_steps(plan: Plan, declared_size: int) -> int:
    return 1 if plan.one_step_rounds else plan.training.steps_for(declared_size)


def site_terms(plan: Plan, sizes: Mapping[str, int], site: str) -> Terms:
    """`plan` is an agreement's, with its defaults filled in."""
    privacy, quorum, cap = plan.privacy, quorum_for(plan, sizes), release_cap(plan, sizes)
    steps = private_steps(plan, local_steps(plan, sizes[site]))
    rate, sensitivity = sampling_rate(plan, sizes, site), privacy.clip
    if plan.unit == "site":
        # The coordinator picks the cohort, so the sampling of sites amplifies nothing.
        rate, steps = 1.0, 1
        # One record can turn a clipped update around. Twice the clip covers any change at all.
        sensitivity *= 2

    def noise(rate: float, steps: int) -> float:
        return calibrate(privacy.epsilon, privacy.delta, rate, steps) if privacy.enabled else 0.0

    shares = quorum.honest if plan.shares_noise else 1
    train = Mechanism("train", rate, noise(rate, cap * steps), sensitivity, shares)
    if not validates(plan):
        return Terms(privacy.delta, cap, train, steps)
    every = privacy.validate_every or math.ceil(min(cap, plan.rounds) / VALIDATION_RELEASES)
    validation = Mechanism("validation", 1.0, noise(1.0, math.ceil(cap / every)), 1.0)
    return Terms(privacy.delta, cap, train, steps, validation, every)


def validates(plan: Plan) -> bool:
    """Whether sites hold out validation records and release accuracy."""
    if plan.privacy.validation_share == 0 and weighting_class(plan).uses_signals:
        raise VeilfedError(
            "FedDAAW weights sites by their validation accuracy, but privacy.validation_share "
            'is 0. Raise it, or use strategy = "fedavg".'
        )
    return plan.privacy.validation_share > 0 and plan.unit != "site"
