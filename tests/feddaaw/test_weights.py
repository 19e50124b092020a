import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddaaw.signals import Signal, accuracy_from_counts
from feddaaw.standing import Standing, update
from feddaaw.weights import Yardstick, assess, scores_trained
from tests.support.standings import after, quick, site, standings

HONEST = site(trained=0.6, received=0.8, cosine=0.99)
EARLY, LATE = 0.1, 0.9


def judge(own, progress=LATE, peers=(HONEST,) * 5, chance=0.1):
    return assess(own, Yardstick.of([own, *peers], chance), progress)


@quick
@given(standings, st.lists(standings, max_size=5), st.floats(1e-6, 0.5), st.floats(0, 1))
def test_quality_stays_within_its_bounds(own, cohort, chance, progress):
    assert 0.1 <= assess(own, Yardstick.of(cohort, chance), progress).quality <= 1


def test_nothing_known_costs_nothing():
    assert judge(Standing()).quality == 1
    assert judge(site(0.1, 0.0, 0.5), peers=[Standing()] * 5).quality == 1
    assert judge(HONEST).lowered_by is None


def test_random_labels_are_cut_from_the_start():
    verdict = judge(site(trained=0.1), EARLY)
    assert (verdict.quality, verdict.lowered_by) == (0.1, "learnable")


def test_labels_that_the_model_never_fits_are_cut_only_late():
    own = site(trained=0.6, received=0.08)
    assert judge(own, 0.5).quality == 1
    assert 0.1 < judge(own, 0.55).quality < 1
    assert (judge(own).quality, judge(own).lowered_by) == (0.1, "agreeing")


def test_a_site_far_below_the_others_but_clearly_above_chance_keeps_its_weight():
    assert judge(site(trained=0.6, received=0.29)).quality == 1


def test_a_good_received_model_clears_a_site_whose_own_training_is_poor():
    peers = [site(trained=0.8, received=0.8)] * 3
    assert judge(site(trained=0.5), peers=peers, chance=0.5).quality == 0.1
    assert judge(site(trained=0.5, received=0.8), peers=peers, chance=0.5).quality == 1


def test_quality_never_falls_as_accuracy_rises():
    for name in ("trained", "received"):
        found = [judge(site(**{name: value})).quality for value in np.linspace(0, 1, 41)]
        assert found == sorted(found) and (found[0], found[-1]) == (0.1, 1)


def test_a_first_layer_that_turns_far_is_scaled_back_to_three_median_turns():
    assert judge(site(0.6, 0.8, cosine=1 - 0.01 * 2.9**2)).quality == 1
    verdict = judge(site(0.6, 0.8, cosine=1 - 0.01 * 6**2))
    assert (verdict.quality, verdict.lowered_by) == (pytest.approx(0.5), "steady")


def test_a_noisy_accuracy_is_shrunk_towards_the_cohorts():
    found = [judge(site(received=0.1, deviation=d)).quality for d in (0.02, 0.25, 0.6)]
    assert found[0] == 0.1 < found[1] < found[2] == 1


def test_nobody_is_cut_while_the_model_has_learned_nothing():
    assert judge(site(received=0.02), peers=[site(received=0.11)] * 5).quality == 1


@pytest.mark.parametrize(("honest", "bad"), [(1, 0), (2, 0), (3, 0), (2, 1), (4, 5)])
def test_small_cohorts_and_bad_majorities_still_tell_who_is_who(honest, bad):
    flipped = site(trained=0.8, received=0.2)
    peers = [site(trained=0.8, received=0.8)] * honest + [flipped] * bad
    assert judge(flipped, peers=peers, chance=0.5).quality == 0.1
    assert judge(peers[0], peers=[flipped, *peers[1:]], chance=0.5).quality == 1


def test_a_site_with_one_class_is_not_judged_by_a_model_that_favours_the_other():
    signal = Signal(*accuracy_from_counts([[40, 160], [0, 0]], 0, 0.5))
    peers = [site(received=0.75)] * 3
    assert judge(after([signal] * 9), peers=peers, chance=0.5).quality == 1


def test_tiny_honest_sites_keep_nearly_all_their_weight_under_noise():
    rng, found = np.random.default_rng(0), []
    for _ in range(10):
        cohort = [Standing()] * 4
        for done in range(20):
            usual = Yardstick.of(cohort, 0.5)
            for at, per_class in enumerate((6, 10, 15, 100)):
                counts = per_class * np.array([[0.78, 0.22]] * 2) + 7 * rng.normal(size=(2, 2))
                trained = scores_trained(cohort[at], 0.5)
                cohort[at] = update(
                    cohort[at], Signal(*accuracy_from_counts(counts, 7, 0.5), trained)
                )
                found.append(assess(cohort[at], usual, done / 20).quality)
    assert np.mean(found) > 0.98


def test_the_trained_model_is_scored_until_it_proves_the_labels_learnable():
    def choices(accuracy):
        standing, made = Standing(), []
        for _ in range(6):
            made.append(scores_trained(standing, 0.1))
            standing = update(standing, Signal(accuracy, 0.03, 0.02, made[-1]))
        return made

    assert choices(0.6) == [True] + [False] * 5
    assert choices(0.1) == [True, True, False, True, False, True]
