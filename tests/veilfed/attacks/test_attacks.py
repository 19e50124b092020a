"""Membership inference, gradient inversion and the command."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

from dp.mechanism import Mechanism
from tests.support.federation import blobs, small_plan
from veilfed.attacks.suite import attack
from veilfed.errors import VeilfedError


def test_a_model_that_memorises_gives_its_members_away_unless_it_is_private():
    generator = np.random.default_rng(0)
    data = generator.normal(size=(500, 400)).astype(np.float32), generator.integers(2, size=500)
    settings = {"rounds": 10, "simulation__sites": 2, "training__batch_size": 100}
    exposed, private = (
        attack(
            small_plan(privacy__enabled=enabled, privacy__epsilon=0.1, **settings),
            only=["membership"],
            seed=1,
            data=data,
        ).membership
        for enabled in (False, True)
    )
    assert exposed.auc > 0.5 + 2 * exposed.auc_margin and exposed.found_at_most is None
    assert abs(private.auc - 0.5) < 1.5 * private.auc_margin
    assert private.members + private.outsiders == 400


def test_digits_come_back_from_plain_updates_only(tmp_path):
    digits = load_digits()
    data = (digits.images[:, None] * 15).astype(np.uint8), digits.target
    plan = {"task": {"classes": 10}, "model": {"name": "mlp"}, "simulation": {"sites": 2}}
    picture = tmp_path / "digits.png"
    found = attack(plan, only=["inversion"], picture=picture, seed=1, data=data).inversion
    plain, masked, private = (found.updates[kind] for kind in ("plain", "masked", "private"))
    assert plain.identified == found.victims and plain.squared_error < 0.01 * found.blind_error
    for protected in (masked, private):
        # Masks are fresh in every run, and a blind guess is right once in a thousand times.
        assert protected.identified <= 1 and protected.squared_error > found.blind_error
    with Image.open(picture) as image:
        assert image.format == "PNG" and np.ptp(np.asarray(image.convert("L"))) == 255


def test_a_model_that_cannot_be_inverted_is_skipped():
    class Detached(torch.nn.Linear):
        def forward(self, images):
            return super().forward(images.flatten(1).detach())

    x, y = blobs(100, features=4)
    plan, data = small_plan(rounds=1, simulation__sites=2), (x.reshape(-1, 2, 2), y)
    leakage = attack(plan, canaries=1000, seed=1, data=data, model=Detached(4, 2))
    assert "no second derivative" in leakage.skipped["inversion"]
    assert leakage.canaries and leakage.membership


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"only": ["guessing"]}, "no attack 'guessing'"),
        ({}, {"canaries": 5}, "from 1,000"),
        ({}, {"only": ["inversion"]}, "not images"),
        ({}, {"picture": "digits.png"}, "not images"),
        ({}, {"picture": "no/such/folder.png"}, "folder that exists"),
        ({}, {"picture": "digits.png", "only": ["canaries"]}, "comes from inversion"),
        ({"privacy__enabled": False}, {"only": ["canaries"]}, "privacy is off"),
        ({"privacy__unit": "site"}, {"only": ["canaries"]}, "whole site"),
        ({"rounds": 60_000}, {"only": ["canaries"]}, "shorter run"),
        ({}, {"only": ["membership"], "data": blobs(10)}, "too few"),
    ],
)
def test_requests_that_cannot_be_met_are_refused(settings, options, message):
    with pytest.raises(VeilfedError, match=message):
        attack(small_plan(simulation__sites=2, **settings), **{"data": blobs(200), **options})


@pytest.fixture
def run_attack(tmp_path, command):
    x, y = blobs(300)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    plan = tmp_path / "plan.toml"
    plan.write_text('rounds = 2\n[task]\nclasses = 2\n[simulation]\ndata = "data.npz"\nsites = 2\n')

    return partial(command, "attack", plan, "--seed", 1, "--canaries", 3000)


def test_the_command_prints_its_findings_and_repeats_them(run_attack):
    code, shown, _ = run_attack()
    assert code == 0 and "the claim holds" in shown and "Skipped inversion" in shown
    figures = json.loads(run_attack("--json")[1])
    assert f"{figures['canaries']['lower_bound']:.2f}" in shown
    assert f"{figures['membership']['auc']:.3f}" in shown


def test_the_command_fails_when_the_claim_does(run_attack, monkeypatch):
    monkeypatch.setattr(Mechanism, "noise_std", 0.01)
    code, shown, _ = run_attack("--only", "canaries")
    assert code == 1 and "FAILS" in shown
