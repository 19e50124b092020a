"""The coordinator's end: a gRPC server that only the roster's certificates can reach."""

import logging
import socket
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import grpc
from cryptography.exceptions import InvalidSignature
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2

from protocol import frames
from protocol.addresses import Address
from protocol.calls import CALLS_A_PARTY, Calls, certificate_of
from protocol.certificates import check_dates, to_pem
from protocol.errors import Occupied, ProtocolError, Refused
from protocol.keys import Identity
from protocol.link import Packet
from protocol.roster import Roster
from protocol.settings import (
    CLOSING_SECONDS,
    HELLO_KEY,
    METHOD,
    SERVICE,
    Settings,
    withdrawal_statement,
)
from protocol.switchboard import RECONNECT_GRACE_SECONDS, Exchange, Stream, Switchboard
from protocol.transport_pb2 import Frame, Goodbye, Hello, Welcome

# What the sites of one cohort together may have in flight, unread, inside gRPC.
RECEIVE_WINDOW_BYTES = 32 * 1024 * 1024
SPARE_CALLS = 16

log = logging.getLogger(__name__)


def check_coordinator(identity: Identity, roster: Roster) -> None:
    if identity.card != roster.coordinator:
        raise Refused(
            f"These keys ({identity.name}) are not those of the roster's coordinator "
            f"({roster.coordinator.name}). Use that party's keys, or make a new roster."
        )
    check_dates(identity.card.certificate, identity.name)


class Server:
    """Listens from construction until close. `link` reaches the sites."""

    def __init__(
        self,
        identity: Identity,
        settings: Settings,
        listen: Address,
        upload_folder: Path | None = None,
        grace: float = RECONNECT_GRACE_SECONDS,
        cohort: int | None = None,
    ) -> None:
        """`cohort` is the most sites that upload at once."""
        roster = settings.roster
        check_coordinator(identity, roster)
        for card in roster.sites.values():
            try:
                check_dates(card.certificate, card.name)
            except Refused as error:
                log.warning("site cannot connect", extra={"site": card.name, "cause": str(error)})
        self.link = Switchboard(settings.payload_limit, upload_folder, grace)
        self._settings = settings
        self._site_by_certificate = {card.certificate: name for name, card in roster.sites.items()}
        self._second_copies: dict[str, bytes] = {}
        self._health = health.HealthServicer()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        self._server = self._build(cohort or len(roster.sites))
        self.address = Address(listen.host, self._bind(identity, listen))
        self._server.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, goodbye: str | None = None) -> None:
        """With a goodbye, sites learn that the run is over. Without, they wait for a restart."""
        if goodbye is not None:
            for site in self._settings.roster.sites:
                self.link.dismiss(site, goodbye)
        self._health.enter_graceful_shutdown()
        self.link.close()
        self._server.stop(CLOSING_SECONDS).wait()

    def _build(self, cohort: int) -> grpc.Server:
        sites = len(self._site_by_certificate)
        # A call holds a thread. The cap on calls turns an overload into an error where it would
        # otherwise queue unseen.
        threads, calls = CALLS_A_PARTY * (sites + 1) + SPARE_CALLS, Calls()
        window = max(RECEIVE_WINDOW_BYTES // max(cohort, 4), frames.CHUNK_BYTES)
        server = grpc.server(
            ThreadPoolExecutor(threads),
            maximum_concurrent_rpcs=threads,
            options=[
                *self._settings.grpc_options(),
                ("grpc.so_reuseport", 0),  # or a second coordinator would share the port silently
                ("grpc.http2.bdp_probe", 0),  # or every stream's window would grow without bound
                ("grpc.http2.lookahead_bytes", window),
            ],
        )
        methods = {METHOD: calls.handler(self._connect, Frame, Frame)}
        transport = grpc.method_handlers_generic_handler(SERVICE, methods)
        server.add_generic_rpc_handlers([transport, calls.health_service(self._health)])
        return server

    def _bind(self, identity: Identity, listen: Address) -> int:
        # The coordinator's own certificate is pinned too, for its operator's health checks.
        pins = [identity.card.certificate, *self._site_by_certificate]
        credentials = grpc.ssl_server_credentials(
            [(identity.tls_key_pem(), to_pem(identity.card.certificate))],
            root_certificates=b"".join(map(to_pem, pins)),
            require_client_auth=True,
        )
        try:
            # gRPC gives no reason for a failed bind, and is content with one address of several.
            family, *_, target = socket.getaddrinfo(listen.host, listen.port)[0]
            socket.create_server(target, family=family).close()
            return self._server.add_secure_port(str(listen), credentials)
        except (OSError, RuntimeError) as error:
            cause = str(getattr(error, "strerror", "the port was just taken")).partition(" (")[0]
            raise ProtocolError(
                f"Cannot listen on {listen}: {cause}. Stop the program that uses the port, or "
                "choose another port or an address of this machine."
            ) from None

    def _connect(self, incoming: Iterator[Frame], context: grpc.ServicerContext) -> Iterator[Frame]:
        site = self._site_by_certificate.get(certificate_of(context))
        try:
            hello = self._accepted_hello(site, context)
            stream = Stream(str(site), hello.process, context.cancel)
            if not hello.check_only:
                self.link.join(stream)
            elif hello.withdrawal:
                self._take_withdrawal(stream.site, hello.withdrawal)
        except Occupied:
            # It keeps trying for a while, and one line is enough.
            if self._second_copies.get(stream.site) != stream.process:
                self._second_copies[stream.site] = stream.process
                log.warning("second copy of a site refused", extra={"site": site})
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "Another process is connected.")
        except Refused as refusal:
            log.warning("site refused", extra={"site": site, "cause": str(refusal)})
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
        if hello.check_only:
            yield Frame(welcome=Welcome())
            return
        log.info("site connected", extra={"site": site})
        if not context.add_callback(lambda: self._leave(stream)):
            self._leave(stream)
        yield Frame(welcome=Welcome())
        while work := self.link.next_request(stream):
            exchange, request = work
            try:
                yield from self._send(stream, exchange, request, hello.holding)
                self._receive(stream, exchange, incoming)
            except (frames.Cut, grpc.RpcError):
                return
            except frames.BadFrame as error:
                self.link.give_up(stream, exchange)
                log.warning("site refused", extra={"site": site, "cause": str(error)})
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            except OSError as error:
                self.link.give_up(stream, exchange, error)
                return
        if stream.site in self.link.goodbyes:
            yield Frame(goodbye=Goodbye(reason=self.link.goodbyes[stream.site]))

    def _take_withdrawal(self, site: str, signature: bytes) -> None:
        try:
            self._settings.roster.verify(site, withdrawal_statement(self._settings.run), signature)
        except InvalidSignature:
            raise Refused("The withdrawal is not signed for this run.") from None
        self.link.withdraw(site, signature)

    def _accepted_hello(self, site: str | None, context: grpc.ServicerContext) -> Hello:
        if site is None:
            raise Refused("The certificate is not that of a site on the coordinator's roster.")
        try:
            hello = Hello.FromString(dict(context.invocation_metadata()).get(HELLO_KEY, b""))
        except DecodeError:
            raise Refused("The site's hello cannot be read. Upgrade veilfed.") from None
        if objection := self._settings.objection(hello):
            raise Refused(objection)
        return hello

    def _leave(self, stream: Stream) -> None:
        if self.link.leave(stream):
            log.info("site disconnected", extra={"site": stream.site})

    def _send(
        self, stream: Stream, exchange: Exchange, request: Packet, holding: bytes
    ) -> Generator[Frame, None, None]:
        if holding == exchange.id:
            yield Frame(resend=exchange.id)
            return
        for frame in frames.split(exchange.id, request):
            # Once the exchange is over, its caller may have changed the payload's memory.
            if stream.site not in exchange.unanswered:
                raise frames.Cut
            yield frame

    def _receive(self, stream: Stream, exchange: Exchange, incoming: Iterator[Frame]) -> None:
        for frame in incoming:
            start = frames.start_of(frame, self._settings.payload_limit)
            if start.id != exchange.id:
                frames.read_payload(start, incoming, len)  # a second copy of an earlier reply
                continue
            file = exchange.uploads.open(start.payload_size)
            try:
                frames.read_payload(start, incoming, file.write)
            except BaseException:
                file.close()
                raise
            self.link.deliver(stream, exchange, start.header, file)
            return
        raise frames.Cut
