import math

import numpy as np
import pytest
import torch

from tests.support.models import learner_for, nearby, random_records
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.models import scattering
from veilfed.models.scattering import Scattering

TEXT = {"label": "y", "columns": {"t": {"text": True, "length": 6, "buckets": 20}}, "shape": None}


@pytest.mark.parametrize(
    ("shape", "model"),
    [
        ((2, 3, 4), {"name": "linear"}),
        ((5,), {"hidden": [8, 4], "norm": True}),
        ((9, 30), {"name": "cnn", "norm": True}),
        ((3, 8, 8), {"name": "cnn"}),
        ((13, 17), {}),
        ((3, 70, 12), {"hidden": [4]}),
    ],
)
def test_each_model_takes_the_fast_path_and_respects_the_clip(shape, model):
    learner = learner_for(shape=shape, **model)
    records = learner.prepare(random_records(shape, count=1))
    gradient = learner.gradient_sum(nearby(learner), records, 0.01, 0)
    assert learner.notes == []
    assert np.linalg.norm(gradient) == pytest.approx(0.01, rel=1e-3)
    assert any(slot.is_norm for slot in learner.layout) == model.get("norm", False)


def test_text_is_the_set_of_its_words():
    learner = learner_for(task=TEXT)
    tokens = np.array([[3, 7, 3, 3, 0, 0], [7, 3, 0, 0, 0, 0], [0] * 6], dtype=np.int32)
    at = nearby(learner)
    outputs = learner.outputs(at, learner.prepare(Records(tokens, np.zeros(3, dtype=np.int64))))
    bias, words = at[:3], at[3:].reshape(20, 3)
    both = bias + 4 * (words[3] + words[7]) / math.sqrt(2)
    np.testing.assert_allclose(outputs, [both, both, bias], atol=1e-6)
    assert learner.notes == []


def test_text_and_other_columns_both_learn():
    task = {**TEXT, "columns": {**TEXT["columns"], "age": {"range": [0, 9]}}}
    learner = learner_for(task=task, hidden=[4])
    inputs = {"tokens": np.full((2, 6), 5, np.int32), "features": np.ones((2, 1), np.float32)}
    records = learner.prepare(Records(inputs, np.array([0, 0])))
    gradient = learner.gradient_sum(learner.start(), records, 1.0, 0)
    assert all(gradient[slot.start : slot.stop].any() for slot in learner.layout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "cnn"}, "takes images"),
        ({"name": "cnn", "shape": (32, 32, 3)}, "channels last"),
        ({"name": "text"}, "go together"),
        ({"name": "mlp", "task": TEXT}, "go together"),
        ({"shape": {"a": (2,), "b": (2,)}}, "several inputs"),
        ({"shape": (10**6,), "hidden": [1000]}, "over the limit"),
        ({"name": "linear", "factory": "a:b"}, "keep one"),
        ({"name": "module"}, "given in Python"),
    ],
)
def test_a_model_that_cannot_take_the_input_is_refused(options, message):
    with pytest.raises(VeilfedError, match=message):
        learner_for(**options)


@pytest.fixture(scope="module")
def features():
    return Scattering(3, 16, 20)


def test_an_images_features_depend_on_it_alone(features):
    images = torch.rand(4, 3, 16, 20, generator=torch.Generator().manual_seed(0))
    alone = torch.cat([features(image[None]) for image in images])
    images[0] = math.nan
    torch.testing.assert_close(features(images)[1:], alone[1:], atol=1e-4, rtol=0)
    torch.testing.assert_close(alone.norm(dim=1), torch.full((4,), scattering.NORM))


def test_features_tell_apart_plain_colours_and_brightness(features):
    colours = torch.tensor([[0.0, 0, 0], [0.2, 0.2, 0.2], [1, 1, 1], [1, 0, 0], [0, 0, 1]])
    found = features(colours[:, :, None, None].expand(-1, -1, 16, 20))
    assert torch.pdist(found).min() > 0.5


def test_edges_match_a_plain_sum_over_each_window(features):
    image = torch.rand(9, 9, generator=torch.Generator().manual_seed(0))
    real, imaginary = features.filters[:, 0].chunk(2)
    expected = (torch.complex(real, imaginary) * image[2:7, 3:8]).sum((1, 2)).abs()
    torch.testing.assert_close(features._edges(image[None, None])[0, :, 4, 5], expected)
    assert features._edges(torch.ones(1, 1, 9, 9)).max() < 1e-6


def test_whitening_does_not_depend_on_the_signs_of_eigenvectors(features, monkeypatch):
    eigh = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: (eigh(matrix)[0], -eigh(matrix)[1]))
    assert torch.equal(Scattering(1, 12, 12).whitening, features.whitening)


def test_preparing_on_two_threads_gives_the_same_bits():
    learner, records = learner_for(shape=(1, 28, 28)), random_records((1, 28, 28), count=300)
    alone = learner.prepare(records).inputs
    learner._cores = 2 * torch.get_num_threads()
    np.testing.assert_array_equal(learner.prepare(records).inputs, alone)


def test_preparing_in_chunks_keeps_rows_and_persons():
    learner, rows = learner_for(shape=(1, 64, 64)), random_records((1, 64, 64), count=20)
    prepared = learner.prepare(Records(rows.inputs, rows.targets, np.arange(20) // 2))
    last = learner.prepare(rows.select_rows(slice(19, 20)))
    np.testing.assert_allclose(prepared.inputs[19:], last.inputs, atol=1e-4)
    assert prepared.units == 10
    with pytest.raises(VeilfedError, match="have shape"):
        learner.outputs(learner.start(), rows)
