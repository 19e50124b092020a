"""Masked vectors under BFV encryption, so that the coordinator adds what it cannot read.

The sites share one symmetric key. BFV is exact, and its plaintext modulus is so large that a
cohort's masked integers never wrap in it, so the result equals the plain masked sum bit for bit.

On the wire, a vector is a SHA-256 checksum followed by length-prefixed SEAL ciphertexts. Each
ciphertext holds a block of values and, in its first slot, a keyed check value.
"""

import hashlib
import hmac
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from secure_agg.errors import PeerError, SecureAggError
from secure_agg.masks import Mask, apply_masks, derive_key
from secure_agg.session import Summand, digest
from secure_agg.total import Buffer

# 128-bit security allows a coefficient modulus of up to 109 bits at this degree.
DEGREE = 4096
# Ciphertexts use the first prime alone. SEAL keeps the last for key switching, which sums never do.
COEFFICIENT_BITS = [60, 49]
# A batching prime just under 2**41: room for MAX_COHORT + 1 values of 32 bits.
PLAIN_MODULUS = 2199023190017
BLOCK_VALUES = DEGREE - 1
MAX_KEY_BYTES = 80_000

_CHECKSUM_BYTES = 32
_LENGTH_BYTES = 4
# SEAL's header and a seed, with room for compression that does not compress.
_CIPHERTEXT_SLACK = 1024


def require_tenseal() -> Any:
    """TenSEAL, or an error that says how to get it."""
    try:
        import tenseal.sealapi
    except ImportError:
        raise SecureAggError(
            "Homomorphic encryption needs TenSEAL, which is not installed. "
            "Install the `he` extra: pip install 'veilfed[he]'"
        ) from None
    return tenseal


def encrypted_bytes(size: int) -> int:
    """An upper bound on one site's upload of `size` values. A total takes up to twice as much."""
    return _CHECKSUM_BYTES + _block_count(size) * (8 * DEGREE + _CIPHERTEXT_SLACK)


class SharedKey:
    """The secret key that the sites share. It never touches the disk here."""

    def __init__(self, secret: bytes) -> None:
        tenseal = require_tenseal()
        try:
            # A TenSEAL context is the one form of a key that can be read from memory.
            self._holder = tenseal.context_from(secret, n_threads=1)
            key = self._holder.secret_key().data
            self._encryptor = tenseal.sealapi.Encryptor(_context(), key)
            self._decryptor = tenseal.sealapi.Decryptor(_context(), key)
        except (ValueError, RuntimeError):
            raise PeerError("The shared key is damaged, or made for other parameters.") from None
        self._secret = secret
        self.fingerprint = digest("shared key", secret)

    @classmethod
    def generate(cls) -> "SharedKey":
        tenseal = require_tenseal()
        holder = tenseal.context(
            tenseal.SCHEME_TYPE.BFV,
            DEGREE,
            PLAIN_MODULUS,
            COEFFICIENT_BITS,
            encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
            n_threads=1,
        )
        secret = holder.serialize(
            save_public_key=False,
            save_secret_key=True,
            save_galois_keys=False,
            save_relin_keys=False,
        )
        return cls(secret)

    @classmethod
    def from_bytes(cls, secret: bytes) -> "SharedKey":
        if len(secret) > MAX_KEY_BYTES:
            raise PeerError(f"A shared key has at most {MAX_KEY_BYTES} bytes, not {len(secret)}.")
        return cls(bytes(secret))

    def to_bytes(self) -> bytes:
        return self._secret

    def encrypt(self, masked: np.ndarray, summand: Summand) -> bytes:
        summand.check_vector(masked)
        checks = self._check_values(summand)
        # Saved this way, a ciphertext's random half is replaced by its seed.
        return _pack(map(self._encryptor.encrypt_symmetric, _encode(masked, checks)))

    def decrypt(self, total: Buffer, summand: Summand, survivors: int) -> np.ndarray:
        """The sum of `survivors` uploads, or PeerError.

        A wrong key or a changed coefficient scrambles every slot of a block, the check included.
        This finds damage, not forgery: anyone can add a chosen number to a slot.
        """
        seal = require_tenseal().sealapi
        encoder, plain = seal.BatchEncoder(_context()), seal.Plaintext()
        blocks = _unpack(total, summand, "The encrypted total")
        result = np.empty((_block_count(summand.size), BLOCK_VALUES), summand.dtype)
        for row, block, check in zip(result, blocks, self._check_values(summand), strict=True):
            self._decryptor.decrypt(block, plain)
            slots = np.fromiter(encoder.decode_uint64(plain), np.uint64, DEGREE)
            if slots[0] != survivors * check % PLAIN_MODULUS:
                raise PeerError(
                    f"The encrypted total is not a sum of {survivors} uploads to this attempt "
                    "under this key: a key is wrong, or a ciphertext is damaged."
                )
            row[:] = slots[1:]
        return result.reshape(-1)[: summand.size]

    def _check_values(self, summand: Summand) -> list[int]:
        key = derive_key(self._secret, summand.id, b"bfv check")
        tags = (hmac.digest(key, b"%d" % i, "sha256") for i in range(_block_count(summand.size)))
        return [int.from_bytes(tag, "big") % PLAIN_MODULUS for tag in tags]


class EncryptedTotal:
    """A running total of ciphertexts. It holds no key."""

    def __init__(self, summand: Summand) -> None:
        self._summand = summand
        self._evaluator = require_tenseal().sealapi.Evaluator(_context())
        self._blocks: list[Any] = []

    def add(self, site: str, upload: Buffer) -> None:
        what = f"The encrypted vector of {site}"
        blocks = list(_unpack(upload, self._summand, what))
        # The sum grows in the new blocks, so a failure halfway leaves the old total as it was.
        try:
            for block, earlier in zip(blocks, self._blocks, strict=False):
                self._evaluator.add_inplace(block, earlier)
        except (ValueError, RuntimeError):
            raise PeerError(f"{what} cannot be added to the total.") from None
        self._blocks = blocks

    def packed(self) -> bytes:
        return _pack(self._blocks)

    def finish(self, masks: Sequence[Mask]) -> bytes:
        correction = np.zeros(self._summand.size, self._summand.dtype)
        apply_masks(correction, masks)
        plains = _encode(correction, checks=[0] * len(self._blocks))
        for block, plain in zip(self._blocks, plains, strict=True):
            self._evaluator.add_plain_inplace(block, plain)
        return self.packed()


def _block_count(size: int) -> int:
    return -(-size // BLOCK_VALUES)


@cache
def _context() -> Any:
    seal = require_tenseal().sealapi
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(seal.CoeffModulus.Create(DEGREE, COEFFICIENT_BITS))
    parameters.set_plain_modulus(PLAIN_MODULUS)
    return seal.SEALContext(parameters, False, seal.SEC_LEVEL_TYPE.TC128)


def _encode(vector: np.ndarray, checks: Sequence[int]) -> Iterator[Any]:
    seal = require_tenseal().sealapi
    encoder = seal.BatchEncoder(_context())
    for start, check in zip(range(0, vector.size, BLOCK_VALUES), checks, strict=True):
        plain = seal.Plaintext()
        encoder.encode([check, *vector[start : start + BLOCK_VALUES].tolist()], plain)
        yield plain


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """The binding saves and loads only by path. Nothing but ciphertext passes through here."""
    try:
        with TemporaryDirectory(prefix="veilfed-bfv-") as folder:
            yield Path(folder, "ciphertext")
    except OSError as error:
        raise SecureAggError(
            f"Encryption cannot write to the temporary folder: {error.strerror}. Free some space "
            "there, or name another folder in TMPDIR, then start again."
        ) from None


def _native(path: Path) -> bytes:
    """As C++ opens it. The binding would make UTF-8 of text, which Windows reads by code page."""
    try:
        return str(path).encode("mbcs") if os.name == "nt" else os.fsencode(path)
    except UnicodeEncodeError:
        raise OSError(0, f"{path.parent.parent} has letters outside the code page") from None


def _pack(ciphertexts: Iterable[Any]) -> bytes:
    parts, checksum = [], hashlib.sha256()
    with _scratch_file() as path:
        for ciphertext in ciphertexts:
            try:
                ciphertext.save(_native(path))
            except RuntimeError:  # all that the binding makes of a failed write
                raise OSError(0, f"{path.parent.parent} is full or read-only") from None
            raw = path.read_bytes()
            # Rewriting a file in place makes some file systems flush it to disk first.
            path.unlink()
            parts.append(len(raw).to_bytes(_LENGTH_BYTES, "big") + raw)
            checksum.update(parts[-1])
    return b"".join([checksum.digest(), *parts])


def _unpack(packed: Buffer, summand: Summand, what: str) -> Iterator[Any]:
    seal = require_tenseal().sealapi
    with _scratch_file() as path:
        name = _native(path)
        for raw in _split(packed, summand, what):
            path.write_bytes(raw)
            block = seal.Ciphertext()
            try:
                block.load(_context(), name)
            except (ValueError, RuntimeError):
                raise PeerError(f"{what} holds something that is not a ciphertext.") from None
            path.unlink()
            form = block.size(), block.coeff_modulus_size(), block.is_ntt_form()
            if form != (2, 1, False) or block.is_transparent():
                raise PeerError(f"{what} holds a ciphertext of the wrong form.")
            yield block


def _split(packed: Buffer, summand: Summand, what: str) -> list[memoryview]:
    view = np.frombuffer(packed, np.uint8).data
    if len(view) > 2 * encrypted_bytes(summand.size):
        raise PeerError(f"{what} is too long for {summand.size} values.")
    rest = view[_CHECKSUM_BYTES:]
    if hashlib.sha256(rest).digest() != view[:_CHECKSUM_BYTES]:
        raise PeerError(f"{what} is damaged: its checksum does not match.")
    parts = []
    for _ in range(_block_count(summand.size)):
        end = _LENGTH_BYTES + int.from_bytes(rest[:_LENGTH_BYTES], "big")
        if end > len(rest):
            raise PeerError(f"{what} is too short for {summand.size} values.")
        parts.append(rest[_LENGTH_BYTES:end])
        rest = rest[end:]
    if rest:
        raise PeerError(f"{what} is too long for {summand.size} values.")
    return parts
