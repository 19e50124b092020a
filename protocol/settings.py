"""What both ends of a connection must agree on."""

from dataclasses import dataclass
from typing import Any

from protocol.frames import MAX_FRAME_BYTES, MAX_PAYLOAD_BYTES
from protocol.roster import Parties
from protocol.transport_pb2 import Hello

# Parties with one protocol version work together, whatever their software's. CONTRIBUTING.md says
# which changes need a new one.
PROTOCOL_VERSION = 2
SERVICE = "veilfed.transport.Transport"
METHOD, DESK_METHOD = "Connect", "Ask"
HELLO_KEY = "veilfed-hello-bin"
# A ping can queue behind a whole payload, so its answer gets time for that on a slow line.
SLOW_BYTES_A_SECOND = 64 * 1024
MOST_PING_SECONDS = 60
CLOSING_SECONDS = 2.0
# On Windows, a thread that waits on a lock does not see Ctrl-C until it wakes.
LONGEST_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class Settings:
    roster: Parties
    run: str  # a digest of everything else that the parties agreed on
    software: str
    payload_limit: int = MAX_PAYLOAD_BYTES
    keepalive_seconds: float = 3.0
    least_ping_seconds: float = 7.0

    @property
    def ping_seconds(self) -> float:
        """A peer that leaves a ping unanswered for so long is frozen or gone."""
        queued = self.payload_limit / SLOW_BYTES_A_SECOND
        return min(self.least_ping_seconds + queued, MOST_PING_SECONDS)

    def hello(self, **fields: Any) -> Hello:
        return Hello(protocol=PROTOCOL_VERSION, software=self.software, run=self.run, **fields)

    def objection(self, hello: Hello) -> str | None:
        """Why a coordinator with these settings cannot work with that site."""
        if hello.protocol != PROTOCOL_VERSION:
            older = "site" if hello.protocol < PROTOCOL_VERSION else "coordinator"
            return (
                f"The coordinator speaks protocol {PROTOCOL_VERSION} ({self.software!r}) and the "
                f"site protocol {hello.protocol} ({hello.software[:40]!r}). Upgrade the {older}."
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
            ("grpc.keepalive_timeout_ms", round(1000 * self.ping_seconds)),
            ("grpc.http2.ping_timeout_ms", round(1000 * self.ping_seconds)),
            # By default gRPC stops pinging on a quiet stream, and evicts a peer that goes on.
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.max_ping_strikes", 0),
        ]


def withdrawal_statement(run: str) -> bytes:
    return b"veilfed withdrawal\0" + run.encode()
