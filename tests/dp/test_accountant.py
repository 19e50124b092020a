import math
import tracemalloc

import dp_accounting
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from dp import accountant, privacy_loss
from dp.accountant import Release, calibrate, epsilon
from dp.errors import BudgetError, DpError
from dp.gaussian import gaussian_epsilon

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def spend(rate, noise, steps, delta=1e-5):
    return epsilon([Release("train", rate, noise, steps)], delta)


def stock(mechanisms, delta, reference):
    for rate, noise, steps in mechanisms:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        reference.compose(event, steps)
    return reference.get_epsilon(delta)


def powers(low, high):
    return st.floats(math.log10(low), math.log10(high)).map(lambda power: 10**power)


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "expected"),
    [
        (0.01, 0.7, 120, 2.46124),
        (1, 0.7, 2, 10.12249),
        (0.0025, 1.3, 6000, 0.64011),
        (0.04, 1.5, 2250, 6.76879),
    ],
)
def test_reference_values(rate, noise, steps, expected):
    assert expected - 1e-5 <= spend(rate, noise, steps) <= expected * 1.0005


@pytest.mark.parametrize(
    ("mechanisms", "delta"),
    [
        ([(0.3, 6.0, 200)], 1e-5),
        ([(0.5, 2.0, 1)], 1e-3),
        ([(0.99, 3.0, 7)], 1e-9),
        ([(0.02, 1.1, 300), (0.2, 4.0, 30)], 1e-6),
        ([(0.05, 2.0, 100), (1, 9.0, 5)], 1e-5),
    ],
)
def test_agrees_with_stock_dp_accounting(mechanisms, delta):
    ours = epsilon([Release("train", *mechanism) for mechanism in mechanisms], delta)
    theirs = stock(mechanisms, delta, dp_accounting.pld.PLDAccountant())
    assert theirs * (1 - 1e-5) <= ours <= theirs * 1.001


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("rate", "noise", "steps"), [(0.04, 1.46, 480), (0.3, 6.0, 200)])
def test_agrees_with_opacus(rate, noise, steps):
    from opacus.accountants import PRVAccountant

    reference = PRVAccountant()
    reference.history = [(noise, rate, steps)]
    upper = reference.get_epsilon(1e-5, eps_error=0.01)
    assert upper - 0.021 <= spend(rate, noise, steps) <= upper


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(powers(0.3, 300), powers(1, 1e5), powers(1e-10, 1e-3))
def test_the_grid_never_falls_below_the_exact_gaussian(noise, steps, delta):
    exact = gaussian_epsilon(math.sqrt(int(steps)) / noise, delta)
    composed = privacy_loss.sampled_epsilon({(1.0, noise): int(steps)}, delta)
    assert exact <= composed <= exact * 1.02


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(powers(1e-3, 0.99), powers(0.2, 30))
def test_one_sampled_step_is_just_above_its_closed_form(rate, noise):
    def excess(loss):
        x = noise**2 * math.log1p(math.expm1(loss) / rate) + 0.5
        without, within = stats.norm.sf([x, x - 1], scale=noise)
        return rate * within - (math.expm1(loss) + rate) * without - 1e-6

    exact = optimize.brentq(excess, 0, 100, xtol=1e-14)
    assert exact <= spend(rate, noise, 1, 1e-6) <= exact * 1.005


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(powers(1e-6, 1), powers(0.04, 1e3), st.sampled_from(["remove", "add"]))
def test_one_steps_curve_is_dp_accountings(rate, noise, adjacency):
    stock = dp_accounting.pld.privacy_loss_mechanism
    curve = stock.GaussianPrivacyLoss(
        noise, sampling_prob=rate, adjacency_type=stock.AdjacencyType[adjacency.upper()]
    )
    points = [sign * size for sign in (-1, 1) for size in np.geomspace(1.1e-8, 300, 40)]
    ours = [privacy_loss.step_delta((rate, noise), adjacency, point) for point in points]
    assert ours == pytest.approx(curve.get_delta_for_epsilon(points), rel=1e-8, abs=1e-15)


def test_the_exact_gaussian_is_dp_accountings():
    for noise in (0.05, 1.0, 40.0):
        theirs = dp_accounting.get_epsilon_gaussian(noise, 1e-7)
        assert spend(1, noise, 1, 1e-7) == pytest.approx(theirs, rel=1e-8)


def test_a_delta_below_the_transforms_precision_gets_the_renyi_bound():
    ours = spend(0.01, 2.0, 5000, 1e-15)
    theirs = stock([(0.01, 2.0, 5000)], 1e-15, dp_accounting.rdp.RdpAccountant())
    assert ours == pytest.approx(theirs, rel=0.05)
    assert ours > spend(0.01, 2.0, 5000, 1e-10)


@pytest.mark.parametrize(("rate", "steps"), [(0.017, 1100), (0.3, 200), (1, 40)])
def test_epsilon_rises_with_each_step_up_to_the_target(rate, steps):
    noise = calibrate(3, 1e-5, rate, steps)
    curve = [spend(rate, noise, count) for count in range(steps + 1)]
    assert curve[0] == 0 and np.all(np.diff(curve) > 0)
    assert 2.99 < curve[-1] < 3


def test_epsilon_rises_where_the_grid_is_made_anew():
    for power in range(10, 20, 3):
        assert spend(1e-4, 0.7, 2**power) < spend(1e-4, 0.7, 2**power + 1)


@pytest.mark.parametrize("target", [0.05, 3, 1000])
@pytest.mark.parametrize(
    ("records", "steps"), [(10, 1), (100, 1000), (10**4, 10**5), (10**7, 10**6)]
)
def test_calibration_is_tight_over_the_whole_range(target, records, steps):
    rate, delta = min(64 / records, 1), min(1e-5, 0.1 / records)
    assert (
        0.995 * target < spend(rate, calibrate(target, delta, rate, steps), steps, delta) < target
    )


@pytest.mark.parametrize(
    ("rate", "noise", "steps"),
    [(0.5, 0.3, 1000), (1e-7, 0.3, 10**9), (0.5, 0.04, 10**9), (1e-9, 1e6, 1), (0.5, 1e-4, 5)],
)
def test_memory_is_bounded_in_the_worst_corners(rate, noise, steps):
    tracemalloc.start()
    try:
        assert 0 <= spend(rate, noise, steps) < math.inf
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()


def test_a_budget_too_large_to_spend_gets_the_least_noise():
    assert calibrate(1000, 1e-5, 0.5, 1) == accountant.LEAST_SAMPLED_NOISE


def test_the_figure_follows_from_the_totals_alone():
    a, b = Release("train", 0.1, 2.0, 5), Release("train", 0.2, 3.0, 1)
    first = epsilon([a, b, a], 1e-5)
    accountant._composed.cache_clear()
    privacy_loss._prepare.cache_clear()
    spend(0.1, 2.0, 5000)
    assert epsilon([b, Release("train", 0.1, 2.0, 10)], 1e-5) == first


def test_training_and_validation_compose_in_parallel():
    train, validation = Release("train", 0.1, 2.0, 50), Release("validation", 1, 2.0, 3)
    assert epsilon([train, validation], 1e-5) == epsilon([validation], 1e-5) > spend(0.1, 2.0, 50)


def test_epsilon_is_zero_for_nothing_and_never_negative():
    assert epsilon([], 1e-5) == spend(0.1, 1.0, 0) == 0
    assert spend(0.01, 5.0, 3, 0.9) == spend(1, 5.0, 3, 0.9) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((0, 1e-5, 0.1, 10), "Epsilon"),
        ((math.nan, 1e-5, 0.1, 10), "Epsilon"),
        ((3, 0, 0.1, 10), "Delta"),
        ((3, 1, 0.1, 10), "Delta"),
        ((0.001, 1e-10, 1, 10**9), "No noise multiplier"),
        ((0.001, 1e-10, 0.5, 10**9), "No noise multiplier"),
    ],
)
def test_an_impossible_budget_is_refused(arguments, cause):
    with pytest.raises(BudgetError, match=cause):
        calibrate(*arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        ("test", 0.1, 1.0, 1),
        ("train", 1.5, 1.0, 1),
        ("train", 0.1, math.nan, 1),
        ("train", 0.1, 0, 1),
        ("train", 0.1, 1.0, -1),
        ("train", 0.1, 1.0, 1.5),
    ],
)
def test_a_meaningless_release_is_refused(arguments):
    with pytest.raises(DpError):
        Release(*arguments)


def test_too_many_mechanisms_are_refused():
    with pytest.raises(DpError, match="at most 8"):
        epsilon([Release("train", 0.1, 1.0 + k, 1) for k in range(9)], 1e-5)
