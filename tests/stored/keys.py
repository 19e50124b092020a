"""The private keys of the stored parties. They follow from the names, so none is committed."""

import hashlib

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey


def private_keys(name):
    signing, sealing, tls = (hashlib.sha256(f"{name} {at}".encode()).digest() for at in range(3))
    return (
        Ed25519PrivateKey.from_private_bytes(signing),
        X25519PrivateKey.from_private_bytes(sealing),
        ec.derive_private_key(int.from_bytes(tls[:31]), ec.SECP256R1()),
    )
