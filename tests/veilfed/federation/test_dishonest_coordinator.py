"""A coordinator's lies, told to real sites in the middle of a real run."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from protocol import rounds_pb2 as wire
from protocol.link import Packet
from secure_agg import he
from tests.support.federation import Federation, entries, first_payload, small_plan
from tests.support.tampering import (
    answer,
    ask,
    assert_no_quorum,
    changed,
    prepared,
    run_until,
    step_of,
)
from veilfed.federation.job import job_for
from veilfed.federation.noise.local import LocalNoise
from veilfed.federation.protection import encryption
from veilfed.workloads.base import Shape
from veilfed.workloads.training.state import BOUND

SITES = ["s0", "s1", "s2", "s3"]
HE = {"aggregation__protection": "masks+he"}


def stopped_before(tmp_path, step, round_number=1, **overrides):
    """A federation, and the honest request that one of its sites is about to get."""
    federation = Federation(tmp_path, small_plan(**overrides))
    return federation, *run_until(federation, step, round_number)


def own_spends(federation, name):
    return entries(federation.sites[name].ledger.path, "spend")


def assert_refused(site, packet, reason):
    """The reply gives the reason, and nothing else but the ledger, which gains no line."""
    length = site.ledger.length
    reply = site.handle(packet)
    assert reason in wire.Reply.FromString(reply.header).refusal
    assert not reply.payload
    assert site.ledger.length == length


def test_showing_two_models(tmp_path):
    federation = Federation(tmp_path, small_plan(rounds=1))
    inboxes, model = prepared(federation), first_payload(federation.job)
    for name, site in federation.sites.items():
        shown = model if name in ("s0", "s1") else model[:-4] + np.float32(7).tobytes()
        assert ask(site, payload=shown, announce={"inbox": inboxes[name]}).HasField("upload")
    assert_no_quorum(federation)


def test_keys_that_rode_along_serve_only_their_own_attempt(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "announce", 2)
    later = changed(packet, lambda request: setattr(request, "attempt", 2))
    assert_refused(federation.sites[name], later, "is not in round 2, attempt 2")


@pytest.mark.parametrize("end", ["a refusal", "another attempt", "a restart"])
def test_keys_that_rode_along_die_with_any_abort(tmp_path, end):
    federation, name, packet = stopped_before(tmp_path, "announce", 2)
    site = federation.sites[name]
    if end == "a refusal":
        assert ask(site, survivors={}).refusal
    elif end == "another attempt":
        assert ask(site, (1, 2), open={"cohort": SITES}).HasField("keys")
    assert_refused(federation.new_site(name) if end == "a restart" else site, packet, "is not in")


def test_bringing_keys_from_another_attempt_or_run(tmp_path):
    federation, other = Federation(tmp_path), Federation(tmp_path / "other")
    other.simulation.identities = federation.simulation.identities
    twin = replace(federation.job.agreement, seed=2)
    other.simulation.job = job_for(twin)
    shutil.rmtree(other.scratch / "sites")
    for stranger, when in (federation.sites["s3"], (1, 2)), (other.new_site("s3"), (1, 1)):
        keys = {name: ask(federation.sites[name], open={"cohort": SITES}).keys for name in SITES}
        keys["s3"] = ask(stranger, when, open={"cohort": SITES}).keys
        assert "not signed" in ask(federation.sites["s0"], key_list={"keys": keys}).refusal


def test_swapping_a_key(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "key_list")

    def swap(request):
        request.key_list.keys["s3"].mask_key = request.key_list.keys["s2"].mask_key

    assert_refused(federation.sites[name], changed(packet, swap), "not signed for this sum")


def test_forging_a_peers_standing_to_change_a_weight(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "key_list", 2)

    def forge(request):
        request.key_list.keys["s3"].note = request.key_list.keys["s2"].note

    assert_refused(federation.sites[name], changed(packet, forge), "not signed for this sum")


@pytest.mark.parametrize("restart", [False, True])
def test_replaying_an_old_round(tmp_path, restart):
    federation, name, _ = stopped_before(tmp_path, "announce", 3)
    site = federation.new_site(name) if restart else federation.sites[name]
    model = first_payload(federation.job)
    old = [request for sender, request, _ in federation.received if sender == name]
    assert len(old) == 12
    for request in (request for request in old if request.round < 3):
        reason = "does not come after" if step_of(request) == "open" else "is not in round"
        assert_refused(site, Packet(request.SerializeToString(), model), reason)


def test_replaying_old_keys_in_a_new_round(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "key_list", 2)
    old = next(r for _, r, _ in federation.received if step_of(r) == "key_list").key_list

    def replay(request):
        request.key_list.keys["s3"].CopyFrom(old.keys["s3"])

    assert_refused(federation.sites[name], changed(packet, replay), "not signed for this sum")


def test_the_binding_differs_between_rounds_attempts_and_runs(tmp_path):
    federation = Federation(tmp_path)

    def binding(job=federation.job, when=(1, 1), share=None):
        return job.attempt(when, SITES, b"the same model", Shape(12, share)).binding

    others = [binding(when=(2, 1)), binding(when=(1, 2)), binding(share=0.5)]
    assert binding() not in [*others, binding(Federation(tmp_path / "again").job)]


@pytest.mark.parametrize(
    ("cohort", "reason"),
    [
        (["s0", "s1"], "the plan asks for 3 to 4"),
        (["s0", "s1", "s1"], "distinct sites of the roster"),
        (["s0", "s1", "puppet"], "distinct sites of the roster"),
        (["s1", "s2", "s3"], "distinct sites of the roster"),
    ],
)
def test_announcing_a_cohort_that_would_lower_the_threshold(tmp_path, cohort, reason):
    federation, _, packet = stopped_before(tmp_path, "open")

    def shrink(request):
        request.ClearField("ledger_line")
        request.open.cohort[:] = cohort

    assert_refused(federation.sites["s0"], changed(packet, shrink), reason)


def test_announcing_a_cohort_so_large_that_two_quorums_fit(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "open", aggregation__cohort=3)

    def grow(request):
        request.open.cohort[:] = SITES

    assert_refused(federation.sites[name], changed(packet, grow), "the plan asks for 3 to 3")


def test_asking_for_a_round_beyond_the_plan(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "open")
    late = changed(packet, lambda request: setattr(request, "round", 4))
    assert_refused(federation.sites[name], late, "no round 4")


def test_asking_for_an_unmasked_vector(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "key_list")
    plain = changed(packet, lambda request: request.announce.notes.update(s1=b"{}"))
    assert_refused(federation.sites[name], plain, "out of order")
    assert not own_spends(federation, name)


def test_withholding_shares_costs_no_privacy(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "announce")
    alone = changed(packet, lambda request: request.announce.inbox.boxes.clear())
    assert_refused(federation.sites[name], alone, "fewer than the threshold")
    assert not own_spends(federation, name)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("step", ["key_list", "announce", "survivors", "confirmations"])
def test_asking_twice(tmp_path, step, restart):
    federation, name, packet = stopped_before(tmp_path, step)
    assert not answer(federation.sites[name], packet).refusal
    site = federation.new_site(name) if restart else federation.sites[name]
    assert_refused(site, packet, name)


def test_entering_an_attempt_again_with_keys_that_were_made_before(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "announce")
    federation.sites[name].gate.enter(1, 1)
    assert_refused(federation.sites[name], packet, "does not come after")


def test_showing_two_survivor_lists(tmp_path):
    federation, _, _ = stopped_before(tmp_path, "survivors")

    lists = {"s0": SITES, "s1": SITES, "s2": SITES[1:], "s3": SITES[1:]}
    signatures = {
        name: ask(federation.sites[name], survivors={"names": names}).confirmation.signature
        for name, names in lists.items()
    }
    for name, names in lists.items():
        shown = {signer: signatures[signer] for signer in names}
        assert (
            "did not sign"
            in ask(federation.sites[name], confirmations={"signatures": shown}).refusal
        )


def test_each_new_attempt_is_paid_for_until_the_site_retires(tmp_path):
    """Aborting after the uploads, to see the same round's update again and again."""
    federation = Federation(tmp_path, small_plan(rounds=1, privacy__max_releases=3))
    summary = federation.run(
        lambda name, request, packet, handle: (
            None if step_of(request) == "survivors" else handle(packet)
        )
    )
    spends = federation.spends("s0")
    assert (summary["rounds"], len(spends)) == (0, 3)
    assert 0 < spends[0]["epsilon"] < spends[1]["epsilon"] < spends[2]["epsilon"] <= 3


def test_a_site_at_its_cap_refuses_more(tmp_path):
    federation, name, _ = stopped_before(tmp_path, "finish", 1, privacy__max_releases=1)
    request = wire.Request(round=2, attempt=1, open={"cohort": SITES})
    assert_refused(federation.sites[name], Packet(request.SerializeToString()), "all 1")


@pytest.mark.parametrize("protection", ["masks", "masks+he"])
def test_a_weight_that_the_signals_do_not_give(tmp_path, protection):
    federation = Federation(tmp_path, small_plan(rounds=1, aggregation__protection=protection))

    class Boosting(LocalNoise):
        def vector(self, work, spend, turn, attempt, weights):
            vector = super().vector(work, spend, turn, attempt, weights)
            vector[len(attempt.values_of(vector))] += (turn.site, turn.attempt) == ("s0", 1)
            return vector

    federation.job.noise = Boosting(federation.job.workload)
    federation.run()
    first, second = federation.attempts()
    assert "weight total is not the one" in json.dumps(first)
    assert (first["outcome"], second["outcome"]) == ("failed", "done")


def test_coarsening_the_grid_does_not_round_shared_noise_away(tmp_path):
    job = Federation(tmp_path, small_plan(privacy__noise="shared")).job
    state = job.workload.first_state() | {BOUND: np.array([1e20])}
    grid = job.noise.grid(job.attempt((1, 1), SITES, b"", job.workload.shape(state)), state)
    assert job.terms.site("s0").train.noise_std >= 8 * grid.step


def test_sealing_a_key_of_its_own_to_a_site(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "announce", **HE)
    job, coordinator = federation.job, federation.simulation.coordinator_identity
    forged = encryption.Keyring(job, coordinator, he.SharedKey.generate().to_bytes())
    sealed = forged.seal_for_all()[name]
    swapped = changed(packet, lambda request: request.announce.briefing.key.CopyFrom(sealed))
    assert_refused(federation.sites[name], swapped, "not signed by s0")


def test_having_a_colluder_make_the_key(tmp_path):
    federation, _, packet = stopped_before(tmp_path, "make_key", 0, **HE)
    assert_refused(federation.sites["s1"], packet, "has s0 make the key")


def test_asking_for_a_second_key_to_split_the_sites(tmp_path):
    federation, _, packet = stopped_before(tmp_path, "make_key", 0, **HE)
    first, second = (federation.sites["s0"].handle(packet) for _ in range(2))

    def announce(name, key_from, snapshot_from):
        key, signed = (
            wire.Reply.FromString(r.header).shared_key for r in (key_from, snapshot_from)
        )
        briefing = wire.Briefing(key=key.sealed[name], snapshot=signed.snapshot)
        announced = {"briefing": briefing, "inbox": inboxes[name]}
        request = wire.Request(round=1, attempt=1, announce=announced)
        return Packet(request.SerializeToString(), snapshot_from.payload)

    inboxes = prepared(federation)
    assert_refused(federation.sites["s1"], announce("s1", first, second), "another key")
    inboxes = prepared(federation)
    for name, made in zip(SITES, [first, first, second, second], strict=True):
        assert answer(federation.sites[name], announce(name, made, made)).HasField("upload")
    assert_no_quorum(federation)


@pytest.mark.parametrize("lie", ["changed", "signed by the coordinator", "from an earlier round"])
def test_a_false_snapshot(tmp_path, lie):
    federation, name, packet = stopped_before(tmp_path, "announce", 3, **HE)
    job, snapshot = federation.job, bytes(packet.payload)
    signed = wire.Request.FromString(packet.header).announce.briefing.snapshot
    if lie == "changed":
        snapshot = snapshot[:-1] + bytes([snapshot[-1] ^ 1])
    elif lie == "signed by the coordinator":
        coordinator = federation.simulation.coordinator_identity
        statement = encryption._statement(job, "snapshot", 2, snapshot)
        signed = wire.Signature(site=coordinator.name, signature=coordinator.sign(statement))
    else:
        reply = next(reply for _, r, reply in federation.received if step_of(r) == "apply")
        snapshot, signed = reply.payload, wire.Reply.FromString(reply.header).snapshot
    header = changed(packet, lambda r: r.announce.briefing.snapshot.CopyFrom(signed)).header
    assert_refused(federation.sites[name], Packet(header, snapshot), "No site signed this snapshot")


def test_passing_off_one_sites_ciphertext_as_the_sum(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "apply", **HE)
    upload = next(reply for _, r, reply in federation.received if step_of(r) == "announce")
    assert_refused(federation.sites[name], Packet(packet.header, upload.payload), "not a sum of 4")


def test_showing_the_decrypting_site_an_old_spend(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "apply", 2, **HE)
    old = next(r for _, r, _ in federation.received if step_of(r) == "apply").apply

    def replay(request):
        request.apply.spend_lines["s3"] = old.spend_lines["s3"]

    assert_refused(federation.sites[name], changed(packet, replay), "no spend for it")


def test_asking_for_a_decryption_before_the_shares_are_revealed(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "survivors", **HE)
    early = changed(packet, lambda request: request.apply.SetInParent())
    assert_refused(federation.sites[name], early, "out of order")


def test_asking_for_a_second_decryption(tmp_path):
    federation, name, packet = stopped_before(tmp_path, "apply", **HE)
    assert answer(federation.sites[name], packet).HasField("snapshot")
    assert_refused(federation.sites[name], packet, "is not in round")
