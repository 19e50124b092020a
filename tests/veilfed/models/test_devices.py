"""Each device is held to the CPU. `make test-gpu` runs this file, and insists on a GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import veilfed
from dp.sgd.cuda import without_assertions
from tests.support.encoders import tinted
from tests.support.models import nearby, plan_for, random_records
from tests.support.sgd import Net
from veilfed.data.records import Records
from veilfed.models.learner import TorchLearner

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
pytestmark = pytest.mark.parametrize("device", ["cpu", CUDA])


def learner_on(device, module=None, shape=(5,), loss=None, engine="tuned", **options):
    plan = plan_for(shape, **options).with_values("training", device=device, engine=engine)
    return TorchLearner(plan, 0, module, loss)


@pytest.mark.parametrize("engine", ["tuned", "opacus"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "scattering", "embedding"])
def test_sums_and_scores_repeat_and_are_the_cpus(device, name, engine):
    records, options = random_records((3, 16, 16), 50), {"shape": (3, 16, 16), "name": name}
    if name == "embedding":
        module = nn.Sequential(nn.Embedding(9, 8), nn.Flatten(), nn.Linear(160, 3))
        tokens = np.random.default_rng(0).integers(9, size=(50, 20))
        records, options = Records(tokens, records.targets), {"shape": (20,), "module": module}
    found = []
    for learner in (
        learner_on("cpu", **options),
        *[learner_on(device, engine=engine, **options)] * 2,
    ):
        at, prepared = nearby(learner), learner.prepare(records)
        parts = learner.gradient_sum(at, prepared, 0.1, 0), learner.outputs(at, prepared).ravel()
        found.append(np.concatenate(parts))
    np.testing.assert_allclose(found[1], found[0], atol=1e-4)
    np.testing.assert_array_equal(found[1], found[2])


def test_dropout_passes_the_checks_and_follows_the_seed(device):
    learner = learner_on(device, nn.Sequential(nn.Linear(5, 32), nn.Dropout(), nn.Linear(32, 3)))
    sums = [learner.gradient_sum(learner.start(), random_records(), 1, seed) for seed in (1, 1, 2)]
    assert learner.is_random and (sums[0] == sums[1]).all() and (sums[0] != sums[2]).any()


def test_a_draw_on_the_cpu_is_noticed(device):
    net = Net(lambda net, x: net.layer(x) + torch.randn(3).to(x.device), layer=nn.Linear(5, 3))
    assert learner_on(device, net).is_random


def test_a_chance_that_is_no_number_leaves_out_only_its_record(device):
    def loss(outputs, targets):
        wanted = F.one_hot(targets, 3).float()
        return nn.BCELoss(reduction="none")(outputs.sigmoid(), wanted).sum(1)

    records, net = random_records(), nn.Linear(5, 3)
    plain, guarded = (
        learner_on("cpu", net, loss=loss),
        learner_on(device, net, loss=without_assertions(loss)),
    )
    expected = plain.gradient_sum(plain.start(), records.select_rows(slice(1, 6)), 1, 0)
    records.inputs[0] = np.nan
    np.testing.assert_allclose(
        guarded.gradient_sum(plain.start(), records, 1, 0), expected, atol=1e-5
    )
    assert guarded.left_out == 1
    chances = torch.tensor([[0.0, torch.nan, 0.0]], device=device)
    assert without_assertions(loss)(chances, torch.tensor([0], device=device)).isnan().all()


def test_a_private_run_learns(device, tmp_path):
    plan = {"rounds": 6, "task": {"classes": 3}, "model": {"name": "cnn"}}
    plan |= {"training": {"device": device, "learning_rate": 0.5, "augment": ["flip"], "views": 2}}
    summary = veilfed.simulate(plan, tmp_path, seed=0, data=tinted(2000))
    assert summary["test"]["accuracy"] > 0.9
