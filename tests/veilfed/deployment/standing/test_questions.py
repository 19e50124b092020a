"""An analyst's questions, from the notebook and the command line, under a standing rule."""

import json
import socket
import urllib.request
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from PIL import Image

import veilfed
from tests.support.encoders import save_image_encoder, tinted
from tests.support.network import eventually
from tests.support.standing import COLUMNS, DATA, TRAINING, Standing, question
from veilfed.agreement.offer import Offer
from veilfed.deployment.loopback import ANALYST, COORDINATOR
from veilfed.deployment.standing.analyst import fitted
from veilfed.errors import VeilfedError
from veilfed.reports.pages import report_on


@pytest.fixture(scope="module")
def ruled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ruled")
    with Standing(folder, rows=3000, id="patient", test_share=0.25) as parties:
        parties.allow_all(epsilon=50, shared_noise=True)
        yield parties.serve()
        parties.at_rest()


def notebook(fed):
    found = [
        fed.describe(["age"], by="smoker", epsilon=8, out="first"),
        fed.crosstab("smoker", "ill", epsilon=8, noise="shared", where="age > 40"),
        fed.glm("ill ~ age", family="binomial", epsilon=8),
    ]
    plan = {"rounds": 6, "task": {"label": "ill"}, "model": {"name": "linear"}}
    plan |= {"privacy": {"max_rows": 2}, "training": {"local_steps": 2, "engine": "tuned"}}
    found.append(fed.train(plan, epsilon=8, where="ward != 'east'"))
    found.append(fed.evaluate(found[-1], by="smoker", epsilon=8))
    found.append(fed.describe(["age"], epsilon=8, out="first"))  # as when a cell is run again
    assert fed.glm("ill ~ age", family="binomial", forecast=True).plan.study.name == "glm"
    return found


def test_one_notebook_runs_on_simulated_sites_and_on_real_ones(ruled):
    simulated = notebook(veilfed.local(ruled.tables, COLUMNS, id="patient"))
    real = notebook(ruled.connect(purpose="A first look"))
    for rehearsed, result in zip(simulated, real, strict=True):
        assert type(result) is type(rehearsed) and repr(result) and result._repr_html_()
        audit = veilfed.audit_folder(result.folder)
        assert audit.ok and not audit.agreement.simulated and audit.agreement.plan.unit == "person"
        assert audit.request.body.purpose == "A first look"
        assert audit.sites["a"].approval.approver == "rule 1, signed by officer"
    age = real[2].table.loc["age"]
    assert age.estimate == pytest.approx(simulated[2].table.loc["age"].estimate, abs=0.03)
    assert age.low > 0.05
    assert real[4]["overall"]["auc"]["value"] > 0.7
    assert "on which no run has trained" in repr(real[4])
    assert real[0].folder != real[5].folder


def test_an_audit_takes_the_digest_that_the_sites_compared(ruled):
    folder, roster = ruled.connect().crosstab("smoker", "ill").folder, ruled.analyst.roster
    ruled.at_rest()
    run = veilfed.audit_folder(folder).agreement.digest
    for each in (folder, ruled.home("a").run(run).path):
        assert veilfed.audit_folder(each, roster.digest).ok
        assert f"Roster 1 digest</dt><dd><code>{roster.digest}" in report_on(
            veilfed.audit_folder(each), each
        )
        assert "that of roster 1" in str(veilfed.audit_folder(each, "0" * 32).problems[0])
    other = replace(roster, sites={"a": roster.sites["a"]})
    (folder / "federation.json").write_text(other.to_json())
    assert veilfed.audit_folder(folder, other.digest).verdict == "failed"


def test_training_and_evaluation_share_no_person(ruled):
    fed, persons = ruled.connect(), sum(t.patient.nunique() for t in ruled.tables.values())
    trained = fed.train(TRAINING, epsilon=8)
    sizes = veilfed.audit_folder(trained.folder).agreement.roster.sizes
    assert set(sizes.values()) == {750}
    counted = fed.evaluate(trained, epsilon=50)["overall"]["count"]["value"]
    assert counted == pytest.approx(persons / 4, rel=0.12)


def test_an_encrypted_result_reaches_the_analyst_and_not_the_coordinator(ruled):
    fed = ruled.connect(overrides={"aggregation.protection": "masks+he"})
    result = fed.crosstab("smoker", "ill", epsilon=8)
    assert len(result.table) and veilfed.audit_folder(result.folder).ok
    sums = (result.folder / "delivered/sums.safetensors").read_bytes()
    assert not any(sums in path.read_bytes() for path in ruled.out.rglob("*") if path.is_file())
    (result.folder / "delivered/sums.safetensors").write_bytes(sums[:-1] + b"\7")
    assert veilfed.audit_folder(result.folder).verdict == "failed"


def test_a_study_passes_a_long_training_which_can_be_cancelled(ruled):
    long = ruled.submit(TRAINING | {"rounds": 5000})
    eventually(lambda: ruled.analyst.run(long.id).round)
    fed = ruled.connect()
    assert len(fed.crosstab("smoker", "ill", epsilon=8).table)
    assert fed.runs().set_index("run").state[long.id] == "running"
    fed.cancel(long.id[:8])
    assert ruled.ended(long).state == "cancelled"
    summary = fed.result(long.id)
    assert "ana cancelled it" in summary["reason"] and veilfed.audit_folder(summary.folder).ok
    ruled.at_rest()
    balance = ruled.home("a").checked_balance()
    (approval,) = (e for e in balance.history if e.get("run", "").startswith(long.id))
    assert 0 < balance.runs[approval["nonce"]].divergence < approval["divergence"] / 2


def test_the_analyst_sees_what_each_site_has_left(ruled):
    ruled.at_rest()
    fed, left = ruled.connect(), ruled.home("b").checked_balance().left().epsilon
    eventually(lambda: fed.sites().set_index("site").epsilon_left["b"] == left)
    assert fed.sites().connected.all()


def test_the_report_of_a_home_gives_the_cost_if_shared_noise_fails(ruled):
    fed = ruled.connect(purpose="<b>Shared</b>")
    fed.crosstab("smoker", "ill", epsilon=2, noise="shared")
    ruled.at_rest()
    audit = veilfed.write_report(ruled.home("c").path)
    assert audit.fallback.epsilon > audit.account.spent().epsilon + 0.3
    page = (ruled.home("c").path / "report.html").read_text("utf-8")
    assert "If shared noise should fail" in page and "&lt;b&gt;Shared" in page


def test_the_command_line_submits_lists_and_fetches(ruled, command):
    Path("plan.toml").write_text(tomli_w.dumps(TRAINING))
    home = "--home", ruled.home(ANALYST).path
    code, out, _ = command("submit", "plan.toml", "--purpose", "By [red]hand", *home)
    run = out.split()[-1].rstrip(".")
    assert code == 0 and command("fetch", run, "--out", "model", *home)[0] == 0
    assert "By [red]hand" in command("runs", run, *home)[1]
    assert run in command("runs", "--home", ruled.home(COORDINATOR).path)[1]
    at_site = json.loads(command("runs", "--json", "--home", ruled.home("a").path)[1])
    assert (at_site[-1]["run"], at_site[-1]["analyst"]) == (run, ANALYST)
    code, out, _ = command("submit", "plan.toml", "--evaluate", "model", "--out", "test", *home)
    assert code == 0 and "test shares" in out
    assert "a test share of 0.25" in command("sites", *home)[1]
    assert len(veilfed.predict("model", ruled.tables["a"])["probability_yes"]) == 3000


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"data": "other"}, "What is on offer: patients"), ({"sites": ["z"]}, "z is not among")],
)
def test_a_wrong_name_is_found_on_connecting(ruled, options, cause):
    with pytest.raises(VeilfedError, match=cause):
        ruled.connect(**options)


def test_an_evaluation_without_a_test_share_says_so_and_images_train(parties):
    rng = np.random.default_rng(0)
    for site in parties.sizes:
        for number, shade in enumerate(["dark", "light"] * 20):
            (folder := Path(site + "-images", shade)).mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(60, size=(6, 6)) + 180 * (shade == "light")
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        parties.offer(site, "scans", file=site + "-images", size=40, shape=(1, 4, 4))
        parties.allow(site, "scans", 100, 1000)
    fed = parties.serve().connect(data="scans")
    plan = {"rounds": 4, "task": {"classes": ["dark", "light"], "shape": [1, 4, 4]}}
    found = fed.evaluate(fed.train(plan | {"model": {"name": "linear"}}, epsilon=100))
    assert found["overall"]["auc"]["value"] > 0.9
    assert "No test share was kept at a, b, c, d" in repr(found)


def test_sites_keep_an_installed_encoders_features_with_their_data_set(parties):
    save_image_encoder(Path("encoder"))
    for seed, site in enumerate(parties.sizes):
        np.savez(f"{site}.npz", **dict(zip("xy", tinted(60, seed), strict=True)))
        parties.offer(site, "scans", file=f"{site}.npz", size=60)
        parties.allow(site, "scans", 100, 1000)
    for party in (COORDINATOR, *parties.sizes):
        veilfed.install(["encoder"], home=parties.home(party).path)
    fed = parties.serve().connect(data="scans")
    plan = {
        "rounds": 4,
        "task": {"classes": 3, "shape": [3, 12, 12]},
        "model": {"backbone": "encoder"},
    }
    plan["training"] = {"engine": "tuned"}
    deeper = parties.analyst.request(
        veilfed.load_plan(plan, {"model.top_blocks": 1}),
        "scans",
        [],
        purpose="A test",
        ask=False,
        gather=None,
    )
    view = parties.analyst.submit(*deeper)
    assert all("an encoder only under one linear layer" in why for why in parties.pending(view))
    fed.cancel(view.id)
    runs = [fed.train(plan, epsilon=100) for _ in range(2)]
    images, labels = tinted(50, 9)
    assert (veilfed.predict(runs[1].folder, images, plan)["prediction"] == labels).mean() > 0.9
    parties.at_rest()
    (kept,) = parties.home("a").path.rglob("*.sqlite")
    assert "runs" not in kept.parts and not any(parties.out.rglob("*.sqlite"))
    veilfed.remove_dataset("scans", reason="Done", home=parties.home("a").path)
    assert not kept.exists()


def test_metrics_are_the_same_whatever_the_records(parties):
    def scrape(port):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode().splitlines()
        return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))

    parties.allow_all()
    parties.tables["b"] = pd.concat([parties.tables["b"].assign(age="old")] * 2).head(1100)
    parties.tables["b"].to_csv(parties.data("b"), index=False)
    veilfed.refresh_dataset(DATA, home=parties.home("b").path)
    ports = {}
    for party in (COORDINATOR, "a", "b"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            ports[party] = free.getsockname()[1]
        parties.serve(party, metrics=f"127.0.0.1:{ports[party]}")
    parties.serve("c", "d").ended(parties.submit(question()))
    eventually(lambda: all(scrape(ports[s])['veilfed_runs{state="closed"}'] == "1.0" for s in "ab"))
    assert scrape(ports["a"]) == scrape(ports["b"])
    assert float(scrape(ports["a"])["veilfed_spent_epsilon"]) == 1
    hub = scrape(ports[COORDINATOR])
    assert hub['veilfed_runs{state="finished"}'] == hub['veilfed_site_connected{site="d"}'] == "1.0"
    assert all(name.startswith("veilfed_") for name in hub)


@pytest.mark.parametrize(
    ("rows", "stated", "read"), [(120, None, 2), (1600, None, 16), (120, 9, 9)]
)
def test_the_rows_that_are_read_of_a_person_follow_the_declared_ones(rows, stated, read):
    plan = veilfed.load_plan(question(privacy={"max_rows": stated} if stated else {}))
    offers = {"a": Offer(size=100, rows=100, id="key"), "b": Offer(size=100, rows=rows, id="key")}
    assert fitted(plan, offers).most_rows == read
