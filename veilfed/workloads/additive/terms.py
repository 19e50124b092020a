"""What an additive model asks of each site, and which settings do not apply to it."""

from veilfed.agreement.terms import Demand
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.workloads.training.terms import check_calibration

LEAST_ROUNDS = 5


def additive_demand(plan: Plan) -> Demand:
    aggregation, boosted = plan.aggregation, plan.rounds - (plan.training.calibration_rounds or 0)
    unfit = {
        "aggregation.strategy": aggregation.strategy != "fedavg",
        "aggregation.weights": aggregation.weights not in (None, "size"),
        "aggregation.asynchronous": aggregation.asynchronous,
        "aggregation.compression": aggregation.compression != "none",
        "aggregation.bits": aggregation.bits != 32,
        "privacy.unit": plan.unit == "site",
        "model.weights": plan.model.weights,
        "site_models": plan.site_models,
    }
    for key in (key for key, is_stated in unfit.items() if is_stated):
        raise VeilfedError(
            f"An additive model is made from plain sums over all records, so {key} does not "
            "apply. Remove it."
        )
    check_calibration(plan)
    if boosted < LEAST_ROUNDS:
        raise VeilfedError(
            f"An additive model needs at least {LEAST_ROUNDS} rounds beside those that calibrate "
            f"it, and this plan leaves it {boosted}. Raise rounds, or leave it out."
        )
    return Demand(lambda size: (1.0, 1), 1.0, plan.privacy.max_releases)
