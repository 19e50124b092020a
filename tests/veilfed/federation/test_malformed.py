"""Damaged packets from either side end in a named refusal or a dropout, never in a crash."""

import random

import numpy as np
import pytest

from protocol import rounds_pb2 as wire
from protocol.link import Packet
from tests.support.damage import damage
from tests.support.federation import Federation, small_plan
from tests.support.tampering import answer, run_until, step_of
from veilfed.workloads.training.state import BOUND

MASKED_STEPS = ["open", "key_list", "announce", "survivors", "confirmations"]


def damaged(packet, rng, payload_too):
    if payload_too and len(packet.payload) and rng.random() < 0.5:
        return Packet(packet.header, damage(bytes(packet.payload), rng))
    return Packet(damage(packet.header, rng), packet.payload)


@pytest.mark.parametrize("protection", ["none", "masks", "masks+he"])
@pytest.mark.parametrize("direction", ["to a site", "from a site"])
def test_a_run_survives_fuzzed_packets(tmp_path, protection, direction):
    """One site's traffic is damaged in every round. The other three suffice."""
    steps = ["announce", "open"] if protection == "none" else MASKED_STEPS[::-1]
    targets = [step for step in steps for _ in range(4)]
    plan = small_plan(
        rounds=len(targets),
        privacy__enabled=False,
        aggregation__protection=protection,
        aggregation__strategy="fedavg",
    )
    federation, rng, hits = Federation(tmp_path, plan), random.Random(protection + direction), []
    # A flipped bit in a masked vector is a poisoned input, which only the transport can rule out.
    payload_too = protection == "masks+he"

    def carry(name, request, packet, handle):
        if (name, request.attempt, step_of(request)) != ("s1", 1, targets[request.round - 1]):
            return handle(packet)
        hits.append(step_of(request))
        if direction == "to a site":
            return handle(damaged(packet, rng, payload_too))
        return damaged(handle(packet), rng, payload_too)

    summary = federation.run(carry)
    assert summary["rounds"] == len(targets) and not summary["without_model"]
    assert set(hits) == set(steps)
    reasons = [pair for attempt in federation.attempts() for pair in attempt["dropped"].items()]
    assert reasons
    # Only its recipient can tell that a box of shares is damaged, and has to leave the attempt.
    assert all(site == "s1" or "shares from s1 do not open" in why for site, why in reasons)
    final = federation.simulation.final["model"]
    records = federation.simulation.data.test
    outputs = federation.job.workload.learner.outputs(final, records)
    assert federation.job.workload.task.metrics(outputs, records.targets)["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda packet: Packet(b"\xff" * 9), "malformed"),
        (lambda packet: Packet(b""), "is not in round 0"),
        (lambda packet: Packet(packet.header), "has 0 bytes"),
        (lambda packet: Packet(packet.header, bytes(packet.payload) * 1000), "bytes, and the plan"),
        (lambda packet: Packet(packet.header, b"\xff" * len(packet.payload)), "NaN"),
    ],
)
def test_a_malformed_announcement_is_refused(tmp_path, spoil, reason):
    federation = Federation(tmp_path)
    name, packet = run_until(federation, "announce")
    assert reason in answer(federation.sites[name], spoil(packet)).refusal
    assert "is not in round" in answer(federation.sites[name], packet).refusal
    assert federation.sites[name].ledger.length == 1


@pytest.mark.parametrize("bound", [0.0, -1.0, 1e300])
def test_an_impossible_bound_is_refused(tmp_path, bound):
    federation = Federation(tmp_path)
    name, packet = run_until(federation, "announce")
    states = federation.job.workload
    payload = states.pack(states.unpack(packet.payload, whole=False) | {BOUND: np.array([bound])})
    assert "out of range" in answer(federation.sites[name], Packet(packet.header, payload)).refusal


@pytest.mark.parametrize("due", MASKED_STEPS[1:])
def test_a_step_out_of_order_ends_the_attempt(tmp_path, due):
    for early in set(MASKED_STEPS[1:]) - {due}:
        federation = Federation(tmp_path / early)
        name, packet = run_until(federation, due)
        request = wire.Request(round=1, attempt=1, **{early: {}})
        site = federation.sites[name]
        assert "out of order" in answer(site, Packet(request.SerializeToString())).refusal
        assert "is not in round 1" in answer(site, packet).refusal


def without_ledger_lines(packet):
    reply = wire.Reply.FromString(packet.header)
    reply.ClearField("ledger_lines")
    return Packet(reply.SerializeToString(), packet.payload)


def as_a_confirmation(packet):
    reply = wire.Reply.FromString(packet.header)
    reply.confirmation.signature = bytes(64)
    return Packet(reply.SerializeToString(), packet.payload)


@pytest.mark.parametrize("protection", ["none", "masks", "masks+he"])
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda reply: Packet(reply.header, reply.payload[: len(reply.payload) // 2]), "vector of"),
        (lambda reply: Packet(reply.header, bytes(reply.payload) * 3), "vector of"),
        (lambda reply: Packet(b"\xff" * 9, reply.payload), "malformed"),
        (without_ledger_lines, "no spend"),
        (as_a_confirmation, "in place of its upload"),
    ],
    ids=["cut", "oversized", "garbled", "off the ledger", "wrong step"],
)
def test_a_bad_upload_leaves_the_sum_as_if_it_never_came(tmp_path, protection, spoil, reason):
    def run(name, treat):
        plan = small_plan(rounds=1, aggregation__protection=protection)
        federation = Federation(tmp_path / name, plan)

        def carry(site, request, packet, handle):
            uploads = site == "s1" and step_of(request) == "announce"
            return treat(handle(packet)) if uploads else handle(packet)

        federation.run(carry)
        return federation.simulation.final["model"], federation.attempts()[0]

    (model, attempt), (expected, _) = run("spoiled", spoil), run("lost", lambda reply: None)
    assert reason in attempt["dropped"]["s1"]
    np.testing.assert_array_equal(model, expected)
