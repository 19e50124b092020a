"""Regressions with noise: what a row adds, how wide the intervals are, and when there are none."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import veilfed
from dp.queries import bounded_sum, row_masses
from tests.support.regressions import COLUMNS, EFFECTS, cohort, fit, study_of, table_of
from veilfed.errors import VeilfedError
from veilfed.workloads.studies.regression.families import Binomial, Poisson
from veilfed.workloads.studies.regression.steps import NewtonStep

TABLE, PRIVATE, EXACT = cohort(4000), {"epsilon": 1}, {"enabled": False}
MODELS = {
    "linear": {"name": "glm", "formula": "pressure ~ age + sex"},
    "logistic": {"name": "glm", "formula": "ill ~ age + sex", "family": "binomial"},
    "poisson": {
        "name": "glm",
        "formula": "visits ~ age + sex",
        "family": "poisson",
        "offset": "log(years)",
    },
    "cox": {"name": "cox", "formula": "age + sex", "time": "days", "event": "died"},
}


def errors_in_deviations(results, truth):
    tables = [table_of(result).loc[list(truth)] for result in results]
    return np.array([(table["estimate"] - pd.Series(truth)) / table["error"] for table in tables])


@pytest.mark.parametrize("model", MODELS)
def test_errors_have_the_deviation_that_the_table_claims(model):
    """At this epsilon noise is over half of the variance, so leaving either part out would show."""
    truth = {term: effect * (10 if model == "linear" else 1) for term, effect in EFFECTS.items()}
    results = [fit(cohort(2000, seed), PRIVATE, seed, **MODELS[model]) for seed in range(30)]
    errors = errors_in_deviations([each for each in results if not each["declined"]], truth)
    assert np.isfinite(errors).sum() >= 54
    assert 0.75 < np.nanstd(errors) < 1.25
    assert abs(np.nanmean(errors, axis=0)).max() < 0.6


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("id", [None, "person"])
def test_no_row_needs_the_gates_clipping_and_none_depends_on_another(model, id):
    """Clipping by the outcome would move the estimate. The first rows are as wild as can be."""
    table = TABLE.copy()
    wild = {
        "age": [0, 120] * 8,
        "pressure": 300,
        "visits": 500,
        "days": 9000,
        "ill": [0, 0, 1, 1] * 4,
    }
    for name, values in wild.items():
        table.loc[:15, name] = values
    run, sites = study_of(table, {"epsilon": 3}, id, **MODELS[model])
    sums, records = run.sums(sites, 0), sites["a"]
    assert sum(each.query.share for each in sums) == pytest.approx(1)
    for query in (each.query for each in sums):
        amounts = run.study.rows_for(query, records).amounts
        assert np.linalg.norm(amounts, axis=1).max() <= query.bound * (1 + 1e-9)
        for kept in (np.arange(1, records.units), np.array([7])):
            rows = np.isin(np.arange(len(records)) if id is None else records.owners, kept)
            alone = run.study.rows_for(query, records.select_units(kept)).amounts
            np.testing.assert_array_equal(alone, amounts[rows])


@pytest.mark.parametrize("predictor", [-6, -1.2, 0.3, 2.5, 6.5])
@pytest.mark.parametrize("reach", [1.25, 4])
@pytest.mark.parametrize("final", [False, True])
def test_a_cut_poisson_residual_has_mean_zero_and_the_slope_that_it_claims(predictor, reach, final):
    from scipy.stats import poisson

    none, counts = np.zeros(0), np.arange(2000.0)
    step = NewtonStep(none, none, np.eye(0), level=predictor, reach=reach, is_final=final)
    found, mean = Poisson().residuals(step, np.zeros(len(counts)), counts), np.exp(predictor)
    chances = poisson.pmf(counts, mean)
    assert abs(chances @ found.values[0]) < 2e-3 * mean**0.5
    slope = chances @ (found.values[0] * (counts - mean))
    assert slope == pytest.approx(chances @ found.slopes[0], 0.04 if final else 0.02)
    assert (abs(found.values[0]) <= found.reach + 1e-12).all()


def test_a_logistic_weight_does_not_look_at_the_outcome():
    step = NewtonStep(np.zeros(1), np.zeros(1), np.eye(1))
    inputs = np.linspace(-4, 4, 9)
    no, yes = (Binomial().weighted(step, inputs, np.full(9, y), inputs**2)[0] for y in (0, 1))
    assert (no == yes).all() and no.min() < 0.5


def test_a_loose_range_costs_little():
    loose = COLUMNS | {"age": {"range": [-5000, 20_000]}, "pressure": {"range": [0, 10_000]}}
    errors = [
        np.mean(
            [
                table_of(fit(TABLE, PRIVATE, seed, columns=columns, **MODELS["linear"])).loc[
                    "age", "error"
                ]
                for seed in range(4)
            ]
        )
        for columns in (COLUMNS, loose)
    ]
    assert errors[1] < 1.15 * errors[0]


def test_copies_of_a_persons_row_do_not_narrow_an_interval():
    single = TABLE.assign(person=TABLE.index)
    once, often = (
        table_of(
            fit(pd.concat([single] * copies), {"epsilon": 20}, id="person", **MODELS["logistic"])
        )
        for copies in (1, 4)
    )
    np.testing.assert_allclose(often["error"], once["error"], rtol=0.05)


def test_skewed_residuals_leave_the_intercept_centred():
    table = cohort(8000)
    table["pressure"] = 100 + np.random.default_rng(1).exponential(10, len(table))
    result = fit(table, PRIVATE, name="glm", formula="pressure ~ 1")
    assert table_of(result).loc["Intercept", "estimate"] == pytest.approx(110, abs=0.5)
    assert "skewed" in result["notes"][-1]


@pytest.mark.parametrize("rounded", [np.ceil, np.floor])
@pytest.mark.parametrize("privacy", [PRIVATE, EXACT])
def test_heavily_tied_times_leave_hazard_ratios_centred(rounded, privacy):
    """Five or six values remain, and rounding down makes many of them 0."""
    tables = [cohort(5000, seed) for seed in range(5)]
    results = [
        fit(table.assign(days=600 * rounded(table["days"] / 600)), privacy, seed, **MODELS["cox"])
        for seed, table in enumerate(tables)
    ]
    assert abs(errors_in_deviations(results, EFFECTS).mean(axis=0)).max() < 1.3


def test_a_small_group_with_large_counts_gets_an_honest_interval_or_none():
    """A step that overshoots cuts all of the group's residuals, and must not pass for settled."""
    random = np.random.default_rng(0)
    is_male = random.random(len(TABLE)) < 0.06
    table = TABLE.assign(sex=np.where(is_male, "m", "f"), years=1)
    table["visits"] = random.poisson(20 * np.exp(is_male))
    run, sites = study_of(table, PRIVATE, **MODELS["poisson"])
    errors = errors_in_deviations([run.result(sites, seed) for seed in range(20)], {"sex[T.m]": 1})
    assert np.isfinite(errors).sum() >= 10 and np.nanmax(abs(errors)) < 4


def test_a_linear_model_of_two_values_points_to_the_logistic_one():
    notes = [fit(TABLE, EXACT, name="glm", formula=f"{y} ~ sex")["notes"] for y in ("ill", "age")]
    assert ['family="binomial"' in " ".join(each) for each in notes] == [True, False]


def test_a_linear_fit_that_explains_nearly_all_settles():
    table = TABLE.assign(pressure=TABLE["age"] + np.random.default_rng(1).normal(0, 0.3, 4000))
    results = [fit(table, PRIVATE, seed, **MODELS["linear"]) for seed in range(20)]
    ages = pd.DataFrame([table_of(result).loc["age"] for result in results])
    assert (abs(ages["estimate"] - 1) < 4 * ages["error"]).all()
    # About half reach the error of a fit without noise. The others report a wider one.
    assert (ages["error"] < 0.001).sum() >= 5


def test_too_few_records_stop_the_study_after_its_first_query():
    run, sites = study_of(cohort(100), {"epsilon": 20}, **MODELS["logistic"], where="age > 200")
    sums = run.sums(sites, 0)
    assert len(sums) == 1
    assert "too few complete records" in run.study.result(sums)["declined"]


@pytest.mark.parametrize("model", MODELS)
def test_a_few_hundred_records_give_no_figure(model):
    result = fit(cohort(200), PRIVATE, **MODELS[model])
    assert "too few" in result["declined"] and not result["table"]


def test_a_category_without_events_gets_no_figure():
    table = TABLE.assign(ill=TABLE["ill"] * (TABLE["ward"] != "east"))
    keys = {"name": "glm", "formula": "ill ~ age + ward", "family": "binomial"}
    results = [fit(table, {"epsilon": 3}, seed, **keys) for seed in range(20)]
    tables = [table_of(result) for result in results if not result["declined"]]
    east = np.array([each.loc["ward[T.east]", "estimate"] for each in tables])
    # In one fit of eight the noise looks like a few events.
    assert np.isnan(east).sum() >= 14 and not (east > -3.5).any()
    assert not any(np.isnan(each.loc["age", "estimate"]) for each in tables)


def test_a_site_that_leaves_is_left_out_of_the_estimate():
    """Its effect is the reverse of the others', so any of its score in the result would show."""
    table = cohort(8000)
    table["pressure"] -= 0.8 * (table["site"] == "d") * (table["age"] - 55)
    run, sites = study_of(table, {"epsilon": 3}, **MODELS["linear"])
    last = len(run.sums(sites, 0))
    result = run.result(sites, 0, absent=lambda query: ["d"] * (query == last))
    assert abs(errors_in_deviations([result], {"age": 0.4})).max() < 3
    assert "lack 'd'" in result["notes"][-1]


def test_a_late_change_to_very_different_sites_gives_no_figure():
    table = cohort(8000)
    table["pressure"] += 40 * (table["site"] == "d")
    run, sites = study_of(table, {"epsilon": 3}, **MODELS["linear"])

    def absent(query):
        return ["d"] if query < last else ["a", "b"]

    last = 99
    last = len(run.sums(sites, 0, absent=absent))
    result = run.result(sites, 0, absent=absent)
    assert result["declined"] and not result["table"]


def test_a_run_that_ended_early_gives_no_figure():
    run, sites = study_of(TABLE, PRIVATE, **MODELS["cox"])
    sums = run.sums(sites, 0)
    for end in range(len(sums)):
        assert "ended before" in run.study.result(sums[:end])["declined"]


@pytest.mark.parametrize("model", MODELS)
def test_any_sums_give_a_query_or_a_result(model):
    """A faulty site can put anything in a sum."""
    run, sites = study_of(TABLE.head(40), PRIVATE, **MODELS[model])
    count, random = run.sums(sites, 0)[0], np.random.default_rng(0)
    for size in (0, 10, 1e3, 1e5) * 3:
        sums = [replace(count, values=np.array([3000.0, 2000.0]))]
        while query := run.study.ask(sums):
            noise = count.noise * query.bound * (count.query.share / query.share) ** 0.5
            values = size * random.normal(0.3, 1, query.size)
            sums.append(replace(count, query=query, values=values, noise=noise))
        result = run.study.result(sums)
        assert sum(each.query.share for each in sums) <= 1 + 1e-9
        assert result["declined"] or np.isfinite(table_of(result).dropna()).all(axis=None)


def test_intervals_out_of_order_are_refused():
    """A search among them would let one row change the interval of the next."""
    run, sites = study_of(TABLE, PRIVATE, **MODELS["cox"])
    queries = {each.query.name: each.query for each in run.sums(sites, 0)}
    table, step = queries["life table"], NewtonStep.of(queries["last"])
    assert run.study.asks(table) and run.study.asks(step.query("last"))
    assert not run.study.asks(replace(table, parameters=table.parameters[::-1]))
    assert not run.study.asks(replace(step, edges=step.edges[::-1]).query("last"))


def test_a_step_cannot_hide_many_intervals_behind_one_edge():
    """Its memory would grow with the rows, and only a large site would run out."""
    run, sites = study_of(TABLE, PRIVATE, **MODELS["cox"])
    step = NewtonStep.of(run.sums(sites, 0)[-1].query)
    plain = NewtonStep(np.zeros(2), np.zeros(2), np.eye(2), shares=step.shares)
    plain = replace(plain, directions=np.ones((3, 4)))
    assert run.study.asks(plain.query("last"))
    assert not run.study.asks(replace(plain, hazards=np.zeros(1000)).query("last"))


def test_a_crafted_step_adds_at_most_one_unit_for_a_person():
    run, sites = study_of(TABLE, PRIVATE, "person", **MODELS["poisson"])
    query, records = run.sums(sites, 0)[-1].query, sites["a"]
    step = NewtonStep.of(query)
    crafted = replace(step, slopes=step.slopes * 1e200, whitening=step.whitening * 1e9)
    assert not run.study.asks(replace(step, edges=np.arange(1000.0)).query("last"))
    query = crafted.query("last")

    def summed(rows):
        with np.errstate(all="ignore"):
            chunks = [run.study.rows_for(query, rows)]
        return bounded_sum(chunks, row_masses(rows.owners, len(rows)), query.size, query.bound)

    without = records.select_units(np.arange(1, records.units))
    assert np.linalg.norm(summed(records) - summed(without)) <= 1 + 1e-9


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"formula": "pressure ~ weight"}, "names 'weight'"),
        ({"formula": "ward ~ age"}, "needs a range"),
        ({"formula": "age ~ sex", "family": "binomial"}, "needs categories"),
        ({"formula": "ward ~ sex", "family": "binomial"}, "needs two categories"),
        ({"formula": "change ~ sex", "family": "poisson"}, "needs counts"),
        ({"formula": "age ~ sex:ward"}, r"Write sex \* ward"),
        ({"formula": "age ~ code"}, "the limit is 100"),
        ({"formula": "age ~ sex", "offset": "log(ward)"}, "study.offset names 'ward'"),
        (MODELS["cox"] | {"formula": "age + days"}, "which is the outcome"),
        (MODELS["cox"] | {"formula": "died ~ age"}, "only the inputs"),
        (MODELS["cox"] | {"time": "change"}, "below 0"),
    ],
)
def test_a_model_that_cannot_be_fitted_is_refused_before_anything_is_spent(keys, reason):
    columns = COLUMNS | {"change": {"range": [-1, 1]}, "code": {"categories": list(range(500))}}
    with pytest.raises(VeilfedError, match=reason):
        veilfed.budget(
            {"task": {"columns": columns}, "study": {"name": "glm"} | keys}, sizes=[9, 9]
        )


@pytest.mark.parametrize("model", MODELS)
def test_the_forecast_is_the_width_of_a_real_fit(model):
    """On records like its own: half have an event, and nothing has an effect."""
    random = np.random.default_rng(2)
    lives = random.exponential(1000 / np.log(2), len(TABLE))
    table = TABLE.assign(
        pressure=random.normal(120, 10, len(TABLE)),
        ill=lives < 1000,
        died=lives < 1000,
        days=lives.clip(max=1000),
        visits=random.poisson(np.log(2), len(TABLE)),
        years=1,
    ).astype({"ill": int, "died": int})
    plan = {"task": {"columns": COLUMNS}, "study": MODELS[model], "privacy": PRIVATE}
    forecast = veilfed.budget(plan, sizes=[1000] * 4)
    age, unit = forecast.widths[0], table["age"].std() / (10 if model == "linear" else 1)
    private, plain = (
        table_of(fit(table, each, **MODELS[model])).loc["age"] for each in (PRIVATE, EXACT)
    )
    assert age.margin == pytest.approx(unit * (private["high"] - private["estimate"]), rel=0.2)
    assert age.margin_without_privacy == pytest.approx(unit * 1.96 * plain["error"], rel=0.05)
    assert "Expected intervals" in repr(forecast)


def test_the_forecast_says_where_there_would_be_no_figure():
    study = MODELS["logistic"] | {"site_effects": True}
    plan = {"task": {"columns": COLUMNS}, "study": study, "privacy": PRIVATE}
    small, huge = (
        veilfed.budget(plan, sizes=[size] * 3).to_dict()["widths"] for size in (50, 10**6)
    )
    assert all(width["margin"] is None for width in small)
    assert all(0.9 < width["margin"] / width["margin_without_privacy"] < 1.15 for width in huge)
