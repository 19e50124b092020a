"""Repairs keep the signal, the names and, where they can, the function."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from dp.errors import DpError
from dp.sgd.engine import Engine
from dp.sgd.repair import make_trainable
from tests.support.sgd import ORDINARY_MODELS, cross_entropy, head, records


@pytest.mark.parametrize("name", ["rnn", "gru", "lstm", "flat batch norm", "text transformer"])
def test_trained_weights_load_into_the_plain_model_and_mean_the_same(name):
    build, shape = ORDINARY_MODELS[name]
    model, _ = make_trainable(build(), records(shape, 4))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    plain, inputs = build().eval(), records(shape, 6).inputs
    plain.load_state_dict(model.state_dict())
    copy.deepcopy(model).load_state_dict(plain.state_dict())
    assert dict(model.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    torch.testing.assert_close(model(inputs), plain(inputs))


@pytest.mark.parametrize(
    ("shape", "channels"), [((16,), 16), ((1,), 1), ((16, 5), 16), ((2, 5), 2)]
)
def test_records_stay_distinct_after_batch_norm_and_a_mean(shape, channels):
    model, changes = make_trainable(nn.Sequential(nn.BatchNorm1d(channels)), records(shape, 4))
    outputs = model(records(shape, 50).inputs).view(50, channels, -1).mean(2)
    assert outputs.std(0).min() > 0.2
    assert len(changes) == 1 and changes[0].startswith("0 (BatchNorm1d)")


@pytest.mark.parametrize(("affine", "frozen"), [(True, True), (True, False), (False, False)])
def test_pretrained_statistics_stay_fixed(affine, frozen):
    shape, norm = (8, 2, 2), nn.BatchNorm2d(8, affine=affine).requires_grad_(not frozen)
    plain = nn.Sequential(norm, nn.Flatten(), head(32))
    plain(records(shape, 20).inputs * 3 + 1)
    model, _ = make_trainable(copy.deepcopy(plain), records(shape, 4))
    batch = records(shape, 9, seed=1)
    assert Engine(model, cross_entropy, records(shape, 4)).clipped_sum(batch, 1.0).any()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.train()(batch.inputs), plain.eval()(batch.inputs))


def test_a_layer_used_twice_is_replaced_once_and_a_second_repair_changes_nothing():
    norm, example = nn.BatchNorm2d(24, affine=False), records((24, 2, 2), 4)
    model, changes = make_trainable(nn.Sequential(norm, norm, nn.Conv2d(24, 1, 1)), example)
    assert changes == ["0 (BatchNorm2d) became GroupNorm(6, 24)."]
    assert model[0] is model[1] and not list(model.buffers())
    assert make_trainable(model, example)[1] == []


def test_a_subclass_of_batch_norm_keeps_its_own_forward():
    class Rectified(nn.BatchNorm2d):
        def forward(self, images):
            return super().forward(images).relu()

    example = records((8, 2, 2), 4)
    model = nn.Sequential(Rectified(8, track_running_stats=False), nn.Flatten(), head(32))
    model, _ = make_trainable(model, example)
    assert Engine(model, cross_entropy, example).notes == []
    torch.testing.assert_close(model[0](example.inputs), example.inputs.relu(), atol=1e-4, rtol=0)
    assert make_trainable(copy.deepcopy(model), example)[1] == []


def test_a_model_that_does_not_take_the_inputs_is_refused():
    with pytest.raises(DpError, match="fails on made-up records"):
        make_trainable(nn.Sequential(nn.Linear(9, 4), nn.BatchNorm1d(4)), records((5,), 4))


def test_repairing_a_recurrent_layer_leaves_the_root_logger_alone():
    code = (
        "import logging, torch; from dp.sgd.repair import _stepwise; "
        "_stepwise(torch.nn.LSTM(2, 2)); assert not logging.getLogger().handlers"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
