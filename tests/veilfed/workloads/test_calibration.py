"""A classifier's chances agree with the rates, whatever its model and its run are like."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import veilfed
from tests.support.federation import Federation, entries, site_data, small_plan
from veilfed.errors import VeilfedError
from veilfed.workloads.base import RoundSum
from veilfed.workloads.calibration import BEGUN, CENTRE, LINE

EFFECTS = np.array([[1.5, -1.0, 0.5, 0.0], [0.0, 1.5, -1.0, 1.0], [0.0, 0.0, 0.0, 0.0]])
# At this clip the raw model gives a rare outcome a fraction of its rate.
HARD = {"rounds": 12, "training": {"learning_rate": 1.5, "batch_size": 1000, "local_steps": 4}}


def outcomes(count, seed, kind="binary"):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4)).astype(np.float32)
    logits = x @ EFFECTS.T + [-3.5, -1.5, 0]
    if kind == "several":
        return x, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    flags = logits + rng.logistic(size=logits.shape) > 0
    return x, flags.astype(np.float32) if kind == "multilabel" else flags[:, 0].astype(int)


def train(out, kind="binary", model=None, **overrides):
    task = {"classes": 2 if kind == "binary" else 3}
    task |= {"kind": "multilabel"} if kind == "multilabel" else {}
    plan = HARD | {"task": task, "model": {"name": "linear"}}
    changes = {"training.calibration_rounds": 4, "privacy.epsilon": 8}
    changes |= {key.replace("__", "."): value for key, value in overrides.items()}
    data, test = outcomes(12_000, 0, kind), outcomes(20_000, 1, kind)
    return veilfed.simulate(plan, out, seed=1, model=model, data=data, test=test, overrides=changes)


def assert_calibrated(test):
    assert test["mean_risk"] == pytest.approx(test["observed_rate"], rel=0.12)
    assert 0.85 < test["calibration_slope"] < 1.15


def test_without_it_a_rare_outcome_is_understated(tmp_path):
    test = train(tmp_path, training__calibration_rounds=0)["test"]
    assert test["mean_risk"] < 0.7 * test["observed_rate"]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"privacy__noise": "shared", "rounds": 24, "training__local_steps": 1},
        {"aggregation__protection": "masks+he", "aggregation__bits": 8},
        {"aggregation__compression": "top-k", "aggregation__keep": 0.5},
        {"aggregation__strategy": "qfedavg"},
        {"aggregation__cohort": 3, "training__averaging": 0.5},
        {"aggregation__asynchronous": True, "simulation__speeds": [1, 1, 1, 0.5]},
        {"task__class_weights": [0.1, 1]},
    ],
    ids=str,
)
def test_the_risks_are_right_and_the_run_verifies(tmp_path, overrides):
    summary = train(tmp_path, **overrides)
    assert_calibrated(summary["test"])
    assert summary["rounds"] == overrides.get("rounds", 12)
    assert veilfed.audit_folder(tmp_path).verdict == "verified"


@pytest.mark.parametrize("kind", ["several", "multilabel"])
def test_each_class_gets_its_rate(tmp_path, kind):
    train(tmp_path, kind)
    x, y = outcomes(20_000, 1, kind)
    columns = veilfed.predict(tmp_path, x)
    rates = np.bincount(y) / len(y) if kind == "several" else y.mean(axis=0)
    chances = [columns[f"probability_{at}"].mean() for at in range(3)]
    assert chances == pytest.approx(rates, rel=0.12)


@pytest.mark.parametrize("kind, weights", [("binary", [0.1, 1]), ("multilabel", [1, 0.1, 0.1])])
def test_class_weights_move_the_decision_and_not_the_risks(tmp_path, kind, weights):
    plain = {"privacy__enabled": False, "training__calibration_rounds": 0}
    train(tmp_path, kind, task__class_weights=weights, **plain)
    x, y = outcomes(20_000, 1, kind)
    columns, rare = veilfed.predict(tmp_path, x), y if kind == "binary" else y[:, 0]
    name = "1" if kind == "binary" else "0"
    assert columns[f"probability_{name}"].mean() == pytest.approx(rare.mean(), rel=0.15)
    answers = np.array([name in str(each).split("|") for each in columns["prediction"]])
    assert answers[rare == 1].mean() > 0.7


class Unusual(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.layer = form, nn.Linear(4, 1 if "one" in form else 2)

    def forward(self, x):
        logits = self.layer(x)
        if "squashed" in self.form:
            logits = 12 * torch.tanh(logits / 12)
        if "log" in self.form:
            logits = logits.log_softmax(1)
        return {"logits": logits} if "mapping" in self.form else logits.squeeze(1)


@pytest.mark.parametrize("form", ["one", "log", "squashed one", "squashed mapping"])
def test_an_own_model_is_calibrated_however_it_is_loaded(tmp_path, form, caplog):
    module, (x, _) = Unusual(form), outcomes(20_000, 1)
    summary = train(tmp_path, model=module)
    assert_calibrated(summary["test"])
    chances = veilfed.predict(tmp_path, x, model=module)["probability_1"]
    assert chances.mean() == pytest.approx(summary["test"]["mean_risk"], rel=1e-4)

    def chances_of(model):
        logits = model(torch.from_numpy(x))
        logits = (logits["logits"] if "mapping" in form else logits).detach()
        return (logits.sigmoid() if "one" in form else logits.softmax(1)[:, 1]).numpy()

    loaded = copy.deepcopy(veilfed.load_model(tmp_path, model=module))
    assert chances_of(loaded) == pytest.approx(chances, abs=1e-5)
    module.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    in_weights = np.allclose(chances_of(module), chances, atol=1e-5)
    assert in_weights == ("squashed" not in form) == ("header" not in caplog.text)


def test_a_sound_model_is_left_nearly_as_it_is_by_noise_alone(tmp_path):
    plan = small_plan(rounds=8, training__calibration_rounds=4, privacy__epsilon=0.05)
    federation = Federation(tmp_path, plan)
    federation.run()
    slope, *offsets = federation.simulation.final[LINE]
    assert abs(np.log(slope)) < 0.15 and np.abs(offsets).max() < 0.3


def test_calibration_costs_what_a_round_of_training_does(tmp_path):
    federation = Federation(tmp_path, small_plan(rounds=5, privacy__validation_share=0.1))
    federation.run()
    spends = entries(federation.folder.ledger("s0"), "spend")
    assert spends[-1]["releases"] == spends[0]["releases"]
    assert "cosine" in spends[-2]["left"] and "cosine" not in spends[-1]["left"]


@pytest.mark.parametrize(
    "task", [{"classes": 2}, {"classes": 5}, {"classes": 4, "kind": "multilabel"}]
)
def test_no_row_needs_clipping_whatever_its_label(tmp_path, task):
    """Clipping by the label would bias the sums."""
    rng, count = np.random.default_rng(0), task["classes"]
    shape = (2000, count) if "kind" in task else 2000
    y = rng.integers(2 if "kind" in task else count, size=shape)
    data = {site: (np.zeros((2000, 3), np.float32), y) for site in "abc"}
    workload = Federation(
        tmp_path, small_plan(rounds=5, task=task), data, test=data["a"]
    ).job.workload
    state = workload.first_state() | {BEGUN: np.ones(1)}
    state[CENTRE] = rng.normal(size=state[CENTRE].shape)
    outputs = rng.normal(size=(2000, count)) * rng.choice([0.1, 2, 30], size=(2000, 1))
    lengths = np.linalg.norm(workload.calibration.rows(state, outputs, y), axis=1)
    assert 0.95 < lengths.max() <= 1 + 1e-12


@pytest.mark.parametrize(
    "overrides, cause",
    [
        ({"training__calibration_rounds": 3}, "leaves none of the 3 rounds"),
        ({"training__calibration_rounds": 1, "privacy__unit": "site"}, "a record or a person"),
    ],
)
def test_rounds_that_cannot_calibrate_are_refused(tmp_path, overrides, cause):
    with pytest.raises(VeilfedError, match=cause):
        Federation(tmp_path, small_plan(**overrides))


def test_an_own_module_is_evaluated_with_its_calibration(tmp_path):
    module, data = Unusual("squashed one"), outcomes(20_000, 1)
    summary, plan = train(tmp_path / "run", model=module), {"task": {"classes": 2}}
    options = {"model": summary.folder, "data": data, "test": data}
    with pytest.raises(VeilfedError, match="as module="):
        veilfed.evaluate(plan, tmp_path / "e", **options)
    found = veilfed.evaluate(plan, tmp_path / "e", module=module, **options)["overall"]
    assert found["mean_risk"]["value"] == pytest.approx(summary["test"]["mean_risk"], abs=0.002)


def test_no_step_is_taken_on_the_word_of_a_few_sites(tmp_path):
    plan = small_plan(rounds=9, training__calibration_rounds=3, aggregation__cohort=3)
    workload = Federation(tmp_path, plan, site_data([300] * 8)).job.workload
    state, lines = workload.first_state() | {BEGUN: np.ones(1)}, []
    for number, sites in (7, ["s0", "s1", "s2"]), (8, ["s3", "s4", "s5"]):
        values = np.array([0.1, 0.4, 0, 0, 0, 0.2])
        state = workload.apply(state, RoundSum(number, sites, values, 1.0, (), None))
        lines.append(state[LINE][-1])
    assert lines[0] == 0 < lines[1]


def test_a_run_that_ends_early_says_that_it_is_not_calibrated(tmp_path):
    summary = train(tmp_path, privacy__max_releases=6)
    assert summary["calibrated"] is False and "do not rely on its risks" in repr(summary)
