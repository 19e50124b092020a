"""What both ends of a connection must agree on."""

from dataclasses import dataclass

from protocol.frames import MAX_FRAME_BYTES, MAX_PAYLOAD_BYTES
from protocol.roster import Roster
from protocol.transport_pb2 import Hello

WIRE_VERSION = 1
SERVICE = "veilfed.transport.Transport"
METHOD = "Connect"
HELLO_KEY = "veilfed-hello-bin"
PING_PATIENCE_SECONDS = 60
CLOSING_SECONDS = 2.0
# On Windows, a thread that waits on a lock does not see Ctrl-C until it wakes.
LONGEST_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class Settings:
    roster: Roster
    run: str  # a digest of everything else that the parties agreed on
    software: str
    payload_limit: int = MAX_PAYLOAD_BYTES
    # Shorter than the idle limit of common firewalls and load balancers, which is a minute or more.
    keepalive_seconds: float = 20.0

    def hello(self, process: bytes, holding: bytes = b"", check_only: bool = False) -> Hello:
        return Hello(
            wire_version=WIRE_VERSION,
            software=self.software,
            run=self.run,
            process=process,
            holding=holding,
            check_only=check_only,
        )

    def objection(self, hello: Hello) -> str | None:
        """Why a coordinator with these settings cannot work with that site."""
        if (hello.wire_version, hello.software) != (WIRE_VERSION, self.software):
            return (
                f"The coordinator runs {self.software!r} (wire format {WIRE_VERSION}) and the site "
                f"runs {hello.software[:40]!r} (wire format {hello.wire_version}). "
                "Install the same version on both."
            )
        if hello.run != self.run:
            return (
                f"The coordinator's run has the digest {self.run[:16]} and the site approved "
                f"{hello.run[:16]!r}: the plan, the roster or a model file differs. "
                "Get the current files from the organiser and approve them."
            )
        return None

    def grpc_options(self) -> list[tuple[str, int | str]]:
        return [
            ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
            # Pings keep a quiet stream open through firewalls, and find a peer that vanished.
            ("grpc.keepalive_time_ms", round(1000 * self.keepalive_seconds)),
            ("grpc.keepalive_timeout_ms", 1000 * PING_PATIENCE_SECONDS),
            ("grpc.http2.ping_timeout_ms", 1000 * PING_PATIENCE_SECONDS),
            # By default gRPC stops pinging on a quiet stream, and evicts a peer that goes on.
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.max_ping_strikes", 0),
        ]
