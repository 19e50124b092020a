"""The canary attack passes each built-in study, and fails a missing bound. `-s` prints figures."""

import json

import numpy as np
import pytest
import tomli_w

import veilfed
from dp import gate
from dp.mechanism import Mechanism
from dp.queries import RowVectors
from tests.support.studies import COLUMNS, STUDIES, cohort, dealt, study_plan
from veilfed.workloads.studies import workload
from veilfed.workloads.studies.descriptive import kaplan_meier
from veilfed.workloads.studies.descriptive.crosstab import Crosstab

SITES = dealt(cohort(2400))


def audit(request, plan, canaries=10_000):
    found = veilfed.attack(plan, seed=1, data=SITES, canaries=canaries)
    assert found.skipped.keys() == {"membership", "inversion"}
    found = found.canaries
    print(f"\n{request.node.name}: {found.lower_bound:.2f}, shift {found.largest_shift:.3f}")
    assert 2.5 < found.claimed_epsilon <= 3
    return found


@pytest.mark.parametrize(
    ("name", "id", "noise"),
    [*((name, None, "local") for name in STUDIES), ("kaplan_meier", "person", "shared")],
)
def test_each_study_holds_and_the_bound_is_tight(request, name, id, noise):
    found = audit(request, study_plan(name, id=id, privacy={"epsilon": 3, "noise": noise}))
    assert found.holds and found.lower_bound > 2 and found.largest_shift > 0.9


@pytest.mark.parametrize("name", STUDIES)
def test_a_gate_that_does_not_clip_fails(request, monkeypatch, name):
    honest = gate.bounded_sum

    def unclipped(chunks, masses, size, bound):
        return 1e6 * honest(chunks, masses, size, 1e6 * bound)

    monkeypatch.setattr(gate, "bounded_sum", unclipped)
    found = audit(request, study_plan(name), canaries=2000)
    assert not found.holds and found.lower_bound > 10


def test_bounding_rows_in_place_of_persons_fails(request, monkeypatch):
    monkeypatch.setattr(workload, "row_masses", lambda owners, rows: np.ones(rows))
    found = audit(request, study_plan("crosstab", id="person"))
    assert found.lower_bound > 6 and found.largest_shift == pytest.approx(3)


def test_halved_noise_fails(request, monkeypatch):
    honest = Mechanism.noise_std.fget
    monkeypatch.setattr(Mechanism, "noise_std", property(lambda self: honest(self) / 2))
    assert audit(request, study_plan("crosstab")).lower_bound > 5


def test_a_study_that_lets_one_row_change_the_others_fails(request, monkeypatch):
    """Each row is within its bound, so the gate cannot tell."""
    honest = Crosstab.contributions

    def scaled_by_the_oldest(self, query, records, on_failure):
        amounts, cells = honest(self, query, records, on_failure)
        return RowVectors(amounts * self.columns["age"].read(records).max(), cells)

    monkeypatch.setattr(Crosstab, "contributions", scaled_by_the_oldest)
    found = audit(request, study_plan("crosstab"))
    assert found.lower_bound < 3 and found.largest_shift > 5 and not found.holds


def test_a_study_that_takes_cuts_out_of_order_fails(request, monkeypatch):
    monkeypatch.setattr(kaplan_meier, "bins_of", lambda times, cuts: np.searchsorted(cuts, times))
    assert audit(request, study_plan("kaplan_meier"), canaries=2000).largest_shift > 1.2


def test_the_command_attacks_a_study_and_an_additive_model(tmp_path, command):
    cohort(800).to_csv(tmp_path / "data.csv", index=False)
    data = {"simulation": {"data": "data.csv"}}
    (tmp_path / "study.toml").write_text(tomli_w.dumps(study_plan("crosstab") | data))
    code, out, _ = command("attack", tmp_path / "study.toml", "--seed", 1, "--canaries", 2000)
    assert (
        code == 0 and "the claim holds" in out and "1.000 times its bound" in " ".join(out.split())
    )

    task = {"label": "died", "classes": [0, 1], "columns": {"age": COLUMNS["age"]}}
    plan = {"rounds": 8, "task": task, "model": {"name": "additive"}} | data
    (tmp_path / "model.toml").write_text(tomli_w.dumps(plan))
    code, out, _ = command(
        "attack", tmp_path / "model.toml", "--seed", 1, "--canaries", 5000, "--json"
    )
    found = json.loads(out)
    assert code == 0 and found["canaries"]["lower_bound"] > 1.5 and len(found["skipped"]) == 2
