import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddaaw.errors import FeddaawError
from feddaaw.selection import draw, probabilities
from feddaaw.standing import Standing
from tests.support.standings import quick, site, standings

HONEST = site(trained=0.6, received=0.8)


def odds(own, progress=0.9, affordable=1.0):
    """A site's chance as a multiple of an ordinary site's."""
    chances = probabilities([own, *[HONEST] * 5], 0.1, progress, [affordable] + [1] * 5)
    return chances[0] / chances[1]


@quick
@given(st.lists(standings, min_size=1, max_size=6), st.floats(1e-6, 0.5), st.floats(0, 1))
def test_every_site_keeps_a_floor(sites, chance, progress):
    chances = probabilities(sites, chance, progress, [1] * len(sites))
    assert chances.sum() == pytest.approx(1)
    assert chances.min() >= 0.999 * chances.max() / 20


def test_only_unlearnable_labels_lower_the_odds():
    assert odds(site(trained=0.1)) == pytest.approx(0.1)
    assert odds(site(trained=0.6, received=0.02)) == 1
    assert odds(Standing()) == 1


def test_a_site_that_the_model_is_learning_slowly_is_drawn_more_often():
    assert odds(site(trained=0.6, received=0.4)) == pytest.approx(2)
    assert odds(site(trained=0.6, received=0.4), progress=0.6) == 1
    assert odds(site(trained=0.6, received=0.2)) == 1


def test_a_site_spreads_its_releases_over_the_rounds_left():
    assert odds(HONEST, affordable=0.25) == pytest.approx(0.25)
    assert odds(HONEST, affordable=1e9) == 1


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
