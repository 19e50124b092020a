"""Sums of the first sites to be ready, and a coordinator's lies about ages and history."""

import json

import numpy as np
import pytest

import veilfed
from dp.ledger import line_hash
from protocol import rounds_pb2 as wire
from protocol.link import Packet
from tests.support.audited import sign_again
from tests.support.federation import Federation, SpyingNoise, entries, site_data, small_plan
from tests.support.tampering import Interrupted, answer, ask, changed, prepared, run_until, step_of
from veilfed.errors import VeilfedError
from veilfed.federation.ancestry import digest_of

FAST = ["s1", "s2", "s3"]


def plan_for(**overrides):
    """s0 is ten times slower than the three others, which are enough for a sum."""
    usual = {"rounds": 7, "simulation__speeds": [0.1, 1, 1, 1], "aggregation__strategy": "fedavg"}
    return small_plan(aggregation__asynchronous=True, **usual | overrides)


def federation_of(path, **overrides):
    return Federation(path, plan_for(**overrides), site_data([200] * 4))


def stopped_at(federation, site, step, round_number):
    def carry(name, request, packet, handle):
        if (name, step_of(request), request.round) == (site, step, round_number):
            raise Interrupted(packet)
        return handle(packet)

    with pytest.raises(Interrupted) as stop:
        federation.run(carry)
    return federation.sites[site], stop.value.args[0]


def uploads(federation, site):
    return entries(federation.sites[site].ledger.path, "upload")


def test_the_model_moves_by_the_mean_of_the_updates_weighted_by_their_ages(tmp_path):
    federation, made = federation_of(tmp_path, training__calibration_rounds=0), {}
    SpyingNoise(federation.job, lambda turn, v: made.setdefault((turn.site, turn.round), v))
    federation.sites = {name: federation.new_site(name) for name in federation.sites}
    summary = federation.run()

    expected = federation.job.workload.learner.start().astype(np.float64)
    slow_in = {
        3: (1, 0.8),
        6: (4, 0.8),
        7: (7, 1.0),
    }  # the round that it trained in, and its weight
    for number in range(1, 8):
        trained_in, weight = slow_in.get(number, (1, 0))
        total = sum(made[site, number] for site in FAST) + weight * made["s0", trained_in]
        expected += total / (3 + weight)
    np.testing.assert_allclose(federation.model(), expected, atol=1e-5)
    assert [a["simulated_time"] for a in federation.attempts()] == [1, 2, 10, 11, 12, 20, 30]
    assert (summary["simulated_time"], len(made)) == (30, 3 * 7 + 3)
    audit = veilfed.audit_folder(federation.folder.path)
    assert audit.ok
    sent = [(s.round, s.sent_in_round, s.outcome) for s in audit.sites["s0"].spends]
    assert sent == [(1, 3, "counted"), (4, 6, "counted"), (7, 7, "counted")]


def test_synchronous_rounds_wait_for_the_slowest_site(tmp_path):
    federation = Federation(tmp_path, small_plan(simulation__speeds=[0.1, 1, 1, 2]))
    assert federation.run()["simulated_time"] == 30


def test_a_weight_never_falls_below_the_floor(tmp_path):
    federation = federation_of(tmp_path, rounds=12, aggregation__max_age=99)
    federation.run()
    first = uploads(federation, "s0")[0]
    assert (first["age"], first["weight"]) == (9, 0.5)


def test_protection_does_not_change_the_model(tmp_path):
    models = set()
    for protection in ("none", "masks", "masks+he"):
        overrides = {"aggregation__protection": protection, "aggregation__min_sites": 3}
        federation = federation_of(
            tmp_path / protection, aggregation__strategy="feddaaw", **overrides
        )
        federation.run()
        assert veilfed.write_report(federation.folder.path).verdict == "verified"
        models.add(federation.folder.find_result().read_bytes())
    assert len(models) == 1


@pytest.mark.parametrize(
    "overrides",
    [
        {"simulation__dropouts": 0.15, "privacy__max_releases": 30},
        {"simulation__stragglers": 0.2, "privacy__max_releases": 30},
        {"aggregation__cohort": 3, "privacy__max_releases": 7},
        {"aggregation__compression": "top-k", "aggregation__bits": 8},
        {"aggregation__strategy": "qfedavg"},
        {"privacy__unit": "site"},
        {"privacy__enabled": False},
    ],
    ids=str,
)
def test_it_combines_with_other_settings_in_any_number_of_processes(tmp_path, overrides):
    options = {"seed": 1, "data": site_data([200] * 4)}
    summary = veilfed.simulate(plan_for(**overrides), tmp_path / "run", **options)
    assert summary["status"] == "finished" and veilfed.audit_folder(tmp_path / "run").ok
    if "simulation__dropouts" in overrides:
        assert summary == veilfed.simulate(plan_for(**overrides), tmp_path / "2", jobs=2, **options)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"privacy__noise": "shared"}, "need local noise"),
        ({"aggregation__strategy": "scaffold"}, "cannot be asynchronous"),
        ({"simulation__speeds": [1, 2]}, "2 speeds for 4 sites"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, overrides, message):
    with pytest.raises(VeilfedError, match=message):
        federation_of(tmp_path, **overrides)


@pytest.mark.parametrize("step", ["train", "open", "key_list", "announce", "survivors"])
def test_a_killed_coordinator_costs_no_release(tmp_path, monkeypatch, step):
    monkeypatch.setattr("veilfed.agreement.agreement.Agreement.simulated", False)
    federation = federation_of(tmp_path)
    stopped_at(federation, "s2", step, 4)
    assert (federation.run()["status"], federation.sites["s1"].gate.releases) == ("finished", 7)
    audit = veilfed.audit_folder(federation.folder.path)
    assert audit.ok and not any(site.failed_attempts for site in audit.sites.values())


def test_a_site_that_restarts_loses_its_update_and_goes_on(tmp_path):
    federation = federation_of(tmp_path, privacy__max_releases=9)

    def restart(site, request, packet, handle):
        if (site, step_of(request), request.round, request.attempt) == ("s1", "open", 2, 1):
            federation.sites[site] = federation.new_site(site)
        return federation.sites[site].handle(packet)

    assert federation.run(restart)["status"] == "finished"
    audit = veilfed.audit_folder(federation.folder.path)
    assert audit.ok and [site.failed_attempts for site in audit.sites.values()] == [0, 1, 0, 0]


def test_asking_for_more_training_gets_no_second_release(tmp_path):
    federation = federation_of(tmp_path)
    site, packet = stopped_at(federation, "s1", "train", 2)
    assert all(answer(site, packet).HasField("trained") for _ in range(3))
    assert site.gate.releases == 2


def test_putting_one_update_into_a_second_sum(tmp_path):
    federation = federation_of(tmp_path)
    site, _ = stopped_at(federation, "s1", "survivors", 1)
    assert "holds no update" in ask(site, (1, 2), open={"cohort": FAST}).refusal


def test_two_sets_of_keys_for_one_update(tmp_path):
    """The second opening ends the first, so only one of them can be announced."""
    federation = federation_of(tmp_path)
    site, packet = stopped_at(federation, "s1", "announce", 1)
    prepared(federation, attempt=2, cohort=FAST)
    assert "is not in round" in answer(site, packet).refusal


def test_synchronous_sites_train_for_no_such_request(tmp_path):
    federation = Federation(tmp_path)
    name, packet = run_until(federation, "announce")
    assert (
        "no asynchronous" in ask(federation.sites[name], payload=packet.payload, train={}).refusal
    )


def test_a_model_of_its_own_for_one_site(tmp_path):
    federation = federation_of(tmp_path, rounds=3)

    def carry(site, request, packet, handle):
        if (site, step_of(request), request.round) == ("s0", "train", 1):
            packet = Packet(packet.header, packet.payload[:-4] + np.float32(7).tobytes())
        return handle(packet)

    federation.run(carry)
    assert "does not come from the one" in federation.attempts()[2]["dropped"]["s0"]
    assert not uploads(federation, "s0")
    (problem,) = veilfed.audit_folder(federation.folder.path).problems
    assert "s0 and s1 signed different models for round 1" in problem.reason


@pytest.mark.parametrize("restart", [False, True])
def test_going_back_to_an_older_model(tmp_path, restart):
    federation, first = federation_of(tmp_path), []

    def carry(name, request, packet, handle):
        if (name, step_of(request)) == ("s1", "train"):
            first.append(packet)
            if request.round == 3:
                raise Interrupted
        return handle(packet)

    with pytest.raises(Interrupted):
        federation.run(carry)
    site = federation.new_site("s1") if restart else federation.sites["s1"]
    other = Packet(first[1].header, first[0].payload)
    for packet in (first[0], other):
        assert "does not come from the one" in answer(site, packet).refusal


@pytest.mark.parametrize("lines", ["none", "the last round's", "two", "one, thrice", "edited"])
def test_ageing_an_update_with_rounds_that_nobody_took_part_in(tmp_path, lines):
    federation = federation_of(tmp_path)
    site, packet = stopped_at(federation, "s1", "train", 3)
    request = wire.Request.FromString(packet.header)
    shown, signed = request.train.ancestry, dict(request.train.ancestry.uploads)
    shown.uploads.clear()
    if lines in ("none", "the last round's", "edited"):
        request.round += 1
        shown.states.append(digest_of(packet.payload))
    kept = {
        "none": {},
        "the last round's": signed,
        "two": dict(list(signed.items())[:2]),
        "one, thrice": dict.fromkeys(FAST, signed["s2"]),
        "edited": {name: line.replace(b'"round":2', b'"round":3') for name, line in signed.items()},
    }
    shown.uploads.update(kept[lines])
    reply = answer(site, Packet(request.SerializeToString(), packet.payload))
    assert "Too few sites signed" in reply.refusal and site.gate.releases == 2
    assert answer(site, packet).HasField("trained")


def test_signed_uploads_vouch_for_no_other_history(tmp_path):
    """s0 has seen round 1 alone, so only the signatures can show it a false round 2."""
    federation = federation_of(tmp_path)
    site, packet = stopped_at(federation, "s0", "announce", 3)

    def swap(request):
        request.announce.briefing.ancestry.states[1] = bytes(32)

    assert "Too few sites signed" in answer(site, changed(packet, swap)).refusal


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"age": 0}, "its age is not the number of rounds"),
        ({"weight": 1.0}, "weights are not those that the sites signed"),
    ],
)
def test_an_untrue_upload_fails_the_audit(tmp_path, change, reason):
    federation = federation_of(tmp_path, rounds=3)
    federation.run()
    identity, path = federation.simulation.identities["s0"], federation.folder.ledger("s0")
    sign_again(path, identity, lambda lines: lines[3].update(change))
    heads = [line_hash(line) for line in path.read_bytes().splitlines()]

    def agree(lines):
        for line in lines:
            if "s0" in line.get("heads", {}):
                length = line["heads"]["s0"][0]
                line["heads"]["s0"] = [length, heads[length - 1]]

    sign_again(federation.folder.log, federation.simulation.coordinator_identity, agree)
    assert reason in veilfed.audit_folder(federation.folder.path).problems[0].reason


def test_a_second_upload_of_one_release_fails_the_audit(tmp_path):
    federation = federation_of(tmp_path, rounds=3)
    federation.run()
    path = federation.folder.ledger("s0")
    again = json.loads(path.read_text().splitlines()[3]) | {"attempt": 2}
    sign_again(path, federation.simulation.identities["s0"], lambda lines: lines.insert(4, again))
    (problem,) = veilfed.audit_folder(federation.folder.path).problems
    assert "needs a release of its own" in problem.reason


@pytest.mark.parametrize("change", [{"history": "00"}, {"weight": 0.001}])
def test_a_faulty_upload_stays_out_of_the_sum_and_the_history(tmp_path, change):
    federation = federation_of(tmp_path, simulation__speeds=[1] * 4, rounds=3)
    ledger = federation.sites["s1"].ledger
    append = ledger.append
    ledger.append = lambda kind, **fields: append(
        kind, **fields | (change if kind == "upload" else {})
    )
    assert federation.run()["status"] == "finished"
    assert not any("s1" in attempt["weights"] for attempt in federation.attempts())


@pytest.mark.parametrize("step", ["open", "announce", "survivors"])
def test_a_fast_site_that_always_drops_out_costs_one_attempt(tmp_path, step):
    federation = federation_of(tmp_path, privacy__max_releases=8)
    summary = federation.run(
        lambda site, request, packet, handle: (
            None if (site, step_of(request)) == ("s1", step) else handle(packet)
        )
    )
    assert (summary["status"], summary["failed_attempts"]) == ("finished", 1)


def test_the_update_that_a_round_waits_for_is_in_its_sum(tmp_path):
    federation = federation_of(tmp_path, rounds=9, aggregation__cohort=3, privacy__max_releases=9)
    federation.run()
    assert [(u["round"], u["age"]) for u in uploads(federation, "s0")] == [(3, 2), (6, 2), (9, 2)]


def test_the_first_model_outlives_a_crash_in_the_first_training(tmp_path, monkeypatch):
    monkeypatch.setattr("veilfed.agreement.agreement.Agreement.simulated", False)
    federation = federation_of(tmp_path)
    stopped_at(federation, "s3", "train", 1)
    other = federation.job.workload.first_state()
    other["model"] = other["model"] + 1  # as an unseeded module from Python would be
    monkeypatch.setattr(federation.job.workload, "first_state", lambda: other)
    assert federation.run()["failed_attempts"] == 0


def test_a_site_whose_first_reply_was_lost_is_asked_again_with_more_history(tmp_path):
    federation = federation_of(tmp_path, rounds=3, simulation__speeds=[1] * 4)

    def carry(site, request, packet, handle):
        if site == "s0" and request.round < 3:
            if request.round == 1:
                handle(packet)
                federation.sites[site] = federation.new_site(site)
            return None
        if (site, step_of(request), request.round) == ("s1", "train", 3):
            return Packet(wire.Reply(refusal="So the sum needs s0.").SerializeToString())
        return handle(packet)

    federation.run(carry)
    assert list(federation.attempts()[2]["weights"]) == ["s2", "s3", "s0"]


def test_a_site_that_is_lost_while_it_trains_is_on_the_log(tmp_path):
    federation = federation_of(tmp_path, rounds=3)
    federation.run(lambda site, request, packet, handle: None if site == "s0" else handle(packet))
    assert federation.attempts()[2]["dropped"] == {"s0": "It did not finish its training."}
    assert veilfed.audit_folder(federation.folder.path).ok
