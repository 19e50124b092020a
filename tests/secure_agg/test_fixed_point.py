from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from secure_agg.errors import NotFinite, SecureAggError
from secure_agg.fixed_point import (
    MAX_BOUND,
    MIN_BOUND,
    Grid,
    count_width,
    decode_count,
    encode_count,
    next_bound,
)

RINGS = [np.uint32, np.uint16, np.uint8]
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
grids = st.builds(
    Grid, st.floats(MIN_BOUND, MAX_BOUND), st.integers(1, 127), st.sampled_from(RINGS)
)


def ring_sum(vectors):
    return np.sum(vectors, axis=0, dtype=vectors[0].dtype)


@quick
@given(grids, st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_encoding_is_the_nearest_step_within_the_bound_and_loses_nothing(grid, values):
    values = np.array([*values, grid.bound / 3], np.float32)
    encoded, leftover = grid.encode(values)
    decoded = grid.decode(encoded)
    for value, got in zip(values.tolist(), decoded.tolist(), strict=True):
        clamped = min(max(value, -grid.bound), grid.bound)
        assert abs(Fraction(got) - Fraction(clamped)) <= 0.50001 * grid.step
    restored = decoded if leftover is None else decoded + leftover
    assert np.abs(restored - values).max() <= 1e-5 * float(np.abs(values).max())


@quick
@given(grids)
def test_a_whole_cohort_at_either_bound_does_not_wrap(grid):
    encoded, _ = grid.encode(np.array([3e38, -3e38], np.float32))
    expected = grid.sites * grid.bound
    assert grid.decode(ring_sum([encoded] * grid.sites)) == pytest.approx([expected, -expected])


def test_a_long_vector_is_encoded_into_the_given_space():
    values = np.random.default_rng(0).uniform(-1, 1, 70_001).astype(np.float32)
    grid, space = Grid(1.0, 10), np.zeros(values.size + 1, np.uint32)
    assert grid.encode(values, out=space[:-1])[1] is None
    assert np.abs(grid.decode(space[:-1]) - values).max() <= 0.5001 * grid.step


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("method", ["encode", "encode_wrapping", "overflows"])
def test_a_value_that_is_not_finite_is_refused(bad, method):
    with pytest.raises(NotFinite):
        getattr(Grid(1.0, 3), method)(np.array([0.5, bad, 0.25]))


@pytest.mark.parametrize(
    "arguments", [(0, 3), (np.nan, 3), (np.inf, 3), (1, 0), (1, 128, np.uint8), (1, 3, np.uint64)]
)
def test_an_impossible_grid_is_refused(arguments):
    with pytest.raises(SecureAggError):
        Grid(*arguments)


def run_rounds(updates, ring):
    """Each round's decoded total, with every site carrying its leftover from a bound of 1."""
    bound, carried, totals = 1.0, np.zeros_like(updates[0]), []
    for vectors in updates:
        grid, vectors = Grid(bound, len(vectors), ring), vectors + carried
        encoded, leftovers = zip(*map(grid.encode, vectors), strict=True)
        carried = np.array([0 * vectors[0] if rest is None else rest for rest in leftovers])
        totals.append(grid.decode(ring_sum(encoded)))
        bound = next_bound(grid, totals[-1], len(vectors), sum(map(grid.overflows, vectors)))
    return np.array(totals)


def make_updates(shape, scale, rounds=40, sites=10, size=1000):
    rng = np.random.default_rng(0)
    updates = rng.normal(size=(rounds, sites, size))
    if shape == "aligned":
        updates = 0.1 * updates + rng.normal(size=size)
    elif shape == "heavy tails":
        updates *= np.exp(rng.normal(size=size))
    elif shape == "one large site":
        updates[:, 1:] *= 50 / 10_000_000
    elif shape == "cancelling":
        updates += 10 * rng.normal(size=size) * np.resize([1, -1], (sites, 1))
    return (scale * updates).astype(np.float32)


SHAPES = ["independent", "aligned", "heavy tails", "one large site", "cancelling"]


@pytest.mark.parametrize(("ring", "error"), [(np.uint32, 1e-4), (np.uint16, 0.05), (np.uint8, 0.8)])
@pytest.mark.parametrize("scale", [1e-7, 1, 100])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_scale_finds_itself_and_carried_error_does_not_grow(ring, error, scale, shape):
    updates = make_updates(shape, scale)
    exact = updates.sum(axis=1, dtype=np.float64).cumsum(axis=0)
    behind = np.linalg.norm(run_rounds(updates, ring).cumsum(axis=0) - exact, axis=1)
    # After 20 rounds and more, all that is missing is a fraction of a single round's inputs.
    assert behind[20:].max() < error * np.linalg.norm(updates[-1])


@pytest.mark.parametrize("ring", RINGS)
def test_totals_of_zero_keep_a_valid_bound(ring):
    assert not run_rounds(np.zeros((120, 3, 2), np.float32), ring).any()


@quick
@given(grids, st.integers(1, 64), st.data())
def test_counts_add_exactly_in_any_ring(grid, bits, data):
    sites, ring = grid.sites, grid.ring
    counts = [data.draw(st.integers(0, 2**bits - 1))] + [2**bits - 1] * (sites - 1)
    digits = ring_sum([encode_count(count, bits, sites, ring) for count in counts])
    assert digits.size == count_width(bits, sites, ring)
    assert decode_count(digits, sites, ring) == sum(counts)


@pytest.mark.parametrize("count", [-1, 256])
def test_a_count_that_does_not_fit_is_refused(count):
    with pytest.raises(SecureAggError, match="does not fit"):
        encode_count(count, 8, 3, np.uint32)


@pytest.mark.parametrize("ring", RINGS)
def test_wrapped_parts_give_the_total_whenever_the_total_fits(ring):
    grid = Grid(1.0, 2, ring)
    parts = np.array([[1000.5, -1e30, 1.75], [-1000.0, 1e30, -3.5]])
    total = grid.decode(ring_sum([grid.encode_wrapping(part) for part in parts]))
    assert total == pytest.approx([0.5, 0, -1.75], abs=grid.step)


def rounded_sum_distribution(means, deviation):
    """The exact law of a sum of separately rounded Gaussians, in grid steps."""
    edges = np.arange(-150, 151) + 0.5
    law = np.ones(1)
    for mean in means:
        law = np.convolve(law, np.diff(stats.norm.cdf(edges, mean, deviation)))
    return law


@pytest.mark.parametrize("sites", [2, 3, 10])
def test_the_sum_of_rounded_noise_shares_depends_only_on_the_total(sites):
    """So rounding is post-processing of the exact Gaussian sum, and costs no privacy."""
    rng = np.random.default_rng(sites)

    def worst_distance(deviation):
        distances = []
        for _ in range(10):
            means = rng.uniform(-2, 2, sites)
            lumped = [means.sum()] + [0] * (sites - 1)
            laws = [rounded_sum_distribution(split, deviation) for split in (means, lumped)]
            distances.append(np.abs(laws[0] - laws[1]).sum() / 2)
        return max(distances)

    assert worst_distance(8) < 1e-14
    assert worst_distance(2) < 1e-14
    # With too little noise, the split between sites does show.
    assert worst_distance(0.2) > 1e-2


def test_wrapping_rounds_as_that_law_assumes():
    grid, means = Grid(1.0, 3, np.uint16), [0.3, -1.45, 0.9]
    shares = np.random.default_rng(0).normal(means, 0.4, (100_000, 3)).T * grid.step
    steps = ring_sum([grid.encode_wrapping(share) for share in shares]).view(np.int16)
    law = rounded_sum_distribution(means, 0.4)
    seen = np.bincount(steps + 3 * 149, minlength=law.size) / steps.size
    assert np.abs(seen - law).sum() / 2 < 0.005
