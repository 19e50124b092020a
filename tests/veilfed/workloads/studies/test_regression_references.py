"""With privacy off, the regressions equal statsmodels."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import veilfed
from tests.support.regressions import COLUMNS, cohort, fit, table_of

TABLE = cohort(1500)
EXACT = {"enabled": False}
FAMILIES = {"binomial": sm.families.Binomial(), "poisson": sm.families.Poisson()}
# The plan's first category is the reference.
FRAME = TABLE.assign(ward=pd.Categorical(TABLE["ward"], COLUMNS["ward"]["categories"]))


def assert_equal(table, reference, tolerance=2e-3):
    """To a small share of a standard error. The sums are rounded, and the records are float32."""
    names = reference.params.index.str.replace("np.", "")
    wanted = reference.conf_int().set_axis(["low", "high"], axis=1).set_axis(names)
    wanted = wanted.assign(estimate=reference.params.to_numpy()).loc[table.index]
    errors = reference.bse.set_axis(names)[table.index]
    for key in wanted:
        assert ((table[key] - wanted[key]) / errors).abs().max(skipna=False) < tolerance
    chances = reference.pvalues.set_axis(names)[table.index]
    np.testing.assert_allclose(table["p"], chances, atol=tolerance)


def reference(formula, family, frame=FRAME, offset=None, **options):
    formula = formula.replace("log(", "np.log(")
    if family == "gaussian":
        return smf.ols(formula, frame).fit(**options)
    return smf.glm(formula, frame, family=FAMILIES[family], offset=offset).fit(**options)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("pressure ~ age * sex + ward + dose", "gaussian"),
        ("log(dose) ~ sex + sex:age", "gaussian"),
        ("pressure ~ 1", "gaussian"),
        ("ill ~ age + log(dose) + sex * ward", "binomial"),
        ("visits ~ age + dose + age:dose + ward", "poisson"),
    ],
)
def test_a_glm_equals_statsmodels_on_complete_cases(formula, family):
    table = table_of(fit(TABLE, EXACT, name="glm", formula=formula, family=family))
    wanted = reference(formula, family)
    assert len(table) == len(wanted.params)
    assert_equal(table, wanted)


def test_an_offset_and_an_effect_for_each_site():
    keys = {"family": "poisson", "offset": "log(years)", "site_effects": True}
    table = table_of(fit(TABLE, EXACT, name="glm", formula="visits ~ age + sex", **keys))
    wanted = reference("visits ~ age + sex + site", "poisson", offset=np.log(FRAME["years"]))
    assert list(table.index[-3:]) == ["site[b]", "site[c]", "site[d]"]
    assert_equal(table.rename(lambda term: term.replace("site[", "site[T.")), wanted)
    np.testing.assert_allclose(table["ratio_low"], np.exp(table["low"]))


@pytest.mark.parametrize(("outcome", "family"), [("pressure", "gaussian"), ("ill", "binomial")])
def test_per_person_the_errors_are_clustered(outcome, family):
    formula = f"{outcome} ~ age + sex"
    table = table_of(fit(TABLE, EXACT, id="person", name="glm", formula=formula, family=family))
    groups = {"groups": FRAME["person"]}
    assert_equal(table, reference(formula, family, cov_type="cluster", cov_kwds=groups))


def test_far_records_and_a_close_fit_keep_their_whole_weight():
    table = TABLE.assign(dose=TABLE["dose"].mask(TABLE.index < 2, 4000))
    table["pressure"] = 100 + table["age"] + (table["pressure"] - 120) / 100
    table.loc[5, "pressure"] = 290
    found = table_of(fit(table, EXACT, name="glm", formula="pressure ~ age + dose"))
    assert_equal(found, reference("pressure ~ age + dose", "gaussian", table), 0.01)


def test_cox_equals_a_complementary_log_log_fit_of_split_follow_up():
    found = fit(TABLE, EXACT, name="cox", formula="age + sex", time="days", event="died")
    starts, offsets, waves = found["baseline"].values()
    pieces = []
    for at, (start, end) in enumerate(zip(starts, [*starts[1:], np.inf], strict=True)):
        own = {f"wave{n}": wave[at] for n, wave in enumerate(waves)}
        piece = FRAME[FRAME["days"] > start].assign(**own)
        dies = (piece["died"] == 1) & (piece["days"] <= end)
        piece = piece.assign(died=0, span=piece["days"].clip(upper=end) - start, level=offsets[at])
        if end < np.inf:
            pieces += [piece[~dies], piece[dies].assign(died=1, span=end - start)]
        else:  # a death at a known time is survival until then, and death in the next instant
            pieces += [piece, piece[dies].assign(died=1, span=0.01)]
    split, formula = pd.concat(pieces, ignore_index=True), " + ".join(["died ~ age + sex", *own])
    family = sm.families.Binomial(sm.families.links.CLogLog())
    model = smf.glm(formula, split, family=family, offset=split["level"] + np.log(split["span"]))
    assert_equal(table_of(found), model.fit(method="newton"))


def test_cox_is_close_to_the_partial_likelihood():
    table = table_of(fit(TABLE, EXACT, name="cox", formula="age + sex", time="days", event="died"))
    wanted = smf.phreg("days ~ age + sex", FRAME, status=FRAME["died"]).fit()
    order = [wanted.model.exog_names.index(term) for term in table.index]
    np.testing.assert_allclose(table["estimate"], wanted.params[order], rtol=0.01)
    np.testing.assert_allclose(table["error"], wanted.bse[order], rtol=0.01)


def test_terms_that_the_records_cannot_tell_apart_get_no_figure():
    table = TABLE[TABLE["ward"] != "east"].assign(dose=lambda rows: 2 * rows["age"])
    found = fit(table, EXACT, name="glm", formula="pressure ~ age + dose + sex + ward")
    figures = table_of(found).dropna()
    assert list(figures.index) == ["Intercept", "sex[T.m]", "ward[T.south]"]
    assert_equal(figures, reference("pressure ~ age + sex + ward", "gaussian", table), 0.01)
    assert "No figure for 'age', 'dose', 'ward[T.east]'" in found["notes"][-1]


def test_a_perfect_predictor_gives_no_figures():
    table = TABLE.assign(ill=(TABLE["age"] > 55) * 1)
    found = fit(table, EXACT, name="glm", formula="ill ~ age", family="binomial")
    assert found["declined"] and not found["table"]


@pytest.mark.parametrize(
    ("formula", "family", "id"),
    [
        ("pressure ~ age * sex + dose", "gaussian", None),
        ("pressure ~ age * sex + dose", "gaussian", "person"),
        ("visits ~ age + ward", "poisson", "person"),
    ],
)
def test_the_rounding_of_masked_sums_changes_nothing(tmp_path, formula, family, id):
    fed = veilfed.local(dict(list(TABLE.groupby("site"))), COLUMNS, id=id)
    table = fed.glm(formula, family, epsilon=math.inf, out=tmp_path).table
    rows = FRAME.dropna() if "dose" in formula else FRAME
    options = {"cov_type": "cluster", "cov_kwds": {"groups": rows["person"]}} if id else {}
    assert_equal(table, reference(formula, family, rows, **options))
