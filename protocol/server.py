"""The coordinator's end: a gRPC server that only the roster's certificates can reach."""

import logging
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2

from protocol import frames
from protocol.addresses import Address
from protocol.calls import CALLS_A_PARTY, Calls, Method
from protocol.certificates import check_dates, to_pem
from protocol.errors import ProtocolError, Refused
from protocol.keys import Card, Identity
from protocol.roster import Parties
from protocol.run_streams import RunStreams
from protocol.settings import CLOSING_SECONDS, DESK_METHOD, HELLO_KEY, METHOD, SERVICE, Settings
from protocol.switchboard import RECONNECT_GRACE_SECONDS
from protocol.transport_pb2 import Frame, Hello

# What the sites of one cohort together may have in flight, unread, inside gRPC.
RECEIVE_WINDOW_BYTES = 32 * 1024 * 1024
SPARE_CALLS = 16

log = logging.getLogger(__name__)


def check_coordinator(identity: Identity, roster: Parties) -> None:
    if identity.card != roster.coordinator:
        raise Refused(
            f"These keys ({identity.name}) are not those of the roster's coordinator "
            f"({roster.coordinator.name}). Use that party's keys, or make a new roster."
        )
    check_dates(identity.card.certificate, identity.name)


class Listener:
    """Listens from construction until close, and hands each stream to the run that it names."""

    def __init__(
        self,
        identity: Identity,
        settings: Settings,
        listen: Address,
        find_run: Callable[[str], RunStreams | None],
        *,
        cohort: int | None = None,
        analysts: Sequence[Card] = (),
        desk: Method | None = None,
        calls_a_party: int = CALLS_A_PARTY,
    ) -> None:
        """`cohort` is the most sites that upload at once."""
        roster = settings.roster
        check_coordinator(identity, roster)
        cards = [*roster.sites.values(), *analysts]
        for card in cards:
            try:
                check_dates(card.certificate, card.name)
            except Refused as error:
                log.warning("site cannot connect", extra={"site": card.name, "cause": str(error)})
        self._find_run, self._health = find_run, health.HealthServicer()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        # A call holds a thread. The cap on calls turns an overload into an error where it would
        # otherwise queue unseen.
        threads, calls = calls_a_party * (len(cards) + 1) + SPARE_CALLS, Calls(calls_a_party)
        window = RECEIVE_WINDOW_BYTES // max(cohort or len(roster.sites), 4)
        self._server = grpc.server(
            ThreadPoolExecutor(threads),
            maximum_concurrent_rpcs=threads,
            options=[
                *settings.grpc_options(),
                ("grpc.so_reuseport", 0),  # or a second coordinator would share the port silently
                ("grpc.http2.bdp_probe", 0),  # or every stream's window would grow without bound
                ("grpc.http2.lookahead_bytes", max(window, frames.CHUNK_BYTES)),
            ],
        )
        methods = {METHOD: self._connect, DESK_METHOD: desk}
        handlers = {
            name: calls.handler(each, Frame, Frame) for name, each in methods.items() if each
        }
        transport = grpc.method_handlers_generic_handler(SERVICE, handlers)
        self._server.add_generic_rpc_handlers([transport, calls.health_service(self._health)])
        self.address = Address(listen.host, self._bind(identity, cards, listen))
        self._server.start()

    def stop(self, seconds: float = CLOSING_SECONDS) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(seconds).wait()

    def _bind(self, identity: Identity, cards: Iterable[Card], listen: Address) -> int:
        # The coordinator's own certificate is pinned too, for its operator's health checks.
        pins = [identity.card.certificate, *(card.certificate for card in cards)]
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
        try:
            hello = Hello.FromString(dict(context.invocation_metadata()).get(HELLO_KEY, b""))
        except DecodeError:
            cause = "The site's hello cannot be read. Upgrade veilfed."
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, cause)
        if (run := self._find_run(hello.run)) is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "This run is not being served.")
        assert run
        yield from run.serve(hello, incoming, context)


class Server(Listener):
    """For one run alone. `link` reaches the sites."""

    def __init__(
        self,
        identity: Identity,
        settings: Settings,
        listen: Address,
        upload_folder: Path | None = None,
        grace: float = RECONNECT_GRACE_SECONDS,
        cohort: int | None = None,
    ) -> None:
        self._run = RunStreams(settings, upload_folder, grace)
        self.link = self._run.link
        super().__init__(identity, settings, listen, lambda digest: self._run, cohort=cohort)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, goodbye: str | None = None) -> None:
        self._run.close(goodbye)
        self.stop()
