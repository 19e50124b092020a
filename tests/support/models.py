"""Plans, learners and records for the tests of models."""

import textwrap

import numpy as np

from veilfed.data.records import Records
from veilfed.models.learner import TorchLearner
from veilfed.plan.loading import load_plan


def plan_for(shape=(5,), folder=None, task=None, **model):
    plan = load_plan({"task": {"classes": 3, "shape": shape, **(task or {})}, "model": model})
    return plan if folder is None else plan.model_copy(update={"folder": folder})


def learner_for(module=None, shape=(5,), seed=0, loss=None, **options):
    return TorchLearner(plan_for(shape, **options), seed, module, loss)


def random_records(shape=(5,), count=6, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(count, *shape)).astype(np.float32)
    return Records(inputs, rng.integers(classes, size=count))


def nearby(learner, seed=0):
    """Weights a little way from the start, where no layer is zero."""
    start = learner.start()
    return start + 0.05 * np.random.default_rng(seed).normal(size=start.size).astype(np.float32)


def assert_each_unit_moves_the_sum_by_the_clip(learner, records, clip=0.01):
    """Leaves out each unit in turn. The clip is so small that every one reaches it."""
    at, units = nearby(learner), np.arange(records.units)
    whole = learner.gradient_sum(at, learner.prepare(records), clip, 0)
    for unit in units:
        rest = learner.prepare(records.select_units(units != unit))
        moved = np.linalg.norm(whole - learner.gradient_sum(at, rest, clip, 0))
        assert 0.99 * clip < moved <= 1.0001 * clip


def write_code(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
