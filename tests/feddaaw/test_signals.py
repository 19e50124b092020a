import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddaaw.checks import check_counts
from feddaaw.errors import FeddaawError
from feddaaw.signals import Signal, accuracy_from_counts, cosine
from tests.support.standings import quick


def test_without_noise_it_is_plain_accuracy_with_its_sampling_error():
    accuracy, deviation, doubt = accuracy_from_counts([[70, 30]], 0, 0.1)
    assert (accuracy, deviation) == (pytest.approx(0.7), 0)
    assert doubt == pytest.approx(math.sqrt(0.1 * 0.9 / 100))


def test_always_no_scores_chance_on_a_rare_outcome():
    assert accuracy_from_counts([[950, 0], [0, 50]], 0, 0.5)[0] == pytest.approx(0.5)
    assert accuracy_from_counts([[760, 190], [30, 20]], 0, 0.5)[0] == pytest.approx(0.7)


def test_a_class_that_the_site_lacks_counts_as_chance_and_as_doubt():
    accuracy, _, doubt = accuracy_from_counts([[500, 0], [0, 0]], 0, 0.5)
    assert accuracy == pytest.approx(0.75)
    assert accuracy - doubt <= 0.5


@pytest.mark.parametrize(
    ("counts", "chance", "truth"),
    [([[20, 180]], 0.1, 0.1), ([[90, 110]], 0.25, 0.45), ([[120, 80], [50, 50]], 0.5, 0.55)],
)
def test_the_stated_deviation_is_the_spread_of_noised_releases(counts, chance, truth):
    noise = 7 * np.random.default_rng(0).normal(size=(1500, *np.shape(counts)))
    accuracy, deviation, _ = np.transpose(
        [accuracy_from_counts(counts + n, 7, chance) for n in noise]
    )
    assert accuracy.mean() == pytest.approx(truth, abs=0.005)
    assert accuracy.std() == pytest.approx(deviation.mean(), rel=0.15)


@quick
@given(
    st.lists(st.tuples(st.floats(-1e12, 1e12), st.floats(-1e12, 1e12)), min_size=1, max_size=3),
    st.floats(0, 1e9),
    st.floats(1e-6, 0.5),
)
def test_any_counts_give_a_valid_signal(counts, noise, chance):
    accuracy, deviation, doubt = accuracy_from_counts(counts, noise, chance)
    assert Signal(accuracy, deviation, doubt).accuracy == accuracy


def test_a_site_with_no_validation_records_is_at_chance_and_wholly_in_doubt():
    assert accuracy_from_counts([[0, 0]], 0, 0.1) == (0.1, 0, 0.9)


def test_cosine():
    layer = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    assert cosine(layer, 3 * layer) == pytest.approx(1)
    assert cosine(layer, -layer) == pytest.approx(-1)
    assert cosine([1, 0], [1, 1]) == pytest.approx(math.sqrt(0.5))
    assert cosine(1e30 * layer, 1e30 * layer) == pytest.approx(1)
    for no_direction in (0 * layer, np.nan * layer, np.inf * layer):
        assert cosine(layer, no_direction) == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"accuracy": math.nan},
        {"accuracy": 3},
        {"accuracy": "0.5"},
        {"accuracy": True},
        {"deviation": -0.1},
        {"doubt": None},
        {"trained": "yes"},
        {"cosine": 1.01},
        {"cosine": 10**400},
    ],
)
def test_a_signal_refuses_nonsense(fields):
    with pytest.raises(FeddaawError):
        Signal(**fields)


@pytest.mark.parametrize("counts", [None, [], [1, 2], [[1]], [[1, "2"]], [[1, math.inf]]])
def test_counts_must_be_pairs_of_numbers(counts):
    check_counts([[-1.5, 2]])
    with pytest.raises(FeddaawError):
        check_counts(counts)
