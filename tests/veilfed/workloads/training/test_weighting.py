"""FedDAAW through whole simulations, read back from the sites' signed ledgers."""

import numpy as np
import pytest

import veilfed
from dp import accountant
from feddaaw.errors import FeddaawError
from tests.support.federation import Federation, blobs, entries, site_data, small_plan
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import RunTerms
from veilfed.models.layout import TensorSlot
from veilfed.plan.defaults import with_defaults
from veilfed.workloads.training.scoring import Scoring
from veilfed.workloads.training.site_work import first_layer
from veilfed.workloads.training.terms import training_demand
from veilfed.workloads.weighting import BySignals, read_signal

SIZES = (2000,) * 4
ALL_TRAIN = {"training__calibration_rounds": 0}
LOCAL = {"rounds": 6, "aggregation__protection": "none"}


def run(path, data, classes=2, **overrides):
    plan = small_plan(task__classes=list(range(classes)), **overrides)
    federation = Federation(path, plan, data, test=blobs(500, classes=classes))
    federation.run()
    return federation


def relabelled(change, classes=2):
    data = site_data(SIZES, classes=classes)
    x, y = data["s0"]
    return data | {"s0": (x, change(y))}


def qualities(federation, site):
    return [spend["quality"] for spend in federation.spends(site)]


def scored(federation, site):
    return [spend["round"] for spend in federation.spends(site) if "accuracy" in spend["left"]]


@pytest.mark.parametrize(("classes", "held_out"), [(5, None), (2, 0.1), (5, 0.1)])
def test_accuracy_cuts_a_site_with_random_labels_from_the_second_round(tmp_path, classes, held_out):
    data = relabelled(np.random.default_rng(0).permutation, classes)
    federation = run(tmp_path, data, classes, privacy__validation_share=held_out, **LOCAL)
    assert qualities(federation, "s0")[0] == 1
    assert np.mean(qualities(federation, "s0")[1:]) < 0.3
    assert all(qualities(federation, site) == [1] * 6 for site in ("s1", "s2", "s3"))
    assert np.mean([each["weights"]["s0"] for each in federation.attempts()[1:]]) < 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"privacy__noise": "shared"},
        {"aggregation__asynchronous": True},
        {"privacy__enabled": False},
    ],
)
def test_a_site_with_reversed_labels_is_cut_after_its_first_pair_of_scores(tmp_path, settings):
    federation = run(tmp_path, relabelled(lambda y: 1 - y), rounds=20, **settings)
    audit = veilfed.audit_folder(federation.folder.path)
    assert audit.ok
    assert {(s.quality, s.lowered_by) for s in audit.sites["s0"].spends[6:15]} == {(0.1, "upright")}
    assert {spend.quality for spend in audit.sites["s1"].spends} <= {1, None}


def test_reversed_labels_are_found_while_the_model_gives_everyone_one_answer(tmp_path):
    """The outcome is rare, and the inputs tell little of it."""

    def clinic(seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(2000, 5)).astype(np.float32)
        return x, (x[:, 0] + 1.5 * rng.normal(size=2000) > 2.6).astype(int)

    data = {f"s{at}": clinic(at) for at in range(6)}
    data["s0"] = data["s0"][0], 1 - data["s0"][1]
    federation = run(tmp_path, data, rounds=20, aggregation__protection="none")
    right, wrong = federation.spends("s1")[2]["signals"]["answers"]
    assert right / (right + wrong) == pytest.approx(1 - data["s1"][1].mean(), abs=0.02)
    assert [qualities(federation, site)[-1] for site in data] == [0.1] + [1] * 5


def test_the_cosine_is_of_the_update_and_the_way_that_the_first_layer_has_moved(tmp_path):
    federation = run(tmp_path, relabelled(lambda y: (y + 1) % 5, 5), 5, **LOCAL, **ALL_TRAIN)
    sent = {site: [spend["signals"] for spend in federation.spends(site)] for site in ("s0", "s1")}
    assert "cosine" not in sent["s0"][0] and sent["s0"][1]["cosine_deviation"] == 25**-0.5
    assert all(signals["cosine"] < 0 for signals in sent["s0"][2:])
    assert all(signals["cosine"] > 0.5 for signals in sent["s1"][1:])


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_scores_count_every_record_and_come_out_of_the_same_epsilon(tmp_path, noise):
    federation = run(tmp_path, site_data(SIZES, classes=5), 5, rounds=20, privacy__noise=noise)
    spends, terms = federation.spends("s0"), federation.job.terms.site("s0")
    assert scored(federation, "s0") == [1] * (noise == "local") + [4, 9, 12, 15, 20]
    assert {release["records"] for spend in spends for release in spend["releases"]} == {"train"}
    assert np.sum(spends[-1]["signals"]["counts"]) == pytest.approx(2000, abs=100)
    assert 0.97 * 3 < spends[-1]["epsilon"] < terms.guarantee <= 3
    whole = accountant.calibrate(3, 1e-5, 1.0, len(terms.validate_at))
    assert (whole / terms.validation.noise_multiplier) ** 2 == pytest.approx(0.04, rel=1e-3)


def test_a_stated_validation_share_is_held_out_and_costs_training_nothing(tmp_path):
    settings = {"privacy__validation_share": 0.2, "privacy__validate_every": 3}
    federation = run(
        tmp_path, relabelled(np.random.default_rng(0).permutation), **settings, **LOCAL
    )
    spends, terms = federation.spends("s0"), federation.job.terms.site("s0")
    assert scored(federation, "s0") == [1, 4] and spends[-1]["quality"] < 0.3
    assert [release["records"] for release in spends[0]["releases"]] == ["train", "validation"]
    assert np.sum(spends[0]["signals"]["counts"]) == pytest.approx(400, abs=60)
    assert terms.epsilon_after(terms.cap * terms.steps, 0) > 2.99


def test_a_plan_scores_in_one_way():
    with pytest.raises(veilfed.VeilfedError, match="Keep one"):
        small_plan(privacy__score_share=0.1, privacy__validation_share=0.1)


@pytest.mark.parametrize("dropouts", [0, 0.15])
def test_sites_that_take_turns_spend_their_whole_budget(tmp_path, dropouts):
    settings = {"rounds": 12, "aggregation__cohort": 6, "simulation__dropouts": dropouts}
    summary = veilfed.simulate(
        small_plan(**settings), tmp_path, seed=1, data=site_data([200] * 24), test=blobs(50)
    )
    assert summary["status"] == "finished" and veilfed.audit_folder(tmp_path).ok
    spent = [site["epsilon"] for site in summary["sites"].values()]
    assert 2.99 < (np.median if dropouts else min)(spent) <= max(spent) <= 3


@pytest.mark.parametrize(
    ("sites", "rounds", "aggregation", "cap"),
    [
        (100, 40, {"cohort": 10}, 4),
        (100, 42, {"cohort": 10}, 4),  # a few cohorts of nine
        (100, 29, {"cohort": 10}, 3),
        (100, 15, {"cohort": 10}, 2),  # one each would leave no room for dropouts
        (100, 40, {"cohort": 10, "min_sites": 10}, 5),  # a cohort cannot shrink after a failure
        (100, 40, {"cohort": 10, "draw": "independent"}, 8),
        (10, 20, {"cohort": 5}, 11),
        (10, 40, {}, 41),
    ],
)
def test_the_default_cap(sites, rounds, aggregation, cap):
    settings = {f"aggregation__{key}": value for key, value in aggregation.items()}
    sizes = {f"s{at}": 100 for at in range(sites)}
    plan = with_defaults(small_plan(rounds=rounds, **settings), sizes)
    assert RunTerms(plan, sizes, training_demand(plan, sizes)).cap == cap


def test_random_labels_are_cut_in_regression(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 3)).astype(np.float32)
    plan = {
        "rounds": 6,
        "task": {"kind": "regression", "range": [-4, 4]},
        "model": {"name": "linear"},
        "training": {"learning_rate": 0.5},
        "aggregation": {"protection": "none"},
        "simulation": {"sites": 4, "altered": {"kind": "random_labels", "sites": 1}},
    }
    veilfed.simulate(plan, tmp_path, seed=1, data=(x, x[:, 0] + x[:, 1] / 2))
    last = entries(RunFolder(tmp_path).log, "attempt")[-1]["weights"]
    assert last["site-1"] < 0.1 and last["site-2"] == last["site-3"] == last["site-4"]


@pytest.mark.parametrize("draw", ["rotation", "independent"])
def test_a_site_with_random_labels_is_drawn_less_often(tmp_path, draw):
    data = site_data([1000] * 8, classes=5)
    data["s0"] = data["s0"][0], np.random.default_rng(0).permutation(data["s0"][1])
    settings = LOCAL | {"rounds": 24, "aggregation__cohort": 4, "aggregation__draw": draw}
    federation = run(tmp_path, data, 5, **settings)
    faulty, *sound = (len(federation.spends(site)) for site in data)
    assert faulty < 8 and np.median(sound) >= 12


def test_fedavg_weighs_by_size_alone(tmp_path):
    data = relabelled(np.random.default_rng(0).permutation)
    federation = run(tmp_path, data, aggregation__strategy="fedavg", **LOCAL)
    assert set(federation.attempts()[-1]["weights"].values()) == {0.25}
    assert {s["signals"].get("scored") for s in federation.spends("s0")} == {"received", None}


def test_the_papers_form_weighs_by_accuracy_and_not_by_size(tmp_path):
    data = site_data((500, 1000, 2000, 4000))
    federation = run(tmp_path, data, aggregation__strategy="feddaaw-paper", **LOCAL, **ALL_TRAIN)
    for site in data:
        spends = federation.spends(site)
        accuracies = [spend["signals"]["accuracy"] for spend in spends]
        expected = min(1, 0.9 * accuracies[-1] + 0.1 * np.mean(accuracies))
        assert spends[-1]["weight"] == pytest.approx(expected, abs=1e-3)
        assert {spend["signals"]["scored"] for spend in spends} == {"trained"}
    assert len(set(federation.attempts()[-1]["chances"].values())) == 4


def test_the_logged_validation_accuracy_pools_the_counts_of_the_received_model(tmp_path):
    federation = run(tmp_path, relabelled(lambda y: 1 - y), aggregation__strategy="fedavg")
    counts = sum(np.array(federation.spends(s)[-1]["signals"]["counts"]) for s in federation.sites)
    pooled = np.mean(counts[:, 0] / counts.sum(axis=1))
    assert federation.attempts()[-1]["validation_accuracy"] == pytest.approx(pooled)
    assert pooled == pytest.approx(0.75, abs=0.07)


@pytest.mark.parametrize(
    ("shapes", "chosen"),
    [([(2,), (1, 1, 64), (4, 1, 3, 3), (99, 99)], 2), ([(1,), (1, 30)], 1), ([(), (5,)], 1)],
)
def test_the_cosine_is_of_the_first_matrix_or_else_the_largest_tensor(shapes, chosen):
    layout = tuple(TensorSlot("t", shape, 0, int(np.prod(shape))) for shape in shapes)
    assert first_layer(layout) is layout[chosen]


COUNTED = {
    "scored": "trained",
    "counts": [[3.5, -1]],
    "accuracy": 0.9,
    "deviation": 0.1,
    "doubt": 0,
}
CENTRED = {
    "answers": [30, 10],
    "answers_deviation": 2,
    "centre": [0.5, -0.5],
    "cosine_deviation": 1,
}


def test_signals_from_a_ledger_must_be_whole():
    assert read_signal(COUNTED, 1).trained and read_signal(CENTRED, 1).plain == 0.75
    broken = [good | {name: "other"} for good in (COUNTED, CENTRED) for name in good]
    for signals in (*broken, COUNTED | CENTRED, {"scored": "received", "counts": [[1e308] * 2]}):
        with pytest.raises(FeddaawError):
            read_signal(signals, 1)


@pytest.mark.parametrize("size", [1e3, 1e12])
def test_one_sites_wild_centre_neither_stops_the_others_nor_hides_a_fault(
    tmp_path, monkeypatch, size
):
    honest = Scoring.signals

    def signals(self, records, spend, turn, *models):
        found = honest(self, records, spend, turn, *models)
        return (
            found | {"centre": [size, -size]} if turn.site == "s3" and "centre" in found else found
        )

    monkeypatch.setattr(Scoring, "signals", signals)
    federation = run(tmp_path, relabelled(lambda y: 1 - y), rounds=12)
    assert [qualities(federation, site)[-1] for site in ("s0", "s1", "s2")] == [0.1, 1, 1]


@pytest.mark.parametrize("joins", range(3, 30))
def test_pairs_of_scores_are_next_to_each_other_and_the_last_release_is_left_over(joins):
    *paired, last = BySignals.scored_releases(("accuracy", "centre"), joins)
    assert last == joins and paired and [first + 1 for first in paired[::2]] == paired[1::2]
