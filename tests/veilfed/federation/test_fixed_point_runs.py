"""Whole runs whose updates need very different scales, against unrounded arithmetic."""

import numpy as np
import pytest

from protocol.roster import Roster
from tests.support.federation import Federation, SpyingNoise, site_data, small_plan
from veilfed.errors import VeilfedError
from veilfed.models.learner import TorchLearner
from veilfed.workloads.training.strategies.base import Strategy

ROUNDS = 12


def run_with_updates(tmp_path, monkeypatch, scales, **overrides):
    """Sites send random updates of the scale of each round, which the plan does not foresee.

    Returns the model, which starts at zero, and the sum of the exact weighted means.
    """
    rng, start = np.random.default_rng(0), TorchLearner.start
    monkeypatch.setattr(TorchLearner, "start", lambda self: 0 * start(self))
    plan = small_plan(
        rounds=len(scales),
        aggregation__strategy="fedavg",
        training__calibration_rounds=0,
        **overrides,
    )
    federation = Federation(tmp_path, plan, site_data(features=50))
    spy = SpyingNoise(
        federation.job, lambda turn, own: scales[turn.round - 1] * rng.normal(size=own.size)
    )
    federation.run()
    rounds = [[each for each in spy.sent if each.round == n + 1] for n in range(len(scales))]
    exact = sum(np.average([s.update for s in r], 0, [s.weight for s in r]) for r in rounds)
    return federation, np.linalg.norm(federation.model() - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("bits", "error"), [(32, 1e-5), (16, 2e-3), (8, 0.05)])
@pytest.mark.parametrize("scale", [1e-7, 100])
def test_tiny_and_huge_updates_come_out_right(tmp_path, monkeypatch, scale, bits, error):
    scales = [scale] * ROUNDS
    assert run_with_updates(tmp_path, monkeypatch, scales, aggregation__bits=bits)[1] < error


def test_a_sudden_jump_is_carried_over_and_reported(tmp_path, monkeypatch):
    federation, error = run_with_updates(tmp_path, monkeypatch, [1e-4, 1e-4, 1.0, 1e-4, 1e-4, 1e-4])
    overflowed = [attempt["overflowed"] for attempt in federation.attempts()]
    assert overflowed[2] == 4 and overflowed[-1] == 0
    assert error < 1e-4


@pytest.fixture
def unequal_sizes(monkeypatch):
    create, sizes = Roster.create, {"s0": 50, "s1": 50, "s2": 50, "s3": 10_000_000}
    monkeypatch.setattr(Roster, "create", lambda own, sites, _: create(own, sites, sizes))


@pytest.mark.parametrize("cohort", [4, 3])
def test_sites_of_fifty_and_of_ten_million(tmp_path, monkeypatch, unequal_sizes, cohort):
    """With a cohort of three, some rounds have only the small sites."""
    options = {"aggregation__cohort": cohort, "privacy__enabled": False}
    federation, error = run_with_updates(tmp_path, monkeypatch, [0.01] * ROUNDS, **options)
    with_large = {"s3" in attempt["weights"] for attempt in federation.attempts()}
    assert with_large == ({True} if cohort == 4 else {True, False})
    assert error < 1e-5


@pytest.mark.parametrize("scale", [1e-7, 0.01])
def test_small_sites_still_count_when_the_large_one_drops_out(
    tmp_path, monkeypatch, unequal_sizes, scale
):
    """The grid was made for the large site, and leaves the others about 60 steps."""
    run = Federation.run

    def lose_large_site(self):
        def carry(name, request, packet, handle):
            lost = (name, request.WhichOneof("step")) == (
                "s3",
                "announce",
            ) and request.round % 3 == 0
            return None if lost else handle(packet)

        return run(self, carry)

    monkeypatch.setattr(Federation, "run", lose_large_site)
    options = {"privacy__enabled": False}
    assert run_with_updates(tmp_path, monkeypatch, [scale] * ROUNDS, **options)[1] < 0.02


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_update_that_is_not_finite_never_reaches_the_model(tmp_path, monkeypatch, bad):
    with pytest.raises(VeilfedError, match="diverged in round 2"):
        run_with_updates(tmp_path, monkeypatch, [0.01, bad, 0.01])
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_a_model_that_overflows_is_not_sent_out(tmp_path, monkeypatch):
    def explode(self, state, average):
        state["model"] = state["model"] * np.float32(np.inf)

    monkeypatch.setattr(Strategy, "apply", explode)
    with pytest.raises(VeilfedError, match="diverged in round 1"):
        run_with_updates(tmp_path, monkeypatch, [0.01, 0.01])
