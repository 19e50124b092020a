"""A real Ed25519 key as the pair of functions that ledgers take."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from protocol.keys import verify_signature


class Signer:
    def __init__(self):
        key = Ed25519PrivateKey.generate()
        self.sign, self.public = key.sign, key.public_key().public_bytes_raw()

    def verify(self, message, signature):
        verify_signature(self.public, message, signature)
