import numpy as np
import pytest

from dp.randomness import Randomness
from tests.support.federation import Federation, SpyingNoise, site_data, small_plan
from veilfed.plan.settings import AggregationPlan
from veilfed.workloads.memory import Memory
from veilfed.workloads.training.workload import COMPRESSORS

SHAPES = [(12, 3, 5), (12,), (2, 12), ()]
SIZE = 180 + 12 + 24 + 1


def compressor(name, **options):
    made = COMPRESSORS[name](AggregationPlan(**options), SHAPES, Randomness.seeded(1))
    return made, made.start()


def vectors(count):
    return np.random.default_rng(0).normal(size=(count, SIZE)).astype(np.float32)


@pytest.mark.parametrize("name", ["random-k", "top-k", "low-rank"])
def test_packing_commutes_with_the_sum_and_unpacks_to_a_projection(name):
    packer, state = compressor(name, rank=2)
    a, b = vectors(2)
    for round_number in (1, 2, 3):
        packed = packer.pack(a, state) + packer.pack(b, state)
        assert packed.shape == (packer.size,)
        np.testing.assert_allclose(packed, packer.pack(a + b, state), atol=1e-5)
        kept = packer.unpack(packed, state)
        assert kept @ (a + b - kept) == pytest.approx(0, abs=1e-3)
        assert kept @ kept > 1
        packer.advance(packed, state, round_number)


@pytest.mark.parametrize("name", ["random-k", "top-k"])
def test_every_place_is_sent_in_the_first_pass(name):
    packer, state = compressor(name, keep=0.25)
    seen = np.zeros(SIZE)
    for round_number in range(1, 5):
        seen += packer.unpack(np.ones(packer.size), state)
        packer.advance(np.ones(packer.size), state, round_number)
    assert seen.min() >= 1


def test_top_k_then_favours_the_places_that_move():
    packer, state = compressor("top-k", keep=0.1)
    speed, owed, sent = np.where(np.arange(SIZE) < 10, 100.0, 1.0), np.zeros(SIZE), np.zeros(SIZE)
    for round_number in range(1, 41):
        owed += speed
        packed = packer.pack(owed, state)
        owed -= packer.unpack(packed, state)
        sent += packer.unpack(np.ones(packer.size), state)
        packer.advance(packed, state, round_number)
    assert sent[:10].min() > 5 * sent[10:].max()


def test_low_rank_finds_a_matrix_of_that_rank():
    packer, state = compressor("low-rank", rank=2)
    rng, (vector,) = np.random.default_rng(1), vectors(1)
    vector[:180] = (rng.normal(size=(12, 2)) @ rng.normal(size=(2, 15))).ravel()
    packer.advance(packer.pack(vector, state), state, 1)
    np.testing.assert_allclose(packer.unpack(packer.pack(vector, state), state), vector, atol=1e-4)
    assert packer.size == 2 * (12 + 15) + 12 + 24 + 1


def three_equal_sites(tmp_path, **overrides):
    plan = small_plan(aggregation__strategy="fedavg", **overrides)
    federation = Federation(tmp_path, plan, site_data(sizes=(200, 200, 200), features=40))
    spy = SpyingNoise(federation.job)
    federation.run()
    moved = federation.model() - federation.job.workload.learner.start()
    return federation, moved, [each.update for each in spy.sent]


@pytest.mark.parametrize("bits", [32, 16, 8])
@pytest.mark.parametrize("name", ["none", "random-k", "top-k", "low-rank"])
def test_nothing_is_lost_what_is_not_in_the_model_is_carried(tmp_path, name, bits):
    federation, moved, updates = three_equal_sites(
        tmp_path, aggregation__compression=name, aggregation__bits=bits, aggregation__rank=1
    )
    memories = [Memory.load(tmp_path / "sites" / site) for site in federation.sites]
    carried = sum(memory.site.get("carried", 0) for memory in memories)
    np.testing.assert_allclose(moved + carried / 3, sum(updates) / 3, atol=1e-5)
    uploads = {len(reply.payload) for _, _, reply in federation.received} - {0}
    assert max(uploads) <= bits // 8 * federation.job.workload.compressor.size + 12


def test_sign_votes_move_each_weight_the_majoritys_way(tmp_path):
    _, moved, updates = three_equal_sites(
        tmp_path, rounds=1, aggregation__compression="sign", aggregation__sign_step=0.25
    )
    np.testing.assert_allclose(moved, 0.25 * np.sign(sum(map(np.sign, updates))), atol=1e-6)
