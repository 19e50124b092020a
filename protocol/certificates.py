"""Self-signed certificates, which the roster pins one by one."""

import datetime as dt
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from protocol.errors import ProtocolError, Refused

LIFETIME = dt.timedelta(days=730)
# Covers a peer whose clock or time zone is wrong.
BACKDATING = dt.timedelta(days=2)
# The pin identifies a party, so every certificate has one host name and fits any address.
HOST_NAME = "party.veilfed.invalid"

# TLS treats every pin as a trust root. Only this key usage keeps a member from issuing
# certificates that would be let in; CA:false does not.
_SIGNATURES_ONLY = x509.KeyUsage(
    digital_signature=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=False,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def self_signed(key: ec.EllipticCurvePrivateKey, lifetime: dt.timedelta) -> bytes:
    now = dt.datetime.now(dt.UTC)
    subject = _subject(key.public_key())
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - BACKDATING)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_SIGNATURES_ONLY, critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.DER)


def check_shape(der: bytes) -> None:
    """Refuse a certificate that, once pinned, could admit others or lock another member out."""
    certificate = x509.load_der_x509_certificate(der)
    key = certificate.public_key()
    usage = certificate.extensions.get_extension_for_class(x509.KeyUsage)
    if not (
        isinstance(key, ec.EllipticCurvePublicKey)
        and isinstance(key.curve, ec.SECP256R1)
        and certificate.subject == certificate.issuer == _subject(key)
        and usage.critical
        and usage.value == _SIGNATURES_ONLY
    ):
        raise ProtocolError(
            "A card holds a certificate that `veilfed keygen` did not make. Ask for a new card."
        )


def check_dates(der: bytes, owner: str) -> None:
    """TLS reports a certificate outside its dates only as a closed socket, so check them here."""
    certificate = x509.load_der_x509_certificate(der)
    now = dt.datetime.now(dt.UTC)
    if now > certificate.not_valid_after_utc:
        raise Refused(
            f"The certificate of {owner} expired on {certificate.not_valid_after_utc:%Y-%m-%d}. "
            f"If this machine's clock is right, {owner} must run `veilfed keygen --renew` and "
            "the organiser must make a new roster."
        )
    if now < certificate.not_valid_before_utc:
        raise Refused(
            f"The certificate of {owner} is not valid before "
            f"{certificate.not_valid_before_utc:%Y-%m-%d}, and this machine's clock says "
            f"{now:%Y-%m-%d}. Correct the clock here, or at {owner} and renew the keys there."
        )


def expiry(der: bytes) -> dt.datetime:
    return x509.load_der_x509_certificate(der).not_valid_after_utc


def subject_of(der: bytes) -> str:
    return x509.load_der_x509_certificate(der).subject.rfc4514_string()


def to_pem(der: bytes) -> bytes:
    return ssl.DER_cert_to_PEM_cert(der).encode()


def _subject(key: ec.EllipticCurvePublicKey) -> x509.Name:
    # Two pins with one subject lock each other out, so the subject follows from the key.
    identifier = x509.SubjectKeyIdentifier.from_public_key(key).digest.hex()
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"veilfed {identifier}")])
