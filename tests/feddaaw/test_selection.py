import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddaaw.errors import FeddaawError
from feddaaw.selection import Seats, draw, odds, rotate
from feddaaw.standing import Standing
from tests.support.standings import TEN_CLASSES, TWO_CLASSES, quick, scales, site, standings

HONEST = site(trained=0.6, received=0.8)


def own_odds(own, progress=0.9, scale=TEN_CLASSES):
    return odds([own, *[HONEST] * 5], scale, progress)[0]


@quick
@given(st.lists(standings, min_size=1, max_size=6), scales, st.floats(0, 1))
def test_every_site_keeps_a_floor(sites, scale, progress):
    assert all(0.1 <= each <= 2 for each in odds(sites, scale, progress))


def test_only_unlearnable_or_reversed_labels_lower_the_odds():
    assert own_odds(site(trained=0.1)) == own_odds(site(received=0.2), scale=TWO_CLASSES) == 0.1
    assert own_odds(site(trained=0.6, received=0.02)) == own_odds(Standing()) == 1


def test_a_site_that_the_model_is_learning_slowly_is_drawn_more_often():
    assert own_odds(site(trained=0.6, received=0.4)) == pytest.approx(2)
    assert own_odds(site(trained=0.6, received=0.4), progress=0.6) == 1
    assert own_odds(site(trained=0.6, received=0.2)) == 1


def rotation(favour, cap, rounds, seats, seed=0, failing=()):
    """Who is in each round's sum. An attempt at a `failing` round is paid for and lost first."""
    rng, left, cohorts = np.random.default_rng(seed), np.full(len(favour), cap), []
    for done in range(rounds):
        for _ in range(1 + (done in failing)):
            (able,) = left.nonzero()
            drawn = rotate(favour[able], left[able], rounds - done, seats, rng.random(len(able)))
            left[able[drawn]] -= 1
        cohorts.append(np.isin(np.arange(len(favour)), able[drawn]))
    return np.array(cohorts)


@quick
@given(st.integers(3, 40), st.integers(1, 9), st.integers(2, 12), st.integers(0, 99))
def test_a_rotation_fills_every_seat_and_uses_every_release(sites, turns, most, seed):
    most = min(most, sites - 1)
    favour = np.random.default_rng(seed).uniform(0.5, 2, sites)
    joined = rotation(favour, turns * most, turns * sites, Seats(2, most, most), seed)
    assert set(joined.sum(axis=1)) == {most} and set(joined.sum(axis=0)) == {turns * most}
    assert np.ptp(joined.cumsum(axis=0), axis=1).max() == 1


def test_after_failed_attempts_later_cohorts_shrink_and_the_run_finishes():
    joined = rotation(np.ones(100), 4, 40, Seats(6, 8, 10), failing=(3, 20, 30))
    assert joined.sum() > 360 and joined.sum(axis=1).min() >= 6


@pytest.mark.parametrize(("faulty", "most_turns"), [(1, 12), (6, 12), (14, 19)])
def test_sites_out_of_favour_get_fewer_turns_and_never_a_round_to_themselves(faulty, most_turns):
    favour = np.where(np.arange(20) < faulty, 0.1, 1)
    joined = rotation(favour, 20, 40, Seats(6, 8, 10))
    assert set(joined[:, faulty:].sum(axis=0)) == {20}
    assert 1 < joined[:, :faulty].sum(axis=0).mean() < most_turns
    assert joined.sum(axis=1).min() >= 8 and joined[:, faulty:].sum(axis=1).min() >= 3


def test_spare_releases_go_to_the_sites_with_the_better_odds():
    favour = np.array([2.0] * 5 + [0.5] * 5)
    turns = sum(rotation(favour, 2, 3, Seats(2, 5, 5), seed).sum(axis=0) for seed in range(50))
    assert turns[:5].min() > turns[5:].max()


def test_the_draw_follows_sampling_one_at_a_time_without_replacement():
    chances, trials = np.array([0.5, 0.3, 0.15, 0.05]), 8000
    uniforms = np.random.default_rng(0).random((trials, 4))
    seen = Counter(tuple(draw(chances, 2, row)) for row in uniforms)
    for a, b in itertools.combinations(range(4), 2):
        exact = chances[a] * chances[b] * (1 / (1 - chances[a]) + 1 / (1 - chances[b]))
        assert seen[a, b] / trials == pytest.approx(exact, abs=0.015)


def test_the_draw_at_its_edges():
    chances = np.full(3, 1 / 3)
    assert list(draw(chances, 3, np.zeros(3))) == [0, 1, 2]
    for count, uniforms in ((4, np.zeros(3)), (-1, np.zeros(3)), (2, np.zeros(2))):
        with pytest.raises(FeddaawError, match="cannot draw"):
            draw(chances, count, uniforms)
