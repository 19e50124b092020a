import json
import math
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given

from feddaaw.checks import from_fields
from feddaaw.errors import FeddaawError
from feddaaw.signals import Signal
from feddaaw.standing import HISTORY_GAIN, Standing, update
from tests.support.standings import after, quick, site, standings


def test_the_papers_history_matches_an_explicit_weighted_sum():
    values = np.random.default_rng(0).random(9)
    standing = after(Signal(value) for value in values)
    shares = HISTORY_GAIN * (1 - HISTORY_GAIN) ** np.arange(8, -1, -1)
    shares[:2] = (1 - HISTORY_GAIN) ** 7 / 2
    assert standing.history == pytest.approx(shares @ values)
    assert (standing.latest, standing.mean) == (values[-1], pytest.approx(values.mean()))


def test_a_precise_score_replaces_the_last_and_noisy_ones_are_averaged():
    assert after([Signal(0.8, 0.005), Signal(0.2, 0.005)]).received_accuracy < 0.205
    rng = np.random.default_rng(0)
    noisy = [after(Signal(v, 0.3) for v in rng.uniform(-0.02, 1.02, 9)) for _ in range(300)]
    assert noisy[0].received_deviation < 0.15
    found = np.std([standing.received_accuracy for standing in noisy])
    assert found == pytest.approx(noisy[0].received_deviation, rel=0.15)


def test_the_pull_is_in_deviations_and_no_round_outweighs_the_rest():
    assert site(pull=-1.5).pull == pytest.approx(-1.5)
    history = [Signal(cosine=c, cosine_deviation=0.01) for c in (0.9, -0.02, -0.02, -0.02)]
    assert after(history).pull == pytest.approx((3 - 6) / 4)
    assert (site(cosine=0.99).pulls, site(pull=1).cosines) == (0, 0)


def test_the_two_models_are_remembered_apart():
    standing = site(trained=0.6, received=0.1)
    assert (standing.trained.accuracy, standing.received.accuracy) == (0.6, 0.1)
    assert Standing().trained is None and Standing().received is None


def test_a_round_without_a_release_changes_only_what_was_sent():
    standing = site(trained=0.6, received=0.4, cosine=0.9)
    assert update(standing, Signal()) == standing
    later = update(standing, Signal(cosine=0.8))
    assert (later.cosine, later.received, later.releases) == (0.8, standing.received, 6)
    assert update(standing, Signal(0.5)).cosine == 0.9


@quick
@given(standings)
def test_a_standing_survives_json(standing):
    assert from_fields(Standing, json.loads(json.dumps(asdict(standing)))) == standing


@pytest.mark.parametrize("name", list(asdict(Standing())))
@pytest.mark.parametrize("value", [math.nan, math.inf, -5, 10**30, "1", None, True, [0]])
def test_every_field_is_checked(name, value):
    with pytest.raises(FeddaawError, match=name):
        from_fields(Standing, asdict(Standing()) | {name: value})


@pytest.mark.parametrize("fields", [None, [], {}, asdict(Standing()) | {"extra": 1}])
def test_a_standing_has_exactly_its_fields(fields):
    with pytest.raises(FeddaawError, match="exactly the fields"):
        from_fields(Standing, fields)
