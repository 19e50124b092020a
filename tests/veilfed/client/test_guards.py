"""Mistakes that would otherwise give a sure and wrong answer, and the widths that are forecast."""

import re

import numpy as np
import pandas as pd
import pytest

import veilfed
from veilfed.errors import VeilfedError

COLUMNS = {
    "age": {"range": [0, 120]},
    "arm": {"categories": ["a", "b"]},
    "futime": {"range": [0, 3000]},
    "death": {"categories": [0, 1]},
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def federation(change=lambda table: table, **columns):
    rng, count = np.random.default_rng(0), 4000
    table = pd.DataFrame({"age": rng.normal(60, 10, count), "arm": rng.choice(["a", "b"], count)})
    table = change(
        table.assign(futime=rng.uniform(1, 2999, count), death=rng.integers(2, size=count))
    )
    return veilfed.local([table[site::4] for site in range(4)], COLUMNS | columns)


@pytest.mark.parametrize("death", [{"categories": [0, 1]}, {"range": [0, 1]}])
def test_events_with_other_codes_are_refused(death):
    fed = federation(lambda table: table.assign(death=table.death + 1), death=death)
    questions = (
        lambda: fed.cox("age", time="futime", event="death"),
        lambda: fed.kaplan_meier("futime", "death"),
        lambda: fed.glm("death ~ age", family="binomial"),
    )
    for ask in questions:
        with pytest.raises(VeilfedError, match=r"'death'.* is outside the column's"):
            ask()


def test_a_stray_code_only_counts_as_missing():
    fed = federation(lambda table: table.assign(death=table.death.where(table.index > 3, 9)))
    assert not fed.glm("death ~ age", family="binomial").declined


def test_follow_up_time_is_no_input_by_default():
    summary = federation().train({"rounds": 2, "task": {"label": "death"}})
    assert list(veilfed.load_encoder(summary.folder).feature_names_in_) == ["age", "arm"]


def test_the_forecast_of_a_description_is_near_what_comes():
    fed = federation()
    table = fed.crosstab("arm", "death", epsilon=1).table
    forecast = repr(fed.crosstab("arm", "death", epsilon=1, forecast=True))
    usual = float(re.search(r"in points +±([\d.]+)", forecast)[1])
    assert usual == pytest.approx((table.high - table.low).median() / 2, rel=0.15)
    assert "A mean" in repr(fed.describe(by="arm", forecast=True))
    curves = repr(fed.kaplan_meier("futime", "death", where="age > 80", forecast=True))
    assert "survives" in curves and "filter is not counted" in curves
