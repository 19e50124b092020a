"""How wide the intervals of `evaluate` are, and how often they hold the records' exact figure.

    python benchmarks/evaluation.py [--trials 300] [--seed 1]

Each trial makes up records and a model's chances, at four sites with local noise.
The exact figure is the one that a simulation's test metrics would give for the same records.
"""

import argparse

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from dp.queries import bounded_sum, row_masses
from veilfed.agreement.agreement import Agreement
from veilfed.data.records import Records
from veilfed.data.tasks import task_for
from veilfed.plan.loading import load_plan
from veilfed.simulation.budget import stand_in_roster
from veilfed.workloads.registry import terms_of
from veilfed.workloads.studies.evaluation import evaluation_for
from veilfed.workloads.studies.state import site_noise
from veilfed.workloads.studies.study import Sum

SITES = 4
SPREAD = 1.4
# Records, the rate of events, epsilon, and the factor by which the model's log-odds are too large.
SETTINGS = [
    (1300, 60 / 1300, 3, 1.1),
    (1300, 60 / 1300, 1, 1.1),
    (5000, 0.12, 1, 1.1),
    (20_000, 0.24, 3, 1.1),
    (5000, 0.12, 3, 2.5),
]


def made_up(
    size: int, rate: float, factor: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    risks = SPREAD * rng.normal(size=size)
    level = brentq(lambda level: expit(risks + level).mean() - rate, -20, 20)
    targets = (rng.random(size) < expit(risks + level)).astype(np.int64)
    return np.column_stack([np.zeros(size), factor * (risks + level)]), targets


def trials(
    size: int, rate: float, epsilon: float, factor: float, count: int, seed: int
) -> dict[str, str]:
    task = {"classes": 2, "shape": [1], "decision_threshold": round(1.4 * rate, 2)}
    tables = {"task": task, "model": {"weights": "unread"}, "evaluation": {}}
    plan = load_plan(tables | {"privacy": {"epsilon": epsilon}})
    roster = stand_in_roster([size // SITES] * SITES)
    tally, terms = evaluation_for(plan), terms_of(Agreement.create(plan, roster, {}, seed))
    query, rng = tally.query, np.random.default_rng(seed)
    noise = site_noise(terms, query) * query.bound * SITES**0.5
    found: dict[str, list[tuple[bool, float]]] = {}
    for _ in range(count):
        outputs, targets = made_up(size, rate, factor, rng)
        records = Records({"outputs": outputs, "group": np.zeros(size, int)}, targets)
        vectors = tally.contributions(query, records, print)
        total = query.bound * bounded_sum(
            [vectors], row_masses(None, size), query.size, query.bound
        )
        total += rng.normal(0, noise, query.size)
        estimates = tally.result([Sum(query, total, noise, tuple(roster.sizes))])["overall"]
        for name, exact in task_for(plan.task).metrics(outputs, targets).items():
            if name in estimates:
                answers = found.setdefault(name, [])
                if each := estimates[name]:
                    answers.append(
                        (each["low"] <= exact <= each["high"], each["high"] - each["low"])
                    )
    return {name: _cell(answers, count) for name, answers in found.items()}


def _cell(answers: list[tuple[bool, float]], count: int) -> str:
    if not answers:
        return "too few"
    held, widths = np.transpose(answers)
    given = f" (given in {len(answers) / count:.0%})" if len(answers) < 0.995 * count else ""
    return f"±{np.median(widths) / 2:.2g}, {held.mean():.0%}{given}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    columns = [trials(*setting, options.trials, options.seed) for setting in SETTINGS]
    names = (
        f"{size:,} records, {size * rate:,.0f} events, epsilon {e}"
        + ", overconfident" * (factor > 2)
        for size, rate, e, factor in SETTINGS
    )
    print("| |", " | ".join(names), "|\n" + "|---" * (1 + len(SETTINGS)) + "|")
    for name in columns[0]:
        print(f"| `{name}` |", " | ".join(column[name] for column in columns), "|")


if __name__ == "__main__":
    main()
