"""Why a connection failed. gRPC reports nearly every TLS problem as a closed socket."""

import http.client
import socket
import ssl
from contextlib import closing
from dataclasses import dataclass

from cryptography import x509

from protocol.addresses import Address, Proxy
from protocol.certificates import HOST_NAME
from protocol.keys import Card

PROBE_SECONDS = 10.0


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    lasting: bool = False  # waiting is unlikely to help
    passes_within: float = 0.0  # seconds, if it passes at all


def diagnose(address: Address, proxy: Proxy | None, coordinator: Card) -> Diagnosis:
    """Look at who answers. Nothing is sent but a TLS greeting, and nothing found is trusted."""
    first_hop = proxy.address if proxy else address
    connection = http.client.HTTPConnection(first_hop.host, first_hop.port, timeout=PROBE_SECONDS)
    if proxy:
        headers = {"Proxy-Authorization": proxy.authorization} if proxy.authorization else {}
        connection.set_tunnel(address.host, address.port, headers)
    with closing(connection):
        try:
            connection.connect()
        except (OSError, http.client.HTTPException) as error:
            return _unreachable(error, address, proxy)
        try:
            certificate = _certificate_shown(connection.sock)
        except (TimeoutError, ConnectionError, ssl.SSLEOFError):
            return Diagnosis(
                f"{address} accepts a connection but does not complete TLS. The coordinator is "
                "stopping or frozen, or a firewall cuts the connection."
            )
        except OSError:
            return Diagnosis(
                f"What answers at {address} is not a coordinator: it does not speak TLS "
                "with HTTP/2. Check the host and the port.",
                lasting=True,
            )
    return Diagnosis(_wrong_party(certificate, address, coordinator), lasting=True)


def _certificate_shown(connection: socket.socket) -> bytes:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(connection, server_hostname=HOST_NAME) as tls:
        return tls.getpeercert(binary_form=True) or b""


def _unreachable(error: Exception, address: Address, proxy: Proxy | None) -> Diagnosis:
    reason = repr(getattr(error, "strerror", None) or str(error)[:100])
    if proxy:
        return Diagnosis(
            f"The proxy {proxy.address} did not open a tunnel to {address} ({reason}). Check the "
            "proxy's address and login, that it allows this port, and that the coordinator is up."
        )
    if isinstance(error, socket.gaierror):
        return Diagnosis(
            f"The host name {address.host} is not known ({reason}). Check its spelling."
        )
    return Diagnosis(
        f"Nothing answers at {address} ({reason}). The coordinator is not running, or a "
        "firewall is in the way; if this network needs a proxy, name it."
    )


def _wrong_party(certificate: bytes, address: Address, coordinator: Card) -> str:
    if certificate == coordinator.certificate:
        return (
            f"The coordinator at {address} does not accept this party's certificate: its roster "
            "does not hold this card, or its clock is wrong. After `keygen --renew`, send the "
            "organiser the new card. Otherwise compare digests with the organiser."
        )
    try:
        issuer = x509.load_der_x509_certificate(certificate).issuer.rfc4514_string()
    except (ValueError, x509.InvalidVersion):
        issuer = "an unreadable name"
    if issuer.startswith("CN=veilfed "):
        return (
            f"The coordinator at {address} is not the roster's {coordinator.name}: it shows "
            "another certificate. Check the address, or ask the organiser for the current roster."
        )
    return (
        f"{address} shows a certificate issued by {issuer[:200]!r}, not the coordinator's. A proxy "
        "or firewall is intercepting TLS, or the address is wrong. Have this address exempted "
        "from TLS inspection."
    )
