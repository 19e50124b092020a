"""Pooled accuracy and its interval."""

import numpy as np
import pytest
from scipy.stats import binomtest

import veilfed
from tests.support.federation import blobs, site_data, small_plan
from veilfed.workloads.progress import Answers, pooled


@pytest.mark.parametrize(
    ("size", "accuracy", "noise"),
    [(185, 0.8, 9.5), (20, 0.6, 15), (5000, 0.99, 14), (100, 0.5, 0), (750_000, 0.8, 14)],
)
def test_the_interval_covers_sampling_and_noise_together(size, accuracy, noise):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        right = rng.binomial(size, accuracy, 4)
        counts = np.column_stack([right, size - right]) + rng.normal(0, noise, (4, 2))
        found = pooled([Answers(3, *pair, noise) for pair in counts])
        assert 0 <= found["low"] <= found["value"] <= found["high"] <= 1
        covered.append(found["low"] <= accuracy <= found["high"])
    assert 0.93 < np.mean(covered) < (0.97 if size > 20 else 1)


def test_counts_that_noise_made_negative_give_a_wide_interval():
    assert 0.85 < pooled([Answers(3, 450, -60, 27)])["low"] < 0.92
    for right, wrong in ((-5, -5), (20, 10)):
        found = pooled([Answers(3, right, wrong, 20)])
        assert (found["low"], found["high"]) == (0, 1)


def test_without_noise_the_interval_is_wilsons():
    found = pooled([Answers(4, 30, 5, 0), Answers(7, 10, 5, 0)])
    expected = binomtest(40, 50).proportion_ci(method="wilson")
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=1e-9)
    assert (found["value"], found["sites"], found["first_round"], found["last_round"]) == (
        0.8,
        2,
        3,
        6,
    )


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("strategy", ["fedavg", "feddaaw"])
def test_a_runs_last_score_is_the_accuracy_on_fresh_records(tmp_path, classes, strategy):
    plan = small_plan(rounds=20, task__classes=classes, aggregation__strategy=strategy)
    data, test = site_data(classes=classes), blobs(20_000, classes=classes)
    summary = veilfed.simulate(plan, tmp_path, seed=1, data=data, test=test)
    found = pooled([site.answers[-1] for site in veilfed.audit_folder(tmp_path).sites.values()])
    assert found["low"] < summary["test"]["accuracy"] < found["high"] < found["low"] + 0.15
    assert (found["sites"], found["first_round"]) == (4, 19)
