"""From secrets to keys, and from keys to masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from secure_agg.errors import PeerError

# A block of the vector, of zeros and of keystream stay in the processor's cache together.
_BLOCK_BYTES = 1 << 17
_ZEROS = memoryview(bytes(_BLOCK_BYTES))
# GCM's ciphertext of zeros is the CTR keystream, and OpenSSL makes it about twice as fast as its
# CTR mode does. The tag is never computed. A key expands one mask, so the nonce may be fixed.
_KEYSTREAM = modes.GCM(bytes(12))
_SHA256 = SHA256()


class Mask(NamedTuple):
    key: bytes
    subtract: bool

    def undone(self) -> "Mask":
        return Mask(self.key, not self.subtract)


def derive_key(secret: bytes, context: bytes, purpose: bytes) -> bytes:
    return HKDF(_SHA256, 32, salt=context, info=purpose).derive(secret)


def agree(own: X25519PrivateKey, peer: str, public: bytes) -> bytes:
    try:
        return own.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise PeerError(f"A key of {peer} has low order, so it would hide nothing.") from None


def self_mask(seed: bytes, context: bytes) -> Mask:
    return Mask(derive_key(seed, context, b"self mask"), subtract=False)


def pair_mask(secret: bytes, context: bytes, own: int, peer: int) -> Mask:
    """Of two sites, the one earlier in the cohort adds their mask and the later subtracts it."""
    purpose = b"pair mask" + bytes(sorted((own, peer)))
    return Mask(derive_key(secret, context, purpose), subtract=own > peer)


def apply_masks(vector: np.ndarray, masks: Sequence[Mask]) -> None:
    """Add or subtract each mask in place, modulo the vector's ring, in constant memory."""
    streams = [
        (Cipher(algorithms.AES(key), _KEYSTREAM).encryptor(), np.subtract if subtract else np.add)
        for key, subtract in masks
    ]
    block_size = _BLOCK_BYTES // vector.itemsize
    # `update_into` asks for one cipher block of slack.
    buffer = bytearray(min(vector.nbytes, _BLOCK_BYTES) + 16)
    for start in range(0, vector.size, block_size):
        block = vector[start : start + block_size]
        zeros = _ZEROS[: block.nbytes]
        keystream = np.frombuffer(buffer, vector.dtype, block.size)
        for stream, operation in streams:
            stream.update_into(zeros, buffer)
            operation(block, keystream, block)
