import itertools

import numpy as np
import pytest

from secure_agg.errors import SecureAggError
from secure_agg.session import Session, Summand
from secure_agg.threshold import MAX_COHORT, check_threshold, least_threshold


def accepted(n, t, c):
    try:
        check_threshold(n, t, c)
    except SecureAggError:
        return False
    return True


def test_a_threshold_is_accepted_exactly_when_quorums_share_an_honest_site_and_sums_hide():
    for n, c, t in itertools.product(range(1, 8), range(6), range(9)):
        quorums = [set(group) for group in itertools.combinations(range(n), t)]
        overlap = min((len(a & b) for a in quorums for b in quorums), default=0)
        assert accepted(n, t, c) == (overlap > c and t - c >= 2), (n, t, c)


def test_the_least_threshold_is_the_least():
    for n in range(2, 40):
        for c in range(n - 1):
            t = least_threshold(n, c)
            assert accepted(n, t, c) and not accepted(n, t - 1, c)


@pytest.mark.parametrize(
    ("n", "t", "c", "message"),
    [
        (10, 5, 1, "from 6 to 10"),
        (2, 2, 1, "at least 3 sites"),
        (4, 3, -1, "0 or more"),
        (MAX_COHORT + 1, MAX_COHORT, 1, "smaller cohort"),
    ],
)
def test_a_refusal_names_the_remedy(n, t, c, message):
    with pytest.raises(SecureAggError, match=message):
        check_threshold(n, t, c)


@pytest.mark.parametrize(
    ("cohort", "size", "ring", "message"),
    [("aab", 1, np.uint32, "twice"), ("abc", 0, np.uint32, "one value"), ("abc", 1, int, "ring")],
)
def test_a_session_checks_its_shape(cohort, size, ring, message):
    with pytest.raises(SecureAggError, match=message):
        Session(b"", tuple(cohort), 3, 1), Summand(b"", size, ring)
