"""What is refused, with which reason, and that it costs nothing."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import veilfed
from protocol.errors import Refused
from tests.support.network import eventually
from tests.support.standing import COLUMNS, DATA, TRAINING, Standing, question
from veilfed.agreement.request import RunRequest
from veilfed.deployment.loopback import ANALYST, COORDINATOR
from veilfed.deployment.standing import queue, site_runs, site_service
from veilfed.deployment.standing.front_desk import FrontDesk
from veilfed.deployment.standing.inbox import Incoming, NotYet
from veilfed.deployment.standing.messages import ask
from veilfed.errors import VeilfedError

STUDY = """
import veilfed

class Count(veilfed.Study):
    def ask(self, sums):
        return None if sums else veilfed.Query(size=1, bound=1.0, share=1.0)

    def contribution(self, query, row):
        return [1.0]

    def result(self, sums):
        return {"count": sums[0].values[0]}
"""


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Nothing is ever spent here."""
    offer = {"id": "patient", "codes": {"smoker": ["no", "yes"]}}
    with Standing(tmp_path_factory.mktemp("guarded"), budget=5, **offer) as parties:
        parties.allow_all(epsilon=6, total=20, parameters=1000)
        yield parties.serve()
        assert parties.spent() == [0] * 4


def resigned(parties, request, by=ANALYST, **changes):
    body = json.loads(request.text) | changes
    return RunRequest.signed(json.dumps(body), parties.home(by).identity)


def at_site(parties, request):
    """As if a lying coordinator had passed it on."""
    incoming = Incoming(parties.home("a"), RunRequest.from_json(request.to_json()))
    incoming.approve_by_rule(parties.home("a").decisions())


def by_hand(parties, plan, files=None):
    """Without what an honest analyst's software does to a plan."""
    offers = {site: view.offers[DATA] for site, view in parties.analyst.sites().items()}
    about = {"data": DATA, "purpose": "A test", "ask": False, "gather": None}
    signer, roster = parties.analyst.identity, parties.analyst.roster
    return RunRequest.create(signer, roster, plan, files or {}, offers, **about)


def test_a_stranger_is_refused_by_the_coordinator_and_by_a_site(guarded):
    veilfed.keygen(ANALYST, budget=None, home=guarded.home("stranger").path)
    with guarded.as_analyst("stranger") as stranger, pytest.raises(Refused, match="not hold this"):
        stranger.sites()
    card = guarded.home("stranger").identity.card.to_dict()
    request = resigned(guarded, guarded.request(question())[0], "stranger", analyst=card)
    with pytest.raises(VeilfedError, match="not signed by ana"):
        guarded.analyst.submit(request, {})
    with pytest.raises(VeilfedError, match="lacks the keys of ana"):
        at_site(guarded, request)


def test_an_altered_run_is_refused(guarded):
    request, _ = guarded.request(question())
    altered = RunRequest(request.text.replace("A test", "A toast"), request.signature)
    for send in (lambda: guarded.analyst.submit(altered, {}), lambda: at_site(guarded, altered)):
        with pytest.raises(VeilfedError, match="altered after its analyst signed"):
            send()


def test_a_request_serves_once(parties):
    parties.allow_all()
    request, _ = parties.serve().request(question())
    assert parties.ended(parties.analyst.submit(request, {})).state == "finished"
    parties.at_rest()
    with pytest.raises(VeilfedError, match="submitted before"):
        parties.analyst.submit(request, {})
    with pytest.raises(Exception, match="already approved a run"):
        at_site(parties, request)
    assert parties.spent() == [1] * 4


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (question(5.5), "lifetime budget"),
        (question(privacy={"enabled": False}), "no differential privacy"),
        (question(privacy={"delta": 2e-5}), "Rule 1 allows delta 1e-05"),
        (question(aggregation={"protection": "none"}), "no masks"),
        (question(task={"columns": COLUMNS, "id": "ward2"}), "one person, by 'patient'"),
        (question(task={"columns": COLUMNS | {"sex": {"categories": ["f", "m"]}}}), "column 'sex'"),
        (question(task={"columns": COLUMNS | {"smoker": {"categories": [1, 2]}}}), "has the codes"),
    ],
)
def test_a_run_that_no_site_can_take_is_refused_with_the_reason(guarded, plan, cause):
    view = guarded.ended(guarded.submit(plan))
    assert view.state == "refused" and cause in view.reason


def test_an_analyst_cannot_weaken_the_unit_of_privacy(guarded):
    request, _ = guarded.request(question())
    assert request.agreement.plan.unit == "person"
    per_record = by_hand(guarded, veilfed.load_plan(question()))
    assert per_record.agreement.plan.unit == "record"
    view = guarded.ended(guarded.analyst.submit(per_record, {}))
    assert view.state == "refused" and "unit of privacy is one person" in view.reason
    sites = [site.model_dump() | {"size": 30_000} for site in request.body.sites]
    with pytest.raises(VeilfedError, match="size and the test share"):
        at_site(guarded, resigned(guarded, request, sites=sites))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"time": (datetime.now(UTC) - timedelta(days=31)).isoformat()}, "over 30 days old"),
        ({"federation": "0" * 32}, "lacks the keys"),
        ({"purpose": "a\nApproved."}, "damaged"),
        ({"stated": question(2)}, "not filled in as"),
        ({"files": {"../../identity.key": "0" * 64}}, "only plain files"),
    ],
)
def test_a_site_believes_nothing_that_is_signed(guarded, changes, cause):
    with pytest.raises(VeilfedError, match=cause):
        at_site(guarded, resigned(guarded, guarded.request(question())[0], **changes))


@pytest.mark.parametrize("path", ["/etc/passwd", "../../datasets", "C:/records.csv", "a/../../b"])
@pytest.mark.parametrize("key", ["model.weights", "aggregation.public_data"])
def test_a_plan_cannot_name_a_path_at_a_site(guarded, key, path):
    plan = veilfed.load_plan(TRAINING | {"model": {"name": "linear"}}, {"task.id": "patient"})
    plan = plan.with_values(key.split(".")[0], **{key.split(".")[1]: path})
    request = by_hand(guarded, plan)
    for send in (lambda: guarded.analyst.submit(request, {}), lambda: at_site(guarded, request)):
        with pytest.raises(VeilfedError, match="only plain files"):
            send()


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (question(privacy={"noise": "shared"}), "does not cover shared noise"),
        (question(privacy={"max_rows": 10_000}), "covers 64 rows of a person"),
        (
            TRAINING
            | {"model": {"name": "linear"}}
            | {"aggregation": {"strategy": "fine-tune", "options": {"tuning_steps": 10**6}}},
            "covers 1,000 steps",
        ),
        (TRAINING | {"model": {"name": "mlp", "hidden": [4000, 4000]}}, "this model has 16,0"),
        (
            TRAINING | {"model": {"name": "linear"}, "aggregation": {"weights": "feddaaw-paper"}},
            "load",
        ),
    ],
)
def test_what_a_rule_does_not_cover_is_for_a_person(guarded, plan, cause):
    with pytest.raises(NotYet, match=cause):
        at_site(guarded, guarded.request(plan)[0])


def test_a_run_past_a_rule_is_refused_unless_a_person_is_asked(parties):
    parties.allow_all(epsilon=1, total=2)
    fed = parties.serve().connect()
    with pytest.raises(VeilfedError, match=r"Rule 1 allows epsilon 1 a run, and this asks"):
        fed.crosstab("smoker", "ill", epsilon=1.5)
    assert parties.spent() == [0] * 4
    together = [parties.submit(question()) for _ in range(4)]
    ended = [parties.ended(view) for view in together]
    assert [view.state for view in ended] == ["finished"] * 2 + ["refused"] * 2
    assert "2 in all, of which 2 is used" in ended[-1].reason
    parties.allow("a", DATA, 1, 2.5, replaces=1)
    view = parties.submit(question(), ask=True)
    assert all("of which 2 is used" in reason for reason in parties.pending(view))
    parties.analyst.cancel(view.id)
    parties.at_rest()
    assert parties.spent() == [2] * 4


def test_a_flood_is_refused(parties, monkeypatch):
    monkeypatch.setattr(queue, "MOST_A_MINUTE", 23)
    parties.serve()
    views = [parties.submit(question()) for _ in range(queue.MOST_OPEN_AN_ANALYST)]
    for _ in range(3):
        with pytest.raises(VeilfedError, match="20 open runs"):
            parties.submit(question())
    for view in views:
        parties.analyst.cancel(view.id)
    with pytest.raises(VeilfedError, match="23 runs a minute"):
        parties.submit(question())
    parties.at_rest()
    assert parties.spent() == [0] * 4


def test_code_runs_only_where_it_is_installed_and_a_person_approves(parties):
    Path("count.py").write_text(STUDY)
    plan = question(8) | {"study": {"name": "count:Count"}}
    parties.allow_all()
    with pytest.raises(VeilfedError, match=r"coordinator has not installed count\.py"):
        parties.serve().submit(plan)
    for party in (COORDINATOR, *"abc"):
        veilfed.install(["count.py"], home=parties.home(party).path)
    view = parties.submit(plan, gather=0)
    *installed, lacking = parties.pending(view)
    assert installed == ["Rule 1 never covers code."] * 3 and "d has not installed" in lacking
    with pytest.raises(VeilfedError, match="has not installed"):
        veilfed.approve_run(view.id, home=parties.home("d").path)
    assert not any(parties.home("d").path.rglob("*.py"))
    for site in "abc":
        veilfed.approve_run(view.id, by="Dr Rossi", home=parties.home(site).path)
    folder = parties.connect().result(view.id).folder
    assert veilfed.read_results(folder, plan)["result"]["count"] == pytest.approx(2700, abs=10)


def test_a_party_can_ask_only_what_its_role_allows(guarded):
    view = guarded.ended(guarded.submit(question(5.5)))
    for party, call in (("a", "submit"), ("a", "cancel"), (ANALYST, "report")):
        with guarded.as_analyst(party) as caller, pytest.raises(VeilfedError, match="cannot ask"):
            ask(caller._desk, call, run=view.id)
    with pytest.raises(VeilfedError, match="names no run"):
        guarded.analyst.run("../../runs")


def test_a_site_outlives_a_coordinator_that_sends_nonsense(parties, monkeypatch):
    from veilfed.deployment.standing.messages import packet

    parties.allow_all()
    honest = FrontDesk._request
    monkeypatch.setattr(FrontDesk, "_request", lambda *_: packet({"request": "[[1]]"}))
    assert "request is damaged" in parties.serve().ended(parties.submit(question())).reason
    monkeypatch.setattr(FrontDesk, "_request", honest)
    assert parties.ended(parties.submit(question())).state == "finished"
    eventually(lambda: parties.spent() == [1] * 4)
    assert not parties.home("a").decisions().refusals


def test_no_status_depends_on_a_record(tmp_path):
    """Site a has one record more than b, with a value that no plan expects in each column."""
    with Standing(tmp_path, sites="ab", rows=60) as parties:
        table = parties.tables["a"].astype(object)
        table.to_csv(parties.data("b"), index=False)
        table.loc[len(table)] = ["old", "1e999", "1,5", "moon", "x", "perhaps", 1]
        table.to_csv(parties.data("a"), index=False)
        for site in "ab":
            veilfed.refresh_dataset(DATA, home=parties.home(site).path)
        parties.allow_all()
        only_a = {
            "label": "ill",
            "classes": ["perhaps", "never"],
            "columns": {"age": COLUMNS["age"]},
        }
        strict = {name: column | {"strict": True} for name, column in COLUMNS.items()}
        plans = [
            question(task={"columns": strict | {"ill": {"categories": [0, 1], "strict": True}}}),
            question(task={"columns": COLUMNS}, filter={"where": "age > 99"}),
            TRAINING,
            TRAINING | {"task": only_a},
            TRAINING | {"task": only_a, "model": {"name": "linear"}, "rounds": 5},
        ]
        parties.serve()
        for view in [parties.ended(parties.submit(plan)) for plan in plans]:
            assert (view.state, view.sites, view.reason) == ("finished", ["a", "b"], "")
            audit = veilfed.audit_folder(parties.out / "runs" / view.id)
            assert len(audit.sites["a"].spends) == len(audit.sites["b"].spends) == view.round
        assert "perhaps" not in "".join(p.read_text() for p in tmp_path.glob("*/events.jsonl"))


def test_a_file_cannot_stand_for_a_folder_that_a_hub_would_supply(guarded):
    text = {"note": {"text": True, "tokenizer": "weights-1.safetensors"}}
    plan = veilfed.load_plan(question(task={"columns": COLUMNS | text, "id": "patient"}))
    with pytest.raises(VeilfedError, match="has no digest of it"):
        guarded.analyst.submit(
            by_hand(guarded, plan, {"weights-1.safetensors": "0" * 64}),
            {"weights-1.safetensors": Path(__file__)},
        )


def test_a_huge_reason_is_cut_and_the_site_goes_on(guarded):
    columns = {"smoker" + "_" * 1_100_000: {"categories": [1, 2]}, "ill": COLUMNS["ill"]}
    plan = {"task": {"columns": columns}, "statistics": {}}
    for asked in (plan, question(5.5)):
        assert guarded.ended(guarded.submit(asked)).state == "refused"
    assert guarded.home("a").account.stat().st_size < 100_000


def test_an_approval_lapses(parties, monkeypatch):
    view = parties.serve().submit(question())
    parties.pending(view)
    monkeypatch.setattr(site_service, "LIFETIME", timedelta(0))
    veilfed.approve_run(view.id, home=parties.home("a").path)
    eventually(lambda: parties.analyst.run(view.id).answers["a"].state == "withdrawn")
    parties.at_rest("a")


def test_a_withdrawal_frees_a_site_from_a_long_wait(parties, monkeypatch):
    parties.allow_all()
    with monkeypatch.context() as slow:
        slow.setattr(site_runs, "LOADING_SPARE_SECONDS", 10**6)
        view = parties.serve().submit(question())
        for home in map(parties.home, parties.sizes):
            eventually(lambda home=home: any(home.path.glob("private/*/snapshot*")))
    for site in parties.sizes:
        assert not veilfed.withdraw(view.id, reason="Too slow", home=parties.home(site).path)
    assert parties.ended(view).state == "ended early"
    assert parties.ended(parties.submit(question())).state == "finished"
