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


def ask(site, when=(1, 1), payload=b"", **step):
    request = wire.Request(round=when[0], attempt=when[1], **step)
    return answer(site, Packet(request.SerializeToString(), payload))


def prepared(federation, attempt=1, round_number=1, cohort=None):
    """Take the sites through keys and shares, and return each one's inbox."""
    cohort, when = list(cohort or federation.sites), (round_number, attempt)
    sites = {name: federation.sites[name] for name in cohort}
    keys = {name: ask(site, when, open={"cohort": cohort}).keys for name, site in sites.items()}
    boxes = {
        name: ask(site, when, key_list={"keys": keys}).shares.boxes for name, site in sites.items()
    }
    return {to: {"boxes": {by: boxes[by][to] for by in cohort if by != to}} for to in cohort}


def assert_no_quorum(federation):
    """All have uploaded in round 1, and none gives up a share for a sum of them all."""
    sites, everyone = federation.sites, {"names": list(federation.sites)}
    signed = {
        name: ask(site, survivors=everyone).confirmation.signature for name, site in sites.items()
    }
    for site in sites.values():
        assert "did not sign" in ask(site, confirmations={"signatures": signed}).refusal
