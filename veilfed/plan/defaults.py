"""Defaults that depend on the rest of the plan, or on the sites' declared sizes.

With privacy, the noise that training leaves in each weight is about

    learning rate * clip * steps / signal,    signal = mu * records / sqrt(noise copies),

whatever the batch size, where mu is the budget as a Gaussian shift. Each kind of model does best
at a certain level of that noise, over a wide range of data sizes and budgets. So the learning rate
is set to reach that level, and where a stable rate falls short, sites take more steps.
"""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from veilfed.plan.model import builtin_for
from veilfed.plan.plan import Plan
from veilfed.plan.quorum import quorum_for
from veilfed.plan.task import TaskPlan

CLASSIFIERS = ("classification", "multilabel")
EVALUATIONS, ADDITIVE_EVALUATIONS = 50, 10
ONE_STEP_ROUNDS = 150
ONE_STEP_MOMENTUM = 0.9
LEAST_STEPS, MOST_PRIVATE_STEPS, MOST_PLAIN_STEPS = 5, 25, 50
LEAST_BATCH, MOST_BATCH = 32, 1024
# Batches grow until the noise multiplier is about this. Below it, the same budget buys less.
NOISE_MULTIPLIER = 2.5
# The final model is a moving average over about this share of the rounds.
AVERAGED_SHARE = 0.1
# FedDAAW's scores get the share of the budget at which the noise on a count is this share of the
# median site. With few classes, sound and faulty sites lie closer together.
COUNT_NOISE, COUNT_NOISE_FEW_CLASSES = 0.09, 0.04
LEAST_SCORE_SHARE, MOST_SCORE_SHARE = 0.04, 0.15
USUAL_SCORES = 6
# A classifier calibrates in a tenth of its rounds. Past this many, a twentieth is enough.
USUAL_CALIBRATION_ROUNDS, LEAST_ROUNDS_TO_CALIBRATE = 4, 5
# It takes a sixth for an outcome this rare, whose cases are not many times their noise.
RARE, FEW_CASES = 0.25, 100
# An additive model takes more rounds with more signal, as each must stand out from its own noise.
LEAST_ADDITIVE_ROUNDS, MOST_ADDITIVE_ROUNDS = 10, 40
# The default model for a table cuts each number's range into as many pieces as the signal can fit.
LEAST_PIECES, MOST_PIECES, MOST_CURVE_INPUTS = 11, 24, 512
# This clip ranks best on a table, but cuts a rare outcome's gradients by up to half. Where its
# cases are too few for calibration to make up for that, the clip is larger.
TABLE_CLIP, SURVIVAL_CLIP = 4.0, 3.0
CASES_TO_CALIBRATE = 30
# With this little signal, weights stay small, and so do their gradients.
SMALL_TABLE_SIGNAL, SMALL_TABLE_CLIP = 300, 3.0


@dataclass(frozen=True)
class Profile:
    weight_noise: float
    clipped_rate: float  # the largest stable learning rate at a clip of 1
    plain_rate: float  # without clipping
    regression_rate: float  # without clipping, where the loss's gradient has no bound
    adam_rate: float


PROFILES = {
    "linear": Profile(0.5, 1.0, 0.2, 0.02, 0.01),
    "mlp": Profile(0.18, 0.8, 0.2, 0.05, 0.01),
    "table classifier": Profile(0.22, 0.8, 0.2, 0.05, 0.01),
    "curved regression": Profile(0.3, 0.8, 0.2, 0.05, 0.01),
    "linear survival": Profile(0.2, 1.0, 0.2, 0.02, 0.01),
    "cnn": Profile(0.05, 1.0, 0.1, 0.02, 0.003),
    "scattering": Profile(0.2, 12.0, 1.0, 0.015, 0.01),
    "text": Profile(0.3, 6.0, 1.0, 0.1, 0.02),
    "backbone": Profile(0.2, 12.0, 1.0, 0.03, 0.01),
    "unet": Profile(0.3, 1.0, 0.1, 0.02, 0.003),
    "sequence": Profile(0.1, 0.8, 0.2, 0.05, 0.01),
    "module": Profile(0.1, 0.5, 0.1, 0.02, 0.003),
}


def with_defaults(plan: Plan, sizes: Mapping[str, int]) -> Plan:
    """Fill in what the plan leaves unsaid, from public values alone."""
    model = plan.model
    unchosen = not (model.name or model.is_loaded)
    if unchosen:
        plan = plan.with_values("model", name=builtin_for(plan.task))
    if plan.study_table:
        # An older run's own lack of a rule arrives as stated.
        unstated = plan.evaluation and "decision_weights" not in plan.task.model_fields_set
        return _with_decision(plan) if unstated else plan
    if plan.model.name == "additive":
        return _for_additive(plan, sizes)
    if plan.one_step_rounds and "rounds" not in plan.model_fields_set:
        plan = plan.model_copy(update={"rounds": ONE_STEP_ROUNDS})
    plan = _with_calibration(plan, sizes)
    plan = _unless_stated(plan, evaluate_every=math.ceil(plan.rounds / EVALUATIONS))
    if plan.one_step_rounds:
        plan = _unless_stated(plan, local_steps=1)
    plan = _with_draw(_with_score_share(plan, statistics.median(sizes.values())))
    if plan.task.kind == "survival" and plan.clips_units:
        plan = _unless_stated(plan, "privacy", clip=SURVIVAL_CLIP)
    # Whoever gives a learning rate has tuned it for the plain values of the other settings.
    if "learning_rate" in plan.training.model_fields_set:
        return plan
    kind = "backbone" if model.backbone and not model.top_blocks else plan.model.name or "module"
    profile = PROFILES[kind]
    if plan.model.hidden and kind in ("scattering", "text", "backbone"):
        profile = PROFILES["mlp"]
    if plan.model.name in ("linear", "mlp") and plan.task.columns:
        plan = _with_pieces(plan, sizes) if unchosen else plan
        plan, profile = _for_table(plan, profile, sizes)
    plan = _unless_stated(plan, averaging=round(1 - 1 / max(1, AVERAGED_SHARE * plan.rounds), 4))
    if _suits_adam(plan):
        plan = _unless_stated(plan, optimizer="adam")
    if plan.one_step_rounds and plan.training.optimizer == "sgd":
        plan = _unless_stated(plan, momentum=ONE_STEP_MOMENTUM)
    mean_size = sum(sizes.values()) / len(sizes)
    if plan.clips_units:
        plan = _private_training(plan, profile, mean_size, sizes)
    else:
        plan = _plain_training(plan, profile, mean_size)
    if plan.training.optimizer == "adam":
        return plan.with_values("training", learning_rate=profile.adam_rate)
    return plan


def _for_additive(plan: Plan, sizes: Mapping[str, int]) -> Plan:
    plan = _unless_stated(plan, "aggregation", strategy="fedavg")
    if "rounds" not in plan.model_fields_set:
        rounds = MOST_ADDITIVE_ROUNDS
        if plan.privacy.enabled:
            rounds = min(max(round(math.sqrt(_signal(plan, sizes))), LEAST_ADDITIVE_ROUNDS), rounds)
        plan = plan.model_copy(update={"rounds": rounds})
    plan = _unless_stated(plan, evaluate_every=math.ceil(plan.rounds / ADDITIVE_EVALUATIONS))
    return _with_draw(_with_calibration(plan, sizes))


def _with_calibration(plan: Plan, sizes: Mapping[str, int]) -> Plan:
    if plan.task.kind not in CLASSIFIERS:
        return plan
    count = 0
    if plan.clips_units and plan.rounds >= LEAST_ROUNDS_TO_CALIBRATE:
        count = max(1, min(plan.rounds // 10, USUAL_CALIBRATION_ROUNDS), plan.rounds // 20)
        rate = _rarer_rate(plan.task)
        if rate < RARE and rate * _signal(plan, sizes) < FEW_CASES:
            count = max(count, plan.rounds // 6)
    if plan.training.calibration_rounds is None:
        plan = plan.with_values("training", calibration_rounds=count)
    return _with_decision(plan)


def _with_decision(plan: Plan) -> Plan:
    """Class weights no longer bend the chances, so the decision has to take them in."""
    task = plan.task
    if task.decision_threshold or task.decision_weights:
        return plan
    return plan.with_values("task", decision_weights=task.class_weights)


def _with_pieces(plan: Plan, sizes: Mapping[str, int]) -> Plan:
    numbers = sum(column.range is not None for column in plan.task.columns.values())
    if not numbers or "pieces" in plan.model.model_fields_set or plan.model.weights:
        return plan
    # Without privacy, the records' own chance limits the detail about as a shift of 1 does.
    signal = _signal(plan, sizes) if plan.privacy.enabled else sum(sizes.values()) / 2
    rate = _rarer_rate(plan.task)  # a rare outcome has less to tell
    signal *= 2 * math.sqrt(rate * (1 - rate))
    pieces = min(round(math.sqrt(signal / numbers)), MOST_PIECES, MOST_CURVE_INPUTS // numbers)
    usable = pieces >= LEAST_PIECES and plan.unit != "site" and plan.task.kind != "survival"
    return plan.with_values("model", pieces=pieces if usable else 0)


def _for_table(plan: Plan, profile: Profile, sizes: Mapping[str, int]) -> tuple[Plan, Profile]:
    task, is_mlp = plan.task, plan.model.name == "mlp"
    if task.kind == "regression" and plan.model.pieces and is_mlp:
        return plan, PROFILES["curved regression"]
    if task.kind == "regression" or not plan.clips_units:
        return plan, profile
    if task.kind == "survival":
        return plan, profile if is_mlp else PROFILES["linear survival"]
    plan = _unless_stated(plan, "privacy", clip=_table_clip(task, _signal(plan, sizes)))
    return plan, PROFILES["table classifier"] if is_mlp else profile


def _table_clip(task: TaskPlan, signal: float) -> float:
    rate = _rarer_rate(task)
    if rate * signal >= CASES_TO_CALIBRATE and signal >= SMALL_TABLE_SIGNAL:
        return TABLE_CLIP
    return float(
        round(min(max(1.5 + 2 * math.log(1 / rate - 1), SMALL_TABLE_CLIP), 2 * TABLE_CLIP))
    )


def _rarer_rate(task: TaskPlan) -> float:
    """The plan's threshold is all that is public about how rare the outcome is."""
    return min(usual := task.yes_from or 0.5, 1 - usual)


def _with_score_share(plan: Plan, median_size: float) -> Plan:
    privacy, aggregation = plan.privacy, plan.aggregation
    if not plan.clips_units or (privacy.score_share, privacy.validation_share) != (None, None):
        return plan
    share = LEAST_SCORE_SHARE  # enough to show the progress of all sites together
    if (aggregation.weights or aggregation.strategy) in ("feddaaw", "feddaaw-paper"):
        noise = (
            COUNT_NOISE_FEW_CLASSES if plan.task.has_few_classes else COUNT_NOISE
        ) * median_size
        needed = USUAL_SCORES / max(_shift(plan) * noise, 1) ** 2
        share = min(max(needed, share), MOST_SCORE_SHARE)
    return plan.with_values("privacy", score_share=round(share, 2))


def _with_draw(plan: Plan) -> Plan:
    """Without a budget there is nothing to get through, and the paper has a draw of its own."""
    aggregation = plan.aggregation
    paper = (aggregation.weights or aggregation.strategy) == "feddaaw-paper"
    usual = "rotation" if plan.privacy.enabled and not paper else "independent"
    return plan.with_values("aggregation", draw=aggregation.draw or usual)


def _shift(plan: Plan) -> float:
    """The shift whose zero-concentrated bound gives this budget: near enough for a default."""
    tail = -math.log(plan.privacy.delta)
    return math.sqrt(2 * (tail + plan.privacy.epsilon)) - math.sqrt(2 * tail)


def _suits_adam(plan: Plan) -> bool:
    """Unclipped regression is stable only at SGD rates that learn little. Strategies other than a
    plain mean may count on SGD's steps."""
    plain_mean = plan.aggregation.strategy in ("fedavg", "feddaaw", "feddaaw-paper")
    unclipped = not plan.privacy.enabled and plan.task.kind == "regression"
    return unclipped and plain_mean and "momentum" not in plan.training.model_fields_set


def _signal(plan: Plan, sizes: Mapping[str, int]) -> float:
    cohort = min(plan.aggregation.cohort or len(sizes), len(sizes))
    copies = _noise_copies(plan, sizes, cohort) * len(sizes) / cohort
    return _shift(plan) * sum(sizes.values()) / math.sqrt(copies)


def _private_training(
    plan: Plan, profile: Profile, mean_size: float, sizes: Mapping[str, int]
) -> Plan:
    privacy, sites, mu = plan.privacy, len(sizes), _shift(plan)
    cohort = min(plan.aggregation.cohort or sites, sites)
    distance = (
        profile.weight_noise * _signal(plan, sizes) / privacy.clip
    )  # learning rate times steps
    stable = max(profile.clipped_rate / privacy.clip, _plain_rate(plan, profile))

    needed = math.ceil(distance / stable / plan.rounds)
    plan = _unless_stated(plan, local_steps=min(max(needed, LEAST_STEPS), MOST_PRIVATE_STEPS))
    if plan.training.local_epochs is None:
        site_steps = plan.rounds * plan.training.local_steps * cohort / sites
        batch = mean_size * min(1, NOISE_MULTIPLIER * mu / math.sqrt(site_steps))
        plan = _unless_stated(plan, batch_size=min(max(round(batch), LEAST_BATCH), MOST_BATCH))
    steps = plan.rounds * plan.training.steps_for(math.ceil(mean_size))
    rate = min(distance / steps * (1 - plan.training.momentum), stable * _momentum_share(plan))
    return plan.with_values("training", learning_rate=_rounded(rate))


def _plain_training(plan: Plan, profile: Profile, mean_size: float) -> Plan:
    epoch = round(mean_size / plan.training.batch_size)
    plan = _unless_stated(plan, local_steps=min(max(epoch, LEAST_STEPS), MOST_PLAIN_STEPS))
    rate = _plain_rate(plan, profile) * _momentum_share(plan)
    return plan.with_values("training", learning_rate=_rounded(rate))


def _plain_rate(plan: Plan, profile: Profile) -> float:
    return profile.regression_rate if plan.task.kind == "regression" else profile.plain_rate


def _momentum_share(plan: Plan) -> float:
    """Momentum lengthens steps but also damps oscillation, so the rate need fall only so far."""
    return math.sqrt(1 - plan.training.momentum**2)


def _noise_copies(plan: Plan, sites: Collection[str], cohort: int) -> float:
    """The variance in a round's sum, as a multiple of pooled DP-SGD's."""
    if not plan.shares_noise:
        return cohort
    return cohort / quorum_for(plan, sites).honest


def _unless_stated(plan: Plan, table: str = "training", **values: Any) -> Plan:
    """Values that are set here count as stated from then on."""
    stated = getattr(plan, table).model_fields_set
    return plan.with_values(table, **{k: v for k, v in values.items() if k not in stated})


def _rounded(rate: float) -> float:
    # Two figures: the plan stays readable, and the last bit of a logarithm does not reach it.
    return min(max(float(f"{rate:.2g}"), 1e-12), 1e6)
