"""FedDAAW through whole simulations, read back from the sites' signed ledgers."""

import numpy as np
import pytest

import veilfed
from feddaaw.errors import FeddaawError
from tests.support.federation import Federation, blobs, entries, site_data, small_plan
from veilfed.agreement.run_folder import RunFolder
from veilfed.models.layout import TensorSlot
from veilfed.workloads.training.site_work import first_layer
from veilfed.workloads.weighting import read_signal

SIZES = (2000,) * 4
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


@pytest.mark.parametrize("classes", [2, 5])
def test_accuracy_cuts_a_site_with_random_labels_from_the_second_round(tmp_path, classes):
    data = relabelled(np.random.default_rng(0).permutation, classes)
    federation = run(tmp_path, data, classes, **LOCAL)
    assert qualities(federation, "s0")[0] == 1
    assert np.mean(qualities(federation, "s0")[1:]) < 0.3
    assert all(qualities(federation, site) == [1] * 6 for site in ("s1", "s2", "s3"))
    assert federation.attempts()[-1]["weights"]["s0"] < 0.1


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_accuracy_cuts_a_site_with_flipped_labels_by_the_second_half(tmp_path, noise):
    federation = run(tmp_path, relabelled(lambda y: 1 - y), rounds=6, privacy__noise=noise)
    assert qualities(federation, "s0")[4:] == [0.1, 0.1]
    if noise == "shared":
        assert qualities(federation, "s0")[:4] == [1] * 4
    assert qualities(federation, "s1") == [1] * 6
    sent = [spend["signals"] for spend in federation.spends("s1")]
    first = {"local": "trained", "shared": "received"}[noise]
    assert [signals["scored"] for signals in sent] == [first] + ["received"] * 5
    assert all(("cosine" in signals) == (noise == "local") for signals in sent)


def test_the_cosine_alone_cuts_a_site_whose_update_is_mostly_noise(tmp_path):
    """With 25 records its accuracy is too noisy to count, and the same noise turns its layer."""
    data = site_data((25, 2000, 2000, 2000))
    federation = run(tmp_path, data, training__batch_size=500, **LOCAL)
    spends = {site: federation.spends(site) for site in data}
    for done in range(1, 6):
        turns = sorted(np.sqrt(1 - spends[site][done - 1]["signals"]["cosine"]) for site in data)
        own = spends["s0"][done]
        expected = 3 * turns[1] / np.sqrt(1 - own["signals"]["cosine"])
        assert own["quality"] == pytest.approx(np.clip(expected, 0.1, 1))
    assert min(qualities(federation, "s0")) < 0.5


def test_signals_released_only_every_third_round_still_count_in_between(tmp_path):
    data = relabelled(np.random.default_rng(0).permutation)
    federation = run(tmp_path, data, privacy__validate_every=3, **LOCAL)
    spends = federation.spends("s0")
    assert sum("accuracy" in spend["signals"] for spend in spends) == 2
    assert "accuracy" not in spends[-2]["signals"] and spends[-2]["quality"] < 0.3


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


def test_a_site_with_random_labels_is_less_likely_to_be_drawn(tmp_path):
    data = relabelled(np.random.default_rng(0).permutation) | {"s4": blobs(2000, 9)}
    federation = run(tmp_path, data, privacy__max_releases=6, **LOCAL)
    chances = federation.attempts()[-1]["chances"]
    assert chances["s0"] < 0.3 * chances["s1"]


def test_fedavg_weighs_by_size_alone(tmp_path):
    data = relabelled(np.random.default_rng(0).permutation)
    federation = run(tmp_path, data, aggregation__strategy="fedavg", **LOCAL)
    assert set(federation.attempts()[-1]["weights"].values()) == {0.25}
    assert {spend["signals"]["scored"] for spend in federation.spends("s0")} == {"received"}


def test_the_papers_form_weighs_by_accuracy_and_not_by_size(tmp_path):
    data = site_data((500, 1000, 2000, 4000))
    federation = run(tmp_path, data, aggregation__strategy="feddaaw-paper", **LOCAL)
    for site in data:
        spends = federation.spends(site)
        accuracies = [spend["signals"]["accuracy"] for spend in spends]
        expected = min(1, 0.9 * accuracies[-1] + 0.1 * np.mean(accuracies))
        assert spends[-1]["weight"] == pytest.approx(expected, abs=1e-3)
        assert {spend["signals"]["scored"] for spend in spends} == {"trained"}
    assert len(set(federation.attempts()[-1]["chances"].values())) == 4


def test_the_logged_validation_accuracy_pools_the_counts_of_the_received_model(tmp_path):
    federation = run(tmp_path, relabelled(lambda y: 1 - y), privacy__noise="shared")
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


GOOD = {"scored": "trained", "counts": [[3.5, -1]], "accuracy": 0.9, "deviation": 0.1, "doubt": 0}


@pytest.mark.parametrize("name", list(GOOD))
def test_signals_from_a_ledger_must_be_whole(name):
    assert read_signal(GOOD).trained
    with pytest.raises(FeddaawError):
        read_signal(GOOD | {name: "other"})
