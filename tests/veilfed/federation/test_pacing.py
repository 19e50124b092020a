"""What a deployed site's clock shows, on a clock that counts work. `benchmarks/` has real ones."""

from types import SimpleNamespace

import numpy as np
import pytest

from dp.randomness import Randomness
from tests.support.federation import Federation, blobs, site_data, small_plan
from veilfed.agreement.entries import Consent
from veilfed.agreement.run_folder import RunFolder
from veilfed.data.records import Records
from veilfed.federation.site.site import Site
from veilfed.models.learner import TorchLearner
from veilfed.workloads import pacing


@pytest.fixture
def clock(monkeypatch):
    """Each row that the model sees takes a millisecond, and nothing else takes time."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(pacing, "time", clock)
    for name in ("gradient_sum", "outputs", "losses"):

        def timed(self, at, records, *rest, method=getattr(TorchLearner, name)):  # noqa: B008
            clock.sleep(len(records) / 1000)
            return method(self, at, records, *rest)

        monkeypatch.setattr(TorchLearner, name, timed)
    return clock


def answer_times(path, clock, rows_of_persons, **overrides):
    """Of a site that declared 200 persons, and how often it overran."""
    data = {site: (*xy, np.arange(200)) for site, xy in site_data([200] * 3).items()}
    federation = Federation(
        path,
        small_plan(task__id="person", rounds=6, **overrides),
        data,
        test=(*blobs(20), np.arange(20)),
    )
    persons = np.arange(len(rows_of_persons)).repeat(rows_of_persons)
    pacer, times = pacing.Pacer(lambda: None), []
    federation.sites["s0"] = Site(
        federation.job,
        federation.simulation.identities["s0"],
        Records(*blobs(len(persons)), persons),
        RunFolder(path / "paced"),
        Randomness.seeded(0),
        consent=Consent("officer", "A test"),
        on_finish=lambda outcome: None,
        pacer=pacer,
    )

    def carry(site, request, packet, handle):
        start, reply = clock.now, handle(packet)
        times.extend([clock.now - start] * (site == "s0"))
        return reply

    federation.run(carry)
    return times, pacer.overruns


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"privacy__noise": "shared"},
        {"privacy__unit": "site"},
        {"aggregation__strategy": "qfedavg"},
        {"aggregation__strategy": "ditto"},
    ],
)
def test_answers_take_the_same_time_whatever_the_records(tmp_path, clock, overrides):
    usual, overruns = answer_times(tmp_path / "usual", clock, [2] * 200, **overrides)
    assert max(usual) > 0.5 and overruns == 0
    for name, rows in {"heavy": [2] * 200 + [30_000], "full": [16] * 200, "few": [1] * 3}.items():
        assert answer_times(tmp_path / name, clock, rows, **overrides) == (pytest.approx(usual), 0)


def test_a_site_far_above_its_declared_size_overruns_and_is_told(tmp_path, clock, caplog):
    usual, _ = answer_times(tmp_path / "usual", clock, [2] * 200)
    times, overruns = answer_times(tmp_path / "large", clock, [16] * 700)
    assert overruns == 6 and caplog.text.count("took longer than its declared size") == 1
    # By its fourth answer with work in it, a site has timed that work on made-up records.
    fourth, usual_fourth = ([time for time in each if time > 1][3] for each in (times, usual))
    assert fourth == pytest.approx(2 * usual_fourth)


def test_a_persons_rows_are_limited_and_each_has_the_same_chance():
    persons = np.arange(4).repeat([3, 37, 16, 1])
    records = Records(np.arange(57.0)[:, None], np.arange(57), persons)
    taken = np.zeros(57)
    for start in (np.arange(37 * 16) + 0.5) / (37 * 16):
        chosen = records.select_units(np.array([0, 1, 2]), 16, np.full(3, start))
        assert np.bincount(chosen.persons).tolist() == [3, 16, 16]
        assert len(set(chosen.targets)) == 35
        taken[chosen.targets] += 1 / (37 * 16)
    np.testing.assert_allclose(taken, [1] * 3 + [16 / 37] * 37 + [1] * 16 + [0])
