import json
import math

import pytest
import tomli_w

from tests.support.audited import MARKUP, plan_with_markup
from tests.support.federation import Federation, blobs, site_data, small_plan
from veilfed import audit_folder, budget, simulate
from veilfed.reports.exports import to_dict


def forecast(sizes=(200, 300, 400, 500), **overrides):
    return budget(small_plan(task__shape=[5], **overrides), sizes=sizes)


def test_the_forecast_is_what_the_run_then_spends(tmp_path):
    plan = plan_with_markup(tmp_path)
    ahead = budget(plan, seed=3).to_dict()
    simulate(plan, tmp_path / "run", seed=3)
    after = to_dict(audit_folder(tmp_path / "run"))
    assert ahead["plan"] == after["plan"] and ahead["sites"].keys() == after["sites"].keys()
    for name, site in after["sites"].items():
        expected = list(ahead["sites"][name]["epsilon_after_releases"].values())
        assert [r["epsilon"] for r in site["rounds"]] == expected[:2]
        assert expected[-1] == site["epsilon_guarantee"]


@pytest.mark.parametrize(
    "overrides", [{}, {"aggregation__bits": 8}, {"aggregation__protection": "masks+he"}]
)
def test_the_bytes_are_those_of_a_real_upload(tmp_path, overrides):
    federation = Federation(tmp_path, small_plan(rounds=1, **overrides), site_data([60] * 4))
    federation.run()
    sent = next(r.payload for _, asked, r in federation.received if asked.HasField("announce"))
    expected = forecast(**overrides).traffic
    assert expected.parameters == 12
    assert 0.95 * expected.bytes_up <= len(sent) <= expected.bytes_up


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("protection", ["masks", "masks+he"])
def test_the_coordinators_bytes_are_those_of_a_real_round(tmp_path, protection, asynchronous):
    overrides = {"aggregation__protection": protection, "aggregation__asynchronous": asynchronous}
    plan = small_plan(task__shape=[50_000], **overrides)
    federation = Federation(
        tmp_path, plan, site_data([20] * 4, features=50_000), test=blobs(9, features=50_000)
    )
    federation.run()
    real, expected = federation.attempts()[1], budget(plan, sizes=[20] * 4).traffic
    assert real["bytes_down"] == pytest.approx(expected.coordinator_sends, rel=0.05)
    assert real["bytes_up"] == pytest.approx(expected.coordinator_receives, rel=0.05)


def test_only_a_site_that_drowns_in_noise_is_called_too_small():
    sites = forecast((3, 300, 300, 5000), rounds=20)
    assert [site.too_small for site in sites.sites] == [True, False, False]
    (warning,) = sites.description.warnings
    assert "Too small to learn anything from its own records: site-1." in warning
    terms = sites.sites[1].terms
    assert sites.sites[1].noise_to_batch == pytest.approx(terms.train.noise_multiplier / 50)
    assert "federation is too small" in forecast(privacy__unit="site").description.warnings[0]


def test_each_min_sites_is_priced_as_a_plan_with_it_would_be():
    choices = forecast([300] * 10, privacy__noise="shared").thresholds()
    assert [(c.min_sites, c.dropouts) for c in choices] == [(t, 10 - t) for t in range(6, 11)]
    (site,) = forecast([300] * 10, privacy__noise="shared", aggregation__min_sites=8).sites
    train = site.terms.train
    assert choices[2].fallback_epsilon == site.terms.fallback_guarantee > 3
    assert choices[2].noise_factor == pytest.approx(
        math.sqrt(10) * train.noise_std / train.noise_multiplier
    )


def test_with_the_roster_the_digest_is_the_one_that_sites_approve(deployment):
    ahead = budget(small_plan(task__shape=[5]), roster=deployment.path / "run.json")
    assert ahead.to_dict()["run"] == deployment.digest


@pytest.fixture
def plan_file(tmp_path):
    plan = plan_with_markup(tmp_path)
    plan["task"]["id"] = f"id{MARKUP}"
    del plan["simulation"]
    (tmp_path / "plan.toml").write_text(tomli_w.dumps(plan))
    return tmp_path / "plan.toml"


def test_the_command_prints_and_never_replaces_a_statement(plan_file, command, tmp_path):
    sites, page = ["--size", 500] * 3, tmp_path / "statement.html"
    arguments = ["budget", plan_file, *sites, "--statement", page, "--purpose", "A study"]
    code, out, _ = command(*arguments)
    assert code == 0 and "Bytes per round" in out and "red]x[/]" in out
    digest, signed = out.split()[-1], page.read_bytes()
    assert digest.encode() in signed
    assert "already exists" in command(*arguments)[2] and page.read_bytes() == signed
    _, out, _ = command("budget", plan_file, *sites, "--set", "privacy.epsilon=1", "--json")
    assert json.loads(out)["plan"] != digest
    _, out, _ = command("budget", plan_file, *sites, "--set", "privacy.enabled=false")
    assert "no differential privacy" in out and "Epsilon per round" not in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--size N"),
        (["--size", 100], "Too few sites"),
        (["--size", 0, "--size", 5], "declared size"),
        (["--size", 5, "--roster", "roster.json"], "one of the two"),
        (["--roster", "missing.json"], "Cannot read"),
        (["--statement", "page.html"], "go together"),
        ([*["--size", 500] * 3, "--statement", "page.pdf", "--purpose", "A study"], "web page"),
        (["--size", 5, "--size", 5, "--set", "privacy.epsilon=1e-6"], "Epsilon must lie"),
    ],
)
def test_bad_input_is_one_clear_error(plan_file, command, arguments, cause):
    code, out, err = command("budget", plan_file, *arguments)
    assert (code, out) == (1, "") and cause in err


def test_a_site_as_the_unit_gets_noise_for_twice_the_clip():
    plan = small_plan(task__shape=[5], privacy__unit="site", aggregation__strategy="fedavg")
    (site,) = budget(plan, sizes=[200] * 4).sites
    # Four sites each add their own noise to a sum of four clipped updates.
    assert site.noise_to_batch == pytest.approx(2 * site.terms.train.noise_multiplier * 4**0.5 / 4)
