"""Malformed, oversized and out-of-order messages give a named error, never a wrong sum."""

import contextlib
import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from secure_agg.errors import Aborted, PeerError, SecureAggError
from secure_agg.messages_pb2 import Confirmation, Keys, Reveal, Shares
from secure_agg.session import MAX_NOTE_BYTES
from tests.support.damage import damage
from tests.support.masked_sum import STAGES, Cohort, make_session, make_site, roster_key

SESSION = make_session(4)


def signed_keys(**changes):
    def change(keys):
        keys.MergeFrom(Keys(**changes))
        keys.signature = roster_key("s0").sign(SESSION.keys_statement("s0", keys))
        return keys

    return change


def finish_without_s0(cohort, stage):
    cohort.stops["s0"] = stage
    result = cohort.play(stage).after(stage).coordinator.unmask()
    np.testing.assert_array_equal(result, cohort.plain_sum(cohort.present("inputs")))


@pytest.mark.parametrize(
    ("stage", "spoil", "message"),
    [
        ("keys", lambda _: Keys(), "wrong length"),
        ("keys", lambda _: make_site("s1", SESSION).advertise(), "not signed"),
        ("keys", signed_keys(note=bytes(MAX_NOTE_BYTES + 1)), "wrong length"),
        ("keys", signed_keys(mask_key=bytes(32)), "low order"),
        ("keys", signed_keys(box_key=bytes(32)), "low order"),
        ("shares", lambda _: Shares(), "exactly the other sites"),
        ("shares", lambda m: Shares(boxes={**m.boxes, "s9": bytes(80)}), "exactly the other"),
        ("shares", lambda m: Shares(boxes={**m.boxes, "s1": bytes(10**6)}), "wrong length"),
        ("inputs", lambda upload: upload[:17], "17 bytes, not 36"),
        ("inputs", lambda upload: upload * 2, "72 bytes, not 36"),
        ("inputs", lambda _: b"", "0 bytes, not 36"),
        ("confirmations", lambda _: Confirmation(signature=bytes(64)), "no signature"),
        ("reveals", lambda _: Reveal(), "one share for each"),
        ("reveals", lambda m: Reveal(key_shares=m.seed_shares), "one share for each"),
    ],
)
def test_a_bad_message_makes_its_sender_a_dropout(stage, spoil, message):
    cohort = Cohort(SESSION).before(stage)
    with pytest.raises(PeerError, match=message):
        cohort.deliver(stage, "s0", spoil(cohort.reply(stage, "s0")))
    finish_without_s0(cohort, stage)


@pytest.mark.parametrize("stage", STAGES)
def test_messages_that_are_early_late_repeated_or_from_strangers_change_nothing(stage):
    cohort = Cohort(SESSION).before(stage)
    replies = {name: cohort.reply(stage, name) for name in SESSION.cohort}
    for other in STAGES:
        if other != stage:
            when = "early" if STAGES.index(other) > STAGES.index(stage) else "late"
            with pytest.raises(PeerError, match=f"too {when}"):
                cohort.deliver(other, "s0", replies["s0"])
    for name, reply in replies.items():
        cohort.deliver(stage, name, reply)
    for name, message in ("s0", "twice"), ("stranger", "not part of this sum"):
        with pytest.raises(PeerError, match=message):
            cohort.deliver(stage, name, replies["s0"])
    result = cohort.after(stage).coordinator.unmask()
    np.testing.assert_array_equal(result, cohort.plain_sum(SESSION.cohort))


def test_a_site_that_missed_a_stage_cannot_come_back():
    cohort = Cohort(SESSION, {"s0": "shares"}).before("confirmations")
    with pytest.raises(PeerError, match="not part of this sum"):
        cohort.deliver("inputs", "s0", bytes(36))


@pytest.mark.parametrize("field", ["seed_shares", "key_shares"])
def test_a_wrong_share_aborts_the_sum(field):
    cohort = Cohort(SESSION, {"s3": "inputs"}).before("reveals")
    reveal = cohort.reply("reveals", "s0")
    setattr(reveal, field, getattr(reveal, field)[::-1])
    cohort.deliver("reveals", "s0", reveal)
    cohort.stops["s0"] = "reveals"
    with pytest.raises(Aborted, match="sent a wrong one"):
        cohort.play("reveals").coordinator.unmask()


def test_the_callers_own_mistakes_are_named():
    cohort = Cohort(SESSION, {"s3": "shares"})
    with pytest.raises(SecureAggError, match="still collecting"):
        Cohort(SESSION).play("keys").coordinator.survivors()
    with pytest.raises(SecureAggError, match="A note may have"):
        make_site("s0", SESSION).advertise(bytes(MAX_NOTE_BYTES + 1))
    with pytest.raises(PeerError, match="cohort it is not in"):
        make_site("s9", SESSION)
    with pytest.raises(SecureAggError, match="no inbox"):
        cohort.before("inputs").coordinator.inbox("s3")
    cohort.vectors["s0"] = np.zeros(9, np.float32)
    with pytest.raises(SecureAggError, match="takes 9 values of uint32"):
        cohort.reply("inputs", "s0")


def damaged(message, rng):
    while True:
        with contextlib.suppress(DecodeError):
            return type(message).FromString(damage(message.SerializeToString(), rng))


@pytest.mark.parametrize(
    ("party", "method"),
    [("site", step) for step in ("share", "accept", "confirm", "reveal")]
    + [("coordinator", f"add_{what}") for what in ("keys", "shares", "confirmation", "reveal")],
)
def test_fuzzed_messages_give_a_named_error_or_the_right_sum(party, method):
    rng, refused = random.Random(method), 0
    for _ in range(40):
        cohort = Cohort(SESSION)
        receiver = cohort.sites["s0"] if party == "site" else cohort.coordinator
        receive = getattr(receiver, method)
        at = party != "site"  # the coordinator is told the sender first
        setattr(
            receiver,
            method,
            lambda *a, f=receive, at=at: f(*a[:at], damaged(a[at], rng), *a[at + 1 :]),
        )
        try:
            result = cohort.result()
        except (PeerError, Aborted):
            refused += 1
        else:
            np.testing.assert_array_equal(result, cohort.plain_sum(SESSION.cohort))
    assert refused > 20
