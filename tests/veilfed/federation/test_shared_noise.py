import math

import numpy as np
import pytest

from dp.mechanism import Mechanism
from tests.support.federation import Federation, blobs, site_data, small_plan
from veilfed.errors import VeilfedError
from veilfed.federation.noise.shared import SharedNoise
from veilfed.workloads.training.private_records import PrivateRecords

FEATURES = 1500
SIZES = (500, 500, 500, 500, 500, 10_000, 10_000)
CLIP = 0.3


@pytest.fixture(scope="module")
def blank_data():
    """Inputs of zero give the weights no gradient, so all that moves them is noise."""
    return {
        f"s{at}": (np.zeros((size, FEATURES), np.float32), np.arange(size) % 4)
        for at, size in enumerate(SIZES)
    }


@pytest.mark.parametrize("lowest_weights", [False, True])
@pytest.mark.parametrize("dropouts", [0, 1, 2])
def test_noise_in_the_sum_is_at_least_the_claim(
    tmp_path, monkeypatch, blank_data, dropouts, lowest_weights
):
    plan = small_plan(rounds=1, task__classes=4, privacy__noise="shared", privacy__clip=CLIP)
    federation = Federation(tmp_path, plan, blank_data)
    job = federation.job
    assert (job.terms.quorum.min_sites, job.terms.quorum.colluders) == (5, 1)
    if lowest_weights:
        monkeypatch.setattr(job.workload.weighting, "quality", lambda *_: 0.1)
    shares, noisy_sum = [], PrivateRecords.noisy_gradient_sum

    def keep_share(*arguments):
        shares.append(noisy_sum(*arguments))
        return shares[-1]

    monkeypatch.setattr(PrivateRecords, "noisy_gradient_sum", keep_share)
    gone = ["s6", "s0"][:dropouts]
    federation.run(
        lambda site, request, packet, handle: (
            None if site in gone and request.WhichOneof("step") == "announce" else handle(packet)
        )
    )

    survivors = [site for site in job.terms.sizes if site not in gone]
    spends = [federation.spends(site)[0] for site in survivors]
    (train,) = {tuple(spend["releases"][0].values()) for spend in spends}
    _, rate, multiplier, _ = train
    divisor = rate * sum(
        s["quality"] * job.terms.sizes[n] for s, n in zip(spends, survivors, strict=True)
    )
    moved = job.workload.learner.start().astype(np.float64) - federation.model()
    unmasked = (moved / 0.5 * divisor)[: 4 * FEATURES]
    without_colluder = unmasked - shares[0][: 4 * FEATURES]
    claim = multiplier * CLIP
    assert without_colluder.std() == pytest.approx(
        claim * math.sqrt((len(survivors) - 1) / 4), rel=0.03
    )
    assert without_colluder.std() > 0.97 * claim
    assert claim / 2 / job.noise.step(None) >= 8
    assert spends[0]["fallback_epsilon"] > spends[0]["epsilon_guarantee"]
    assert "cosine" not in spends[0]["signals"]


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_without_noise_the_sum_is_pooled_full_batch_descent(tmp_path, monkeypatch, optimizer):
    import torch

    monkeypatch.setattr(Mechanism, "noise_std", property(lambda self: 0.0))
    monkeypatch.setattr(SharedNoise, "step", lambda self, share: 1e-5)
    momentum = 0.9 if optimizer == "sgd" else 0
    plan = small_plan(
        rounds=5,
        privacy__noise="shared",
        privacy__clip=1000.0,
        privacy__validation_share=0,
        aggregation__strategy="fedavg",
        training__batch_size=10_000,
        training__optimizer=optimizer,
        training__momentum=momentum,
        training__learning_rate=0.1,
        training__averaging=0.5,
        training__calibration_rounds=0,
    )
    data = site_data()
    federation = Federation(tmp_path, plan, data)
    federation.run()

    x, y = (torch.from_numpy(np.concatenate(part)) for part in zip(*data.values(), strict=True))
    weights = torch.tensor(federation.job.workload.learner.start(), requires_grad=True)
    descent = torch.optim.SGD([weights], 0.1, 0.9) if momentum else torch.optim.Adam([weights], 0.1)
    average = torch.zeros(12)
    for step in range(1, 6):
        descent.zero_grad()
        torch.nn.functional.cross_entropy(
            x @ weights[:10].view(2, 5).T + weights[10:], y
        ).backward()
        descent.step()
        average += max(0.5, 1 / step) * (weights.detach() - average)
    np.testing.assert_allclose(federation.model(), average, atol=1e-4)


def test_validation_is_released_only_every_so_often(tmp_path):
    plan = small_plan(rounds=7, privacy__noise="shared", privacy__validate_every=3)
    federation = Federation(tmp_path, plan)
    assert federation.run()["test"]["accuracy"] > 0.9
    kinds = [len(spend["releases"]) for spend in federation.spends("s0")]
    assert kinds == [2, 1, 1, 2, 1, 1, 2]


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_a_site_as_the_unit_moves_the_model_by_at_most_the_clip(tmp_path, noise):
    plan = small_plan(
        rounds=1,
        privacy__unit="site",
        privacy__noise=noise,
        privacy__clip=0.01,
        training__local_steps=3,
    )
    data = site_data()
    x, y = data["s3"]
    runs = [
        Federation(tmp_path / "a", plan, data),
        Federation(tmp_path / "b", plan, data | {"s3": (x * 100, 1 - y)}),
    ]
    for federation in runs:
        federation.run()

    # The sensitivity is twice the clip, and the site is one of four.
    assert 0.001 < np.linalg.norm(runs[0].model() - runs[1].model()) <= 2 * 0.01 / 4 + 1e-6
    (spend,) = runs[0].spends("s3")
    assert [(r["sampling_rate"], r["steps"]) for r in spend["releases"]] == [(1.0, 1)]
    assert spend["signals"] == {}


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_noise_on_whole_updates_is_what_the_ledger_claims(tmp_path, noise):
    plan = small_plan(rounds=1, privacy__unit="site", privacy__noise=noise)
    federation = Federation(tmp_path, plan, site_data(features=4000))
    federation.run()

    multiplier = federation.spends("s0")[0]["releases"][0]["noise_multiplier"]
    shares = 2 if noise == "shared" else 1
    moved = federation.model() - federation.job.workload.learner.start()
    assert moved.std() == pytest.approx(multiplier * 2 * math.sqrt(4 / shares) / 4, rel=0.03)


@pytest.mark.parametrize(
    ("overrides", "sites", "message"),
    [
        ({"aggregation__protection": "none"}, 4, "needs masks"),
        ({}, 2, "at least 3 sites"),
        ({"aggregation__colluders": 0}, 4, "colluders of 1 or more"),
        ({"training__local_steps": 5}, 4, "a round is one step"),
        ({"aggregation__bits": 8}, 4, "cannot be compressed"),
        ({"aggregation__compression": "top-k"}, 4, "cannot be compressed"),
        ({"aggregation__strategy": "scaffold"}, 4, "one gradient step"),
    ],
)
def test_unsound_plans_are_refused(tmp_path, overrides, sites, message):
    data = {f"s{at}": blobs(100, at) for at in range(sites)}
    with pytest.raises(VeilfedError, match=message):
        Federation(tmp_path, small_plan(privacy__noise="shared", **overrides), data)
    assert not (tmp_path / "run").exists()


def test_a_site_whose_training_fails_sends_noise_alone(tmp_path, monkeypatch, caplog):
    federation = Federation(tmp_path, small_plan(rounds=1, privacy__unit="site"))
    monkeypatch.setattr(federation.job.workload.strategy, "contribute", lambda work: [][1])
    assert federation.run()["status"] == "finished"
    assert "IndexError" in caplog.text
    assert not any(b"IndexError" in reply.header for _, _, reply in federation.received)
