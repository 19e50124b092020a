import math

import pytest
from scipy import stats

from dp.mechanism import Mechanism
from dp.terms import Terms
from tests.support.federation import Federation, site_data, small_plan
from veilfed.agreement.agreement import Agreement
from veilfed.reports.description import describe
from veilfed.reports.membership import best_accuracy, most_found, site_guarantees
from veilfed.simulation.budget import stand_in_roster
from veilfed.text import rounded_up
from veilfed.workloads.registry import terms_of
from veilfed.workloads.training.terms import STRATEGIES


def terms_for(plan, sites=4):
    return terms_of(Agreement.create(plan, stand_in_roster([200] * sites), {}))


def said(sites=4, **overrides):
    sections = describe(terms_for(small_plan(**overrides), sites), []).sections
    return {heading: " ".join(sentences) for heading, sentences in sections.items()}


def test_the_default_plan_trusts_nobody_and_warns_of_nothing():
    words = said()
    assert "Warnings" not in words and "nobody else" in words["Who is trusted"]
    assert "at most epsilon 3, with delta 1e-05" in words["The guarantee"]


@pytest.mark.parametrize(
    ("options", "heading", "phrase"),
    [
        ({"sites": 6, "aggregation__cohort": 3}, "Who is trusted", "an update only in one sum"),
        ({}, "The guarantee", "Delta, 1 in 100,000,"),
        ({"privacy__delta": 5e-324}, "The guarantee", "Delta is a small allowance"),
        ({}, "What is public or unprotected", "after a fixed delay"),
        ({"privacy__noise": "shared"}, "Who is trusted", "no 2 sites collude, with or without"),
        ({"statistics": {}}, "What the run does", "add up statistics"),
        ({"privacy__enabled": False}, "Who is trusted", "that nothing else left"),
        ({"sites": 2}, "Warnings", "each can work out the other's"),
        ({"privacy__enabled": False}, "Warnings", "no differential privacy"),
        ({"privacy__enabled": False}, "What leaves a site", "Exact counts"),
        ({"privacy__delta": 0.01}, "Warnings", "smaller delta"),
        ({"privacy__unit": "site"}, "The guarantee", "any change to all the records of one site"),
        ({"task__id": "patient"}, "The guarantee", "share a value of 'patient'"),
        ({"aggregation__protection": "masks+he"}, "Who is trusted", "neither the sums"),
        ({"aggregation__strategy": "mine:Rule"}, "Who is trusted", "mine:Rule"),
        ({"model__name": "module"}, "Who is trusted", "No digest covers"),
        ({"aggregation__strategy": "feddaaw-paper"}, "What leaves a site", "processor"),
        ({"study": {"name": "mine:Mean", "queries": 2}}, "What the run does", "up to 2 sums"),
        ({"study": {"name": "mine:Mean"}}, "Who is trusted", "mine:Mean"),
        ({"statistics": {}}, "What leaves a site", "table of counts"),
    ],
)
def test_what_sets_a_plan_apart_is_said(options, heading, phrase):
    assert phrase in said(**options)[heading]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"aggregation__strategy": "fedavg"},
        {"aggregation__strategy": "fedavg", "privacy__validation_share": 0},
        {"privacy__noise": "shared"},
        {"privacy__noise": "shared", "privacy__enabled": False},
        {"privacy__unit": "site"},
        {"aggregation__strategy": "mine:Mine"},
        {"aggregation__strategy": "mine:Mine", "aggregation__weights": "feddaaw"},
    ],
)
def test_the_words_name_just_what_the_ledger_says_has_left(tmp_path, monkeypatch, overrides):
    (tmp_path / "mine.py").write_text("from veilfed import Strategy as Mine")
    monkeypatch.chdir(tmp_path)
    federation = Federation(tmp_path, small_plan(rounds=2, **overrides), site_data([60] * 3))
    federation.run()
    first, spend = federation.spends("s0")
    words = describe(federation.job.terms, [federation.job.terms.site("s0")])
    for signal in ("accuracy", "centre", "cosine"):
        assert (signal in " ".join(words.leaves)) == (signal in first["left"] + spend["left"])
    assert "processor" not in " ".join(words.leaves)
    if "fallback_epsilon" in spend:
        assert "If 2 or more sites collude, with or without the coordinator" in words.warnings[0]
        assert rounded_up(spend["fallback_epsilon"]) in words.warnings[0]


def test_the_rule_read_from_a_plan_is_each_strategys_own():
    for name, strategy in STRATEGIES.items():
        public = {"aggregation__public_data": "public.csv"} if name == "distillation" else {}
        terms = terms_for(small_plan(aggregation__strategy=name, **public))
        assert terms.demand.weighting == strategy.weights


def test_epsilon_is_never_shown_as_less_than_it_is():
    assert [rounded_up(value) for value in (0, 1.0001, 2.007, 3)] == [
        "0.000",
        "1.001",
        "2.007",
        "3.000",
    ]


def test_randomised_response_reaches_the_bounds():
    truthful = math.e / (1 + math.e)
    assert best_accuracy(1, 0) == pytest.approx(truthful)
    assert most_found(1, 0, 1 - truthful) == pytest.approx(truthful)
    assert most_found(1000, 1e-5, 0.01) == best_accuracy(1000, 1e-5) == 1


@pytest.mark.parametrize("false_alarms", [0.001, 0.01, 0.1])
def test_the_bound_from_the_noise_is_just_above_the_best_test(false_alarms):
    (pairs,) = site_guarantees([Terms(1e-5, 4, Mechanism("train", 1.0, 2.8, 1.0), 1)])
    best = stats.norm.sf(stats.norm.isf(false_alarms) - 2 / 2.8)
    assert best <= min(most_found(*pair, false_alarms) for pair in pairs) <= 1.05 * best


def test_every_column_that_a_site_reads_is_named():
    columns = {"age": {"range": [0, 99]}}
    work = said(task={"label": "ill", "classes": [0, 1], "id": "patient", "columns": columns})
    assert "predict 'ill'" in work["What the run does"]
    assert "columns: age, ill. The column 'patient' tells whose" in work["What the run does"]
