"""The coordinator's end of one run's streams, one for each site."""

import logging
from collections.abc import Generator, Iterator
from pathlib import Path

import grpc
from cryptography.exceptions import InvalidSignature

from protocol import frames
from protocol.calls import certificate_of
from protocol.errors import Occupied, Refused
from protocol.link import Packet
from protocol.settings import Settings, withdrawal_statement
from protocol.switchboard import Exchange, Stream, Switchboard
from protocol.transport_pb2 import Frame, Goodbye, Hello, Welcome

log = logging.getLogger(__name__)


class RunStreams:
    """`link` reaches the sites."""

    def __init__(self, settings: Settings, upload_folder: Path | None, grace: float) -> None:
        self.link = Switchboard(settings.payload_limit, upload_folder, grace)
        self._settings, sites = settings, settings.roster.sites
        self._site_by_certificate = {card.certificate: name for name, card in sites.items()}
        self._second_copies: dict[str, bytes] = {}

    def close(self, goodbye: str | None = None) -> None:
        """With a goodbye, sites learn that the run is over. Without, they wait for a restart."""
        if goodbye is not None:
            for site in self._settings.roster.sites:
                self.link.dismiss(site, goodbye)
        self.link.close()

    def serve(
        self, hello: Hello, incoming: Iterator[Frame], context: grpc.ServicerContext
    ) -> Iterator[Frame]:
        site = self._site_by_certificate.get(certificate_of(context))
        try:
            self._check(site, hello)
            stream = Stream(str(site), hello.process, context.cancel)
            if not hello.check_only:
                self.link.join(stream)
            elif hello.withdrawal:
                self.take_withdrawal(stream.site, hello.withdrawal)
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

    def take_withdrawal(self, site: str, signature: bytes) -> None:
        try:
            self._settings.roster.verify(site, withdrawal_statement(self._settings.run), signature)
        except InvalidSignature:
            raise Refused("The withdrawal is not signed for this run.") from None
        self.link.withdraw(site, signature)

    def _check(self, site: str | None, hello: Hello) -> None:
        if site is None:
            raise Refused("The certificate is not that of a site on the coordinator's roster.")
        if objection := self._settings.objection(hello):
            raise Refused(objection)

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
