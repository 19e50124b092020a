"""How long a training's work takes on this machine, going by made-up records."""

import math
import time
from collections.abc import Callable

from dp.randomness import Randomness
from veilfed.agreement.terms import RunTerms
from veilfed.data.records import Records
from veilfed.models.learner import TorchLearner
from veilfed.workloads.pacing import MadeUp
from veilfed.workloads.training.terms import local_work

FIRST_ROWS, ENOUGH_SECONDS = 8, 0.1


def feature_seconds(terms: RunTerms, learner: TorchLearner) -> float:
    """For one unit."""
    if not learner.has_features:
        return 0.0
    made_up, most = MadeUp(learner.example(), terms.plan.most_rows), max(terms.sizes.values())
    return _seconds(learner.prepare, made_up, most) / most


def training_seconds(terms: RunTerms, learner: TorchLearner, tested: int = 0) -> dict[str, float]:
    """Of each site's steps and scores in the whole run; and under "", of tests on so many units."""
    plan, sizes, at = terms.plan, terms.sizes, learner.start()
    made_up = MadeUp(learner.prepare(learner.example()), plan.most_rows)
    clip = plan.privacy.clip if plan.clips_units else None
    batch, most = min(plan.training.batch_size, max(sizes.values())), max(sizes.values())

    def step(records: Records) -> None:
        learner.gradient_sum(at, records, clip, 0)
        Randomness.seeded(0).normal(at.size)

    stepping = _seconds(step, made_up, batch) / batch
    scoring = _seconds(lambda records: learner.outputs(at, records), made_up, most) / most
    releases = plan.rounds * terms.quorum.cohort / len(sizes)
    found = {"": scoring * tested * math.ceil(plan.rounds / plan.training.evaluate_every)}
    for site, size in sizes.items():
        rate, steps = local_work(plan, sizes, size)
        scores = terms.site(site).validations_in(math.ceil(releases))
        scored = scores * (terms.demand.validation_share or 1)
        found[site] = size * (releases * steps * rate * stepping + scored * scoring)
    return found


def _seconds(work: Callable[[Records], object], made_up: MadeUp, units: int) -> float:
    """Scaled up from the fewest units that take a measurable time."""
    count = min(math.ceil(FIRST_ROWS / made_up.most_rows), units)
    while True:
        records = made_up.units(count, is_slowest=False)
        work(records)  # the first call also checks its size of chunk
        start = time.perf_counter()
        work(records)
        taken = time.perf_counter() - start
        if count == units or taken > ENOUGH_SECONDS:
            return taken * units / count
        count = min(4 * count, units)
