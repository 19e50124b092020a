"""The manual's study in every mode, studies that go wrong, and a coordinator that lies in one."""

import json
import re
import shutil
import sys
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import veilfed
from protocol import rounds_pb2 as wire
from protocol.link import Packet
from tests.support.audited import sign_again
from tests.support.deployment import Deployment
from tests.support.federation import Federation, entries, silence
from tests.support.network import PATIENCE
from tests.support.patients import patients, patients_task
from tests.support.tampering import answer, assert_no_quorum, prepared, run_until, step_of
from veilfed.data.loading import load_records
from veilfed.errors import VeilfedError
from veilfed.workloads.studies.columns import readable_columns
from veilfed.workloads.studies.state import pack_sums, with_query

PAGE = (Path(__file__).parents[4] / "docs/studies.md").read_text("utf-8")
SHOWN = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.S | re.M))
TABLE = patients(4000)
SITES = {f"s{at}": TABLE[at::4] for at in range(4)}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_studies.py").write_text(SHOWN["python"])
    Path("plan.toml").write_text(SHOWN["toml"])
    TABLE.to_csv("patients.csv", index=False)
    return tmp_path / "plan.toml"


def changed_study(plan, body, **overrides):
    """The manual's study with other methods."""
    text = f"\n\nclass Changed(MeanAndSpread):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    Path("my_studies.py").write_text(SHOWN["python"] + text)
    return veilfed.load_plan(plan, {"study.name": "my_studies:Changed"} | overrides)


def federation_of(plan, **overrides):
    return Federation(Path.cwd(), veilfed.load_plan(plan, overrides), SITES, test=TABLE[:9])


def assert_near_the_truth(result, table=TABLE, within=1.5):
    assert result["mean"] == pytest.approx(table["age"].mean(), abs=within)
    assert result["spread"] == pytest.approx(table["age"].std(ddof=0), abs=within)


def test_the_manuals_study_is_short_and_its_commands_run(plan, command):
    assert len(SHOWN["python"].splitlines()) < 40
    done = [command(*line.split()[1:]) for line in SHOWN["sh"].splitlines()]
    assert [code for code, _, _ in done] == [0, 0, 0]
    assert '"spread"' in done[0][1]
    assert_near_the_truth(json.loads(done[1][1])["result"])
    code, _, error = command("study", "runs/ages")
    assert code == 1 and "--plan" in error
    assert veilfed.write_report("runs/ages").ok


@pytest.mark.parametrize("protection", ["masks", "masks+he"])
@pytest.mark.parametrize("noise", ["local", "shared"])
def test_it_runs_in_every_mode_and_spends_just_its_budget(plan, noise, protection):
    overrides = {"privacy.noise": noise, "aggregation.protection": protection}
    found = veilfed.run_study(plan, "run", seed=1, overrides=overrides)
    assert_near_the_truth(found["result"])
    audit = veilfed.audit_folder("run")
    assert audit.ok and Path("run/sums.safetensors").exists() == (protection == "masks")
    for site in audit.sites.values():
        first, last = (spend.epsilon for spend in site.spends)
        assert 0.6 < first < 0.75 and last == pytest.approx(found["epsilon"]) and last <= 1


def test_without_noise_it_is_exact(plan):
    found = veilfed.run_study(plan, "run", overrides={"privacy.enabled": False})
    ages = (TABLE["age"] - TABLE["age"].mean()) / 40
    assert found["result"]["mean"] == pytest.approx(TABLE["age"].mean(), abs=1e-3)
    assert found["result"]["spread"] == pytest.approx(
        40 * (ages**2).clip(0, 0.6).mean() ** 0.5, 1e-4
    )


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_the_noise_follows_each_share_and_bound_as_claimed(plan, noise):
    body = """
    def ask(self, sums):
        shapes = [(3000, 2, 0.9), (5000, 0.5, 0.05)]
        return veilfed.Query(*shapes[len(sums)]) if len(sums) < 2 else None

    def contribution(self, query, row):
        return None

    def result(self, sums):
        return {}
    """
    own = changed_study(plan, body, **{"privacy.noise": noise, "study.queries": 5})
    found = veilfed.run_study(own, "run", seed=1, data=SITES)
    spends = entries(Path("run/ledgers/s0.jsonl"), "spend")
    for each, spend, bound in zip(found["sums"], spends, (2, 0.5), strict=True):
        claim = (
            spend["releases"][0]["noise_multiplier"] * bound * (4 if noise == "local" else 2) ** 0.5
        )
        assert each["noise"] == pytest.approx(claim)
        assert np.std(each["values"]) == pytest.approx(claim, rel=0.05)
    assert found["sums"][1]["noise"] / found["sums"][0]["noise"] == pytest.approx(18**0.5 / 4)
    audit = veilfed.audit_folder("run", opacus=True)
    assert audit.ok and not audit.ended_early and audit.epsilon < audit.guarantee


@pytest.mark.parametrize("protection", ["masks", "masks+he"])
def test_it_runs_over_grpc_and_no_site_loads_torch(plan, tmp_path, protection):
    tables = tomllib.loads(SHOWN["toml"]) | {"privacy": {"epsilon": 3.0}}
    tables["aggregation"] = {"protection": protection}
    watched = (
        "import atexit, sys, veilfed.cli; "
        "atexit.register(lambda: print('torch:', 'torch' in sys.modules)); veilfed.cli.main()"
    )
    with Deployment(tmp_path, dict.fromkeys("abc", 1000), **tables) as parties:
        parties.approve_all()
        running = parties.coordinate()
        program = [sys.executable, "-c", watched]
        sites = [parties.start(site, parties.address, program=program) for site in "abc"]
        assert [site.wait(PATIENCE) for site in sites] == [0] * 3, parties.output("a")
        assert running.result(PATIENCE)["status"] == "finished"
    assert all("torch: False" in parties.output(site) for site in "abc")
    own, pooled = (
        parties.run("a").path,
        np.concatenate([patients(1000, n)["age"] for n in range(3)]),
    )
    assert veilfed.read_results(own, plan)["result"]["mean"] == pytest.approx(
        pooled.mean(), abs=1.5
    )
    assert veilfed.audit_folder(own, coordinator=tmp_path / "run").ok


def test_a_row_is_read_back_as_the_file_has_it():
    task = veilfed.load_plan({"task": patients_task(), "statistics": {}}).task
    records = load_records(TABLE, task)
    for name, column in readable_columns(task).items():
        expected = [None if value != value else value for value in TABLE[name].tolist()]
        if name == "cost":
            expected = [value and pytest.approx(value, 1e-5) for value in expected]
        assert column.values_in(records) == expected


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("def ask(self, sums): return None", "must give a veilfed.Query"),
        (
            "def ask(self, sums): return veilfed.Query(2, 1, 0.1, 'mean')",
            "more than study.queries = 2",
        ),
        ("def ask(self, sums): return veilfed.Query(2, 1, 0.6, 'mean')", "add up to 1.2"),
        ("def ask(self, sums): return veilfed.Query(2, 0)", "bound must be from"),
        ("def ask(self, sums): return veilfed.Query(10**9, 1)", "size must be from"),
        ("def contribution(self, query, row): return [1, 2, 3]", "gave 3 values"),
        ("def contribution(self, query, row): return [row['Age']]", "KeyError.*my_studies.py"),
        ("def contribution(self, q, row): return [row['age']] * q.size", "missing values"),
        ("def result(self, sums): return {'sums': sums}", "not JSON serializable"),
        ("def __init__(self): pass", "fails to start"),
    ],
)
def test_a_fault_in_a_study_shows_before_anything_is_spent(plan, method, message):
    with pytest.raises(VeilfedError, match=message):
        veilfed.run_study(changed_study(plan, method), "run")
    assert not Path("run").exists()


def test_a_row_that_raises_or_is_huge_moves_the_sum_by_at_most_the_bound(plan, caplog):
    body = """
    def contribution(self, query, row):
        if row["age"] == 21.25:
            raise ValueError("secret")
        return [1e9] * query.size if row["age"] == 22.25 else super().contribution(query, row)
    """
    own, sums = changed_study(plan, body), []
    for ages in ([], [21.25], [22.25]):
        more = TABLE.iloc[[*range(0, 4000, 4), *[0] * len(ages)]].copy()
        more.iloc[1000:, 0] = ages
        found = veilfed.run_study(own, f"run{ages}", seed=1, data=SITES | {"s0": more})
        sums.append(np.array(found["sums"][0]["values"]))
    assert np.array_equal(sums[0], sums[1]) and sums[2] - sums[0] == pytest.approx([1, 1], abs=1e-3)
    assert caplog.text.count("secret") == 1
    assert not any(b"secret" in path.read_bytes() for path in Path().glob("run*/**/*.json*"))


def test_what_a_study_keeps_of_rows_does_not_reach_its_next_query(plan):
    body = """
    seen = 0

    def contribution(self, query, row):
        self.seen += 1
        return super().contribution(query, row)

    def ask(self, sums):
        assert self.seen == 0
        return super().ask(sums)
    """
    own = changed_study(plan, body, **{"aggregation.protection": "masks+he"})
    assert len(veilfed.run_study(own, "run")["sums"]) == 2


@pytest.mark.parametrize("protection", ["masks", "masks+he"])
def test_a_study_that_fails_on_real_sums_ends_early_and_keeps_them(plan, caplog, protection):
    body = """
    def ask(self, sums):
        assert not sums or sums[0].values[1] / sums[0].values[0] > -0.1
        return super().ask(sums)
    """
    own = changed_study(plan, body, **{"aggregation.protection": protection})
    with pytest.raises(VeilfedError, match="can be read without the plan"):
        veilfed.run_study(own, "run", seed=1, data=TABLE.assign(age=30))
    assert "fails after query 1" in caplog.text
    audit = veilfed.audit_folder("run")
    assert audit.ok and "the study's code failed" in audit.ending
    (kept,) = veilfed.read_results("run")["sums"]
    assert abs(kept["values"][0] - 4000) < 4 * kept["noise"]


@pytest.mark.parametrize(("attempts", "status"), [(1, "ended early"), (2, "finished")])
def test_a_failed_sum_is_paid_for(plan, attempts, status):
    federation = federation_of(plan, **{"study.attempts": attempts})

    def lose_the_first(site, request, packet, handle):
        return silence(site, "survivors")(site, request, packet, handle)

    assert federation.run(lose_the_first)["status"] == status
    assert len(federation.spends("s0")) == 1 + attempts
    assert veilfed.audit_folder(federation.folder.path).ok


def test_a_coordinator_resumes_a_study_between_its_queries(plan, monkeypatch):
    monkeypatch.setattr("veilfed.agreement.agreement.Agreement.simulated", False)
    federation = federation_of(plan)
    run_until(federation, "announce", 2)
    assert federation.run()["status"] == "finished"
    assert_near_the_truth(veilfed.read_results(federation.folder.path, plan)["result"])


def asking(share=0.5, bound=1.0, parameters=()):
    return pack_sums(with_query({}, 1, veilfed.Query(2, bound, share, "mean", parameters)))


@pytest.mark.parametrize("other", [{"share": 1.0}, {"bound": 9.0}, {"parameters": [1]}], ids=str)
def test_sites_that_are_given_unequal_queries_make_no_sum(plan, other):
    """With shared noise, a larger share at the others would leave s0 with too little of theirs."""
    federation = federation_of(plan, **{"privacy.noise": "shared"})
    inboxes = prepared(federation)
    for name, site in federation.sites.items():
        announce = wire.Request(round=1, attempt=1, announce={"inbox": inboxes[name]})
        query = asking() if name in ("s0", "s1") else asking(**other)
        assert answer(site, Packet(announce.SerializeToString(), query)).HasField("upload")
    assert_no_quorum(federation)


def test_a_coordinator_cannot_ask_past_the_budget(plan):
    federation = federation_of(plan, **{"study.queries": 5})
    name, packet = run_until(federation, "announce", 2)
    reply = answer(federation.sites[name], Packet(packet.header, asking(share=0.51)))
    assert "past 1" in reply.refusal


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_query_is_refused_or_harmless(plan, seed):
    federation, random = federation_of(plan), np.random.default_rng(seed)
    _, packet = run_until(federation, "announce")
    for attempt in range(2, 201):
        payload = bytearray(packet.payload)
        payload[random.integers(len(payload))] = random.integers(256)
        announce = {"inbox": prepared(federation, attempt)["s0"]}
        request = wire.Request(round=1, attempt=attempt, announce=announce)
        reply = answer(federation.sites["s0"], Packet(request.SerializeToString(), bytes(payload)))
        assert reply.WhichOneof("step") in ("refusal", "upload")
        if federation.sites["s0"].gate.releases:  # a site with its budget whole again
            shutil.rmtree(federation.scratch / "sites" / "s0")
            federation.sites["s0"] = federation.new_site("s0")


def test_an_edit_to_the_file_during_a_run_does_not_run(plan):
    def edit(site, request, packet, handle):
        Path("my_studies.py").write_text("raise SystemExit")
        return handle(packet)

    federation = federation_of(plan)
    assert federation.run(edit)["status"] == "finished"
    Path("my_studies.py").write_text(SHOWN["python"])
    assert_near_the_truth(veilfed.read_results(federation.folder.path, plan)["result"])


def test_sums_from_different_sites_are_told_apart(plan, caplog):
    def carry(site, request, packet, handle):
        away = (site, request.round) in [("s0", 1), ("s1", 2)] and step_of(request) != "finish"
        return None if away else handle(packet)

    federation = federation_of(plan)
    federation.run(carry)
    found = veilfed.read_results(federation.folder.path, plan)
    assert [each["sites"] for each in found["sums"]] == [["s1", "s2", "s3"], ["s0", "s2", "s3"]]
    assert found["result"]["spread"] is None and "not all from the same sites" in caplog.text


@pytest.mark.parametrize("signs_result", [True, False])
def test_other_sums_than_the_sites_signed_fail_the_audit(plan, signs_result):
    federation = federation_of(plan)
    federation.run()
    folder, sums = federation.folder, load_file(federation.folder.sums)
    folder.sums.write_bytes(pack_sums(sums | {"1/values": 7 * sums["1/values"]}))
    changes = {"model": folder.file_digest()} | ({} if signs_result else {"result": None})
    identity = federation.simulation.coordinator_identity
    sign_again(folder.log, identity, lambda entries: entries[-1].update(changes))
    (problem,) = veilfed.audit_folder(folder.path).problems
    assert "the result that the sites signed" in problem.reason


def test_a_built_in_study_answers_no_other_query_than_its_own(plan):
    federation = federation_of({"task": patients_task(), "statistics": {}})
    name, packet = run_until(federation, "announce")
    assert "malformed" in answer(federation.sites[name], Packet(packet.header, asking(1.0))).refusal


@pytest.mark.parametrize(
    ("given", "warning"), [("[9] * query.size", "were scaled down"), ("None", "added anything")]
)
def test_rows_that_would_make_a_sum_mislead_are_reported_once(plan, caplog, given, warning):
    veilfed.run_study(
        changed_study(plan, f"def contribution(self, query, row): return {given}"), "run"
    )
    assert caplog.text.count(warning) == 1


def test_reading_with_changed_code_warns_and_gives_valid_json(plan, caplog):
    veilfed.run_study(plan, "run")
    assert not [record for record in caplog.records if "study" in record.name]
    Path("my_studies.py").write_text(SHOWN["python"].replace("60 + 40 * mean", "float('nan')"))
    assert veilfed.read_results("run", plan)["result"]["mean"] is None
    assert "not what the sites approved" in caplog.text


def test_a_check_runs_no_code_that_is_not_approved(plan, tmp_path):
    tables = tomllib.loads(SHOWN["toml"])
    parties = Deployment(tmp_path, dict.fromkeys("abc", 100), **tables)
    parties.approve_all()
    Path("my_studies.py").write_text("open('ran', 'w')")
    with pytest.raises(VeilfedError, match="was changed"):
        veilfed.check_site(**parties.arguments("a", connect="127.0.0.1:1"))
    assert not Path("ran").exists()


def test_the_report_and_the_statement_of_a_study_do_not_speak_of_training(plan):
    veilfed.run_study(plan, "run")
    veilfed.write_report("run")
    veilfed.write_statement(veilfed.budget(plan), "statement.html", "A test")
    for page in ("run/report.html", "statement.html"):
        body = re.sub(r"<style.*?</style>|<[^>]*>", "", Path(page).read_text("utf-8"), flags=re.S)
        assert re.findall(r"(?i)train\w*|gradient|cosine|signals|accuracy|\bmodels?\b", body) == []
