import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddaaw.signals import Signal, accuracy_at_centre, accuracy_from_counts
from feddaaw.standing import Standing, update
from feddaaw.weights import Yardstick, assess, scores_trained
from tests.support.standings import TEN_CLASSES, TWO_CLASSES, after, quick, scales, site, standings

HONEST = site(trained=0.6, received=0.8, pull=1)


def judge(own, peers=(HONEST,) * 5, scale=TEN_CLASSES):
    return assess(own, Yardstick.of([own, *peers], scale))


def two_classes(own, peers=(HONEST,) * 3):
    return judge(own, peers, TWO_CLASSES)


@quick
@given(standings, st.lists(standings, max_size=5), scales)
def test_quality_stays_within_its_bounds(own, cohort, scale):
    verdict = assess(own, Yardstick.of(cohort, scale))
    assert 0.1 <= verdict.quality <= 1 and (verdict.lowered_by is None) == (verdict.quality == 1)


def test_nothing_known_costs_nothing():
    assert judge(Standing()).quality == 1
    assert judge(site(0.1, 0.0, 0.5), peers=[Standing()] * 5).quality == 1
    assert judge(HONEST).lowered_by is None


def test_random_labels_are_cut_from_the_start():
    verdict = judge(site(trained=0.1, round=1))
    assert (verdict.quality, verdict.lowered_by) == (0.1, "learnable")


def test_labels_that_the_model_never_fits_are_cut_only_by_a_late_score():
    assert judge(site(trained=0.6, received=0.08, round=40)).quality == 1
    verdict = judge(site(trained=0.6, received=0.08, round=41))
    assert (verdict.quality, verdict.lowered_by) == (0.1, "agreeing")


def test_a_low_accuracy_is_excused_while_the_updates_go_the_models_way():
    found = [judge(site(0.6, 0.02, pull=pull)).quality for pull in (0.5, -0.4, -1)]
    assert found == [1, pytest.approx(0.5), 0.1]
    assert judge(site(0.6, 0.8, pull=-3)).quality == 1


def test_reversed_labels_are_cut_at_once_where_classes_weigh_the_same():
    own = site(received=0.3, pull=2, round=5)
    assert (two_classes(own).quality, two_classes(own).lowered_by) == (0.1, "upright")
    assert judge(site(received=0.0, round=5)).quality == 1


def test_nobody_looks_reversed_to_a_model_that_half_of_the_sites_refute():
    right, wrong = site(received=0.8, round=5), site(received=0.2, round=5)
    assert two_classes(wrong, [right, right, wrong]).quality == 1
    assert two_classes(wrong, [right, right]).quality == 0.1


def test_a_site_far_below_the_others_but_clearly_above_chance_keeps_its_weight():
    assert judge(site(trained=0.6, received=0.29)).quality == 1


def test_a_good_received_model_clears_a_site_whose_own_training_is_poor():
    peers = [site(trained=0.8, received=0.8)] * 3
    assert two_classes(site(trained=0.5), peers).quality == 0.1
    assert two_classes(site(trained=0.5, received=0.8), peers).quality == 1


def test_quality_never_falls_as_accuracy_rises():
    for name in ("trained", "received"):
        found = [judge(site(**{name: value})).quality for value in np.linspace(0, 1, 41)]
        assert found == sorted(found) and (found[0], found[-1]) == (0.1, 1)


def test_a_noisy_accuracy_is_shrunk_towards_the_cohorts():
    found = [judge(site(received=0.1, deviation=d)).quality for d in (0.02, 0.35, 0.8)]
    assert found[0] == 0.1 < found[1] < found[2] == 1


def test_nobody_is_cut_while_the_model_has_learned_nothing():
    assert judge(site(received=0.02), peers=[site(received=0.11)] * 5).quality == 1


@pytest.mark.parametrize(("honest", "bad"), [(1, 0), (2, 0), (3, 0), (2, 1), (4, 5)])
def test_small_cohorts_and_bad_majorities_still_tell_who_is_who(honest, bad):
    flipped = site(trained=0.8, received=0.2)
    peers = [site(trained=0.8, received=0.8)] * honest + [flipped] * bad
    assert two_classes(flipped, peers).quality == 0.1
    assert two_classes(peers[0], [flipped, *peers[1:]]).quality == 1


def test_a_site_with_one_class_is_not_judged_by_a_model_that_favours_the_other():
    signal = Signal(*accuracy_from_counts([[40, 160], [0, 0]], 0, 0.5), round=90)
    peers = [site(received=0.75)] * 3
    assert two_classes(after([signal] * 9), peers).quality > 0.7


@pytest.mark.parametrize(
    ("counts", "suspect", "quality"),
    [
        ([[15, 75], [1, 5]], True, 0.1),  # nearly all of one class, coded in reverse
        ([[25, 105], [20, 1]], False, 1),  # a clinic whose patients all look at risk
        ([[100, 1900], [390, 10]], False, 1),
        ([[5, 15], [170, 10]], True, 1),  # a referral centre, where the outcome is rare elsewhere
    ],
)
def test_a_lopsided_site_is_cut_only_if_the_model_is_wrong_there(counts, suspect, quality):
    own = after([Signal(*accuracy_at_centre(np.array(counts), 8, 0.5, suspect), round=90)])
    assert two_classes(own).quality == pytest.approx(quality, abs=0.05)


def test_tiny_honest_sites_keep_nearly_all_their_weight_under_noise():
    rng, found = np.random.default_rng(0), []
    for _ in range(10):
        cohort = [Standing()] * 4
        for done in range(20):
            usual = Yardstick.of(cohort, TWO_CLASSES)
            for at, per_class in enumerate((6, 10, 15, 100)):
                counts = per_class * np.array([[0.78, 0.22]] * 2) + 7 * rng.normal(size=(2, 2))
                trained = scores_trained(cohort[at], 0.5, False)
                cohort[at] = update(
                    cohort[at],
                    Signal(*accuracy_from_counts(counts, 7, 0.5), trained, round=5 * done),
                )
                found.append(assess(cohort[at], usual).quality)
    assert np.mean(found) > 0.98


def test_the_trained_model_is_scored_until_it_proves_the_labels_learnable():
    def choices(accuracy, scarce=False):
        standing, made = Standing(), []
        for _ in range(6):
            made.append(scores_trained(standing, 0.1, scarce))
            standing = update(standing, Signal(accuracy, 0.03, 0.02, made[-1]))
        return made

    assert choices(0.6) == choices(0.1, scarce=True) == [True] + [False] * 5
    assert choices(0.1) == [True, True, False, True, False, True]
