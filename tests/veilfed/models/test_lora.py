import shutil

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import veilfed
from tests.support.encoders import WORDS, save_text_encoder
from veilfed.agreement.pinned_files import pinned_files
from veilfed.errors import VeilfedError
from veilfed.models.learner import TorchLearner
from veilfed.models.prediction import load_model, predict
from veilfed.plan.loading import load_plan

PLAN = """
rounds = 6
[task]
label = "label"
classes = ["bad", "good"]
columns.text = { text = true, tokenizer = "base", length = 8 }
[model.lora]
base = "base"
rank = 2
[training]
optimizer = "adam"
learning_rate = 0.02
local_steps = 2
[simulation]
sites = 3
"""


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    save_text_encoder(folder / "base")
    (folder / "plan.toml").write_text(PLAN)
    return folder / "plan.toml"


def reviews(count):
    rng = np.random.default_rng(0)
    labels = rng.choice(["bad", "good"], count)
    texts = [
        " ".join([label] * 3 + list(rng.choice(WORDS[7:], rng.integers(3)))) for label in labels
    ]
    return pd.DataFrame({"text": texts, "label": labels})


@pytest.mark.parametrize("freeze_a", [False, True])
def test_it_learns_under_dp_and_masks_and_loads_in_peft(plan, tmp_path, freeze_a):
    frame, overrides = reviews(2000), {"model.lora.freeze_a": freeze_a}
    summary = veilfed.simulate(plan, tmp_path, seed=0, data=frame, overrides=overrides)
    assert summary["test"]["accuracy"] > 0.9
    saved = load_file(tmp_path / "model.safetensors")
    assert all("lora_" in name or "classifier" in name for name in saved)
    assert all(value.any() for name, value in saved.items() if "lora_B" in name)

    base = transformers.AutoModelForSequenceClassification.from_pretrained(plan.parent / "base")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "model-adapter").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(plan.parent / "base")
    tokens = tokenizer(list(frame.text[:9]), padding=True, return_tensors="pt")
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    logits = model(**inputs).logits.detach()
    torch.testing.assert_close(load_model(tmp_path, plan)(**inputs).logits, logits)
    found = predict(tmp_path, frame[:9], plan)["probability_good"]
    np.testing.assert_allclose(found, logits.softmax(1)[:, 1], atol=1e-5)
    with pytest.raises(VeilfedError, match="--plan"):
        load_model(tmp_path)


def test_only_the_chosen_adapters_and_the_head_are_in_the_vector(plan):
    overrides = {
        "model.lora.freeze_a": True,
        "model.lora.last_layers": 1,
        "model.lora.targets": ["v_lin"],
        "model.freeze": ["*.pre_classifier"],
    }
    learner = TorchLearner(load_plan(plan, overrides), 0)
    assert [slot.shape for slot in learner.layout] == [(16, 2), (2, 16), (2,)]
    assert "layer.1.attention.v_lin.lora_B" in learner.layout[0].name
    assert learner.notes == []


def test_adapters_can_start_the_next_run_if_they_fit(plan, tmp_path):
    first = TorchLearner(load_plan(plan), 0)
    first.save(first.start() + 1, tmp_path / "first.safetensors")
    overrides = {"model.weights": tmp_path / "first.safetensors"}
    second = TorchLearner(load_plan(plan, overrides), 1)
    np.testing.assert_array_equal(second.start(), first.start() + 1)
    with pytest.raises(VeilfedError, match="does not hold adapters"):
        TorchLearner(load_plan(plan, overrides | {"model.lora.rank": 3}), 1)


def test_the_base_model_and_the_tokenizer_are_pinned(plan):
    saved = {f"base/{path.name}" for path in (plan.parent / "base").iterdir()}
    assert set(pinned_files(load_plan(plan))) == saved > {"base/tokenizer.json"}


@pytest.mark.parametrize(
    ("name", "content"),
    [("adapter_config.json", "{}"), ("model.safetensors.index.json", '{"weight_map": {"a": "b"}}')],
)
def test_a_base_that_would_load_unpinned_weights_is_refused(plan, tmp_path, name, content):
    shutil.copytree(plan.parent, tmp_path / "copy")
    (tmp_path / "copy/base" / name).write_text(content)
    with pytest.raises(VeilfedError, match="approval does not cover"):
        pinned_files(load_plan(tmp_path / "copy/plan.toml"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.lora.targets": ["nowhere"]}, "cannot adapt base"),
        ({"model.lora.base": "."}, "needs config.json"),
        ({"task.columns.text": {"text": True}}, "own tokens"),
    ],
)
def test_a_bad_plan_gets_one_clear_error(plan, overrides, message):
    with pytest.raises(VeilfedError, match=message):
        TorchLearner(load_plan(plan, overrides), 0)


def test_a_decoder_may_have_several_end_tokens(plan, tmp_path):
    shutil.copytree(plan.parent, tmp_path, dirs_exist_ok=True)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, eos_token_id=[0, 3], **sizes
    )
    transformers.LlamaModel(config).save_pretrained(tmp_path / "decoder")
    learner = TorchLearner(load_plan(tmp_path / "plan.toml", {"model.lora.base": "decoder"}), 0)
    assert learner.gradient_sum(learner.start(), learner.example(), 1.0, 0).any()
