"""What each site is told of its weight and of its contribution."""

import numpy as np
import pytest

import veilfed
from tests.support.federation import blobs, site_data, small_plan
from veilfed.cli.terminal import show_summary
from veilfed.reports.contribution import contribution_table, contributions_of
from veilfed.reports.exports import to_dict


@pytest.fixture(scope="module", params=["feddaaw", "fedavg"])
def run(request, tmp_path_factory):
    data, folder = site_data((3000, 1500, 500, 1000, 1000, 1500)), tmp_path_factory.mktemp("run")
    for site, share in (("s3", 1.0), ("s4", 0.3), ("s5", 0.5)):
        x, y = data[site]
        data[site] = x, np.where(np.random.default_rng(0).random(len(y)) < share, 1 - y, y)
    plan = small_plan(rounds=20, aggregation__strategy=request.param)
    summary = veilfed.simulate(plan, folder, seed=1, data=data, test=blobs(200))
    return request.param, summary, folder, veilfed.audit_folder(folder)


def test_credit_follows_size_among_sound_sites_and_faulty_ones_get_none(run):
    found = contributions_of(run[-1])
    credit = [found[f"s{at}"]["credit"] for at in range(6)]
    assert credit[:3] == pytest.approx(credit[2] * np.array([6, 3, 1]), rel=0.05)
    assert credit[3] == credit[5] == 0 < credit[4] < credit[2] * 2 * 0.7
    assert sum(credit) == pytest.approx(1) == sum(own["weight"] for own in found.values())
    assert found["s3"]["effect"] == -found["s3"]["weight"]
    assert to_dict(run[-1])["sites"]["s0"]["contribution"] == found["s0"]


def test_each_site_gets_a_statement_and_a_cut_one_is_told_what_to_check(run, capsys):
    strategy, summary, folder, audit = run
    said = {row[0]: row[-1] for row in contribution_table(audit).rows}
    assert "counts for its weight" in said["s0"] and "Some labels may be wrong" in said["s4"]
    show_summary(summary, folder)
    printed = " ".join(capsys.readouterr().out.split())
    if strategy == "fedavg":
        assert "fits its records poorly" in said["s3"] and "weight is cut" not in printed
    else:
        assert "cut to 10% of the usual" in said["s3"] and "coded the other way round" in said["s3"]
        assert f"s3: {said['s3']}" in printed and "s0:" not in printed


@pytest.mark.parametrize("seed", range(5))
def test_small_sound_sites_lose_no_credit_to_noise(tmp_path, seed):
    plan = small_plan(rounds=10, aggregation__strategy="fedavg", aggregation__protection="none")
    data = site_data([600, 600, 600, 40, 40, 40, 40])
    veilfed.simulate(plan, tmp_path, seed=seed, data=data, test=blobs(50))
    audit = veilfed.audit_folder(tmp_path)
    assert all(own["effect"] > 0.7 * own["weight"] for own in contributions_of(audit).values())
    assert any("too little to judge" in row[-1] for row in contribution_table(audit).rows[3:])
