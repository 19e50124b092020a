import dataclasses
import hashlib
import random
import sys
import tempfile

import numpy as np
import pytest

from secure_agg import he
from secure_agg.errors import PeerError, SecureAggError
from secure_agg.session import Summand
from secure_agg.threshold import MAX_COHORT
from tests.support.damage import damage
from tests.support.masked_sum import Cohort, make_session

SUMMAND = Summand(b"", he.BLOCK_VALUES + 7)
ONES = np.ones(SUMMAND.size, np.uint32)


@pytest.fixture(scope="module")
def key():
    return he.SharedKey.generate()


def total_of(summand, *uploads):
    total = he.EncryptedTotal(summand)
    for upload in uploads:
        total.add("s0", upload)
    return total


def with_checksum(body):
    return hashlib.sha256(body).digest() + body


@pytest.mark.parametrize("ring", [np.uint32, np.uint16, np.uint8])
@pytest.mark.parametrize("size", [1, he.BLOCK_VALUES, 2 * he.BLOCK_VALUES + 1])
def test_the_encrypted_sum_equals_the_masked_sum_bit_for_bit(key, ring, size):
    cohort, summand = make_session(7), Summand(b"", size, ring)
    stops, total = {"s1": "inputs", "s4": "reveals"}, he.EncryptedTotal(summand)
    sealed = Cohort(cohort, stops, total, lambda v: key.encrypt(v, summand), summand).result()
    decrypted = he.SharedKey.from_bytes(key.to_bytes()).decrypt(sealed, summand, 6)
    assert decrypted.tobytes() == Cohort(cohort, stops, summand=summand).result().tobytes()


def test_the_largest_cohort_at_the_largest_value_is_exact(key):
    summand = Summand(b"", he.BLOCK_VALUES)
    # Adding one ciphertext to itself is the worst case for its noise.
    upload = key.encrypt(np.full(summand.size, 2**32 - 1, np.uint32), summand)
    total = total_of(summand, *[upload] * MAX_COHORT).finish([])
    assert (key.decrypt(total, summand, MAX_COHORT) == 2**32 - MAX_COHORT).all()


def test_sizes_keep_to_their_stated_bounds(key):
    upload = key.encrypt(ONES, SUMMAND)
    assert len(upload) <= he.encrypted_bytes(SUMMAND.size) < 1.05 * len(upload)
    assert len(total_of(SUMMAND, upload).finish([])) <= 2 * he.encrypted_bytes(SUMMAND.size)


def test_encryption_is_randomised_and_so_are_keys(key):
    again = he.SharedKey.from_bytes(key.to_bytes())
    assert len({k.encrypt(ONES, SUMMAND) for k in (key, key, again)}) == 3
    assert key.fingerprint == again.fingerprint != he.SharedKey.generate().fingerprint


def test_a_wrong_key_is_an_error_at_either_end(key):
    other = he.SharedKey.generate()
    good, bad = key.encrypt(ONES, SUMMAND), other.encrypt(ONES, SUMMAND)
    for reader, uploads in (other, [good, good]), (key, [good, bad]):
        with pytest.raises(PeerError, match="a key is wrong"):
            reader.decrypt(total_of(SUMMAND, *uploads).finish([]), SUMMAND, 2)


def test_a_total_of_another_round_or_of_other_sites_is_an_error(key):
    total = total_of(SUMMAND, key.encrypt(ONES, SUMMAND)).finish([])
    for summand, survivors in (dataclasses.replace(SUMMAND, binding=b"next"), 1), (SUMMAND, 2):
        with pytest.raises(PeerError, match="not a sum of"):
            key.decrypt(total, summand, survivors)


def test_swapped_blocks_are_an_error(key):
    body = key.encrypt(ONES, SUMMAND)[32:]
    cut = 4 + int.from_bytes(body[:4], "big")
    with pytest.raises(PeerError, match="not a sum of"):
        key.decrypt(with_checksum(body[cut:] + body[:cut]), SUMMAND, 1)


def test_a_damaged_upload_leaves_the_total_untouched(key):
    upload, rng = key.encrypt(ONES, SUMMAND), random.Random(0)
    cut = 36 + int.from_bytes(upload[32:36], "big")
    spoiled = [damage(upload, rng) for _ in range(100)] + [b"", upload * 3]
    # The first block of these is sound, and so is the checksum.
    spoiled += [with_checksum(upload[32:cut] + end) for end in (b"", bytes(4), b"\0\0\0\1x")]
    spoiled.append(with_checksum(upload[32:] + b"x"))
    total = total_of(SUMMAND, upload)
    for bad in spoiled:
        with pytest.raises(PeerError, match="encrypted vector of s1"):
            total.add("s1", bad)
    np.testing.assert_array_equal(key.decrypt(total.finish([]), SUMMAND, 1), ONES)


def test_damage_under_a_fresh_checksum_never_gives_wrong_numbers(key):
    body = total_of(SUMMAND, key.encrypt(ONES, SUMMAND)).finish([])[32:]
    rng, refused = random.Random(1), 0
    for trial in range(300):
        # A third of the trials aim at SEAL's header.
        span = 150 if trial % 3 == 0 else len(body)
        try:
            result = key.decrypt(with_checksum(damage(body[:span], rng) + body[span:]), SUMMAND, 1)
        except PeerError:
            refused += 1
        else:
            np.testing.assert_array_equal(result, ONES)
    assert refused > 250


def test_a_damaged_key_is_an_error(key):
    secret = key.to_bytes()
    for bad in b"", b"junk", secret[:-9], secret * 2:
        with pytest.raises(PeerError, match="shared key"):
            he.SharedKey.from_bytes(bad)


def test_the_key_needs_no_file_and_ciphertexts_leave_none(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    key = he.SharedKey.from_bytes(he.SharedKey.generate().to_bytes())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    key.decrypt(key.encrypt(ONES, SUMMAND), SUMMAND, 1)
    with pytest.raises(PeerError):
        key.decrypt(key.encrypt(ONES, SUMMAND), SUMMAND, 2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["złośliwy", "latin-\udce9"])
def test_the_temporary_folder_may_have_any_name(key, monkeypatch, tmp_path, name):
    (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    assert (key.decrypt(key.encrypt(ONES, SUMMAND), SUMMAND, 1) == ONES).all()


def test_a_temporary_folder_that_takes_no_more_is_named(key, monkeypatch, tmp_path):
    resource = pytest.importorskip("resource")
    upload, limits = key.encrypt(ONES, SUMMAND), resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for work in lambda: key.encrypt(ONES, SUMMAND), lambda: key.decrypt(upload, SUMMAND, 1):
        with pytest.raises(SecureAggError, match="cannot write to the temporary folder") as error:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            try:
                work()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not isinstance(error.value, PeerError)


def test_without_tenseal_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tenseal", None)
    for start in he.SharedKey.generate, lambda: he.EncryptedTotal(SUMMAND):
        with pytest.raises(SecureAggError, match=r"pip install 'veilfed\[he\]'"):
            start()
