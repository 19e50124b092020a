"""A real Ed25519 key as the pair of functions that ledgers take."""

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey


class Signer:
    def __init__(self):
        self._key = Ed25519PrivateKey.generate()
        self.sign = self._key.sign

    def verify(self, message, signature):
        try:
            self._key.public_key().verify(signature, message)
        except InvalidSignature:
            return False
        return True
