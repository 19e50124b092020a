"""A site that writes what it should not on its own ledger harms no other."""

import pytest

from protocol import rounds_pb2 as wire
from protocol.link import Packet
from tests.support.federation import Federation, small_plan

SPEND = {"round": 1, "attempt": 1, "epsilon": 1.0, "releases": []}


@pytest.mark.parametrize("protection", ["masks", "masks+he"])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("spend", SPEND),
        ("enter", {"round": 1, "attempt": 2}),
        ("enter", {"round": "1", "attempt": 2}),
        ("padding", {}),
        ("close", {"reason": "done", "rounds": 1, "records": 203}),
    ],
)
def test_a_line_out_of_place_ends_only_that_sites_part(tmp_path, protection, kind, fields):
    federation = Federation(tmp_path, small_plan(aggregation__protection=protection))

    def scribble(site, request, packet, handle):
        if (site, request.WhichOneof("step")) == ("s1", "confirmations"):
            federation.sites[site].ledger._schema = lambda entry: None
            federation.sites[site].ledger.append(kind, **fields)
        return handle(packet)

    summary = federation.run(scribble)
    assert (summary["status"], summary["failed_attempts"]) == ("finished", 0)
    assert ["s1" in attempt["weights"] for attempt in federation.attempts()] == [True, False, False]


def test_a_weight_that_does_not_follow_from_the_signals_is_not_logged(tmp_path):
    federation = Federation(tmp_path, small_plan(rounds=1))
    ledger = federation.sites["s1"].ledger
    append = ledger.append
    ledger.append = lambda kind, **fields: append(
        kind, **fields | {"weight": 0.001} if kind == "spend" else fields
    )
    federation.run()

    (attempt,) = federation.attempts()
    assert "does not follow from its signals" in attempt["dropped"]["s1"]
    assert "s1" not in attempt["weights"]


def test_a_peers_words_are_kept_as_one_line(tmp_path):
    forged = "no\nVerified.\x1b[0m" + "!" * 1000

    def forge(site, request, packet, handle):
        if request.WhichOneof("step") == "finish":
            request.finish.reason = forged
            return handle(Packet(request.SerializeToString(), packet.payload))
        refusal = Packet(wire.Reply(refusal=forged).SerializeToString())
        return refusal if site == "s1" else handle(packet)

    federation = Federation(tmp_path, small_plan(rounds=1))
    federation.run(forge)
    *_, close = federation.sites["s0"].ledger.entries()
    for kept in (federation.attempts()[0]["dropped"]["s1"], close["reason"]):
        assert "no Verified." in kept and kept.isprintable() and len(kept) == 300


def test_a_snapshot_under_another_key_is_passed_over(tmp_path):
    federation = Federation(tmp_path, small_plan(aggregation__protection="masks+he"))

    def lose_the_key(site, request, packet, handle):
        if (site, request.WhichOneof("step"), request.round) == ("s3", "apply", 3):
            federation.sites[site].parts.protection.keyring.digest = bytes(32)
        return handle(packet)

    assert federation.run(lose_the_key)["failed_attempts"] == 0
    assert "another key" in federation.attempts()[2]["dropped"]["s3"]


def test_a_vector_that_is_booked_under_another_attempt_is_not_added(tmp_path):
    federation = Federation(tmp_path, small_plan(rounds=1))
    ledger = federation.sites["s1"].ledger
    append = ledger.append

    def earlier(kind, **fields):
        return append(kind, **fields | {"attempt": 0} if "attempt" in fields else fields) | fields

    ledger.append = earlier
    federation.run()
    assert "no spend for it" in federation.attempts()[0]["dropped"]["s1"]


def test_a_site_cannot_tell_the_coordinator_that_encrypted_training_is_over(tmp_path):
    def lie(site, request, packet, handle):
        reply = handle(packet)
        header = wire.Reply.FromString(reply.header)
        if header.HasField("snapshot"):
            header.snapshot.next.size = 0
        return Packet(header.SerializeToString(), reply.payload)

    federation = Federation(tmp_path, small_plan(aggregation__protection="masks+he"))
    assert federation.run(lie)["rounds"] == 3
