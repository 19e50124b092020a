"""Formulas are parsed, and nothing in them is ever run."""

import pytest

from veilfed.errors import VeilfedError
from veilfed.plan.formula import parse_formula
from veilfed.plan.loading import load_plan


def terms(text):
    return [":".join(factor.name for factor in term) for term in parse_formula(text).terms]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("y ~ a*b + c", ["a", "b", "c", "a:b"]),
        ("y~(a + b):c + c:a + 1", ["a:c", "b:c"]),
        ("a * b * c", ["a", "b", "c", "a:b", "a:c", "b:c", "a:b:c"]),
        ("y ~ a:a + a", ["a"]),
        ("~ flc.grp + lambda + `blood type (+/-)`", ["flc.grp", "lambda", "blood type (+/-)"]),
        ("log(y) ~ log(dose) + C(stage) + log", ["log(dose)", "C(stage)", "log"]),
        ("y ~ 1", []),
    ],
)
def test_terms(text, wanted):
    assert terms(text) == wanted


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("y ~ __import__('os')", "calls '__import__', which is unknown"),
        ("y ~ a - 1", "cannot remove"),
        ("y ~ 0 + a", "cannot remove"),
        ("y ~ a ** 2", "out of place"),
        ("y ~ a +", "ends too soon"),
        ("y ~ (a", "ends too soon"),
        ("y z ~ a", "out of place"),
        ("y ~ a ~ b", "out of place"),
        ("y ~ log(y)", "both sides"),
        ("Surv(days, died) ~ a", "as time and event"),
        ("a + b", "needs an outcome"),
        ("y ~ " + "(" * 2000, "at most 10 deep"),
        ("y ~ " + " * ".join(f"x{at}" for at in range(40)), "at most 100 terms"),
        ("y ~ " + "a" * 20_000, "at most 10,000 characters"),
    ],
    ids=lambda value: value[:24],
)
def test_a_plan_with_a_bad_formula_is_refused(text, reason):
    task = {"columns": {"a": {"range": [0, 1]}}}
    with pytest.raises(VeilfedError, match=reason):
        load_plan({"task": task, "study": {"name": "glm", "formula": text}})
