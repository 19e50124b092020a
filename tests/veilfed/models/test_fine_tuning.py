import hashlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.models import learner_for, nearby, plan_for, random_records, write_code
from veilfed.agreement.pinned_files import pinned_files
from veilfed.errors import VeilfedError

SHAPE = (1, 4, 4)


def network(outputs=3):
    backbone = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
    return nn.Sequential(backbone, nn.Linear(32, outputs))


@pytest.fixture
def pretrained(tmp_path):
    net = network(outputs=7)
    net(torch.rand(16, *SHAPE) + 2)
    save_file(net.state_dict(), tmp_path / "start.safetensors")
    return net.state_dict()


def test_a_frozen_backbone_keeps_its_weights_and_statistics(tmp_path, pretrained):
    options = {"weights": "start.safetensors", "fresh": ["1"], "freeze": ["0"]}
    learner = learner_for(network(), SHAPE, folder=tmp_path, **options)
    records, at = random_records(SHAPE), nearby(learner)
    assert [slot.name for slot in learner.layout] == ["1.weight", "1.bias"]
    assert learner.gradient_sum(at, learner.prepare(records), 1.0, 0).shape == (99,)
    learner.save(at, tmp_path / "tuned.safetensors")
    saved, plain = load_file(tmp_path / "tuned.safetensors"), network().eval()
    assert all(torch.equal(saved[name], pretrained[name]) for name in saved if name[0] == "0")
    plain.load_state_dict(saved)
    expected = plain(torch.tensor(records.inputs)).detach()
    np.testing.assert_allclose(learner.outputs(at, learner.prepare(records)), expected, atol=1e-5)


def test_a_run_with_replaced_layers_can_start_the_next(tmp_path):
    first = learner_for(network(), SHAPE)
    assert "GroupNorm" in first.notes[0]
    first.save(nearby(first), tmp_path / "run.safetensors")
    second = learner_for(network(), SHAPE, seed=1, folder=tmp_path, weights="run.safetensors")
    np.testing.assert_array_equal(second.start(), nearby(first))


def test_weights_without_a_place_are_named(tmp_path):
    save_file({**nn.Linear(5, 3).state_dict(), "extra": torch.ones(1)}, tmp_path / "w")
    assert "extra" in learner_for(nn.Linear(5, 3), folder=tmp_path, weights="w").notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "start.safetensors"}, r"1.weight has shape \(7, 32\).*model.fresh"),
        ({"weights": "other.safetensors"}, "lacks 0.0.weight"),
        ({"weights": "nan.safetensors"}, "0.0.bias holds values that are not finite"),
        ({"weights": "absent.safetensors"}, "no weights file"),
        ({"weights": "."}, "is a folder"),
        ({"weights": "checkpoint.pt"}, "never loads"),
        ({"weights": "newer.safetensors"}, "Upgrade"),
        ({"weights": "start.safetensors", "fresh": ["head"]}, "model.fresh.*no layer 'head'"),
        ({"freeze": ["backbone"]}, "model.freeze.*It has 0.0, 0.1, 1"),
        ({"freeze": ["*"]}, "no trainable parameter"),
    ],
)
def test_weights_that_do_not_fit_get_one_clear_error(tmp_path, pretrained, options, message):
    save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    save_file({"other": torch.ones(1)}, tmp_path / "newer.safetensors", {"veilfed_version": "2"})
    broken = {**network().state_dict(), "0.0.bias": torch.full((8,), torch.nan)}
    save_file(broken, tmp_path / "nan.safetensors")
    torch.save(pretrained, tmp_path / "checkpoint.pt")
    with pytest.raises(VeilfedError, match=message):
        learner_for(network(), SHAPE, folder=tmp_path, **options)


def test_every_file_that_the_plan_names_is_pinned_and_none_runs(tmp_path):
    contents = {
        "nets.py": "import blocks\nraise SystemExit",
        "blocks.py": "1",
        "losses.py": "2",
        "rule.py": "3",
        "start.safetensors": "4",
        "public/cats/a.png": "5",
    }
    for name, content in contents.items():
        write_code(tmp_path / name, content)
    plan = plan_for(
        folder=tmp_path, factory="nets:build", loss="losses:focal", weights="start.safetensors"
    ).with_values("aggregation", strategy="rule:Mine", public_data="public")
    assert pinned_files(plan) == {
        name: hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in contents
    }
    (tmp_path / "start.safetensors").unlink()
    with pytest.raises(VeilfedError, match=r"Cannot read .*start\.safetensors"):
        pinned_files(plan)


@pytest.mark.parametrize(
    ("body", "message"),
    [("return shape", "returned a tuple"), ("return 1 / 0", r"build\(\(5,\), 3\).*line 2")],
)
def test_a_bad_factory_gets_one_clear_error(tmp_path, body, message):
    write_code(tmp_path / "nets.py", f"def build(shape, outputs):\n    {body}")
    with pytest.raises(VeilfedError, match=message):
        learner_for(folder=tmp_path, factory="nets:build")
