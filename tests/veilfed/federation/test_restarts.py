"""A coordinator that is killed takes up its attempt, and no site pays twice."""

import itertools

import pytest

import veilfed
from dp.ledger import Ledger
from protocol.link import Packet
from tests.support.federation import Federation, entries, silence, site_data, small_plan
from tests.support.patients import patients, patients_task
from tests.support.tampering import Interrupted, answer, changed, run_until, step_of
from veilfed.agreement import files
from veilfed.plan.loading import load_plan
from veilfed.simulation.local_link import LocalLink

PROTECTIONS = ["none", "masks", "masks+he"]


@pytest.fixture(autouse=True)
def deployed(monkeypatch):
    monkeypatch.setattr("veilfed.agreement.agreement.Agreement.simulated", False)
    for module in ("dp.ledger", "veilfed.agreement.files", "veilfed.federation.journal"):
        monkeypatch.setattr(f"{module}.sync_file", lambda descriptor: None)


def training(path, protection="masks", **overrides):
    plan = small_plan(rounds=2, privacy__max_releases=2, **overrides)
    return Federation(
        path, plan.with_values("aggregation", protection=protection), site_data([60] * 4)
    )


def statistics(path, protection):
    tables = {"task": patients_task(), "statistics": {}, "aggregation": {"protection": protection}}
    data = {f"s{at}": patients(40, at) for at in range(4)}
    return Federation(path, load_plan(tables), data, test=patients(9))


def run_with_a_kill(federation, point, monkeypatch, carry=None):
    """Kill at this one of the points around two sites' answers and all the coordinator's writes.

    Returns the summary, or None if the run has fewer points.
    """
    points, append, sync = itertools.count(), Ledger.append, files.sync_folder

    def pass_point(ours=True):
        if ours and next(points) == point:
            raise Interrupted

    def logging(ledger, kind, **fields):
        entry = append(ledger, kind, **fields)
        pass_point(ledger.path == federation.folder.log)
        return entry

    def mortal(site, request, packet, handle):
        reply = carry(site, request, packet, handle) if carry else handle(packet)
        pass_point(site in ("s1", "s2"))
        return reply

    federation.folder.open_for(federation.job.agreement)
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "append", logging)
        patch.setattr("veilfed.federation.journal.sync_file", lambda _: pass_point())
        patch.setattr(
            files, "sync_folder", lambda f: sync(f) or pass_point(f == federation.folder.path)
        )
        try:
            federation.run(mortal)
        except Interrupted:
            return federation.run(mortal)
    return None


def result(federation):
    return federation.folder.find_result().read_bytes()


@pytest.mark.parametrize("protection", PROTECTIONS)
@pytest.mark.parametrize("make", [training, statistics])
def test_a_kill_at_any_point_costs_nothing(tmp_path, monkeypatch, make, protection):
    steady = make(tmp_path / "steady", protection)
    rounds = steady.run()["rounds"]
    for point in itertools.count():
        federation = make(tmp_path / str(point), protection)
        if (summary := run_with_a_kill(federation, point, monkeypatch)) is None:
            break
        assert (summary["status"], summary["failed_attempts"]) == ("finished", 0), point
        assert [site.gate.releases for site in federation.sites.values()] == [rounds] * 4
        # Only a kill before any release begins another attempt, which draws other noise.
        if all(attempt["attempt"] == 1 for attempt in federation.attempts()):
            assert result(federation) == result(steady), point
        assert veilfed.audit_folder(federation.folder.path).ok
    assert point > 12


@pytest.mark.parametrize("step", ["announce", "survivors", "confirmations"])
def test_a_dropout_and_a_kill_in_one_attempt(tmp_path, monkeypatch, step):
    for point in range(8, 20):
        federation = training(tmp_path / str(point))
        summary = run_with_a_kill(federation, point, monkeypatch, silence("s0", step))
        assert (summary["status"], summary["failed_attempts"]) == ("finished", 0)


@pytest.mark.parametrize("step", ["announce", "survivors", "confirmations"])
def test_a_power_cut_that_takes_the_unsynced_ledger_copies(tmp_path, step):
    federation = training(tmp_path)
    run_until(federation, step, 2)
    for site in federation.sites:
        federation.folder.ledger(site).unlink()
    assert federation.run()["failed_attempts"] == 0
    assert veilfed.audit_folder(federation.folder.path).ok


@pytest.mark.parametrize("torn", [b"\1", bytes(40), b"\0\5" + bytes(11) + b"short"])
def test_a_torn_end_of_the_journal_costs_nothing(tmp_path, torn):
    federation = training(tmp_path)
    for step in ("announce", "survivors", "confirmations"):
        run_until(federation, step, 2)
        with federation.folder.journal.open("ab") as file:
            file.write(torn)
    assert federation.run()["status"] == "finished" and not federation.folder.journal.exists()


def test_without_its_journal_the_round_is_tried_afresh(tmp_path):
    federation = Federation(tmp_path, small_plan(privacy__max_releases=4))
    run_until(federation, "survivors", 2)
    federation.folder.journal.write_bytes(federation.folder.journal.read_bytes()[::-1])
    assert federation.run()["status"] == "finished"
    assert [spend["round"] for spend in federation.spends("s0")] == [1, 2, 2, 3]


@pytest.mark.parametrize("step", ["announce", "survivors", "confirmations"])
def test_a_site_repeats_its_answer_to_the_same_request(tmp_path, step):
    federation = training(tmp_path)
    name, packet = run_until(federation, step)
    first, again = (federation.sites[name].handle(packet) for _ in range(2))
    assert (first.header, bytes(first.payload)) == (again.header, bytes(again.payload))
    assert len(entries(federation.sites[name].ledger.path, "spend")) == 1


OTHER_REQUESTS = {
    "another model": ("announce", lambda p: Packet(p.header, p.payload[:-1] + b"\x01")),
    "fewer peers": ("announce", lambda p: changed(p, lambda r: r.announce.inbox.boxes.popitem())),
    "other survivors": ("survivors", lambda p: changed(p, lambda r: r.survivors.names.pop())),
}


@pytest.mark.parametrize("other", OTHER_REQUESTS)
def test_and_to_no_other(tmp_path, other):
    federation, (step, change) = training(tmp_path), OTHER_REQUESTS[other]
    name, packet = run_until(federation, step)
    site = federation.sites[name]
    assert not answer(site, packet).refusal
    for request in (change(packet), packet):
        reply = site.handle(request)
        assert answer(site, request).refusal and not reply.payload
    assert site.gate.releases == 1


@pytest.mark.parametrize(("protection", "each"), [("none", 2), ("masks", 3), ("masks+he", 4)])
@pytest.mark.parametrize("cohort", [3, 4])
def test_the_exchanges_of_a_round(tmp_path, monkeypatch, protection, each, cohort):
    deliver, counts = LocalLink.deliver, []
    monkeypatch.setattr(LocalLink, "deliver", lambda *given: counts.append(1) or deliver(*given))
    lengths = []
    for rounds in (2, 5):
        counts.clear()
        overrides = {"aggregation__cohort": cohort, "aggregation__protection": protection}
        plan = small_plan(rounds=rounds, privacy__max_releases=9, **overrides)
        Federation(tmp_path / str(rounds), plan).run()
        lengths.append(len(counts))
    assert lengths[1] - lengths[0] == 3 * each


def test_bad_keys_for_the_next_round_do_not_cost_this_one(tmp_path):
    def spoil(site, request, packet, handle):
        if (step_of(request), request.round, request.attempt) == ("key_list", 2, 1):
            packet = changed(packet, lambda request: request.key_list.keys.clear())
        return handle(packet)

    federation = training(tmp_path)
    assert federation.run(spoil)["status"] == "finished"
    assert [(s["round"], s["attempt"]) for s in federation.spends("s0")] == [(1, 1), (2, 2)]


def test_a_refusal_of_the_next_keys_leaves_the_last_step_open(tmp_path):
    federation = training(tmp_path)
    name, packet = run_until(federation, "confirmations")
    bad = changed(packet, lambda request: request.open.cohort.append(name))
    assert answer(federation.sites[name], bad).refusal
    assert answer(federation.sites[name], packet).HasField("reveal")
