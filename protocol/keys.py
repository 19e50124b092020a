"""A party's private keys (Identity) and their public half (Card)."""

import base64
import datetime as dt
import hashlib
import json
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hpke, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from protocol.certificates import LIFETIME, check_shape, self_signed
from protocol.errors import ProtocolError

FORMAT_VERSION = 1
IDENTITY_FILE = "identity.key"
MAX_NAME_LENGTH = 64

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9_-])?")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_SEALING = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
# What parsing a damaged document can raise, from json, base64 and cryptography.
DAMAGED = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    RecursionError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.ExtensionNotFound,
)


def check_name(name: str) -> None:
    """Refuse a name that is not safe as a file name on every system."""
    if len(name) > MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise ProtocolError(
            f"{name[: MAX_NAME_LENGTH + 1]!r} cannot name a party. Use 1 to {MAX_NAME_LENGTH} "
            "ASCII letters, digits, '-', '_' or '.', starting with a letter or digit and not "
            "ending with '.'."
        )
    if _WINDOWS_DEVICE.fullmatch(name):
        raise ProtocolError(f"{name!r} is a reserved file name on Windows. Choose another name.")


def check_version(document: Any, what: str) -> None:
    if document["version"] != FORMAT_VERSION:
        raise ProtocolError(
            f"This {what} has format version {str(document['version'])[:20]!r} and this software "
            f"reads version {FORMAT_VERSION}. Install the same release as the party that made it."
        )


def verify_signature(signing_key: bytes, message: bytes, signature: bytes) -> None:
    """Raises `InvalidSignature`, as every check of a signature does: a result could go unread."""
    Ed25519PublicKey.from_public_bytes(signing_key).verify(signature, message)


@dataclass(frozen=True)
class Card:
    """What a party shows to the others. Its signature ties the name and all three keys together."""

    name: str
    signing_key: bytes
    sealing_key: bytes
    certificate: bytes  # DER
    signature: bytes

    def verify(self, message: bytes, signature: bytes) -> None:
        verify_signature(self.signing_key, message, signature)

    def seal(self, secret: bytes, context: bytes) -> bytes:
        """Encrypt for this party alone (HPKE, RFC 9180). The box does not prove who sent it."""
        return _SEALING.encrypt(
            secret, X25519PublicKey.from_public_bytes(self.sealing_key), context
        )

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._statement()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        return self._public_parts() | {"signature": _encode(self.signature)}

    @classmethod
    def from_dict(cls, document: Any) -> Self:
        try:
            check_version(document, "card")
            if "tls" in document:
                raise ProtocolError(
                    "These are PRIVATE keys, not a card. If they have left their machine, their "
                    "owner must run `veilfed keygen --renew`. The file to send is card.json."
                )
            check_name(document["name"])
            parts = ("signing_key", "sealing_key", "certificate", "signature")
            card = cls(document["name"], *(_decode(document[part]) for part in parts))
            # Raises for a key of low order, to which nothing can be sealed.
            X25519PrivateKey.generate().exchange(
                X25519PublicKey.from_public_bytes(card.sealing_key)
            )
            check_shape(card.certificate)
            card.verify(card._statement(), card.signature)
        except DAMAGED:
            raise ProtocolError(_NOT_A_CARD) from None
        except InvalidSignature:
            raise ProtocolError(
                f"The card of {card.name} was changed after it was made. Ask its owner for a copy."
            ) from None
        return card

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            return cls.from_dict(json.loads(text))
        except DAMAGED:
            raise ProtocolError(_NOT_A_CARD) from None

    def _public_parts(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "name": self.name,
            "signing_key": _encode(self.signing_key),
            "sealing_key": _encode(self.sealing_key),
            "certificate": _encode(self.certificate),
        }

    def _statement(self) -> bytes:
        return b"veilfed card\0" + json.dumps(self._public_parts(), sort_keys=True).encode()


_NOT_A_CARD = "This is not a party's card, or it is damaged. Ask its owner for a copy."


class Identity:
    """Ed25519 signs, X25519 opens sealed boxes, and P-256 serves TLS (gRPC refuses Ed25519)."""

    def __init__(
        self,
        name: str,
        signing: Ed25519PrivateKey,
        sealing: X25519PrivateKey,
        tls: ec.EllipticCurvePrivateKey,
        certificate: bytes,
    ) -> None:
        check_name(name)
        self.name = name
        self._signing, self._sealing, self._tls = signing, sealing, tls
        unsigned = Card(
            name,
            signing.public_key().public_bytes_raw(),
            sealing.public_key().public_bytes_raw(),
            certificate,
            b"",
        )
        self.card = replace(unsigned, signature=self.sign(unsigned._statement()))

    @classmethod
    def generate(cls, name: str, lifetime: dt.timedelta = LIFETIME) -> Self:
        tls = ec.generate_private_key(ec.SECP256R1())
        certificate = self_signed(tls, lifetime)
        return cls(
            name, Ed25519PrivateKey.generate(), X25519PrivateKey.generate(), tls, certificate
        )

    def sign(self, message: bytes) -> bytes:
        return self._signing.sign(message)

    def unseal(self, box: bytes, context: bytes) -> bytes:
        try:
            return _SEALING.decrypt(box, self._sealing, context)
        except (InvalidTag, ValueError):
            raise ProtocolError(
                f"A sealed message is damaged, or was not meant for {self.name} in this run."
            ) from None

    def tls_key_pem(self) -> bytes:
        return self._tls.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def to_json(self) -> str:
        """The private keys, unprotected."""
        document = {
            "version": FORMAT_VERSION,
            "name": self.name,
            "signing": _encode(self._signing.private_bytes_raw()),
            "sealing": _encode(self._sealing.private_bytes_raw()),
            "tls": self.tls_key_pem().decode(),
            "certificate": _encode(self.card.certificate),
        }
        return json.dumps(document, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        document = json.loads(text)
        check_version(document, "key file")
        tls = serialization.load_pem_private_key(document["tls"].encode(), None)
        if not isinstance(tls, ec.EllipticCurvePrivateKey):
            raise TypeError("The TLS key is not an elliptic-curve key.")
        return cls(
            document["name"],
            Ed25519PrivateKey.from_private_bytes(_decode(document["signing"])),
            X25519PrivateKey.from_private_bytes(_decode(document["sealing"])),
            tls,
            _decode(document["certificate"]),
        )

    def save(self, folder: Path) -> None:
        """Write the private keys so that only their owner can read them. Never overwrites."""
        path = folder / IDENTITY_FILE
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise ProtocolError(f"{path} already holds keys. Choose another folder.") from None
        try:
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                file.write(self.to_json())
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            path.unlink()
            raise

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / IDENTITY_FILE
        if not path.is_file():
            raise ProtocolError(f"There are no keys in {folder}. Make them with `veilfed keygen`.")
        if os.name == "posix" and path.stat().st_mode & 0o077:
            raise ProtocolError(f"Others can read or change {path}. Run: chmod 600 {path}")
        try:
            return cls.from_json(path.read_text(encoding="utf-8"))
        except DAMAGED:
            raise ProtocolError(f"{path} is damaged. Restore it from a backup.") from None


def _encode(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _decode(text: str) -> bytes:
    return base64.b64decode(text, validate=True)
