import csv
import io
import json
import random
import shutil
import subprocess
import sys

import dp_accounting
import pytest
import torch
from safetensors.numpy import load_file, save_file

from dp.accountant import Release, epsilon
from protocol.link import Packet
from tests.support.audited import MARKUP, change_lines, plan_with_markup, sign_again
from tests.support.damage import damage
from tests.support.federation import Federation, blobs, site_data, small_plan
from veilfed import audit_folder, simulate
from veilfed.agreement.run_folder import RunFolder
from veilfed.audit.site_ledger import same_epsilon
from veilfed.text import rounded_up


def test_a_sound_run_gives_the_ledgers_figures_for_each_round(troubled, run, command):
    code, out, err = command("audit", run.path, "--json")
    result = json.loads(out)
    assert (code, err, result["verdict"], result["simulated"]) == (0, "", "verified", True)
    assert [(a["round"], a["attempt"]) for a in result["failed_attempts"]] == [(2, 1)]
    for name, site in result["sites"].items():
        recorded = [spend["epsilon"] for spend in troubled.spends(name)]
        assert [r["epsilon"] for r in site["rounds"]] == pytest.approx(recorded, rel=1e-12)
        for r in site["rounds"]:
            assert r["epsilon"] == max(r["epsilon_train"], r["epsilon_validation"])
        assert site["epsilon"] <= site["epsilon_guarantee"] <= 3
    outcomes = [r["outcome"] for r in result["sites"]["s3"]["rounds"]]
    assert outcomes == ["dropped", "failed", "counted", "counted", "counted"]
    assert [site["failed_attempts"] for site in result["sites"].values()] == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "delta", "recorded", "holds"),
    [
        (0.00041310255130692485, 0.5115064445414529, 1596, 1e-12, 7.67769, True),
        (0.00041310255130692485, 0.5115064445414529, 1596, 1e-12, 6.0, False),
        (0.00012, 0.85, 1724, 1e-12, 0.4916, True),
        (0.015, 0.46, 174, 1e-13, 30.94, True),
        (0.0005779697290369167, 0.9615171729307924, 199, 1e-13, 1.508, True),
    ],
)
def test_at_a_tiny_delta_a_figure_that_0_1_0_rounded_otherwise_holds(
    rate, noise, steps, delta, recorded, holds
):
    releases = [Release("train", rate, noise, steps)]
    assert same_epsilon(recorded, epsilon(releases, delta), releases, delta) == holds


@pytest.mark.parametrize(("rate", "delta"), [(1, 1e-12), (0.01, 1e-5), (0.01, 1e-14)])
def test_there_is_no_wider_margin_where_rounding_needs_none(rate, delta):
    releases = [Release("train", rate, 2, 100)]
    found = epsilon(releases, delta)
    assert not any(same_epsilon(found * off, found, releases, delta) for off in (0.9998, 1.0002))


def test_stock_dp_accounting_gets_the_same_split_from_the_ledger(troubled, run):
    last = audit_folder(run.path).sites["s2"].spends[-1]
    for records, ours in (("train", last.epsilon_train), ("validation", last.epsilon_validation)):
        reference = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
        for spend in troubled.spends("s2"):
            for release in (r for r in spend["releases"] if r["records"] == records):
                noise = dp_accounting.GaussianDpEvent(release["noise_multiplier"])
                event = dp_accounting.PoissonSampledDpEvent(release["sampling_rate"], noise)
                reference.compose(event, release["steps"])
        assert ours == pytest.approx(reference.get_epsilon(1e-5), rel=1e-3)


def test_the_table_and_the_csv_show_every_site_and_round(troubled, run, command):
    _, table, _ = command("audit", run.path)
    rows = list(csv.DictReader(io.StringIO(command("audit", run.path, "--csv")[1])))
    assert len(rows) == 4 * 5
    for spend in troubled.spends("s1")[2:]:
        assert rounded_up(spend["epsilon"]) in table
        assert str(spend["epsilon"]) in [row["epsilon"] for row in rows if row["site"] == "s1"]
    assert table.splitlines()[-1].startswith("Verified") and "simulation" in table


@pytest.mark.parametrize(
    ("change", "place", "cause"),
    [
        (lambda x: [*x[:2], x[2].replace(b'"steps":2', b'"steps":1'), *x[3:]], 3, "edited"),
        (lambda x: x[:4] + x[5:], 5, "removed"),
        (lambda x: [*x[:3], x[4], x[3], *x[5:]], 4, "reordered"),
        (lambda x: x[:-1], 12, "cut"),
        (lambda x: x[:5], 6, "cut"),
        (lambda x: [*x[:5], x[5][:40]], 6, "cut"),
        (lambda x: [], 1, "cut"),
        (lambda x: [*x, x[-1]], 13, "repeated"),
        (lambda x: [*x, b"more"], 13, "added"),
        (lambda x: [b"\xff\x00" * 2**20], 1, "no ledger"),
    ],
)
def test_a_changed_ledger_is_named_with_its_line(run, command, change, place, cause):
    change_lines(run.ledger("s1"), change)
    code, out, err = command("audit", run.path)
    (problem,) = err.splitlines()
    assert code == 1 and "Audit failed" in out
    assert problem.startswith(f"s1: {run.ledger('s1')}, line {place}: ") and cause in problem


def test_swapped_deleted_and_added_ledgers_are_named(run, command):
    first, second = run.ledger("s0").read_bytes(), run.ledger("s1").read_bytes()
    run.ledger("s0").write_bytes(second)
    run.ledger("s1").write_bytes(first)
    run.ledger("s2").rename(run.ledger("extra"))
    code, out, _ = command("audit", run.path, "--json")
    found = {problem["party"]: problem for problem in json.loads(out)["problems"]}
    assert code == 1 and found.keys() == {"s0", "s1", "s2", "extra"}
    assert found["s0"]["place"].endswith("line 1") and "another key" in found["s0"]["reason"]
    assert "deleted" in found["s2"]["reason"]


def test_random_damage_to_any_signed_file_fails_without_a_crash(run):
    rng = random.Random(0)
    for path in [run.ledger("s0"), run.log] * 25:
        original = path.read_bytes()
        if (changed := damage(original, rng)) != original:
            path.write_bytes(changed)
            assert audit_folder(run.path).verdict == "failed"
            path.write_bytes(original)


def edit(index, *keys, to):
    def change(entries):
        target = entries[index]
        for key in keys[:-1]:
            target = target[key]
        target[keys[-1]] = to

    return change


def extra_release(entries):
    entries[-1:-1] = [entries[-3] | {"attempt": 2}, entries[-2] | {"attempt": 2}]


@pytest.mark.parametrize(
    ("change", "line", "cause"),
    [
        (edit(4, "epsilon", to=0.5), 5, "records epsilon 0.5"),
        (edit(4, "epsilon", to=None), 5, "records epsilon None"),
        (edit(4, "epsilon", to="low"), 5, "epsilon is not valid"),
        (edit(2, "epsilon_guarantee", to=1), 3, "epsilon_guarantee"),
        (edit(2, "delta", to=0.1), 3, "delta"),
        (edit(2, "releases", 0, "noise_multiplier", to=0.5), 3, "approved sampling rate"),
        (edit(2, "releases", 0, "sampling_rate", to=7), 3, "approved sampling rate"),
        (edit(2, "releases", 0, "steps", to=3), 3, "past the approved"),
        (edit(2, "releases", to=[]), 3, "no training step"),
        (lambda e: e[4]["releases"].pop(), 5, "no validation release"),
        (edit(0, "terms", "train", "noise_multiplier", to=0.5), 1, "allows epsilon"),
        (edit(0, "terms", "train", "noise_multiplier", to=0), 1, "privacy"),
        (edit(0, "terms", "train", "noise_shares", to=3), 1, "noise shares"),
        (edit(0, "terms", "validate_every", to=0), 1, "out of range"),
        (edit(0, "terms", "cap", to=10**400), 1, "out of range"),
        (edit(0, "run", to="0" * 64), 1, "another run"),
        (edit(0, "terms", "train", "sensitivity", to=0.5), 1, "sensitivity"),
        (edit(0, "terms", "validation", "sensitivity", to=1e-9), 1, "sensitivity of validation"),
        (edit(0, "terms", "validation", "sampling_rate", to=0.1), 1, "rate of validation"),
        (edit(0, "terms", "train", "sampling_rate", to=0.01), 1, "rate of train"),
        (edit(0, "terms", "validation", "records", to="validation"), 1, "records of validation"),
        (edit(0, "terms", "validate_at", to=[0]), 1, "out of range"),
        (edit(0, "terms", "validate_at", to=[1, 3, 4]), 5, "past the approved"),
        (edit(4, "signals", "centre", to=[1.0]), 5, "centre must be"),
        (edit(0, "terms", "validation", to=None), 1, "a validation release"),
        (edit(0, "simulated", to=False), 1, "simulated"),
        (edit(3, "round", to=1), 4, "does not come after"),
        (lambda e: e.pop(1), 2, "attempt of its own"),
        (lambda e: e.pop(0), 1, "comes first"),
        (lambda e: e.append(e[1]), 13, "after the closing"),
        (extra_release, 12, "made all"),
        (edit(2, "left", to=["masked vector", "rows"]), 3, "'rows' left the site"),
        (edit(1, "cpu", to=0.5), 2, "load left it"),
        (edit(2, "rows", to=203), 3, "rows is not valid"),
        (edit(1, "share", to=0.01), 2, "no release with a share"),
        (lambda e: None, 3, "rewritten"),
    ],
)
def test_a_site_cannot_sign_its_way_out(troubled, run, change, line, cause):
    sign_again(run.ledger("s1"), troubled.simulation.identities["s1"], change)
    (problem,) = audit_folder(run.path).problems
    assert problem.party == "s1" and problem.place.endswith(f"line {line}")
    assert cause in problem.reason


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (edit(2, "weights", to={"s0": 0.7, "s1": 0.2, "s2": 0.1}), "weights are not those"),
        (edit(2, "weights", to={"s0": 1.0}), "fewer sites"),
        (edit(2, "weights", "nobody", to=0.0), "outside the cohort"),
        (edit(4, "weights", to={"s2": 1.0}), "an attempt that failed"),
        (edit(2, "validation_accuracy", to=0.99), "validation accuracy"),
        (edit(2, "epsilons", "s1", to=0.01), "epsilons are not those"),
    ],
)
def test_a_coordinator_cannot_sign_other_figures_than_the_sites_did(troubled, run, change, cause):
    sign_again(run.log, troubled.simulation.coordinator_identity, change)
    (problem,) = audit_folder(run.path).problems
    assert problem.party == "coordinator" and cause in problem.reason


def without_attempts(entries):
    entries[:] = [entry for entry in entries if entry["kind"] != "attempt"]


def all_failed(entries):
    for entry in entries:
        if entry["kind"] == "attempt":
            entry.update(outcome="failed", weights={})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without_attempts, "but shows 0 of 4"),
        (all_failed, "figures for an attempt that failed"),
        (lambda entries: entries.insert(2, entries[2]), "each once"),
        (edit(-1, "rounds", to=10), "after 10 rounds, but shows 4"),
    ],
)
def test_a_coordinator_cannot_sign_other_rounds_than_were_run(troubled, run, change, cause):
    sign_again(run.log, troubled.simulation.coordinator_identity, change)
    assert any(cause in problem.reason for problem in audit_folder(run.path).problems)


def test_a_run_that_ended_early_cannot_pass_for_finished(tmp_path):
    federation = Federation(tmp_path, small_plan(privacy__max_releases=1))
    federation.run()
    identity = federation.simulation.coordinator_identity
    sign_again(federation.folder.log, identity, edit(-1, "reason", to="finished"))
    assert "but shows 1 of 3" in audit_folder(federation.folder.path).problems[0].reason


def test_sites_that_were_given_different_models_fail_the_audit(tmp_path):
    federation = Federation(tmp_path, small_plan(rounds=1, aggregation__protection="none"))
    federation.run()
    identity = federation.simulation.identities["s1"]
    sign_again(federation.folder.ledger("s1"), identity, edit(2, "binding", to="00"))
    heads = {site: [0, "0" * 64] for site in federation.sites}

    def saw_nothing(entries):
        for entry in entries:
            entry.update({"heads": heads} if "heads" in entry else {})

    sign_again(federation.folder.log, federation.simulation.coordinator_identity, saw_nothing)
    assert "different models" in audit_folder(federation.folder.path).problems[0].reason


def test_a_model_file_with_other_trained_values_than_the_sites_signed_fails(tmp_path):
    federation = Federation(tmp_path, model=torch.nn.Linear(5, 2))
    federation.run()
    folder = federation.folder
    assert audit_folder(folder.path).ok
    save_file({name: 0 * t + 7 for name, t in load_file(folder.model).items()}, folder.model)
    identity = federation.simulation.coordinator_identity
    sign_again(folder.log, identity, edit(-1, "model", to=folder.file_digest()))
    (problem,) = audit_folder(folder.path).problems
    assert "does not hold the result that the sites signed" in problem.reason


@pytest.mark.parametrize("victims", [["s2"], ["s0", "s1", "s2", "s3"]])
def test_another_final_model_for_a_site_fails_the_audit(tmp_path, victims):
    def carry(site, request, packet, handle):
        if site in victims and request.HasField("finish"):
            packet = Packet(packet.header, packet.payload[:-4] + bytes(4))
        return handle(packet)

    federation = Federation(tmp_path)
    federation.run(carry)
    (problem,) = audit_folder(federation.folder.path).problems
    assert problem.reason == f"{', '.join(victims)} got another final model."


def test_an_older_snapshot_as_the_final_model_fails_the_audit(tmp_path):
    first = []

    def carry(site, request, packet, handle):
        if site == "s2" and request.HasField("announce") and request.round == 2:
            first[:] = request.announce.briefing, bytes(packet.payload)
        if site == "s2" and request.HasField("finish"):
            request.finish.briefing.CopyFrom(first[0])
            request.round = 1
            packet = Packet(request.SerializeToString(), first[1])
        return handle(packet)

    federation = Federation(tmp_path, small_plan(aggregation__protection="masks+he"))
    federation.run(carry)
    (problem,) = audit_folder(federation.folder.path).problems
    assert problem.reason == "s2 got another final model."


@pytest.mark.parametrize("keep_summary", [True, False])
@pytest.mark.parametrize("lines", [None, 0, 4, -2])
def test_a_cut_or_deleted_log_is_no_unfinished_run(run, lines, keep_summary):
    if not keep_summary:
        run.summary.unlink()
    run.log.unlink() if lines is None else change_lines(run.log, lambda x: x[:lines])
    assert [problem.party for problem in audit_folder(run.path).problems] == ["coordinator"]


def test_a_run_that_stopped_is_unfinished_and_can_still_be_caught(tmp_path, command):
    def stop(site, request, packet, handle):
        if (request.round, request.WhichOneof("step")) == (3, "survivors"):
            raise InterruptedError
        return handle(packet)

    federation = Federation(tmp_path)
    with pytest.raises(InterruptedError):
        federation.run(stop)
    folder = federation.folder
    change_lines(folder.ledger("s0"), lambda lines: [*lines, b'{"version":1,"ind'])
    code, out, err = command("audit", folder.path, "--json")
    assert (code, json.loads(out)["verdict"]) == (1, "unfinished") and "Unfinished" in err
    assert json.loads(out)["sites"]["s0"]["rounds"][-1]["outcome"] == "unknown"
    change_lines(folder.ledger("s0"), lambda lines: lines[:3])
    assert audit_folder(folder.path).verdict == "failed"


def test_the_summary_and_the_model_are_held_to_the_signed_files(run):
    summary = run.read_summary()
    summary["sites"]["s2"]["epsilon"] /= 2
    run.write_summary(summary)
    run.model.write_bytes(run.model.read_bytes()[:-1] + b"\x7f")
    places = [(problem.party, problem.place) for problem in audit_folder(run.path).problems]
    assert places == [("s2", str(run.summary)), ("coordinator", str(run.model))]


@pytest.mark.parametrize(
    "change",
    [
        lambda summary: summary["test"].update(accuracy=0.123),
        lambda summary: summary.update(status="ended early"),
        lambda summary: summary["sites"].update(extra={"epsilon": 0, "delta": 0}),
        lambda summary: summary.update(certified=True),
        lambda summary: summary.pop("failed_attempts"),
    ],
)
def test_nothing_in_the_summary_can_change(run, change):
    summary = run.read_summary()
    change(summary)
    run.write_summary(summary)
    (problem,) = audit_folder(run.path).problems
    assert problem.place == str(run.summary)


def test_an_encrypted_simulation_signs_what_it_learns_after_the_sites_finish(tmp_path):
    folder, plan = RunFolder(tmp_path), small_plan(rounds=1, aggregation__protection="masks+he")
    summary = simulate(plan, tmp_path, data=site_data([60] * 3), test=blobs(50), seed=1)
    assert audit_folder(tmp_path).ok
    folder.write_summary(summary | {"test": summary["test"] | {"accuracy": 0.123}})
    for model in (folder.model, folder.site("s0").model):
        model.write_bytes(b"junk")
    places = [problem.place for problem in audit_folder(tmp_path).problems]
    assert places == list(map(str, (folder.summary, folder.model, tmp_path / "sites")))


def test_a_peers_text_cannot_start_a_line(troubled, run, command):
    hostile = "x\nVerified.\r\u2028Verified." + "".join(" " * n + "Verified." for n in range(90))
    sign_again(run.log, troubled.simulation.coordinator_identity, edit(-1, "reason", to=hostile))
    sign_again(run.ledger("s1"), troubled.simulation.identities["s1"], edit(1, "kind", to=hostile))
    code, out, err = command("audit", run.path)
    assert code == 1 and "Verified." in out and "Verified." in err
    assert not [line for line in (out + err).splitlines() if line.startswith("Verified")]


def test_an_edited_plan_or_no_run_is_one_clear_error(run, command, tmp_path):
    plan = run.path / "plan.json"
    plan.write_text(plan.read_text().replace('"epsilon": 3.0', '"epsilon": 1.0'))
    for folder, cause in ((run.path, "changed after"), (tmp_path / "none", "not a run folder")):
        code, out, err = command("audit", folder)
        assert (code, out) == (1, "") and cause in err


def test_only_the_auditors_digest_shows_a_replaced_folder(troubled, run, command, tmp_path):
    agreement = troubled.job.agreement
    spoken = " ".join(agreement.digest[at : at + 4] for at in range(0, 32, 4)).upper()
    for digest in (agreement.roster.digest, spoken):
        assert command("audit", run.path, "--roster-digest", digest)[0] == 0
    assert "hexadecimal" in command("audit", run.path, "--roster-digest", "")[2]
    forged = Federation(tmp_path / "forged", small_plan(rounds=1))
    forged.run()
    assert audit_folder(forged.folder.path).ok
    (problem,) = audit_folder(forged.folder.path, agreement.roster.digest).problems
    assert problem.party == "roster"


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"privacy__enabled": False}, "NO differential privacy"),
        ({"privacy__noise": "shared"}, "Fallback"),
        ({"privacy__unit": "site", "aggregation__strategy": "fedavg"}, "per site"),
        ({"aggregation__protection": "masks+he"}, "Verified"),
        ({"aggregation__protection": "none"}, "no masks"),
        ({"privacy__max_releases": 2}, "intact. The run ended early."),
    ],
)
def test_every_mode_verifies_and_says_what_it_is(tmp_path, command, overrides, said):
    federation = Federation(tmp_path, small_plan(**overrides))
    summary = federation.run()
    code, out, _ = command("audit", federation.folder.path)
    assert code == 0 and said in out
    for name, site in audit_folder(federation.folder.path).sites.items():
        assert site.epsilon == summary["sites"][name]["epsilon"]
        assert site.fallback == federation.spends(name)[-1].get("fallback_epsilon")


def test_opacus_agrees_and_would_object(run, monkeypatch):
    result = audit_folder(run.path, opacus=True)
    assert result.ok
    assert all(0 <= s.opacus_epsilon - s.epsilon < 0.021 for s in result.sites.values())
    monkeypatch.setattr("dp.sgd.second_opinion.opacus_bounds", lambda *_: (3.5, 3.6))
    assert "Opacus finds" in audit_folder(run.path, opacus=True).problems[0].reason


def test_markup_and_formulas_stay_text(troubled, run, command):
    hostile = MARKUP + "\x1b[2J\r\n"
    sign_again(
        run.ledger("s1"), troubled.simulation.identities["s1"], edit(2, "engine", to=hostile)
    )
    shutil.copy(run.ledger("s0"), run.ledger("[red]x"))
    rows = list(csv.DictReader(io.StringIO(command("audit", run.path, "--csv")[1])))
    assert [row["engine"].strip() for row in rows if "SUM" in row["engine"]] == [f"'{MARKUP} [2J"]
    sign_again(run.ledger("s1"), troubled.simulation.identities["s1"], edit(0, "site", to=hostile))
    _, out, err = command("audit", run.path)
    assert "[bold red]x[/]" in err and "[red]x: " in err and "\x1b" not in out + err


def test_an_audit_needs_no_torch_and_runs_no_code_of_the_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "import veilfed\nclass Own(veilfed.Strategy): pass\n"
    (tmp_path / "own_rule.py").write_text(source)
    simulate(plan_with_markup(tmp_path), "run", overrides={"aggregation.strategy": "own_rule:Own"})
    for folder in (tmp_path, tmp_path / "run"):
        (folder / "own_rule.py").write_text("raise SystemExit('the plan ran')")
    (tmp_path / "records.csv").unlink()
    script = "import sys, veilfed; assert veilfed.write_report('run').ok; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not {"torch", "opacus"} & set(done.stdout.split())
