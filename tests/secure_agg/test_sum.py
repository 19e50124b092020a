"""Honest parties, any dropouts: the survivors' exact sum, or a clean abort."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from secure_agg.errors import Aborted, SecureAggError
from secure_agg.session import Summand
from secure_agg.threshold import least_threshold
from tests.support.masked_sum import STAGES, Cohort, make_session


def check_outcome(cohort):
    if len(cohort.present("reveals")) < cohort.session.threshold:
        with pytest.raises(Aborted, match="fewer than the threshold"):
            cohort.result()
        return
    result, survivors = cohort.result(), cohort.present("inputs")
    np.testing.assert_array_equal(result, cohort.plain_sum(survivors))
    assert cohort.coordinator.survivors().names == survivors


@pytest.mark.parametrize("n", range(2, 31))
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_pattern_of_dropouts(n, data):
    colluders = data.draw(st.integers(0, min(n - 2, 4)))
    threshold = data.draw(st.integers(least_threshold(n, colluders), n))
    ring = data.draw(st.sampled_from([np.uint32, np.uint16, np.uint8]))
    session = make_session(n, colluders, threshold)
    summand = Summand(b"", data.draw(st.integers(1, 70)), ring)
    # Up to just beyond what the sum survives, where the two outcomes meet.
    count = n - threshold + data.draw(st.integers(threshold - n, 1))
    leavers = data.draw(st.permutations(session.cohort))[:count]
    stops = {name: data.draw(st.sampled_from(STAGES)) for name in leavers}
    check_outcome(Cohort(session, stops, summand=summand))


@pytest.mark.parametrize("n", [2, 3, 4])
def test_every_pattern_of_dropouts_in_a_small_cohort(n):
    session = make_session(n, colluders=0)
    for stops in itertools.product([None, *STAGES], repeat=n):
        if n < 4 or stops.count(None) >= 2:
            check_outcome(Cohort(session, dict(zip(session.cohort, stops, strict=True))))


def test_a_vector_of_several_blocks_with_a_dropout():
    check_outcome(Cohort(make_session(4), {"s2": "inputs"}, summand=Summand(b"", 70_001)))


def test_everyone_sees_the_notes_of_those_who_advertised():
    cohort = Cohort(make_session(4), {"s1": "keys"}).before("inputs")
    notes = {"s0": b"s0", "s2": b"s2", "s3": b"s3"}
    assert cohort.coordinator.notes == cohort.sites["s3"].notes == notes


def test_an_upload_of_zeros_looks_uniform():
    cohort = Cohort(make_session(3), summand=Summand(b"", 20_000)).before("inputs")
    cohort.vectors["s0"][:] = 0
    upload = np.frombuffer(cohort.reply("inputs", "s0"), np.uint8)
    assert stats.chisquare(np.bincount(upload)).pvalue > 0.01


def test_the_coordinator_keeps_no_upload():
    size = 200_000
    cohort = Cohort(make_session(12), summand=Summand(b"", size)).before("inputs")
    tracemalloc.start()
    try:
        cohort.play("inputs")
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 4 * size


def test_a_sum_is_unmasked_once():
    cohort = Cohort(make_session(3))
    cohort.result()
    with pytest.raises(SecureAggError, match="already"):
        cohort.coordinator.unmask()
