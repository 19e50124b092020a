import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddaaw import paper
from feddaaw.errors import FeddaawError
from feddaaw.paper import Resources
from feddaaw.signals import Signal
from feddaaw.standing import Standing
from tests.support.standings import after, quick, site, standings

USUAL = {"standing": site(0.8, cosine=0.99), "size": 1000, "resources": Resources(0.2, 0.3, 1e6)}


def test_the_weight_mixes_current_and_mean_accuracy():
    standing = after(Signal(value, trained=True) for value in (0.2, 0.5, 0.8))
    assert paper.weight(standing) == pytest.approx(0.9 * 0.8 + 0.1 * 0.5)
    assert [paper.weight(s) for s in (Standing(), site(-0.3), site(1.4))] == [1, 0.1, 1]


@pytest.mark.parametrize(
    ("worse", "coefficient"),
    [
        ({"standing": site(0.5, cosine=0.99)}, 0.6),
        ({"standing": site(received=0.5, cosine=0.99)}, 0.6),
        ({"standing": site(0.8, cosine=0.98)}, 0.3),
        ({"size": 100}, 0.3),
        ({"resources": Resources(0.9, 0.3, 1e6)}, 0.1),
        ({"resources": Resources(0.2, 0.9, 1e6)}, 0.1),
        ({"resources": Resources(0.2, 0.3, 1e3)}, 0.1),
    ],
)
def test_each_input_lowers_a_sites_chance_by_its_coefficient(worse, coefficient):
    chances = paper.probabilities(*zip(USUAL.values(), (USUAL | worse).values(), strict=True))
    assert chances[1] / chances[0] == pytest.approx(math.exp(-coefficient))


def test_a_site_of_which_nothing_is_known_ranks_with_the_best():
    sites = [Standing(), site(0.8, cosine=0.99), site(0.4, cosine=0.9)]
    chances = paper.probabilities(sites, [5] * 3, [None, Resources(0, 0, 9), Resources(1, 1, 1)])
    assert chances[0] == chances[1] > chances[2]


@quick
@given(st.lists(st.tuples(standings, st.integers(1, 10**9), st.none()), min_size=1, max_size=5))
def test_every_site_keeps_a_floor(sites):
    chances = paper.probabilities(*zip(*sites, strict=True))
    assert chances.sum() == pytest.approx(1)
    assert chances.min() >= 0.999 * chances.max() / np.e


@pytest.mark.parametrize("values", [(1.5, 0, 0), (0, math.nan, 0), (0, 0, -1), (0, 0, "fast")])
def test_resources_refuse_nonsense(values):
    with pytest.raises(FeddaawError):
        Resources(*values)
