import json
import math
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given

from feddaaw.checks import from_fields
from feddaaw.errors import FeddaawError
from feddaaw.signals import Signal
from feddaaw.standing import GAIN, Standing, update
from tests.support.standings import after, quick, site, standings


def test_smoothing_matches_an_explicit_weighted_sum():
    rng = np.random.default_rng(0)
    values, noises = rng.random(9), rng.random(9) / 10
    standing = after(Signal(*pair, doubt=0.03) for pair in zip(values, noises, strict=True))
    shares = GAIN * (1 - GAIN) ** np.arange(8, -1, -1)
    shares[:2] = (1 - GAIN) ** 7 / 2
    assert standing.received_accuracy == pytest.approx(shares @ values)
    assert standing.received.error == pytest.approx(math.hypot(*(shares * noises), 0.03))
    assert (standing.latest, standing.mean) == (values[-1], pytest.approx(values.mean()))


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
