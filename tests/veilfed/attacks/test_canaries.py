"""The canary audit passes the real code and fails each planted bug. `-s` prints the bounds."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom, norm

from dp import accountant, gate
from dp.gate import Gate
from dp.mechanism import Mechanism
from dp.randomness import Randomness
from dp.sgd.engine import Engine
from dp.terms import Terms
from tests.support.federation import blobs, site_data, small_plan
from veilfed.agreement import terms
from veilfed.attacks import bounds, canaries
from veilfed.attacks.suite import attack
from veilfed.plan.quorum import Quorum

ROUNDS, STEPS = 4, 2
LOCAL = {"training__batch_size": 200}
SAMPLED = {"training__batch_size": 10, "training__local_steps": 100}
SHARED = {"training__batch_size": 200, "privacy__noise": "shared"}


def audit(request, settings, sites=4, **options):
    plan = small_plan(**{"rounds": ROUNDS, "privacy__max_releases": ROUNDS, **settings})
    data = site_data([200] * sites)
    found = attack(plan, only=["canaries"], seed=1, data=data, test=blobs(20), **options).canaries
    print(f"\n{request.node.name}: {found.lower_bound:.2f} against {found.claimed_epsilon:.2f}")
    print(f"scores: {found.scores.lower_bound:.2f} against {found.scores.claimed_epsilon:.2f}")
    assert found.claimed_epsilon == pytest.approx(3, abs=0.02)
    return found


def noise_halved(patch):
    honest = Mechanism.noise_std.fget
    patch(Mechanism, "noise_std", property(lambda self: honest(self) / 2))


def score_noise_halved(patch):
    honest = Mechanism.noise_std.fget
    is_score = lambda self: (self.sampling_rate, self.sensitivity) == (1, 1)  # noqa: E731
    patch(Mechanism, "noise_std", property(lambda self: honest(self) / (1 + is_score(self))))


def scores_not_clipped(patch):
    honest = gate.bounded_sum
    patch(gate, "bounded_sum", lambda *args: 100 * honest(*args[:-1], 100))


def score_noise_reused(patch):
    honest = Randomness.derive
    patch(
        Randomness,
        "derive",
        lambda self, *names: honest(
            Randomness.seeded(0) if names == ("validation",) else self, *names
        ),
    )


def scores_left_out_of_the_sum(patch):
    """As if they were of held-out records."""
    honest = Mechanism.event

    def event(self, steps):
        is_score = (self.sampling_rate, self.sensitivity) == (1, 1)
        return honest(self, steps) | ({"records": "validation"} if is_score else {})

    patch(Mechanism, "event", event)


def no_clipping(patch):
    honest = Engine.clipped_sum
    patch(Engine, "clipped_sum", lambda self, batch, clip, seed: honest(self, batch, 1e9, seed))


def noise_reused_each_round(patch):
    honest, first = Gate.release, {}

    def release(self, randomness):
        return honest(self, first.setdefault(self, randomness))

    patch(Gate, "release", release)


def noise_reused_each_step(patch):
    honest = Mechanism.run

    def run(self, units, summed, size, sampling, noise, *how):
        return honest(self, units, summed, size, sampling, noise.derive("same"), *how)

    patch(Mechanism, "run", run)


def noise_reused_at_each_site(patch):
    honest = Gate.release

    def release(self, randomness):
        return honest(self, Randomness.seeded(self.entered[0]))

    patch(Gate, "release", release)


def epsilon_reset_each_round(patch):
    """Noise is calibrated for one round, and the ledger forgets the earlier ones."""
    honest = Terms.epsilon_after
    patch(Gate, "epsilon_with", lambda self, events: honest(self.terms, STEPS, 0))
    patch(terms, "calibrate", lambda *args: accountant.calibrate(*args[:3], STEPS))
    patch(Terms, "epsilon_after", lambda self, steps, other: honest(self, min(steps, STEPS), other))


def share_ignores_dropouts(patch):
    patch(Quorum, "honest", property(lambda self: self.cohort - self.colluders))


def share_ignores_colluders(patch):
    patch(Quorum, "honest", property(lambda self: self.min_sites))


@pytest.mark.parametrize(
    ("settings", "sites", "least"),
    [(LOCAL, 4, 0.8), (SHARED, 10, 0.8), (SAMPLED, 4, 0.6)],
    ids=["local", "shared", "sampled"],
)
def test_the_real_code_stays_below_its_claim_and_not_far(request, settings, sites, least):
    found = audit(request, settings, sites)
    assert found.holds and found.lower_bound >= least * found.claimed_epsilon
    assert 0 < found.lower_bound_without_assumption < found.lower_bound
    assert 0.6 < found.scores.lower_bound / found.scores.claimed_epsilon <= 1
    assert found.sampling_rate == pytest.approx(settings["training__batch_size"] / 200)


@pytest.mark.parametrize(
    "plant",
    [
        noise_halved,
        no_clipping,
        noise_reused_each_round,
        noise_reused_each_step,
        epsilon_reset_each_round,
    ],
)
def test_bugs_with_local_noise_are_caught(request, monkeypatch, plant):
    plant(monkeypatch.setattr)
    assert not audit(request, LOCAL).holds


@pytest.mark.parametrize("settings", [LOCAL, SHARED], ids=["local", "shared"])
@pytest.mark.parametrize("plant", [score_noise_halved, scores_not_clipped, score_noise_reused])
def test_bugs_in_the_scores_alone_are_caught(request, monkeypatch, plant, settings):
    plant(monkeypatch.setattr)
    found = audit(request, settings | {"privacy__clip": 2.0, "privacy__score_share": 0.04})
    assert not found.holds and found.scores.lower_bound > 1.5 * found.scores.claimed_epsilon


def test_scores_that_are_not_added_to_the_training_are_caught(request, monkeypatch):
    scores_left_out_of_the_sum(monkeypatch.setattr)
    found = audit(request, LOCAL | {"privacy__clip": 2.0, "privacy__score_share": 0.3})
    assert not found.holds and found.scores.lower_bound <= found.scores.claimed_epsilon


@pytest.mark.parametrize("plant", [noise_halved, no_clipping])
def test_bugs_are_caught_at_a_low_sampling_rate(request, monkeypatch, plant):
    plant(monkeypatch.setattr)
    assert not audit(request, SAMPLED).holds


@pytest.mark.parametrize(
    ("plant", "sites"),
    [(share_ignores_dropouts, 10), (share_ignores_colluders, 4), (noise_reused_at_each_site, 4)],
)
def test_bugs_with_shared_noise_are_caught(request, monkeypatch, plant, sites):
    plant(monkeypatch.setattr)
    assert not audit(request, SHARED, sites).holds


def test_clipping_rows_in_place_of_persons_is_caught(monkeypatch):
    def audit_persons():
        data = {name: (x, y, np.arange(200)) for name, (x, y) in site_data([200] * 2).items()}
        plan = small_plan(rounds=1, task__id="id", **LOCAL)
        return attack(plan, only=["canaries"], canaries=5000, seed=1, data=data).canaries

    assert audit_persons().holds
    honest = Engine.clipped_sum
    monkeypatch.setattr(
        Engine,
        "clipped_sum",
        lambda self, batch, *args: honest(self, replace(batch, owners=None), *args),
    )
    assert not audit_persons().holds


def test_the_bound_overshoots_no_more_often_than_its_confidence_allows():
    shift, generator = 0.7, np.random.default_rng(0)
    truth = accountant.epsilon([accountant.Release("train", 1.0, 1 / shift, 1)], 1e-5)
    found = []
    for _ in range(200):
        held = generator.random(2000) < 0.5
        scores, unrelated = generator.normal(size=(2, 2000))
        guesses = canaries.guess(scores + shift * held, unrelated, held)
        found.append(bounds.gaussian_bound(guesses, 1e-5))
    assert np.mean(np.array(found) > truth) <= 0.05
    assert np.median(found) > 0.6 * truth


def test_the_limits_are_clopper_and_pearsons():
    assert binom.cdf(30, 100, bounds.highest_rate(30, 100)) == pytest.approx(0.025)
    assert bounds.highest_rate(5, 5) == 1
    assert bounds.gaussian_bound(bounds.Guesses(100, 50, 100, 50), 1e-5) == 0
    assert bounds.plain_bound(bounds.Guesses(100, 100, 100, 0), 1e-5) == 0
    wrong = round(1e12 * norm.cdf(-0.5))
    exact = accountant.epsilon([accountant.Release("train", 1.0, 1.0, 1)], 1e-5)
    guesses = bounds.Guesses(10**12, wrong, 10**12, wrong)
    assert bounds.gaussian_bound(guesses, 1e-5) == pytest.approx(exact, rel=1e-3)
