"""describe, crosstab and kaplan_meier: exact without privacy, and honest with it."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight, survdiff
from statsmodels.stats.proportion import proportion_confint
from statsmodels.stats.weightstats import DescrStatsW

import veilfed
from tests.support.studies import COLUMNS, STUDIES, cohort, dealt, study_plan, unmasked
from veilfed.workloads.studies.intervals import chi_square_tail

TABLE, OFF = cohort(), {"enabled": False}
NAMES = ["describe", "crosstab", "kaplan_meier"]
Z = stats.norm.ppf(0.975)


@pytest.fixture
def fed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return veilfed.local(dealt(TABLE), COLUMNS)


def indexed(rows):
    return {(r["column"], r["category"], r["statistic"], r["group"]): r for r in rows}


def ends(row, key="estimate"):
    return [row[key], row["low"], row["high"]]


def result_of(plan, table=TABLE, seed=0, **options):
    study, sites = unmasked(plan, table)
    return study.result(sites, seed, **options)


def test_without_privacy_a_description_is_that_of_pandas_and_statsmodels(fed):
    found = indexed(fed.describe(**STUDIES["describe"], epsilon=math.inf)["result"]["table"])
    for group, rows in [*TABLE.groupby("arm"), ("(all)", TABLE)]:
        assert found["(all)", None, "count", group]["estimate"] == len(rows)
        for name in ("age", "marker"):
            values = rows[name].dropna()
            mean = [values.mean(), *DescrStatsW(values).zconfint_mean()]
            assert ends(found[name, None, "mean", group]) == pytest.approx(mean, rel=1e-5)
            assert found[name, None, "sd", group]["estimate"] == pytest.approx(
                values.std(), rel=1e-4
            )
            assert found[name, None, "missing", group]["estimate"] == rows[name].isna().sum()
            for statistic, share in {"25%": 0.25, "median": 0.5, "75%": 0.75}.items():
                expected = np.quantile(values, share, method="inverted_cdf")
                near = expected if name == "age" else pytest.approx(expected, rel=2e-3)
                assert found[name, None, statistic, group]["estimate"] == near
        for level, count in rows.stage.value_counts().items():
            total = rows.stage.count()
            percent = 100 * np.array(
                [count / total, *proportion_confint(count, total, method="wilson")]
            )
            assert found["stage", level, "count", group]["estimate"] == count
            assert ends(found["stage", level, "percent", group]) == pytest.approx(percent)
    means, variances = TABLE.groupby("arm").marker.agg(["mean", "var"]).to_numpy().T
    smd = (means[1] - means[0]) / variances.mean() ** 0.5
    assert found["marker", None, "smd", "treated"]["estimate"] == pytest.approx(smd, rel=1e-4)


def test_without_privacy_a_cross_table_is_that_of_pandas_and_scipy(fed):
    found, expected = (
        fed.crosstab("stage", "died", epsilon=math.inf),
        pd.crosstab(TABLE.stage, TABLE.died),
    )
    assert found.table["count"].tolist() == expected.to_numpy().ravel().tolist()
    test = stats.chi2_contingency(expected, correction=False)
    assert (found.test["statistic"], found.test["p"]) == pytest.approx(
        (test.statistic, test.pvalue)
    )
    assert found.test["degrees"] == test.dof


def test_without_privacy_curves_and_log_rank_are_those_of_statsmodels(fed):
    found, known = (
        fed.kaplan_meier("days", "died", by="stage", epsilon=math.inf),
        TABLE.dropna(subset="stage"),
    )
    for stage, rows in known.groupby("stage"):
        own, expected = found.table[found.table.group == stage], SurvfuncRight(rows.days, rows.died)
        assert own.time.tolist() == expected.surv_times.tolist()
        assert own.survival.to_numpy() == pytest.approx(expected.surv_prob, abs=1e-5)
        spread = np.exp(
            Z * expected.surv_prob_se / expected.surv_prob / -np.log(expected.surv_prob)
        )
        assert own.low.to_numpy() == pytest.approx(expected.surv_prob**spread, abs=1e-5)
        assert own.high.to_numpy() == pytest.approx(expected.surv_prob ** (1 / spread), abs=1e-5)
    statistic, p = survdiff(known.days, known.died, known.stage)
    assert (found.test["statistic"], found.test["p"]) == pytest.approx((statistic, p), rel=1e-4)


@pytest.mark.parametrize("degrees", [1, 2, 5, 40, 2401])
def test_the_chi_square_tail_is_scipys(degrees):
    for statistic in degrees * np.array([1e-3, 0.9, 1.1, 3]):
        assert chi_square_tail(statistic, degrees) == pytest.approx(
            stats.chi2.sf(statistic, degrees), rel=1e-8
        )


def test_a_curve_reaches_zero_and_a_clamped_time_is_no_event():
    table = pd.DataFrame({"days": [1, 2, 2, 9] * 2, "died": 1, "arm": "control"})
    for top, survival in ((20, [0.75, 0.25, 0]), (5, [0.75, 0.25])):
        columns = {name: COLUMNS[name] for name in table} | {"days": {"range": [0, top]}}
        found = result_of(study_plan("kaplan_meier", columns, privacy=OFF), table)
        assert [row["survival"] for row in found["table"]] == pytest.approx(survival)
        assert found["test"] is None and "treated" in found["notes"][-1]


@pytest.mark.parametrize("categories", [[1, 0], [False, True]])
def test_the_event_is_the_yes_in_whichever_order(categories):
    listed = study_plan("kaplan_meier", COLUMNS | {"died": {"categories": categories}}, privacy=OFF)
    as_number = study_plan("kaplan_meier", COLUMNS | {"died": {"range": [0, 1]}}, privacy=OFF)
    table = TABLE.astype({"died": type(categories[0])})
    assert result_of(listed, table)["table"] == result_of(as_number)["table"]


def test_a_curve_is_given_at_the_times_that_are_asked_for():
    found = result_of(study_plan("kaplan_meier", times=[0, 365, 730.5]))
    assert [row["time"] for row in found["table"]] == [0, 365, 730.5] * 2
    assert found["table"][0]["survival"] > 0.97


def follow_up(lifetime, censored):
    table = pd.DataFrame({"days": np.minimum(lifetime, censored), "died": lifetime <= censored})
    return table.astype({"died": int}).assign(arm="control")


@pytest.mark.parametrize("shape", ["tied at visits", "steep at the start"])
def test_a_curve_is_centred_where_events_crowd_within_a_bin(shape):
    random = np.random.default_rng(0)
    table = follow_up(*np.exp(random.normal(4, [[2.5], [2]], (2, 8000))))
    if shape == "tied at visits":
        table = follow_up(*182 * np.ceil([random.exponential(3, 8000), 8 * random.random(8000)]))
    columns, exact = {name: COLUMNS[name] for name in table}, SurvfuncRight(table.days, table.died)
    study, sites = unmasked(study_plan("kaplan_meier", columns, privacy={"epsilon": 0.7}), table)
    rows = pd.DataFrame([row for seed in range(10) for row in study.result(sites, seed)["table"]])
    truth = np.append(1, exact.surv_prob)[np.searchsorted(exact.surv_times, rows.time, "right")]
    assert abs(((rows.survival - truth) / (rows.high - rows.low)).mean()) < 0.1


def test_numbers_at_risk_fall_and_are_those_at_each_time():
    study, sites = unmasked(study_plan("kaplan_meier", by=None), TABLE)
    errors = []
    for seed in range(10):
        rows = pd.DataFrame(study.result(sites, seed)["table"])
        assert rows.at_risk.is_monotonic_decreasing
        errors += [row.at_risk - (TABLE.days >= row.time).sum() for row in rows.itertuples()]
    assert abs(np.mean(errors)) < 10


def main_figure(name, found):
    if name == "describe":
        return ends(indexed(found["table"])["marker", None, "mean", "control"])
    return ends(found["table"][0], "percent" if name == "crosstab" else "survival")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("id", [None, "person"])
def test_an_interval_is_as_wide_as_the_estimates_scatter(name, id):
    """Persons have three unrelated rows, and so vary less than records do."""
    keys = {"describe": {"columns": ["marker"], "narrow": False}, "kaplan_meier": {"times": [500]}}
    columns, privacy = COLUMNS | {"marker": {"range": [0, 30]}}, {"epsilon": 8 if id else 1}
    study, pools = unmasked(
        study_plan(name, columns, id, privacy, **keys.get(name, {})), cohort(60_000)
    )
    random, figures = np.random.default_rng(1), []
    for seed in range(120):
        sites = {
            s: pool.select_units(random.choice(pool.units, 250, replace=False))
            for s, pool in pools.items()
        }
        figures.append(main_figure(name, study.result(sites, seed)))
    values, lows, highs = np.array(figures).T
    assert np.mean(highs - lows) / (2 * Z * values.std()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("name", ["crosstab", "kaplan_meier"])
def test_a_test_finds_an_effect_and_allows_for_heavy_noise(name):
    keys = {"column": "died"} if name == "crosstab" else {}
    assert result_of(study_plan(name, **keys))["test"]["p"] < 0.001
    # Both arms hold the same records, so that all that a test can find is noise.
    twice = pd.concat([TABLE.assign(arm="control"), TABLE.assign(arm="treated")])
    study, sites = unmasked(study_plan(name, privacy={"epsilon": 0.15}, **keys), twice)
    statistics = [study.result(sites, seed)["test"]["statistic"] for seed in range(100)]
    assert 0.4 < np.mean(statistics) < 1.3


def test_a_range_that_is_a_thousand_times_too_wide_costs_little():
    def width(top, **keys):
        columns = COLUMNS | {"age": {"range": [0, top]}}
        study, sites = unmasked(study_plan("describe", columns, **keys), TABLE)
        rows = [
            indexed(study.result(sites, s)["table"])["age", None, "mean", "(all)"] for s in range(5)
        ]
        return np.median([row["high"] - row["low"] for row in rows])

    assert width(120_000) < 1.5 * width(120)
    assert width(120_000, narrow=False) > 100 * width(120)


def described_markers(values, top):
    """Each figure from 20 runs on the same values."""
    plan = {"task": {"columns": {"marker": {"range": [0, top]}}}, "privacy": {"epsilon": 1}}
    study, sites = unmasked(
        plan | {"study": {"name": "describe"}}, pd.DataFrame({"marker": values})
    )
    rows = pd.DataFrame([row for seed in range(20) for row in study.result(sites, seed)["table"]])
    return rows.dropna(subset="estimate").set_index("statistic")


@pytest.mark.parametrize("shape", ["mostly zeros", "heavy tail"])
def test_a_mean_and_a_deviation_allow_for_values_that_no_count_shows(shape):
    random = np.random.default_rng(0)
    values = (random.random(6000) < 0.007) * random.exponential(50, 6000)
    if shape == "heavy tail":
        tail = (random.random(6000) < 0.035) * np.exp(random.normal(-0.9, 1.2, 6000)).clip(max=10)
        values = (random.normal(1, 0.17, 6000) + tail).round(1)
    found = described_markers(values, 900)
    for statistic, truth in (("mean", values.mean()), ("sd", values.std())):
        rows = found.loc[statistic]
        assert len(rows) > 5 and ((rows.low <= truth) & (truth <= rows.high)).mean() >= 0.85


def test_a_small_group_in_the_tail_gets_a_quantile_near_its_own():
    values = np.exp(np.random.default_rng(0).normal(0, 0.5, 8000))
    table = pd.DataFrame({"marker": values, "arm": np.where(values > 2, "treated", "control")})
    columns = {"marker": {"range": [0, 30]}, "arm": COLUMNS["arm"]}
    study, sites = unmasked(study_plan("describe", columns, columns=["marker"]), table)
    results = (indexed(study.result(sites, seed)["table"]) for seed in range(8))
    found = [each["marker", None, "75%", "treated"]["estimate"] for each in results]
    assert found == pytest.approx([np.quantile(values[values > 2], 0.75)] * 8, rel=0.15)


def test_whole_numbers_have_whole_quantiles():
    found = indexed(result_of(study_plan("describe"))["table"])
    assert all(value % 1 == 0 for value in ends(found["age", None, "median", "control"]))
    assert all(value % 1 != 0 for value in ends(found["marker", None, "median", "control"]))


def test_a_mean_is_withheld_if_its_limits_cut_values_off():
    study, sites = unmasked(study_plan("describe"), TABLE)
    *zooms, _ = study.sums(sites, 0)
    query = study.study.ask(zooms)
    outlying = unmasked(
        study_plan("describe"), TABLE.assign(marker=TABLE.marker.mask(TABLE.age > 70, 450))
    )[1]
    values = sum(study.exact_sums(site, own, [query])[0] for site, own in outlying.items())
    found = study.study.result(
        [*zooms, veilfed.Sum(query, values * query.bound, 10.0, tuple(sites))]
    )
    assert indexed(found["table"])["marker", None, "mean", "control"]["estimate"] is None
    assert any("'marker' has values beyond" in note for note in found["notes"])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("id", [None, "person"])
def test_too_few_records_give_no_figure(name, id):
    for privacy, where in (({"epsilon": 0.5}, "age > 88"), (OFF, "age > 119")):
        found = result_of(study_plan(name, id=id, privacy=privacy, where=where))
        assert found["table"] == [] and "too few" in found["declined"]


@pytest.mark.parametrize("name", ["describe", "kaplan_meier"])
def test_a_site_may_leave_between_queries_but_not_join_a_description(name):
    study, sites = unmasked(study_plan(name), TABLE)
    everyone, left = study.sums(sites, 0), study.sums(sites, 0, absent=lambda n: "d" * (n > 1))
    assert study.study.result(left)["notes"][-1] == "Left out, as they took no part: d."
    per_site = [
        s[-1].noise * s[-1].query.share ** 0.5 / len(s[-1].sites) ** 0.5 for s in (everyone, left)
    ]
    assert len(left[-1].sites) == 3 and per_site[0] == pytest.approx(per_site[1], rel=1e-3)
    joined = study.result(sites, 0, absent=lambda number: "d" * (number == 1))
    assert (
        ("same sites" in str(joined["declined"])) == (name == "describe") == (not joined["table"])
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_changed_query_is_refused_or_fails_on_no_record(name):
    study, sites = unmasked(study_plan(name, id="person"), TABLE)
    random, answered = np.random.default_rng(0), 0
    for query in (each.query for each in study.sums(sites, 0)):
        assert study.study.asks(query)
        assert not study.study.asks(replace(query, size=query.size + 1))
        for _ in range(12):
            parameters = query.parameters.copy()
            parameters[random.random(parameters.shape) < 0.1] = random.choice([0, -1, 1e300, 0.5])
            if study.study.asks(changed := replace(query, parameters=parameters)):
                answered += 1
                assert np.isfinite(study.exact_sums("a", sites["a"], [changed])).all()
    assert answered > 10


@pytest.mark.parametrize("name", ["describe", "kaplan_meier"])
def test_cuts_that_are_out_of_order_are_refused(name):
    study, sites = unmasked(study_plan(name), TABLE)
    query = study.sums(sites, 0)[-1].query
    swapped = query.parameters.copy()
    swapped[[4, 5]] = swapped[[5, 4]]
    assert study.study.asks(query) and not study.study.asks(replace(query, parameters=swapped))


def test_a_query_that_would_fail_on_a_late_time_alone_is_refused():
    study, sites = unmasked(study_plan("kaplan_meier", id="person", by=None), TABLE)
    short = np.ones((4, 1, 8))
    short[0, 0, ::2] = 0, 3999.8, 3999.9, 4000
    assert not study.study.asks(replace(study.sums(sites, 0)[-1].query, parameters=short))


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("describe", {"by": "age"}, "study.by names 'age', which needs categories"),
        ("describe", {"columns": ["arm"]}, "other than study.by"),
        ("describe", {"colums": ["age"]}, "describe has no key 'colums'. Try 'columns'"),
        ("describe", {"quantiles": [50]}, "study.quantiles.0 is 50"),
        ("describe", {"name": "anova"}, "no study 'anova'. Choose from describe, crosstab"),
        ("crosstab", {"column": "arm"}, "both 'arm'"),
        ("crosstab", {"queries": 3}, "no key 'queries'"),
        ("kaplan_meier", {"time": "arm"}, "needs a range"),
        ("kaplan_meier", {"event": "stage"}, "needs two categories"),
        ("kaplan_meier", {"times": [5000]}, "up to 4000"),
    ],
)
def test_a_faulty_plan_names_its_fault(name, keys, message):
    plan = study_plan(name)
    plan["study"] |= keys
    with pytest.raises(veilfed.VeilfedError, match=message):
        unmasked(plan, TABLE)


@pytest.mark.parametrize("seed", range(30))
def test_odd_records_give_sound_intervals_or_none(seed):
    random = np.random.default_rng(seed)
    count, top = random.choice([8, 40, 1000]), random.choice([1e-3, 1, 1e9])
    kinds = [random.random(count) ** 8, np.full(count, 0.37), random.normal(0.5, 1, count), np.nan]
    table = cohort(count, seed).assign(days=top * kinds[random.integers(4)], died=seed % 2)
    privacy = [OFF, {"epsilon": 1}, {"epsilon": 200}][random.integers(3)]
    columns = COLUMNS | {"days": {"range": [0, top], "log": bool(random.integers(2))}}
    name, id = NAMES[seed % 3], [None, "person"][random.integers(2)]
    keys = {"columns": ["days", "died"]} if name == "describe" else {}
    found = result_of(study_plan(name, columns, id, privacy, **keys), table)
    assert bool(found["table"]) != bool(found["declined"])
    for row in found["table"]:
        value = row.get("estimate", row.get("survival", row.get("percent")))
        assert value is None or row["low"] - 1e-9 <= value <= row["high"] + 1e-9
