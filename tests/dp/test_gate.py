import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dp.accountant import Release, epsilon
from dp.errors import BudgetError, DpError, LedgerError
from dp.gate import Gate, Spend
from dp.ledger import Ledger
from dp.mechanism import Mechanism
from dp.queries import RowVectors, bounded_sum, row_masses
from dp.randomness import Randomness
from dp.terms import Terms
from protocol.keys import Identity

SITE = Identity.generate("site")
TERMS = Terms(1e-5, 3, Mechanism("train", 0.1, 2.0, 0.5), 2, Mechanism("validation", 1, 9, 1), 2)


def gate_at(path, terms=TERMS):
    return Gate(
        terms, Ledger(path / "ledger.jsonl", SITE.sign, SITE.card.verify, "test", name="run")
    )


def step(spend):
    return spend.noisy_sum(100, lambda drawn: np.zeros(4), 4)


def spent(gate, compute=step):
    with gate.release(Randomness.system()) as spend:
        return compute(spend)


def release(gate, round_number, compute=step, share=None):
    gate.enter(round_number, 1, share)
    return spent(gate, compute)


def test_a_restart_keeps_the_spend_and_the_cap(tmp_path):
    for round_number in (1, 2, 3):
        release(gate_at(tmp_path), round_number)
    gate = gate_at(tmp_path)
    assert gate.epsilon == pytest.approx(epsilon([Release("train", 0.1, 2.0, 3)], 1e-5))
    with pytest.raises(BudgetError, match="all 3 releases"):
        gate.enter(4, 1)


def test_no_attempt_is_entered_or_released_twice(tmp_path):
    with pytest.raises(DpError, match="one release"):
        spent(gate_at(tmp_path))
    release(gate_at(tmp_path), 2)
    with pytest.raises(DpError, match="one release"):
        spent(gate_at(tmp_path))
    for earlier in ((2, 1), (1, 5)):
        with pytest.raises(BudgetError, match="does not come after"):
            gate_at(tmp_path).enter(*earlier)


def test_a_computation_that_fails_still_pays(tmp_path):
    with pytest.raises(BudgetError, match="more than the 2 private steps"):
        release(gate_at(tmp_path), 1, lambda spend: [step(spend) for _ in range(3)])
    assert gate_at(tmp_path).last_spend["releases"][0]["steps"] == 2


def test_nothing_comes_out_if_the_ledger_cannot_be_written(tmp_path):
    gate = gate_at(tmp_path)
    gate.enter(1, 1)
    (tmp_path / "ledger.jsonl").unlink()
    with pytest.raises(LedgerError):
        spent(gate)


def test_validation_comes_no_more_often_than_the_terms_say(tmp_path):
    def validate(spend):
        return spend.score_sum(RowVectors(np.ones((3, 2))), np.ones(3), 2)

    gate = gate_at(tmp_path)
    with pytest.raises(BudgetError, match="no validation"):
        release(gate, 1, lambda spend: [validate(spend), validate(spend)])
    with pytest.raises(BudgetError, match="no validation"):
        release(gate, 2, validate)
    assert release(gate, 3, validate).shape == (2,)


def test_an_empty_draw_is_noised_and_counted_without_touching_records():
    spend = Spend(TERMS, None, False, Randomness.seeded(1))
    total = spend.noisy_sum(0, lambda drawn: pytest.fail("no forward pass"), 40_000)
    assert total.std() == pytest.approx(2.0 * 0.5, rel=0.02)
    assert spend.train_steps == 1


def test_steps_draw_fresh_samples_and_noise_whatever_torch_is_seeded_with():
    import torch

    draws = []

    def keep(drawn):
        draws.append(drawn.tobytes())
        return 0

    for _ in range(2):
        torch.manual_seed(0)
        spend = Spend(TERMS, None, False, Randomness.system())
        draws += [spend.noisy_sum(1000, keep, 4).tobytes() for _ in range(2)]
    assert len(set(draws)) == 8


rows = st.lists(st.tuples(st.floats(), st.integers(0, 2)), min_size=1, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(rows, min_size=2, max_size=5))
def test_one_person_moves_the_counts_by_at_most_one(persons):
    def counts(persons):
        scores, groups = np.array([row for person in persons for row in person]).T
        owners = np.repeat(np.arange(len(persons)), [len(person) for person in persons])
        rows = RowVectors(scores[:, None], groups.astype(int)[:, None])
        spend = Spend(TERMS, None, True, Randomness.seeded(1))
        return spend.score_sum(rows, row_masses(owners, len(owners)), 3)

    assert np.linalg.norm(counts(persons) - counts(persons[:-1])) <= 1 + 1e-9


@pytest.mark.parametrize("train", [TERMS.train, Mechanism("train", 1, 9, 1)])
def test_scores_of_training_records_come_when_listed_and_add_to_the_training(tmp_path, train):
    terms = Terms(1e-5, 3, train, 1, Mechanism("train", 1, 9, 1), validate_at=(2, 3))
    gate = gate_at(tmp_path, terms)

    def both(spend):
        return step(spend), spend.score_sum(RowVectors(np.full((5, 1), 7.0)), np.ones(5), 1)

    with pytest.raises(BudgetError, match="no validation"):
        release(gate, 1, both)
    for number in (2, 3):
        release(gate, number, both)
    together = epsilon([train.release(3), Release("train", 1, 9, 2)], 1e-5)
    assert gate_at(tmp_path, terms).epsilon == terms.guarantee == together
    assert together > epsilon([train.release(3)], 1e-5)


QUERIES = Terms(1e-5, 20, Mechanism("train", 1.0, 6.0, 1.0), 1)


def empty_query(spend):
    return spend.query([], np.zeros(0), 20_000, 1.0)


def test_queries_get_noise_by_their_shares_and_together_cost_the_guarantee(tmp_path):
    shares = np.random.default_rng(0).dirichlet(np.full(12, 3)).tolist()
    for number, share in enumerate(shares, 1):
        gate = gate_at(tmp_path, QUERIES)
        noise = release(gate, number, empty_query, share)
        assert noise.std() == pytest.approx(6 / (20 * share) ** 0.5, rel=0.03)
        whole = Release("train", 1.0, 6 / (20 * sum(shares[:number])) ** 0.5, 1)
        assert gate.epsilon == pytest.approx(epsilon([whole], 1e-5))
    assert gate.epsilon == pytest.approx(QUERIES.guarantee)
    for share in (1e-5, None):
        with pytest.raises(BudgetError, match="past 1"):
            gate_at(tmp_path, QUERIES).enter(13, 1, share)


def test_a_query_that_fails_keeps_its_share(tmp_path):
    with pytest.raises(ZeroDivisionError):
        release(gate_at(tmp_path, QUERIES), 1, lambda spend: 1 / 0, 0.6)
    with pytest.raises(BudgetError, match="past 1"):
        gate_at(tmp_path, QUERIES).enter(1, 2, 0.6)


@pytest.mark.parametrize("share", [0, -1, 1e-9, 1.1, float("nan"), float("inf")])
def test_a_share_out_of_range_is_refused(tmp_path, share):
    with pytest.raises(BudgetError, match="no release with a share"):
        gate_at(tmp_path, QUERIES).enter(1, 1, share)


def test_sampled_terms_allow_neither_shares_nor_queries(tmp_path):
    with pytest.raises(BudgetError, match="no release with a share"):
        gate_at(tmp_path).enter(1, 1, 0.1)
    with pytest.raises(BudgetError, match="no query"):
        release(gate_at(tmp_path), 1, empty_query)


vectors = st.tuples(*[st.floats()] * 2, *[st.integers(-1, 3)] * 2)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.lists(vectors, min_size=1, max_size=3), min_size=2, max_size=4), st.booleans())
def test_one_person_moves_a_query_by_at_most_one_whatever_the_rows_give(persons, sparse):
    def total(persons):
        rows = np.array([row for person in persons for row in person])
        owners = np.repeat(np.arange(len(persons)), [len(person) for person in persons])
        parts = (part for part in np.array_split(rows, 2) if len(part))
        chunks = [RowVectors(p[:, :2], p[:, 2:].astype(int) if sparse else None) for p in parts]
        return bounded_sum(chunks, row_masses(owners, len(rows)), 3 if sparse else 2, 0.7)

    assert np.linalg.norm(total(persons) - total(persons[1:])) <= 1 + 1e-9


def test_a_long_row_is_scaled_down_and_a_short_one_kept():
    chunks = [RowVectors(np.array([[30.0, 40.0], [1.0, 0.0], [np.nan, 1.0]]))]
    assert bounded_sum(chunks, np.ones(3), 2, 5.0) * 5 == pytest.approx([4, 4])
