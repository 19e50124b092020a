import numpy as np
import pytest
from sklearn.datasets import load_digits

import veilfed
from tests.support.patients import patients_task
from veilfed.plan.defaults import with_defaults
from veilfed.plan.loading import load_plan
from veilfed.plan.plan import Plan


def filled(size=1000, shape=(5,), **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    plan = load_plan({"task": {"classes": 2, "shape": shape}}, overrides)
    return with_defaults(plan, dict.fromkeys("abcd", size))


def distance(plan):
    return plan.training.learning_rate * plan.training.local_steps * plan.privacy.clip


@pytest.mark.parametrize(
    ("shape", "name"),
    [((5,), "mlp"), ((1, 8, 8), "mlp"), ((28, 28), "scattering"), ((3, 32, 32), "scattering")],
)
def test_the_input_picks_the_model(shape, name):
    assert filled(shape=shape).model.name == name


def test_more_records_or_budget_buy_more_training():
    base = distance(filled())
    assert distance(filled(2000)) == pytest.approx(2 * base, rel=0.1)
    assert distance(filled(privacy__epsilon=1)) < base / 2
    assert distance(filled(privacy__clip=0.1)) == pytest.approx(base, rel=0.1)


def test_a_stated_learning_rate_leaves_the_rest_plain():
    training = filled(training__learning_rate=0.3, privacy__noise="shared").training
    assert (training.learning_rate, training.batch_size) == (0.3, 64)
    assert (training.momentum, training.averaging, training.local_steps) == (0, 0, 1)


@pytest.mark.parametrize(("strategy", "optimizer"), [("fedavg", "adam"), ("scaffold", "sgd")])
def test_plain_regression_uses_adam_where_the_strategy_allows(strategy, optimizer):
    task = {"kind": "regression", "range": [0, 1], "shape": [5]}
    plan = filled(task=task, privacy__enabled=False, aggregation__strategy=strategy)
    assert plan.training.optimizer == optimizer


def test_stated_values_stay():
    plan = filled(rounds=7, training__batch_size=9, training__momentum=0, privacy__noise="shared")
    assert (plan.rounds, plan.training.batch_size, plan.training.momentum) == (7, 9, 0)


@pytest.mark.parametrize("size", [1, 10**9])
@pytest.mark.parametrize("epsilon", [1e-30, 1000])
@pytest.mark.parametrize("clip", [1e-12, 1e12])
def test_extreme_plans_get_valid_values(size, epsilon, clip):
    plan = filled(size, privacy__epsilon=epsilon, privacy__clip=clip)
    assert Plan.model_validate(plan.model_dump()).training == plan.training


@pytest.mark.parametrize(
    "privacy", [{}, {"noise": "shared"}, {"enabled": False}], ids=["local", "shared", "off"]
)
def test_naming_task_and_data_gives_a_good_model(tmp_path, privacy):
    digits = load_digits()
    data = (digits.data / 16).astype(np.float32), digits.target
    plan = {"task": {"classes": 10}, "privacy": privacy, "simulation": {"sites": 3}}
    assert veilfed.simulate(plan, tmp_path, seed=0, data=data)["test"]["accuracy"] > 0.85


@pytest.mark.parametrize(
    "size, changes, clip, pieces",
    [
        (5000, {}, 4, 24),
        (100, {}, 3, 0),
        (100, {"task.decision_threshold": 0.04}, 8, 0),
        (5000, {"task.decision_threshold": 0.04}, 4, 24),
        (5000, {"privacy.clip": 1, "model.pieces": 0}, 1, 0),
        (5000, {"model.name": "mlp"}, 4, 0),
        (5000, {"training.learning_rate": 0.5}, 1, 0),
    ],
)
def test_a_tables_clip_and_curves_follow_from_public_facts(size, changes, clip, pieces):
    plan = with_defaults(load_plan({"task": patients_task()}, changes), dict.fromkeys("abcd", size))
    assert (plan.privacy.clip, plan.model.pieces) == (clip, pieces)
    assert plan.training.calibration_rounds == (6 if clip == 8 else 4)
