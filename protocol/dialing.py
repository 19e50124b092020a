"""Opening a connection to the coordinator, and one-off checks over it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from protocol.addresses import Address, Proxy
from protocol.certificates import HOST_NAME, check_dates, to_pem
from protocol.diagnosis import PROBE_SECONDS, Diagnosis, diagnose
from protocol.errors import ProtocolError, Refused
from protocol.keys import Identity
from protocol.settings import HELLO_KEY, METHOD, SERVICE, Settings, withdrawal_statement
from protocol.transport_pb2 import Frame, Hello


@dataclass(frozen=True)
class Dialer:
    identity: Identity
    settings: Settings
    address: Address
    proxy: Proxy | None = None
    # A standing site's one connection, which its runs share. It dials again by itself.
    shared: grpc.Channel | None = None

    def line(self) -> AbstractContextManager[grpc.Channel]:
        return nullcontext(self.shared) if self.shared else self.channel()

    def channel(self) -> grpc.Channel:
        """A new connection that trusts the roster's coordinator and nobody else."""
        coordinator = self.settings.roster.coordinator
        for card in (self.identity.card, coordinator):
            check_dates(card.certificate, card.name)
        credentials = grpc.ssl_channel_credentials(
            to_pem(coordinator.certificate),
            self.identity.tls_key_pem(),
            to_pem(self.identity.card.certificate),
        )
        options = [
            *self.settings.grpc_options(),
            ("grpc.ssl_target_name_override", HOST_NAME),
            ("grpc.enable_http_proxy", 0),  # proxy variables would capture even loopback
            ("grpc.service_config_disable_resolution", 1),  # DNS has no say in our settings
            ("grpc.use_local_subchannel_pool", 1),  # a new channel starts with no old backoff
            ("grpc.enable_retries", 0),  # retries keep a copy of everything sent
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 2000),
        ]
        if self.proxy:
            options.append(("grpc.http_connect_server", str(self.address)))
        if self.proxy and self.proxy.authorization:
            login = f"Proxy-Authorization:{self.proxy.authorization}"
            options.append(("grpc.http_connect_headers", login))
        first_hop = self.proxy.address if self.proxy else self.address
        return grpc.secure_channel(f"dns:///{first_hop}", credentials, options)

    def call(
        self,
        channel: grpc.Channel,
        hello: Hello,
        outgoing: Iterator[Frame],
        timeout: float | None = None,
    ) -> Any:
        connect = channel.stream_stream(
            f"/{SERVICE}/{METHOD}", Frame.SerializeToString, Frame.FromString
        )
        greeting = [(HELLO_KEY, hello.SerializeToString())]
        return connect(outgoing, timeout, greeting, wait_for_ready=channel is self.shared)

    def explain(self, error: grpc.RpcError) -> Diagnosis:
        """Why a call failed before its welcome. Raises if the coordinator itself said no."""
        raise_if_refused(error)
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Diagnosis(f"The coordinator at {self.address} has too many calls open.")
        if error.code() == grpc.StatusCode.NOT_FOUND:
            cause = f"The coordinator at {self.address} is not serving this run."
            return Diagnosis(cause, lasting=not self.shared)
        if error.code() == grpc.StatusCode.ALREADY_EXISTS:
            # The stream of a machine that crashed lives until the coordinator's ping goes unheard.
            lingers = self.settings.keepalive_seconds + self.settings.ping_seconds
            cause = (
                f"Another process is connected with the keys of {self.identity.name}, and keeps "
                "its place. Run one copy of a site at a time."
            )
            return Diagnosis(cause, lasting=True, passes_within=2 * lingers)
        return diagnose(self.address, self.proxy, self.settings.roster.coordinator)

    def check(self) -> None:
        """Raise unless the coordinator would let this site join. Disturbs no running site."""
        self._greet(self.settings.hello(check_only=True))

    def withdraw(self) -> None:
        """Tell the coordinator that this site has left the run, or raise."""
        signature = self.identity.sign(withdrawal_statement(self.settings.run))
        self._greet(self.settings.hello(check_only=True, withdrawal=signature))

    def _greet(self, hello: Hello) -> None:
        with self.channel() as channel:
            try:
                list(self.call(channel, hello, iter(()), 3 * PROBE_SECONDS))
            except grpc.RpcError as error:
                raise ProtocolError(self.explain(error).cause) from None

    def is_healthy(self) -> bool:
        """Ask the standard gRPC health service."""
        request = health_pb2.HealthCheckRequest(service=SERVICE)
        with self.channel() as channel:
            try:
                answer = health_pb2_grpc.HealthStub(channel).Check(request, PROBE_SECONDS)
            except grpc.RpcError:
                return False
        return answer.status == health_pb2.HealthCheckResponse.SERVING


def raise_if_refused(error: grpc.RpcError) -> None:
    if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
        raise Refused(f"The coordinator refused this site. {error.details()}") from None
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        raise Refused(
            "The coordinator does not know this protocol. Either it was started with a plan, for "
            "one run alone, or the older of the two needs an upgrade."
        ) from None
