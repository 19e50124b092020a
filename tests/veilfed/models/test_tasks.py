"""Masks, several targets, sequences, next tokens and a user's own metric, from end to end."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers

import veilfed
from dp.randomness import Randomness
from tests.support.encoders import WORDS, save_text_encoder
from tests.support.models import assert_each_unit_moves_the_sum_by_the_clip, nearby, write_code
from tests.support.scans import WINDOW, save_phantoms
from veilfed.data.augmentation import views_of
from veilfed.data.loading import load_records
from veilfed.data.records import Records
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.models.learner import TorchLearner
from veilfed.plan.loading import load_plan

MASKS = {"kind": "segmentation", "classes": ["none", "liver", "tumour"], "shape": [2, 9, 12]}
TARGETS = {
    "kind": "regression",
    "ranges": {"weight": [0, 200], "height": [-5, 5]},
    "columns": {"a": {"range": [0, 1]}, "b": {"range": [0, 1]}},
}
SEQUENCES = {"classes": 2, "max_length": 12, "shape": {"values": [12, 2], "mask": [12]}}
TEXTS = {"kind": "next-token", "columns": {"text": {"text": True, "tokenizer": "gpt", "length": 8}}}
LORA = {"lora": {"base": "gpt", "rank": 2}}
SITES = {"simulation": {"sites": 3}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_gpt():
    save_text_encoder(Path("gpt"))
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2, n_positions=8, initializer_range=0.3
    )
    config.bos_token_id, config.eos_token_id = 2, 3
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained("gpt")


def masks(count):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, 2, 9, 12)), rng.integers(3, size=(count, 9, 12))


def targets(count):
    a, b = np.random.default_rng(0).random((2, count))
    return pd.DataFrame({"height": 4 * (a - b), "a": a, "b": b, "weight": 50 + 100 * a})


def sequences(count):
    """The label is in the last step, wherever that lies."""
    rng = np.random.default_rng(0)
    found = [rng.normal(size=(length, 2)) for length in rng.integers(1, 13, count)]
    return found, np.array([steps[-1, 0] > 0 for steps in found]).astype(int)


def texts(count):
    save_gpt()
    repeats = np.random.default_rng(0).integers(1, 4, count)
    return pd.DataFrame({"text": ["a good film " * each for each in repeats]})


CASES = {
    "masks": (MASKS, {}, masks),
    "targets": (TARGETS, {}, targets),
    "sequences": (SEQUENCES, {}, sequences),
    "texts": (TEXTS, LORA, texts),
}


def set_up(name, count=7, engine="tuned", **model):
    task, own, make = CASES[name]
    data = make(count)
    plan = load_plan({"task": task, "model": own | model, "training": {"engine": engine}})
    return TorchLearner(plan, 0), load_records(data, plan.task), task_for(plan.task)


@pytest.mark.parametrize("engine", ["tuned", "opacus"])
@pytest.mark.parametrize("name", CASES)
def test_one_unit_moves_the_sum_by_the_clip_and_no_others_score(name, engine):
    learner, records, task = set_up(name, engine=engine)
    assert not any("at a time" in note for note in learner.notes), learner.notes
    people = Records(records.inputs, records.targets, np.array([0, 0, 0, 1, 2, 2, 3]))
    for each in (records, people):
        assert_each_unit_moves_the_sum_by_the_clip(learner, each, 0.001)
    at = nearby(learner)
    whole = learner.outputs(at, records)
    np.testing.assert_array_equal(learner.outputs(at, records.select_rows(slice(2, 7))), whole[2:])
    for hostile in (np.nan, np.inf, -1e30, 1e30):
        with np.errstate(all="ignore"):
            scores = task.score(np.full_like(whole, hostile), records.targets)
        assert ((scores >= 0) & (scores <= 1)).all()


@pytest.mark.parametrize("name", CASES)
def test_a_run_audits_reports_and_is_evaluated_as_it_was_tested(name, command):
    task, model, make = CASES[name]
    data, plan = make(300), {"rounds": 2, "task": task, "model": model, **SITES}
    tested = veilfed.simulate(plan, "run", seed=0, data=data)["test"]
    assert next(iter(tested)) == load_plan(plan).task.headline
    assert veilfed.audit_folder("run").ok and command("report", "run")[0] == 0
    exact = {"privacy.enabled": False}
    found = veilfed.evaluate(plan, model="run", data=data, overrides=exact)["overall"]
    shared = found.keys() & tested.keys() - {"auc", "auprc", "calibration_slope"}
    assert len(shared) >= 2
    for metric in shared:
        assert found[metric]["value"] == pytest.approx(tested[metric], rel=1e-3, abs=1e-4)


def test_dice_and_the_loss_are_those_of_the_predicted_masks():
    learner, records, task = set_up("masks")
    learner.save(at := 5 * nearby(learner), Path("model.safetensors"))
    with torch.no_grad():
        logits, truths = learner._model(torch.tensor(records.inputs)), records.targets
    answers, each, soft = logits.argmax(1).numpy(), [], []
    for own in (1, 2):
        pairs = zip(answers == own, truths == own, strict=True)
        each.append(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))
        chances, there = logits.softmax(1)[:, own].numpy(), truths == own
        soft.append(2 * (chances * there).sum((1, 2)) / ((chances + there).sum((1, 2)) + 1))
    loss = F.cross_entropy(logits, torch.tensor(truths).long()).item() + 1 - np.mean(soft)
    found = task.metrics(learner.outputs(at, records), truths)
    assert min(each) > 0
    expected = {"dice": np.mean(each), "liver_dice": each[0], "tumour_dice": each[1], "loss": loss}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_a_mask_moves_with_its_image():
    truths = np.random.default_rng(0).integers(2, size=(3, 8, 8), dtype=np.uint8)
    names = ("flip", "flip_vertical", "rotate", "shift", "brightness")
    views = views_of(Records(100 * truths[:, None], truths), names, 16, Randomness.seeded(0))
    np.testing.assert_array_equal(views.inputs[:, 0] > 0, views.targets)
    assert len({mask.tobytes() for mask in views.targets}) > 30


def test_a_unet_learns_masks_from_nifti_files_under_privacy(command):
    save_phantoms(Path("scans"), 400, slices=2)
    task = {"kind": "segmentation", "classes": 2, "id": "patient", "window": WINDOW}
    plan = {"rounds": 12, "task": task, "privacy": {"epsilon": 30}, **SITES}
    plan["training"] = {"augment": ["flip"], "batch_size": 20}
    assert veilfed.simulate(plan, "run", seed=0, data="scans")["test"]["dice"] > 0.6
    new = save_phantoms(Path("new"), 20, seed=1, slices=2)
    assert command("predict", "run", new, "--out", "masks.npz")[0] == 0
    assert "Masks go in a new folder" in command("predict", "run", new)[2]
    assert command("predict", "run", new, "--out", "found")[0] == 0
    assert len(list(Path("found").glob("p*.nii.gz"))) == 20
    found, truths = np.load("masks.npz"), load_records(new, load_plan(plan).task).targets
    assert (found["file"][3], found["slice"][3]) == ("p00001.nii.gz", 1)
    assert np.sum(found["prediction"] != truths) < 0.7 * truths.sum()


def test_several_targets_are_learnt_in_their_own_units():
    frame = targets(3000)
    frame.loc[0, "height"] = np.nan
    assert len(load_records(frame, load_plan({"task": TARGETS}).task)) == 2999
    veilfed.simulate({"task": TARGETS, **SITES}, "run", seed=0, data=frame)
    found = veilfed.predict("run", frame[1:])
    assert np.abs(found["prediction_weight"] - frame.weight[1:]).mean() < 5
    assert np.abs(found["prediction_height"] - frame.height[1:]).mean() < 0.4
    assert veilfed.load_estimator("run").score(frame[1:], frame[["weight", "height"]][1:]) > 0.9


def test_a_frame_of_targets_is_read_by_its_names():
    frame, task = targets(5), load_plan({"task": TARGETS | {"columns": {}}}).task
    found = load_records((frame[["a", "b"]].to_numpy(), frame[["height", "weight"]]), task).targets
    np.testing.assert_allclose(found[:, 0], (frame.weight - 100) / 50, atol=1e-6)


def test_pythons_own_sequences_may_be_empty_and_mix_their_numbers():
    task = load_plan({"task": {"classes": 2, "max_length": 2}}).task
    found = load_records([([], 0), ([1, 2], 1), ([0.5], 1)], task).inputs["values"]
    assert found.tolist() == [[0, 0], [1, 2], [0.5, 0]]


def test_sequences_are_padded_to_the_plans_length_from_any_source(caplog):
    steps, labels = sequences(20)
    np.savez("data.npz", x=np.concatenate(steps), lengths=list(map(len, steps)), y=labels)
    task = load_plan({"task": {"classes": 2, "max_length": 10}}).task
    sources = (steps, labels), list(zip(map(torch.tensor, steps), labels, strict=True)), "data.npz"
    first, *others = (load_records(source, task) for source in sources)
    assert {each.digest() for each in others} == {first.digest()}
    for own, values, mask in zip(steps, first.inputs["values"], first.inputs["mask"], strict=True):
        np.testing.assert_allclose(values[mask > 0], own[:10], rtol=1e-6)
        assert not values[mask == 0].any()
    assert "sequences over task.max_length" in caplog.text
    with pytest.raises(VeilfedError, match=r"set task\.max_length"):
        load_records((steps, labels), task.model_copy(update={"max_length": None}))


def test_the_built_in_model_learns_from_sequences():
    plan = {"task": {"classes": 2, "max_length": 12}, **SITES}
    assert veilfed.simulate(plan, seed=0, data=sequences(3000))["test"]["accuracy"] > 0.85


def test_perplexity_is_the_librarys_own_and_falls():
    learner, records, task = set_up("texts")
    base = transformers.AutoModelForCausalLM.from_pretrained("gpt").eval()
    tokens, there = (torch.tensor(records.inputs[key]) for key in ("input_ids", "attention_mask"))
    loss = base(tokens, attention_mask=there, labels=tokens.masked_fill(there == 0, -100)).loss
    before = task.metrics(learner.outputs(learner.start(), records), records.targets)["perplexity"]
    assert not there.all() and before == pytest.approx(loss.exp().item(), rel=1e-4)
    plan = {"rounds": 8, "task": TEXTS, "model": LORA, **SITES}
    plan["training"] = {"optimizer": "adam", "learning_rate": 0.03, "local_steps": 2}
    assert veilfed.simulate(plan, "run", seed=0, data=texts(900))["test"]["perplexity"] < before / 2
    found = veilfed.predict("run", pd.DataFrame({"text": ["a good film", "plot bad a"]}), plan)
    assert found["perplexity"][0] < found["perplexity"][1] / 2


def test_a_model_that_sees_the_next_token_is_refused():
    save_gpt()
    config = transformers.BertConfig(
        vocab_size=len(WORDS), hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
        intermediate_size=8, initializer_range=0.3,
    )  # fmt: skip
    transformers.BertForMaskedLM(config).save_pretrained("gpt")
    with pytest.raises(VeilfedError, match="trained to continue a text"):
        TorchLearner(load_plan({"task": TEXTS, "model": LORA}), 0)


METRICS = """
    def near(outputs, targets):
        return (outputs - targets).abs().amax(1) < 0.5

    def wild(outputs, targets):
        return (targets[:, 0] * 1e9).log()

    def coupled(outputs, targets):
        return (targets[:, 0] >= targets[:, 0].max()).float()

    def pooled(outputs, targets):
        return outputs.mean()
"""


def test_an_own_metric_is_tested_evaluated_and_pinned():
    write_code(Path("mine.py"), METRICS)
    frame, plan = (
        targets(3000),
        {"rounds": 3, "task": TARGETS, "model": {"metric": "mine:near"}, **SITES},
    )
    test = targets(3500)[3000:]
    tested = veilfed.simulate(plan, "run", seed=0, data=frame, test=test)["test"]["own_near"]
    found = veilfed.predict("run", test)
    errors = [
        abs(found[f"prediction_{n}"] - test[n]) / unit
        for n, unit in (("weight", 50), ("height", 2.5))
    ]
    assert 0.05 < tested == pytest.approx(np.mean(np.max(errors, axis=0) < 0.5))
    noised = veilfed.evaluate(plan, model="run", data=frame, test=test)["overall"]["own_near"]
    assert noised["low"] < noised["high"] and noised["value"] == pytest.approx(tested, abs=0.05)
    assert load_plan(plan).own_code == ["mine:near"]


def test_an_own_metric_is_bounded_and_sees_one_record():
    write_code(Path("mine.py"), METRICS)
    learner, records, _ = set_up("targets", metric="mine:wild")
    found = learner.own_metric(learner.start(), records)
    np.testing.assert_array_equal(found, records.targets[:, 0] > 0)
    learner = set_up("targets", metric="mine:coupled")[0]
    assert learner.own_metric(learner.start(), records).all()
    with pytest.raises(VeilfedError, match=r"mine:pooled.*one number for each record"):
        set_up("targets", metric="mine:pooled")


def test_budget_times_a_training_only_when_asked():
    plan, sizes = {"task": MASKS, "training": {"local_steps": 5}}, [1000] * 3
    assert veilfed.budget(plan, sizes=sizes).duration is None
    forecast = veilfed.budget(plan, sizes=sizes, timed=True)
    assert "Time on this machine" in repr(forecast) and "Features" not in repr(forecast)
    assert forecast.to_dict()["seconds"]["site"] > 0
