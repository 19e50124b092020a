"""A model's frozen first part runs once for each record, and its results are kept."""

import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from tests.support.models import (
    assert_each_unit_moves_the_sum_by_the_clip,
    learner_for,
    nearby,
    random_records,
    write_code,
)
from veilfed.errors import VeilfedError
from veilfed.models.backbone import LowRankLinear
from veilfed.models.feature_cache import record_keys


class Staged(nn.Module):
    """A frozen body and a head, joined as the test says."""

    def __init__(self, join=lambda net, x: net.head(net.body(x)), middle=None, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            layers = nn.Linear(5, 400), middle or nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 5)
            self.body, self.head = nn.Sequential(*layers).requires_grad_(False), nn.Linear(5, 3)
        self.join = join

    def forward(self, x):
        return self.join(self, x)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def from_a_plan(folder, limit=1, seed=0):
    """The limit changes nothing for inputs from 0 to 1."""
    write_code(
        folder / "nets.py",
        f"""
        from torch import nn

        class Body(nn.Sequential):
            fails = False

            def forward(self, x):
                assert not self.fails
                return super().forward(x.clamp(-{limit}, {limit}))

        def build(shape, outputs):
            body = Body(nn.Linear(5, 400), nn.Tanh(), nn.Linear(400, 400)).requires_grad_(False)
            return nn.Sequential(body, nn.Linear(400, outputs))
        """,
    )
    return learner_for(folder=folder, seed=seed, factory="nets:build")


def stored(folder):
    (path,) = folder.glob("*.sqlite")
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT count(*) FROM features").fetchone()[0]


@pytest.mark.parametrize(
    ("net", "is_split"),
    [
        (Staged(), True),
        (Staged(lambda net, x: net.head(net.body(x) + x)), False),
        (Staged(lambda net, x: net.head(net.body(net.body(x)))), False),
        (Staged(lambda net, x: net.head(net.body(x) + 0 * x + (x > 2))), False),
        (Staged(lambda net, x: net.head(net.body(F.dropout(x, 0.5, net.training)))), False),
        (Staged(middle=nn.Dropout(0.5)), False),
        (Staged(middle=Centred()), False),
    ],
)
def test_only_what_is_fixed_and_alone_is_moved_out(net, is_split):
    learner, records = learner_for(net), random_records()
    prepared = learner.prepare(records)
    assert learner.has_features == is_split
    expected = torch.cat([net.eval()(row[None]) for row in torch.tensor(records.inputs)])
    np.testing.assert_allclose(
        learner.outputs(learner.start(), prepared), expected.detach(), atol=1e-5
    )


@pytest.mark.parametrize("middle", [None, Centred()])
def test_a_record_moves_the_sum_by_the_clip_at_most(middle):
    assert_each_unit_moves_the_sum_by_the_clip(learner_for(Staged(middle=middle)), random_records())


def test_the_saved_model_is_whole(tmp_path):
    learner = learner_for(net := Staged())
    learner.save(at := nearby(learner), tmp_path / "model.safetensors")
    net.load_state_dict(load_file(tmp_path / "model.safetensors"))
    records = random_records()
    found = learner.outputs(at, learner.prepare(records))
    np.testing.assert_allclose(found, net(torch.tensor(records.inputs)).detach(), atol=1e-5)


def test_an_adapter_that_starts_at_zero_keeps_its_own_input(tmp_path):
    frozen = [nn.Linear(n, 16).requires_grad_(False) for n in (5, 16)]
    net = nn.Sequential(frozen[0], nn.Tanh(), LowRankLinear(frozen[1], 2), nn.Linear(16, 3))
    learner, records = learner_for(net), random_records()
    learner.save(at := 10 * nearby(learner), tmp_path / "model.safetensors")
    net.load_state_dict(load_file(tmp_path / "model.safetensors"))
    found = learner.outputs(at, learner.prepare(records))
    np.testing.assert_allclose(found, net(torch.tensor(records.inputs)).detach(), atol=1e-4)
    assert learner.has_features


def test_kept_features_follow_the_records_the_weights_and_the_code(tmp_path):
    records, kept = random_records(count=40), tmp_path / "features"
    for at, changes in enumerate(({}, {"seed": 1}, {"limit": 5}, {})):
        learner = from_a_plan(tmp_path / str(at), **changes)
        for _ in range(2):
            records.inputs[3] *= 0.5
            found = learner.prepare(records, learner.cache(kept)).inputs
            np.testing.assert_array_equal(found, learner.prepare(records).inputs)
    assert len(list(kept.iterdir())) == 3
    assert learner_for(Staged()).cache(kept) is None


def test_a_failure_is_not_kept(tmp_path):
    learner, records = from_a_plan(tmp_path), random_records()
    expected, body = learner.prepare(records).inputs, type(learner._model[0])
    cache, body.fails = learner.cache(tmp_path), True
    assert np.isnan(learner.prepare(records, cache).inputs).all()
    body.fails = False
    np.testing.assert_array_equal(learner.prepare(records, cache).inputs, expected)


def test_a_site_keeps_only_the_features_of_its_present_records(tmp_path):
    learner, records = from_a_plan(tmp_path), random_records(count=40)
    gone = learner.prepare(records, learner.cache(tmp_path)).inputs[39].tobytes()[:64]
    (path,) = tmp_path.glob("*.sqlite")
    assert gone in path.read_bytes() and path.stat().st_mode & 0o077 == 0
    learner.prepare(records.select_rows(slice(30)), learner.cache(tmp_path))
    assert stored(tmp_path) == 30 and gone not in path.read_bytes()
    os.utime(path, (0, 0))
    learner.cache(tmp_path, "another")
    assert not path.exists()


def test_a_damaged_file_is_named_and_one_that_takes_no_more_stops_no_run(tmp_path, caplog):
    learner, records = from_a_plan(tmp_path), random_records()
    learner.prepare(records.select_rows(slice(2)), learner.cache(tmp_path))
    (path,) = tmp_path.glob("*.sqlite")
    with closing(sqlite3.connect(path)) as database:
        refusal = "SELECT RAISE(ABORT, 'disk is full')"
        database.execute(f"CREATE TRIGGER stop BEFORE INSERT ON features BEGIN {refusal}; END")
    assert np.isfinite(learner.prepare(records, learner.cache(tmp_path)).inputs).all()
    assert "disk is full" in caplog.text
    path.write_bytes(b"no database" * 100)
    with pytest.raises(VeilfedError, match="Delete that file"):
        learner.prepare(records, learner.cache(tmp_path))


def test_a_records_key_is_the_same_when_another_makes_floats_of_them_all():
    images = np.arange(256, dtype=np.uint8).reshape(4, 1, 8, 8)
    floats = np.concatenate([images / np.float32(255), np.full((1, 1, 8, 8), 0.0001, np.float32)])
    *keys, last = record_keys(floats)
    assert keys == record_keys(images) and last not in record_keys(0 * images)
