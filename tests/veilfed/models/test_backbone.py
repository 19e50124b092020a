from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import veilfed
from tests.support.encoders import (
    PREPROCESSING,
    WORDS,
    save_image_encoder,
    save_text_encoder,
    tinted,
)
from tests.support.models import (
    assert_each_unit_moves_the_sum_by_the_clip,
    learner_for,
    nearby,
)
from veilfed.agreement.pinned_files import pinned_files
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.models.backbone import FrozenEncoder, Preprocessing
from veilfed.models.learner import TorchLearner

SHAPE = (3, 12, 12)
PLAN = """
rounds = 8
task = { classes = 3, shape = [3, 12, 12] }
model = { backbone = "dinov2" }
simulation = { sites = 3 }
"""
TOPS = [{}, {"top_blocks": 1}, {"top_blocks": 2, "top_rank": 2}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    for kind in ("dinov2", "vit", "resnet"):
        save_image_encoder(folder / kind, kind=kind)
    save_text_encoder(folder / "words", dropout=0, attention_dropout=0)
    return folder


def text_plan(folder, **model):
    columns = {"text": {"text": True, "length": 8}, "stars": {"range": [0, 5]}}
    task = {"label": "label", "classes": ["bad", "good"], "columns": columns}
    tables = {"rounds": 8, "task": task, "model": {"backbone": "words", **model}}
    return veilfed.load_plan(tables).model_copy(update={"folder": folder})


def test_a_run_learns_and_the_next_computes_no_features(tmp_path, monkeypatch):
    save_image_encoder(tmp_path / "dinov2")
    (plan := tmp_path / "plan.toml").write_text(PLAN)
    rows, forward = [], FrozenEncoder.forward
    monkeypatch.setattr(
        FrozenEncoder, "forward", lambda s, images: rows.append(len(images)) or forward(s, images)
    )
    data, passes = tinted(3000), []
    for out in ("first", "second"):
        assert veilfed.simulate(plan, tmp_path / out, seed=0, data=data)["test"]["accuracy"] > 0.95
        passes.append(sum(rows) / 3000)
        rows.clear()
    assert 1 <= passes[0] < 1.2 and passes[1] < 0.2
    first, second = (load_file(tmp_path / out / "model.safetensors") for out in ("first", "second"))
    assert sum(map(torch.numel, first.values())) == 3 * 129
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    images, labels = tinted(20, 1)
    assert list(veilfed.predict(tmp_path / "first", images, plan)["prediction"]) == list(labels)
    evaluate = partial(veilfed.evaluate, plan, model=tmp_path / "first", seed=0, data=data)
    assert evaluate(tmp_path / "scored")["overall"]["accuracy"]["value"] > 0.9
    with pytest.raises(VeilfedError, match=r"trained with model\.resolution"):
        evaluate(overrides={"model.resolution": 32})
    save_image_encoder(tmp_path / "dinov2", seed=1)
    with pytest.raises(VeilfedError, match="not those that this run was trained on"):
        evaluate()
    with pytest.raises(VeilfedError, match="not those that this run was trained on"):
        veilfed.predict(tmp_path / "first", images, plan)


def test_images_are_prepared_as_the_encoders_own_processor_does(folder):
    ramp = np.add.outer(np.arange(30) * 3, np.arange(45) * 2)
    image = np.stack([ramp, 200 - ramp, ramp // 2], -1).astype(np.uint8)
    # Early releases of transformers 5 have it under the shorter name.
    processor = (
        getattr(transformers, "BitImageProcessorPil", None) or transformers.BitImageProcessor
    )
    own = processor(**PREPROCESSING)(Image.fromarray(image))
    found = Preprocessing(folder / "dinov2", None)(torch.tensor(image).permute(2, 0, 1)[None] / 255)
    # Pillow rounds to bytes after each of its two passes.
    np.testing.assert_allclose(found[0], own["pixel_values"][0], atol=1.5 / 255 / 0.2)


def test_the_encoder_and_its_preprocessing_are_pinned(folder):
    plan = veilfed.load_plan(PLAN).model_copy(update={"folder": folder})
    assert set(pinned_files(plan)) == {f"dinov2/{path.name}" for path in folder.glob("dinov2/*")}


@pytest.mark.parametrize(
    ("backbone", "top"), [*(("dinov2", top) for top in TOPS), ("vit", TOPS[2]), ("resnet", {})]
)
def test_a_person_moves_the_sum_by_the_clip_at_most(folder, backbone, top):
    learner = learner_for(shape=SHAPE, folder=folder, backbone=backbone, **top)
    assert learner.has_features and (len(learner.layout) > 2) == bool(top)
    records = Records(*tinted(7), np.array([0, 0, 0, 1, 2, 3, 3]))
    assert_each_unit_moves_the_sum_by_the_clip(learner, records)


@pytest.mark.parametrize("top", TOPS)
def test_a_text_moves_the_sum_by_the_clip_at_most(folder, top):
    learner, rng = TorchLearner(text_plan(folder, **top), 0), np.random.default_rng(0)
    mask = (np.arange(8) < rng.integers(2, 9, size=(5, 1))).astype(np.int64)
    inputs = {"input_ids": rng.integers(5, 10, size=(5, 8)) * mask, "attention_mask": mask}
    inputs["features"] = rng.random((5, learner.example().inputs["features"].shape[1]), np.float32)
    assert_each_unit_moves_the_sum_by_the_clip(learner, Records(inputs, rng.integers(2, size=5)))


def test_features_have_the_same_bits_in_any_company(folder):
    learner = learner_for(shape=SHAPE, folder=folder, backbone="dinov2", resolution=24)
    records = Records(*tinted(21))
    whole = learner.prepare(records).inputs
    records.inputs[0] = 255
    for rows in (np.array([20]), np.arange(21)[::-1], np.arange(0, 21, 2)):
        found = learner.prepare(records.select_rows(rows)).inputs
        np.testing.assert_array_equal(found[rows > 0], whole[rows[rows > 0]])


@pytest.mark.parametrize("top", TOPS[1:])
def test_tuned_blocks_are_saved_and_predict_as_they_trained(folder, tmp_path, top):
    plan = text_plan(folder, **top).with_values("training", optimizer="adam", learning_rate=0.02)
    rng = np.random.default_rng(0)
    labels = rng.choice(["bad", "good"], 1500)
    texts = [f"{label} {label} {rng.choice(WORDS[7:])}" for label in labels]
    frame = pd.DataFrame({"text": texts, "stars": rng.integers(6, size=1500), "label": labels})
    assert veilfed.simulate(plan, tmp_path, seed=0, data=frame)["test"]["accuracy"] > 0.95
    assert (
        veilfed.predict(tmp_path, frame[:100], plan)["prediction"] == labels[:100]
    ).mean() > 0.95


def test_an_encoder_takes_augmented_images(folder):
    plan = veilfed.load_plan(PLAN, {"training.augment": ["shift"], "training.views": 2})
    learner = TorchLearner(plan.model_copy(update={"folder": folder}), 0)
    total = learner.gradient_sum(nearby(learner), learner.prepare(Records(*tinted(1))), 0.01, 0)
    assert np.linalg.norm(total) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "model", "message"),
    [
        ((5,), {"backbone": "dinov2"}, "a text column, or images"),
        (SHAPE, {"backbone": "words"}, "does not take images"),
        (SHAPE, {"backbone": "dinov2", "top_blocks": 4}, "it has 3 blocks"),
        (SHAPE, {"backbone": "resnet", "top_blocks": 1}, "Leave top_blocks out"),
        (SHAPE, {"backbone": "dinov2", "name": "mlp"}, "keep one of them"),
        (SHAPE, {"backbone": "dinov2", "top_rank": 2}, "needs top_blocks"),
        (SHAPE, {"resolution": 32}, "need backbone"),
    ],
)
def test_what_does_not_fit_is_named(folder, shape, model, message):
    with pytest.raises(VeilfedError, match=message):
        learner_for(shape=shape, folder=folder, **model)


def test_another_tokenizer_is_refused():
    columns = {"text": {"text": True, "tokenizer": "another"}}
    task = {"label": "label", "classes": 2, "columns": columns}
    with pytest.raises(VeilfedError, match="its own tokenizer"):
        veilfed.load_plan({"task": task, "model": {"backbone": "words"}})
