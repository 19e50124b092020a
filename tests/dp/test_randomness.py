import hmac
import math

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from dp.errors import DpError
from dp.mechanism import Mechanism
from dp.randomness import NORMAL_BOUND, Randomness, _ziggurat

# Seeds are fixed, so no test here fails by chance.
LEVEL = 1e-3


def test_the_stream_is_aes_in_counter_mode():
    key = bytes(range(32))
    cipher = algorithms.AES(hmac.digest(key, b"stream", "sha256"))
    stream = Randomness(key)
    for draw in range(2):
        counter = draw.to_bytes(12, "big") + (2).to_bytes(4, "big")
        expected = Cipher(cipher, modes.CTR(counter)).encryptor().update(bytes(100))
        assert stream.bytes(100) == expected


def test_uniform_values_are_the_streams_bits_across_blocks():
    words = np.frombuffer(Randomness.seeded(1).bytes(8 * 40_001), "<u8")
    values = Randomness.seeded(1).uniform(40_001)
    assert np.array_equal(values, (words >> 11) / 2**53)
    assert stats.kstest(values, "uniform").pvalue > LEVEL


def test_the_layers_cover_the_density_and_have_equal_areas():
    widths, limits, heights = _ziggurat()
    areas = widths * 2.0**63 * np.diff(heights)
    np.testing.assert_allclose(areas, areas[0], rtol=1e-9)
    np.testing.assert_allclose(np.exp(-(limits**2) / 2), heights[1:], rtol=1e-12)
    beyond = areas[0] - limits[0] * heights[1]
    assert beyond == pytest.approx(math.sqrt(2 * math.pi) * stats.norm.sf(limits[0]), rel=1e-12)


def test_a_point_at_a_layers_end_stays_as_often_as_the_density_says():
    _, limits, heights = _ziggurat()
    for layer in (1, 500, len(limits) - 1):
        point = 0.7 * limits[layer] + 0.3 * limits[layer - 1]
        share = (math.exp(-(point**2) / 2) - heights[layer]) / np.diff(heights)[layer]
        found = Randomness.seeded(2)._settled(np.full(20_000, layer), np.full(20_000, -point))
        assert stats.binomtest(int(sum(found == -point)), len(found), share).pvalue > LEVEL
        assert stats.kstest(found[found != -point], "norm").pvalue > LEVEL


def test_the_tail_is_normal_up_to_the_stated_bound():
    stream, start = Randomness.seeded(2), _ziggurat()[1][0]
    found = -stream._settled(np.zeros(10_000, int), np.full(10_000, -4.2))
    assert stats.kstest(found, stats.truncnorm(start, NORMAL_BOUND).cdf).pvalue > LEVEL
    draws = iter([-np.expm1([-start * (x - start), -30]) for x in (9.43, 9.41)])
    stream.uniform = lambda _: next(draws)
    assert stream._from_tail(1)[0] == pytest.approx(9.41)


def test_a_float32_vector_is_rounded_only_once_its_noise_is_in():
    values = np.random.default_rng(0).normal(size=50_000).astype(np.float32)
    expected = (values + 0.3 * Randomness.seeded(2).normal(len(values))).astype(np.float32)
    Randomness.seeded(2).add_normal(values, 0.3)
    assert np.array_equal(values, expected)


@pytest.mark.parametrize(("shares", "kind"), [(1, np.float32), (3, np.float64)])
def test_a_sums_type_does_not_tell_of_an_empty_draw(shares, kind):
    mechanism, stream = Mechanism("train", 1, 1, 1, shares), Randomness.seeded(0)
    for units in (0, 1):
        total = mechanism.run(units, lambda _: np.ones(4, np.float32), 4, stream, stream, True)
        assert total.dtype == kind


def test_noise_is_standard_normal_far_into_the_tails():
    values = Randomness.seeded(3).normal(4_000_001)
    assert values.shape == (4_000_001,)
    edges = np.concatenate([[-np.inf], np.linspace(-4.4, 4.4, 89), [np.inf]])
    expected = np.diff(stats.norm.cdf(edges)) * len(values)
    assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > LEVEL
    assert abs(values.var() - 1) < 4 * math.sqrt(2 / len(values))


@pytest.mark.parametrize("lag", [1, 2, 32768])
def test_noise_values_are_independent(lag):
    values = Randomness.seeded(4).normal(500_000)
    for series in (values, values**2):
        assert abs(np.corrcoef(series[:-lag], series[lag:])[0, 1]) < 4 / math.sqrt(len(values))


def test_no_draw_repeats_another():
    root = Randomness.seeded(5)
    labels = [("a",), ("a", 1), ("a", "1"), ("a1",), ("a", 1, 1), ("a", 11), ()]
    streams = [root, root, Randomness.seeded(5 + 2**64), root.derive("a").derive(1)]
    streams += [root.derive(*label) for label in labels]
    streams += [Randomness.system(), Randomness.system()]
    assert len({stream.bytes(16) for stream in streams}) == len(streams)


def test_a_derived_stream_ignores_what_its_parent_drew():
    used = Randomness.seeded(6)
    used.normal(10)
    assert used.derive("x", np.int64(3)).bytes(16) == Randomness.seeded(6).derive("x", 3).bytes(16)


def test_seeding_torch_or_numpy_changes_nothing():
    import torch

    def draws(make, seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            np.random.seed(seed)
            stream = make()
            return stream.normal(8).tolist(), stream.poisson_sample(1000, 0.5).tolist()

    first, second = draws(Randomness.system, 0), draws(Randomness.system, 0)
    assert first[0] != second[0] and first[1] != second[1]
    assert draws(lambda: Randomness.seeded(7), 0) == draws(lambda: Randomness.seeded(7), 1)


@pytest.mark.parametrize("rate", [0.15, 0.5, 0.8])
def test_every_subset_has_its_poisson_probability(rate):
    stream = Randomness.seeded(8)
    subsets = [(1 << stream.poisson_sample(4, rate)).sum() for _ in range(8000)]
    sizes = np.bitwise_count(np.arange(16))
    expected = 8000 * rate**sizes * (1 - rate) ** (4 - sizes)
    assert stats.chisquare(np.bincount(subsets, minlength=16), expected).pvalue > LEVEL


def test_samples_of_ten_million_are_binomial_in_size_and_even_in_place():
    stream = Randomness.seeded(9)
    samples = [stream.poisson_sample(10**7, 6.4e-6) for _ in range(3000)]
    assert all(np.all(np.diff(sample) > 0) for sample in samples)
    edges = np.array([-1, *range(48, 82, 3), 10**7])
    expected = np.diff(stats.binom.cdf(edges, 10**7, 6.4e-6)) * len(samples)
    observed = np.histogram([len(sample) for sample in samples], edges + 0.5)[0]
    assert stats.chisquare(observed, expected).pvalue > LEVEL
    assert stats.kstest(np.concatenate(samples) / 10**7, "uniform").pvalue > LEVEL


def test_a_sample_that_outruns_its_first_batch_of_gaps_goes_on():
    stream = Randomness.seeded(10)
    stream.uniform = np.zeros  # every gap is the shortest
    assert stream.poisson_sample(50, 0.01).tolist() == list(range(50))


@pytest.mark.parametrize(
    ("count", "rate", "size"), [(5, 1, 5), (5, 0, 0), (0, 0.5, 0), (10**7, 5e-324, 0)]
)
def test_sampling_at_the_edges(count, rate, size):
    sample = Randomness.seeded(11).poisson_sample(count, rate)
    assert sample.dtype == np.int64 and sample.tolist() == list(range(size))


def test_bad_rates_and_keys_are_refused():
    for rate in (-0.1, 1.1, math.nan):
        with pytest.raises(DpError, match="sampling rate"):
            Randomness.system().poisson_sample(3, rate)
    with pytest.raises(DpError, match="32 bytes"):
        Randomness(b"short")
