"""Stopping a federation in mid-round, and changing its packets."""

import pytest

from protocol import rounds_pb2 as wire
from protocol.link import Packet


class Interrupted(BaseException):
    """Ends a run from inside its transport, leaving the sites as they are."""


def step_of(request):
    return request.WhichOneof("step")


def run_until(federation, step, round_number=1):
    """Run honestly until a site is about to get this step; return that site and the packet."""

    def carry(name, request, packet, handle):
        if (step_of(request), request.round) == (step, round_number):
            raise Interrupted(name, packet)
        return handle(packet)

    with pytest.raises(Interrupted) as stop:
        federation.run(carry)
    return stop.value.args


def changed(packet, change):
    request = wire.Request.FromString(packet.header)
    change(request)
    return Packet(request.SerializeToString(), packet.payload)


def answer(site, packet):
    return wire.Reply.FromString(site.handle(packet).header)
