"""Membership inference on the final model: a low loss suggests a member (Yeom et al., 2018)."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from dp.randomness import Randomness
from dp.sgd.objective import Loss
from veilfed.attacks.bounds import CONFIDENCE
from veilfed.attacks.choices import Attack, Unfit
from veilfed.attacks.observed import ObservedSimulation
from veilfed.data.records import Records, join_records
from veilfed.reports.membership import most_found
from veilfed.simulation.simulation import Simulation

OUTSIDER_SHARE = 0.2
# No more than about this many members, and as many outsiders, are scored.
MOST_SCORED = 5000
LEAST_SCORED = 5
FALSE_ALARMS = 0.01


@dataclass(frozen=True)
class MembershipAttack:
    members: int
    outsiders: int
    auc: float
    auc_margin: float
    false_alarms: float
    found: float
    found_at_most: float | None  # what the run's epsilon allows any attacker; None without privacy


def infer_membership(
    original: Simulation, seed: int, model: object = None, loss: Loss | None = None
) -> MembershipAttack:
    """Train again without some of each site's units, and try to tell those from the rest.

    A test file may differ from the training data in ways that have nothing to do with membership.
    """
    data, randomness = original.data, Randomness.seeded(seed).derive("membership")
    total = sum(records.units for records in data.sites.values())
    share = min(OUTSIDER_SHARE, MOST_SCORED / total)
    trained, members, outsiders = {}, [], []
    for site, records in data.sites.items():
        draws = randomness.derive(site).uniform(records.units)
        outside = (draws < share) & (draws < draws.max())  # a site keeps at least one unit
        trained[site] = records.select_units(~outside)
        outsiders.append(records.select_units(outside))
        members.append(records.select_units(~outside & (draws > 1 - MOST_SCORED / total)))
    if min(sum(part.units for part in side) for side in (members, outsiders)) < LEAST_SCORED:
        raise Unfit(Attack.MEMBERSHIP, f"the sites hold too few units, {total} in all")
    run = ObservedSimulation(
        original.plan, seed=seed, model=model, loss=loss, data=replace(data, sites=trained)
    )
    claims = list(run.play()["sites"].values())
    scores = [_scores(run, join_records(side)) for side in (members, outsiders)]
    # A sure model gives many records a loss of exactly zero, so a coin breaks ties.
    coins = randomness.derive("ties", 0).uniform(sum(map(len, scores)))
    ranks = np.lexsort((coins, np.concatenate(scores))).argsort() + 1
    inside, outside = np.split(ranks, [len(scores[0])])

    pairs = len(inside) * len(outside)
    auc = (inside.sum() - len(inside) * (len(inside) + 1) / 2) / pairs
    # The spread of the AUC when there is nothing to find.
    margin = ndtri((1 + CONFIDENCE) / 2) * math.sqrt((len(inside) + len(outside) + 1) / 12 / pairs)
    # A fresh outsider passes the k-th highest of n with chance k / (n + 1).
    rank = max(1, math.floor(FALSE_ALARMS * (len(outside) + 1)))
    false_alarms = rank / (len(outside) + 1)
    limit = None
    if run.plan.privacy.enabled:
        epsilon = max(claim["epsilon"] or 0.0 for claim in claims)
        limit = most_found(epsilon, run.plan.privacy.delta, false_alarms)
    found = float(np.mean(inside > np.sort(outside)[-rank]))
    return MembershipAttack(
        len(inside), len(outside), float(auc), float(margin), false_alarms, found, limit
    )


def _scores(run: ObservedSimulation, records: Records) -> np.ndarray:
    """Higher for a likelier member. A person takes the mean of their rows."""
    losses = np.nan_to_num(run.final_losses(records).astype(np.float64), nan=np.inf)
    if records.owners is None:
        return -losses
    return -np.bincount(records.owners, losses) / np.bincount(records.owners)
