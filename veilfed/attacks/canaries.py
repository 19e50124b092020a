"""A lower bound on epsilon, from worst-case records sent through a real run.

Each canary is a record whose huge gradient points along a weight of its own, and a coin decides
whether the site holds it. Weights get independent noise, so one run is as many trials as there
are canaries, and each trial spans every release that the site's budget allows. Where the
plan scores the same records, each canary also has a count of its own in those releases.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dp.gate import Spend
from dp.mechanism import Mechanism
from dp.queries import RowVectors
from dp.randomness import Randomness
from dp.terms import Terms
from veilfed.attacks.bounds import Guesses, gaussian_bound, plain_bound
from veilfed.attacks.choices import Attack, Unfit
from veilfed.attacks.observed import ObservedSimulation
from veilfed.data.records import Records
from veilfed.plan.loading import load_plan
from veilfed.plan.plan import Plan
from veilfed.plan.quorum import Quorum
from veilfed.simulation.partitions import SimulatedData
from veilfed.simulation.simulation import Simulation, declared_size
from veilfed.workloads.base import Contribution, Signals, Turn
from veilfed.workloads.memory import Arrays
from veilfed.workloads.training.private_records import PrivateRecords
from veilfed.workloads.training.scoring import Scoring
from veilfed.workloads.training.strategies.base import Strategy
from veilfed.workloads.training.work import Average, Work

MOST_STEPS = 100_000
GRADIENT_OVER_CLIP = 100.0
# More than one, so that clipping rows in place of persons would show.
ROWS_OF_A_PERSON = 3
# These canaries set the attacker's threshold, and are left out of the count.
PRACTICE_SHARE = 0.1
SHIFT_ROUNDING = 1e-6


@dataclass(frozen=True)
class ScoreAudit:
    """The scores by themselves. Beside training, a leak in so small a share could go unseen."""

    releases: int
    claimed_epsilon: float
    lower_bound: float


@dataclass(frozen=True)
class CanaryAudit:
    site: str
    sampling_rate: float
    steps: int
    trials: int
    claimed_epsilon: float
    delta: float
    lower_bound: float
    lower_bound_without_assumption: float
    scores: ScoreAudit | None = None
    # Of a study: the most that adding one unit moved any sum, in that query's bounds.
    largest_shift: float | None = None

    @property
    def holds(self) -> bool:
        bounded = (self.largest_shift or 0) <= 1 + SHIFT_ROUNDING
        parts = (part for part in (self, self.scores) if part)
        return bounded and all(part.lower_bound <= part.claimed_epsilon for part in parts)


class _Table(nn.Module):
    """One weight for each canary. A record holds its own number."""

    def __init__(self, canaries: int) -> None:
        super().__init__()
        self.weights = nn.EmbeddingBag.from_pretrained(torch.ones(canaries, 1), freeze=False)

    def forward(self, numbers: Tensor) -> Tensor:
        return self.weights(numbers)


class _Alternating(Strategy):
    """The attacker flips the model's sign at each step and round, and with it the gradients'.

    Fresh noise is as strong either way. Noise that is used twice cancels.
    """

    def contribute(self, work: Work) -> Contribution:
        signs = [(-1) ** step for step in range(work.steps)]
        return Contribution(np.sum([s * work.gradient(s * work.model) for s in signs], axis=0))

    def apply(self, state: Arrays, average: Average) -> None:
        state["model"] = -state["model"]


class _CountEach(Scoring):
    """In place of right and wrong answers, a huge count for each canary, with alternating signs."""

    def __init__(self, cells: int) -> None:
        self._cells = cells
        self.tables: dict[str, list[np.ndarray]] = defaultdict(list)

    def signals(
        self, records: PrivateRecords, spend: Spend, turn: Turn, received: np.ndarray, *_: Any
    ) -> Signals:
        sign = (-1) ** len(self.tables[turn.site])

        def query(outputs: np.ndarray, numbers: np.ndarray) -> RowVectors:
            amounts = np.full((len(numbers), 1), sign * GRADIENT_OVER_CLIP)
            return RowVectors(amounts, numbers.astype(np.int64)[:, None])

        self.tables[turn.site].append(sign * records.score_sum(spend, received, query, self._cells))
        return {}


def check_fit(plan: Plan) -> None:
    if not plan.privacy.enabled:
        raise Unfit(Attack.CANARIES, "privacy is off, so there is no epsilon to test")
    if not plan.clips_units:
        raise Unfit(Attack.CANARIES, "a canary would be a whole site, and a run only one trial")


def cast_of(original: Simulation) -> tuple[Quorum, list[str], list[str]]:
    """The quorum and the sites of the attacked run, and those of them that do not collude.

    Where one site's noise is enough, all others may collude, and one can stand for them all.
    """
    pooled = original.job.terms.any_site.train.noise_shares > 1
    quorum = original.job.terms.quorum if pooled else Quorum(2, 2, 0)
    names = [f"site-{index}" for index in range(quorum.cohort)]
    # Counted here, since a fault in the quorum's own count is among those to be caught.
    return quorum, names, names[: quorum.min_sites - quorum.colluders if pooled else 1]


def audit_canaries(original: Simulation, canaries: int, seed: int) -> CanaryAudit:
    """Audit the terms of the smallest site, whose records are sampled most often."""
    plan, sizes = original.plan, original.job.terms.sizes
    check_fit(plan)
    audited = min(sizes, key=sizes.__getitem__)
    terms = original.job.terms.site(audited)
    if terms.cap * terms.steps > MOST_STEPS:
        raise Unfit(
            Attack.CANARIES,
            f"{audited} may take {terms.cap * terms.steps:,} steps, over the limit of "
            f"{MOST_STEPS:,}. Audit a shorter run, with --set rounds=N",
        )
    pooled = terms.train.noise_shares > 1
    quorum, names, honest = cast_of(original)

    held = Randomness.seeded(seed).derive("canaries").uniform(canaries) < 0.5
    rows = ROWS_OF_A_PERSON if plan.unit == "person" else 1
    # Every site needs a record. The others' points at a spare weight.
    sites = dict.fromkeys(names, _records(np.array([canaries]), rows))
    sites[honest[0]] = _records(np.flatnonzero(held), rows)
    declared = [declared_size(records.units) for records in sites.values()]
    size = float(np.mean(declared)) if pooled else declared[0]
    stand_in = _stand_in(plan, terms, quorum, max(1, round(terms.train.sampling_rate * size)))

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.square().sum(1) * (GRADIENT_OVER_CLIP * plan.privacy.clip / 2)

    data = SimulatedData(sites, sites[names[-1]], {}, stand_in.task)
    run = ObservedSimulation(stand_in, seed=seed, model=_Table(canaries + 1), loss=loss, data=data)
    run.training.strategy = _Alternating(run.plan, run.training.learner)
    run.training.scoring = counted = _CountEach(canaries + 1)
    # The fewest survivors bring the least noise.
    run.absent = names[quorum.min_sites :]
    sums: dict[str, Any] = defaultdict(float)

    def add(site: str, round_number: int, values: np.ndarray) -> None:
        sums[site] += values[:canaries] if round_number % 2 else -values[:canaries]

    run.on_release = add
    claim = run.play()["sites"][honest[0]]
    # The masked sum is exact, so this is what is left once the colluders subtract their own.
    scores = np.sum([sums[site] for site in honest], axis=0)
    known = np.sum([sums[site] for site in names[len(honest) : quorum.min_sites]], axis=0)
    played, alone = run.job.terms.site(honest[0]), None
    if tables := counted.tables[honest[0]]:
        assert played.validation
        counts = np.sum(tables, axis=0)[:canaries]
        bound = gaussian_bound(guess(counts, np.zeros(canaries), held), played.delta)
        alone = ScoreAudit(len(tables), played.epsilon_after(0, len(tables)) or 0.0, bound)
        # The best test weighs each part by its shift.
        parts = (
            (scores, played.train, terms.cap * terms.steps),
            (counts, played.validation, len(tables)),
        )
        scores = np.sum([_shift(mechanism, n) * _standard(x) for x, mechanism, n in parts], axis=0)
    guesses = guess(scores, known, held)
    return CanaryAudit(
        audited,
        played.train.sampling_rate,
        terms.cap * terms.steps,
        guesses.members + guesses.outsiders,
        claim["epsilon"],
        claim["delta"],
        gaussian_bound(guesses, claim["delta"]),
        plain_bound(guesses, claim["delta"]),
        alone,
    )


def _shift(mechanism: Mechanism, steps: int) -> float:
    return mechanism.sampling_rate * math.sqrt(steps) / mechanism.noise_multiplier


def _standard(values: np.ndarray) -> np.ndarray:
    return values / (values[: round(PRACTICE_SHARE * len(values))].std() or 1)


def _records(numbers: np.ndarray, rows: int) -> Records:
    numbers = numbers.repeat(rows)
    return Records(numbers[:, None], numbers.astype(np.float32), numbers if rows > 1 else None)


def _stand_in(plan: Plan, terms: Terms, quorum: Quorum, batch_size: int) -> Plan:
    """The same mechanisms, run to their cap, with nothing after them that would blur them."""
    privacy = plan.privacy.model_dump(include={"epsilon", "delta", "clip", "noise"})
    share = plan.privacy.score_share
    privacy |= {"score_share": share} if share else {"validation_share": 0}
    return load_plan(
        {
            "rounds": terms.cap,
            "task": {"kind": "regression", "range": [0, 1], "shape": [1]},
            "training": {
                "local_steps": terms.steps,
                "batch_size": batch_size,
                "learning_rate": 1.0,
                "engine": plan.training.engine,
                "device": plan.training.device,
            },
            "privacy": privacy | {"max_releases": terms.cap},
            "aggregation": {
                "strategy": "fedavg",
                "min_sites": quorum.min_sites,
                "colluders": quorum.colluders,
            },
        }
    )


def guess(scores: np.ndarray, known: np.ndarray, held: np.ndarray) -> Guesses:
    practice = round(PRACTICE_SHARE * len(scores))
    # If the colluders' noise is related to the honest sites', this removes that part too.
    slope = np.linalg.lstsq(known[:practice, None], scores[:practice])[0]
    scores = scores - slope * known
    accused, held = scores[practice:] > np.median(scores[:practice]), held[practice:]
    counts = (held, held & ~accused, ~held, ~held & accused)
    return Guesses(*(int(flags.sum()) for flags in counts))
