import hmac
import math

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from dp.errors import DpError
from dp.randomness import NORMAL_BOUND, Randomness, _box_muller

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


def test_box_muller_matches_the_textbook_form():
    words = np.frombuffer(Randomness.seeded(2).bytes(8 * 2000), "<u8")
    out = np.empty(2000)
    _box_muller(words, out)
    radius = np.sqrt(-2 * np.log(((words[:1000] >> 1) + 0.5) / 2**63))
    angle = 2 * np.pi * (words[1000:] / 2**64)
    expected = np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])
    np.testing.assert_allclose(out, expected, atol=1e-13)


@pytest.mark.parametrize("angle", [0, 2**62, 2**63 - 1, 2**63, 2**64 - 1])
def test_extreme_words_stay_finite_and_reach_the_stated_bound(angle):
    out = np.empty(4)
    _box_muller(np.array([0, 2**64 - 1, angle, angle], dtype=np.uint64), out)
    assert np.abs(out).max() == pytest.approx(NORMAL_BOUND, rel=1e-12)


def test_noise_is_standard_normal_far_into_the_tails():
    values = Randomness.seeded(3).normal(4_000_001)
    assert values.shape == (4_000_001,)
    edges = np.concatenate([[-np.inf], np.linspace(-4.4, 4.4, 89), [np.inf]])
    expected = np.diff(stats.norm.cdf(edges)) * len(values)
    assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > LEVEL
    assert abs(values.var() - 1) < 4 * math.sqrt(2 / len(values))


@pytest.mark.parametrize("lag", [1, 2, 8192, 16384])  # 8192 apart share a radius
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
