import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from secure_agg.masks import Mask, apply_masks, pair_mask, self_mask


def counter_mode(key, size, ring):
    # GCM encrypts with the counter blocks from 2 on.
    encryptor = Cipher(algorithms.AES(key), modes.CTR((2).to_bytes(16, "big"))).encryptor()
    return np.frombuffer(encryptor.update(bytes(size * np.dtype(ring).itemsize)), ring)


@pytest.mark.parametrize("ring", ["<u1", "<u2", "<u4"])
@pytest.mark.parametrize("size", [1, 5, 2**15, 2**17 + 3])
def test_masks_are_the_aes_counter_keystream(ring, size):
    first, second = bytes(range(32)), bytes(range(1, 33))
    vector = np.arange(size).astype(ring)
    expected = vector + counter_mode(first, size, ring) - counter_mode(second, size, ring)
    apply_masks(vector, [Mask(first, subtract=False), Mask(second, subtract=True)])
    np.testing.assert_array_equal(vector, expected)


def test_the_two_halves_of_a_pair_cancel():
    assert pair_mask(b"s", b"t", 3, 200) == pair_mask(b"s", b"t", 200, 3).undone()


def test_a_key_has_256_bits_and_depends_on_secret_transcript_and_purpose():
    masks = [
        pair_mask(b"s", b"t", 0, 1),
        pair_mask(b"S", b"t", 0, 1),
        pair_mask(b"s", b"T", 0, 1),
        pair_mask(b"s", b"t", 0, 2),
        self_mask(b"s", b"t"),
        self_mask(b"s", b"T"),
    ]
    assert len({mask.key for mask in masks}) == len(masks)
    assert {len(mask.key) for mask in masks} == {32}
