"""Sharing the server's threads fairly, and the health service.

gRPC waits for a unary call's request on a pool thread, before any handler can see who calls. So
every method here is registered as a stream, which is the same on the wire.
"""

import ssl
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

# A site's stream, its successor during a reconnect, a check and a health probe.
CALLS_A_PARTY = 4
REQUEST_SECONDS = 10.0

Method = Callable[[Iterator[Any], grpc.ServicerContext], Iterator[Any]]


def certificate_of(context: grpc.ServicerContext) -> bytes:
    """The exact certificate identifies a party. Any name inside it could be forged."""
    (pem,) = context.auth_context()["x509_pem_cert"]
    return ssl.PEM_cert_to_DER_cert(pem.decode())


class Calls:
    """Caps each party's open calls, so that none can lock the others out."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._open: Counter[bytes] = Counter()

    def handler(self, method: Method, request: Any, response: Any) -> grpc.RpcMethodHandler:
        def counted(incoming: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
            party = certificate_of(context)
            with self._lock:
                if self._open[party] >= self._most:
                    context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Too many open calls.")
                self._open[party] += 1
            try:
                yield from method(incoming, context)
            finally:
                with self._lock:
                    self._open[party] -= 1

        return grpc.stream_stream_rpc_method_handler(
            counted, request.FromString, response.SerializeToString
        )

    def health_service(self, servicer: health.HealthServicer) -> grpc.GenericRpcHandler:
        def check(incoming: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
            yield servicer.Check(_request(incoming, context), context)

        def watch(incoming: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
            yield from servicer.Watch(_request(incoming, context), context)

        messages = health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse
        methods = {"Check": self.handler(check, *messages), "Watch": self.handler(watch, *messages)}
        return grpc.method_handlers_generic_handler(health.SERVICE_NAME, methods)


def _request(incoming: Iterator[Any], context: grpc.ServicerContext) -> Any:
    deadline = threading.Timer(REQUEST_SECONDS, context.cancel)
    deadline.start()
    try:
        return next(incoming, health_pb2.HealthCheckRequest())
    finally:
        deadline.cancel()
