import itertools
import random

import numpy as np
from scipy import stats

from secure_agg import shamir


def elements(raw):
    return np.frombuffer(raw, "<u2").tolist()


def test_shares_are_the_values_of_a_polynomial_with_random_coefficients():
    coefficients = [[3, 65520], [60000, 1], [7, 40000]]
    raw = [np.array(row, "<u2").tobytes() for row in coefficients]
    shares = shamir.split(raw[0], 255, 3, lambda count: raw[1] + raw[2])
    for x, share in enumerate(shares, start=1):
        columns = zip(*coefficients, strict=True)
        assert elements(share) == [(a + b * x + c * x * x) % 65521 for a, b, c in columns]


def test_any_threshold_of_holders_recovers_the_secret_and_fewer_do_not():
    random_bytes = random.Random(0).randbytes
    secret = shamir.random_secret(random_bytes)
    shares = shamir.split(secret, 7, 4, random_bytes)
    for count in 3, 4:
        for holders in itertools.combinations(range(7), count):
            recovered = shamir.combine(holders, [shares[i] for i in holders])
            assert (recovered == secret) == (count == 4)


def test_the_largest_cohort_does_not_overflow():
    random_bytes = random.Random(1).randbytes
    secret = shamir.random_secret(random_bytes)
    assert shamir.combine(range(255), shamir.split(secret, 255, 255, random_bytes)) == secret


def test_one_share_too_few_is_uniform_whatever_the_secret():
    shares = shamir.split(bytes(100_000), 5, 3, random.Random(2).randbytes)
    first, second = (np.array(elements(share)) * 16 // shamir.PRIME for share in shares[:2])
    assert stats.chisquare(np.bincount(16 * first + second)).pvalue > 0.01


def test_draws_outside_the_field_are_drawn_again():
    draws = iter([b"\xff\xff" * 15 + b"\x01\x00", b"\x02\x00" * 15])
    assert elements(shamir.random_secret(lambda count: next(draws))) == [1] + [2] * 15
