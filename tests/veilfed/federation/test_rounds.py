import json

import numpy as np
import pytest
from opacus.accountants import PRVAccountant

from protocol import rounds_pb2 as wire
from tests.support.federation import Federation, SpyingNoise, silence, site_data, small_plan
from veilfed.errors import VeilfedError
from veilfed.federation.coordinator.cohorts import DrawnCohorts


@pytest.mark.parametrize(
    "step", [None, "open", "key_list", "announce", "survivors", "confirmations"]
)
def test_masked_mean_is_the_plain_weighted_mean(tmp_path, step):
    federation = Federation(tmp_path, small_plan(rounds=1))
    sent = SpyingNoise(federation.job).sent
    federation.run(silence("s1", step))

    (attempt,) = federation.attempts()
    uploaded = step in (None, "survivors", "confirmations")
    assert ("s1" in attempt["weights"]) == uploaded
    total = sum(each.weight for each in sent)
    mean = sum(each.update * each.weight for each in sent) / total
    stated_error = len(sent) * sent[0].grid.step / 2 / total
    moved = federation.model().astype(np.float64) - federation.job.workload.learner.start()
    assert np.abs(mean).max() > 1e4 * stated_error
    assert np.abs(moved - mean).max() <= stated_error + 2e-7


def test_protection_does_not_change_the_model(tmp_path):
    models = []
    for protection in ("none", "masks", "masks+he"):
        federation = Federation(
            tmp_path / protection, small_plan(aggregation__protection=protection)
        )
        federation.run()
        if protection == "masks+he":
            assert not federation.folder.model.exists()
            federation.folder = federation.folder.site("s2")
        models.append(federation.model().tobytes())
    assert len(set(models)) == 1


def test_the_coordinator_receives_only_masked_vectors_and_declared_signals(tmp_path):
    data = site_data(sizes=(203, 307, 411, 509), features=2000)
    federation = Federation(tmp_path, small_plan(), data)
    federation.run()

    frame = {"version", "ledger", "index", "previous", "time", "software", "kind", "signature"}
    allowed = {
        "approval": {"site", "run", "roster", "unit", "simulated", "approver", "purpose", "terms"},
        "enter": {"round", "attempt"},
        "spend": {"round", "attempt", "epsilon", "epsilon_guarantee", "delta", "releases"}
        | {"binding", "engine", "left", "signals", "quality", "weight"},
        "close": {"reason", "rounds", "model", "result", "keyed"},
    }
    uploads = 0
    for site, _, packet in federation.received:
        reply = wire.Reply.FromString(packet.header)
        step = reply.WhichOneof("step")
        assert step in ("keys", "shares", "upload", "confirmation", "reveal", "closed")
        for entry in map(json.loads, reply.ledger_lines):
            assert entry.keys() - frame - {"lowered_by"} == allowed[entry["kind"]]
            if entry["kind"] == "spend":
                signals = entry["signals"]
                assert signals.keys() <= {
                    *("scored", "counts", "accuracy", "deviation", "doubt"),
                    *("answers", "answers_deviation", "centre", "cosine", "cosine_deviation"),
                }
                counts = signals.get("counts") or signals["answers"]
                assert np.any(np.array(counts) % 1), "counts are noised"
                rate = entry["releases"][0]["sampling_rate"]
                assert 50 / rate == pytest.approx(round(len(data[site][1]), -1))
        if step != "upload":
            assert len(packet.payload) == 0
            continue
        uploads += 1
        assert json.loads(reply.ledger_lines[-1])["kind"] == "spend"
        # An unmasked update lies near zero. A masked one is even over the whole ring.
        top_bits = np.frombuffer(packet.payload, "<u4") >> 28
        counts = np.bincount(top_bits, minlength=16)
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 80
        assert len(packet.payload) <= 4 * (federation.job.workload.strategy.size + 3)
    assert uploads == 12


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore:divide by zero")
def test_epsilon_rises_within_the_budget_and_agrees_with_opacus(tmp_path):
    federation = Federation(tmp_path, small_plan(rounds=6, privacy__epsilon=2.0))
    summary = federation.run()

    for site in ("s0", "s3"):
        spends = federation.spends(site)
        epsilons = [spend["epsilon"] for spend in spends]
        assert len(epsilons) == 6
        assert epsilons == sorted(set(epsilons))
        assert 1.7 < epsilons[-1] <= spends[-1]["epsilon_guarantee"] <= 2.0
        assert summary["sites"][site] == {"epsilon": epsilons[-1], "delta": 1e-5}
        accountant = PRVAccountant()
        accountant.history = [
            (release["noise_multiplier"], release["sampling_rate"], release["steps"])
            for spend in spends
            for release in spend["releases"]
        ]
        assert epsilons[-1] == pytest.approx(accountant.get_epsilon(1e-5), abs=0.02)


def test_noise_in_the_model_is_what_the_ledgers_claim(tmp_path):
    # Inputs of zero give the weights no gradient, so all that moves them is noise.
    data = {site: (x * 0, y) for site, (x, y) in site_data(features=10_000).items()}
    federation = Federation(tmp_path, small_plan(privacy__clip=0.7), data)
    federation.run()

    variance = 0.0
    for attempt in federation.attempts():
        for site, weight in attempt["weights"].items():
            train = federation.spends(site)[attempt["round"] - 1]["releases"][0]
            batch = train["sampling_rate"] * federation.job.terms.sizes[site]
            variance += (
                train["steps"] * (weight * 0.5 * train["noise_multiplier"] * 0.7 / batch) ** 2
            )
    moved = (federation.model() - federation.job.workload.learner.start())[:20_000]
    assert moved.std() == pytest.approx(variance**0.5, rel=0.02)


def test_a_failed_attempt_is_paid_for_and_the_run_ends_at_the_cap(tmp_path):
    def lose_uploads(site, request, packet, handle):
        reply = handle(packet)
        lost = (
            request.WhichOneof("step") == "announce" and request.round == 2 and request.attempt == 1
        )
        return None if lost else reply

    federation = Federation(tmp_path, small_plan(rounds=4, privacy__max_releases=4))
    summary = federation.run(lose_uploads)

    assert (summary["status"], summary["rounds"], summary["failed_attempts"]) == (
        "ended early",
        3,
        1,
    )
    assert "3 of 4 rounds" in summary["reason"]
    assert summary["test"]["accuracy"] > 0.8
    spends = federation.spends("s0")
    assert [(s["round"], s["attempt"]) for s in spends] == [(1, 1), (2, 1), (2, 2), (3, 1)]
    assert spends[-1]["epsilon"] == pytest.approx(spends[-1]["epsilon_guarantee"])


def test_sites_whose_budget_ran_out_unseen_retire(tmp_path):
    def lose_uploads(site, request, packet, handle):
        reply = handle(packet)
        return None if request.WhichOneof("step") == "announce" and request.round == 2 else reply

    federation = Federation(tmp_path, small_plan(privacy__max_releases=3))
    summary = federation.run(lose_uploads)

    assert (summary["status"], summary["rounds"]) == ("ended early", 1)
    assert len(federation.spends("s0")) == 3


@pytest.mark.parametrize("strategy", ["feddaaw", "scaffold", "fedper"])
def test_restarting_every_site_between_rounds_changes_nothing(tmp_path, monkeypatch, strategy):
    plan = small_plan(
        aggregation__strategy=strategy, aggregation__bits=8, model__name="mlp", model__hidden=[4]
    )
    steady, restarted = Federation(tmp_path / "a", plan), Federation(tmp_path / "b", plan)

    def restart(site, request, packet, handle):
        if request.WhichOneof("step") == "open":
            restarted.sites[site] = restarted.new_site(site)
        return restarted.sites[site].handle(packet)

    summary = steady.run()
    monkeypatch.setattr(DrawnCohorts, "look_ahead", lambda *_: None)
    assert summary == restarted.run(restart)
    assert steady.model().tobytes() == restarted.model().tobytes()


def test_a_site_does_not_resume_on_changed_data(tmp_path):
    federation = Federation(tmp_path)
    federation.run()
    federation.simulation.data.sites["s0"].inputs[0, 0] += 1
    with pytest.raises(VeilfedError, match="data is not what this run began with"):
        federation.new_site("s0")


def test_a_site_that_was_away_catches_up_under_encryption(tmp_path):
    def away(site, request, packet, handle):
        return None if site == "s3" and request.round in (1, 2) else handle(packet)

    plan = small_plan(aggregation__protection="masks+he")
    federation = Federation(tmp_path, plan)
    federation.run(away)

    assert ["s3" in attempt["weights"] for attempt in federation.attempts()] == [False, False, True]
    models = {federation.folder.site(site).model.read_bytes() for site in federation.sites}
    assert len(models) == 1


def test_outside_a_simulation_the_papers_rule_draws_by_measured_resources(tmp_path, monkeypatch):
    monkeypatch.setattr("veilfed.agreement.agreement.Agreement.simulated", False)
    federation = Federation(tmp_path, small_plan(aggregation__strategy="feddaaw-paper"))
    seen, probabilities = [], federation.job.workload.weighting.probabilities

    def spy(candidates, round_number):
        seen.append([candidate.resources for candidate in candidates])
        return probabilities(candidates, round_number)

    monkeypatch.setattr(federation.job.workload.weighting, "probabilities", spy)
    federation.run()

    assert seen[0] == [None] * 4
    assert all(0 < each.memory < 1 and each.bandwidth > 0 for each in seen[-1])
