"""`veilfed.local`, its results, and the same studies from the command line and over gRPC."""

import csv
import io
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import veilfed
from protocol import rounds_pb2 as wire
from tests.support.deployment import Deployment
from tests.support.network import PATIENCE
from tests.support.studies import COLUMNS, STUDIES, cohort, dealt, study_plan
from veilfed.deployment.loopback import COORDINATOR
from veilfed.simulation.simulation import Simulation

TABLE = cohort(4000)
HOSTILE = "=<b>$\\nosuch{$&_%"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fed():
    return veilfed.local(dealt(TABLE), COLUMNS)


@pytest.mark.parametrize("name", STUDIES)
def test_each_study_gives_a_table_a_plot_and_a_folder_that_verifies(fed, name):
    result = getattr(fed, name)(**STUDIES[name], epsilon=2, noise="shared", where="age < 90")
    table = result.table
    assert len(table) and (table.low.dropna() <= table.high.dropna()).all()
    if name in ("glm", "cox"):
        assert table.loc["age", "low"] > 0 and table.loc["age", "p"] < 0.01
    assert "Of the rows where age < 90." in repr(result) and "<table>" in result._repr_html_()
    assert any(axes.lines for axes in result.plot().axes)
    audit = veilfed.audit_folder(result.folder)
    assert audit.ok and 1.8 < audit.epsilon <= 2 and audit.terms.plan.shares_noise
    assert veilfed.read_study(result.folder).table.equals(table)
    assert len(list(csv.reader(io.StringIO(result.to_csv())))) == 1 + len(table)


def test_a_question_repeats_and_another_gets_other_noise(fed):
    first, again = (fed.crosstab("arm", "died", epsilon=1) for _ in range(2))
    assert first.table.equals(again.table) and first.folder != again.folder
    exact = np.array(fed.crosstab("arm", "died", epsilon=math.inf)["sums"][0]["values"])

    def noise(result):
        return (result["sums"][0]["values"] - exact) / result["sums"][0]["noise"]

    # None of these changes a count.
    others = [
        fed.crosstab("arm", "died", epsilon=2),
        fed.crosstab("arm", "died", epsilon=1, where="age > 0"),
        veilfed.local(dealt(TABLE), COLUMNS, seed=1).crosstab("arm", "died", epsilon=1),
        veilfed.local(dealt(TABLE[::-1]), COLUMNS).crosstab("arm", "died", epsilon=1),
    ]
    assert all(np.abs(noise(other) - noise(first)).max() > 0.1 for other in others)


def test_sites_read_only_the_columns_that_a_question_names():
    sites = {
        name: own[["arm", "died", "age", "person"]]
        for name, own in zip("xyz", dealt(TABLE, 3), strict=True)
    }
    result = veilfed.local(sites, COLUMNS, id="person").crosstab("arm", "died", where="age > 0")
    assert result["unit"] == "person" and result["sums"][0]["sites"] == ["x", "y", "z"]
    assert result.table["count"].sum() == pytest.approx(len(TABLE) / 3, rel=0.05)


def test_a_result_names_the_ranges_that_its_numbers_were_held_to(fed):
    low, high = COLUMNS["age"]["range"]
    result = fed.glm("died ~ age + arm", family="binomial")
    assert result["ranges"] == {"age": [low, high]}
    assert f"A number outside its range counted as the nearest limit: age {low} to {high}." in (
        result.sentences()
    )
    assert "range" not in " ".join(fed.crosstab("arm", "died").sentences())


def test_a_forecast_runs_nothing(fed):
    forecast = fed.glm(**STUDIES["glm"], epsilon=0.5, forecast=True)
    assert forecast.plan.privacy.epsilon == 0.5 and not Path("runs").exists()


def test_a_study_that_declines_says_so_and_has_no_rows(fed, caplog):
    result = fed.kaplan_meier("days", "died", epsilon=0.1, where="age > 88")
    assert "too few" in result.declined and "too few" in repr(result) and "too few" in caplog.text
    assert result.table.empty and {"group", "time", "survival"} <= set(result.table)
    with pytest.raises(veilfed.VeilfedError, match="no figures"):
        result.plot()


def test_a_run_that_ends_early_gives_no_figure(monkeypatch):
    """Most sites' second sums are paid for and lost, and no attempt is to spare."""
    honest = Simulation.handler

    def failing_later(self, name, scratch, folder):
        handle = honest(self, name, scratch, folder)

        def answer(packet):
            asked, reply = wire.Request.FromString(packet.header), handle(packet)
            is_upload = wire.Reply.FromString(reply.header).HasField("upload")
            return None if is_upload and asked.round > 1 and name != "site-1" else reply

        return answer

    monkeypatch.setattr(Simulation, "handler", failing_later)
    result = veilfed.local(dealt(TABLE), COLUMNS).kaplan_meier("days", "died")
    assert "The run ended after query 1" in result.declined and result.table.empty


@pytest.mark.parametrize("name", ["describe", "crosstab", "kaplan_meier", "glm"])
def test_a_users_text_stays_text(name):
    table = TABLE.replace({"arm": {"treated": HOSTILE}})
    fed = veilfed.local(dealt(table), COLUMNS | {"arm": {"categories": ["control", HOSTILE]}})
    result = getattr(fed, name)(**STUDIES[name])
    assert "=&lt;b&gt;" in result._repr_html_() and "<b>$" not in result._repr_html_()
    assert r"\textless{}b\textgreater{}\$\textbackslash{}nosuch\{\$\&\_\%" in result.to_latex()
    assert not any(
        cell.startswith("=") for row in csv.reader(io.StringIO(result.to_csv())) for cell in row
    )
    result.plot().savefig("plot.svg")  # mathematics that is read would raise


def test_training_and_evaluation_use_the_columns_and_the_filter(fed):
    plan = {"rounds": 8, "task": {"label": "died"}, "model": {"name": "additive"}}
    trained = fed.train(plan, epsilon=2, where="arm == 'control' and stage is not missing")
    assert trained["test"]["auc"] > 0.52 and veilfed.audit_folder(trained.folder).ok
    assert len(trained.table) and trained.plot().axes
    found = fed.evaluate(trained, by="arm", epsilon=math.inf)
    selected = ((TABLE.arm == "control") & TABLE.stage.notna()).sum()
    control, treated, _ = (group["count"]["value"] for group in found["groups"])
    assert control == pytest.approx(selected / 5, rel=0.15) and treated < 0.1
    # The same records were held out.
    assert found["overall"]["accuracy"]["value"] == pytest.approx(
        trained["test"]["accuracy"], abs=1e-4
    )
    assert len(found.table) and veilfed.audit_folder(found.folder).ok


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fed: veilfed.local(TABLE, COLUMNS), "list or dict"),
        (lambda fed: veilfed.local([TABLE], ["age"]), "columns as a dict"),
        (lambda fed: veilfed.local([TABLE], {"age": {"rang": [0, 1]}}), "Did you mean 'range'"),
        (lambda fed: veilfed.local([TABLE], COLUMNS, seed="x"), "whole number"),
        (lambda fed: fed.describe("agee"), "Choose from 'age', 'marker'"),
        (lambda fed: fed.describe(epsilon=-1), "privacy.epsilon is -1"),
        (lambda fed: fed.describe(noise="none"), "'local' or 'shared'"),
        (lambda fed: fed.describe(eps=1), "no key 'eps'"),
        (lambda fed: fed.train({"task": {"label": "died"}}, where="age >"), "where: expected"),
        (lambda fed: fed.train({"task": {"label": "died"}}, where="age > 119"), "no record for"),
        (lambda fed: fed.evaluate(3), "what train returned"),
    ],
)
def test_a_faulty_question_names_its_fault_and_writes_nothing(fed, ask, message):
    with pytest.raises(veilfed.VeilfedError, match=message):
        ask(fed)
    assert not Path("runs").exists()


def written_plan(name, **keys):
    TABLE.to_csv("data.csv", index=False)
    tables = study_plan(name, **keys) | {"simulation": {"data": "data.csv"}}
    Path("plan.toml").write_text(tomli_w.dumps(tables))
    return "plan.toml"


def test_the_command_shows_a_study_and_writes_its_files(command):
    plan = written_plan("kaplan_meier", where="stage >= 2")
    code, shown, _ = command("study", plan, "--out", "run", "--seed", 1, "--csv", "new/curves.csv")
    assert code == 0 and "Log-rank test" in shown
    assert command("study", "run", "--latex", "curves.tex", "--plot", "curves.svg")[:2] == (
        0,
        shown,
    )
    result = veilfed.read_study("run")
    assert Path("new/curves.csv").read_text() == result.to_csv()
    assert Path("curves.tex").read_text() == result.to_latex()
    assert "<svg" in Path("curves.svg").read_text()
    assert json.loads(command("study", "run", "--json")[1])["result"] == result["result"]
    for taken in (("run", "--csv", "curves.tex"), (plan, "--out", "run")):
        assert command("study", *taken)[0] == 1

    veilfed.write_report("run")
    veilfed.write_statement(veilfed.budget(plan), "statement.html", "A test")
    for page in ("run/report.html", "statement.html"):
        text = Path(page).read_text("utf-8")
        assert "Kaplan-Meier curve" in text and "stage &gt;= 2" in text


def test_a_regression_loads_no_heavy_library():
    heavy = {"torch", "pandas", "matplotlib", "dp_accounting", "scipy.stats", "scipy.optimize"}
    watched = (
        "import atexit, sys, veilfed.cli; "
        "atexit.register(lambda: print(*sys.modules)); veilfed.cli.main()"
    )
    arguments = [sys.executable, "-c", watched, "study", written_plan("glm"), "--out", "run"]
    printed = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert "Odds ratio" in printed and heavy.isdisjoint(printed.split())


def test_a_study_runs_between_real_processes_and_verifies(tmp_path):
    tables = study_plan("describe", id="person", where="died == 1", columns=["age"])
    sites = dict(zip("abc", dealt(TABLE[:3600], 3), strict=True))
    with Deployment(tmp_path, dict.fromkeys(sites, 400), **tables) as parties:
        for site, own in sites.items():
            own.to_csv(parties.data(site), index=False)
        parties.approve_all()
        running = parties.coordinate()
        processes = [parties.start(site, parties.address) for site in sites]
        assert [each.wait(PATIENCE) for each in processes] == [0] * 3, parties.output("a")
        assert running.result(PATIENCE)["status"] == "finished"
    own, hub = parties.run("a").path, parties.run(COORDINATOR).path
    audit = veilfed.audit_folder(own, coordinator=hub)
    assert audit.ok and not audit.agreement.simulated and veilfed.audit_folder(hub).ok
    table = veilfed.read_study(own).table
    assert table.equals(veilfed.read_study(hub).table)
    # The noise is real and unseeded, so the bar is some ten deviations wide.
    mean = table[(table.statistic == "mean") & (table.group == "(all)")].estimate.item()
    assert mean == pytest.approx(TABLE.age[TABLE.died == 1].mean(), abs=8)
