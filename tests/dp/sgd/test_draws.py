"""Draws from the cipher have torch's meaning, and owe nothing to torch's generator."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dp.randomness import Randomness
from dp.sgd import objective
from dp.sgd.draws import SecretDraws
from dp.sgd.engine import Engine
from tests.support.sgd import Net, cross_entropy, encoder, head, records, then_head


def test_masks_drop_the_stated_share_and_keep_the_mean():
    with SecretDraws(Randomness.seeded(0)):
        first, second = (F.dropout(torch.ones(200_000), 0.3) for _ in range(2))
        assert F.dropout(torch.ones(9), 0.3, training=False).all()
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.09, abs=0.005)


DRAWS = {
    "channels": lambda x: F.dropout2d(x, 0.3),
    "channels, in place": lambda x: F.dropout2d(x.clone(), 0.3, inplace=True),
    "channels of sequences": lambda x: F.dropout1d(x.flatten(2), 0.3).view_as(x),
    "channels without a batch axis": lambda x: F.dropout3d(x, 0.3),
    "alpha": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "rand": lambda x: x * torch.rand(len(x), 1, 1, 1),
    "rand_like": lambda x: x * torch.rand_like(x),
    "randn": lambda x: x + torch.randn(x.shape, generator=torch.Generator()),
    "randn_like": lambda x: x + torch.randn_like(x),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.3)),
    "stochastic depth": lambda x: x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.8),
    "uniform_": lambda x: x * torch.empty_like(x).uniform_(-1, 2),
    "normal_": lambda x: x * torch.empty_like(x).normal_(1, std=0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_torchs_distribution(name):
    def moments(outputs):
        # The mean, and how the values vary together along each axis.
        return torch.cat([outputs.mean()[None], outputs.flatten(1).T.cov().flatten()])

    torch.manual_seed(0)
    inputs = torch.ones(40_000, 2, 2, 2)
    with SecretDraws(Randomness.seeded(0)):
        found = DRAWS[name](inputs)
    torch.testing.assert_close(moments(found), moments(DRAWS[name](inputs)), atol=0.04, rtol=0)


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_keeps_the_tuned_path_and_ignores_torchs_seed(monkeypatch, name):
    model = then_head(nn.Conv2d(2, 4, 1), Net(lambda _, x: DRAWS[name](x)))
    batch = records((2, 2, 2), 9)
    model(batch.inputs)
    engine = Engine(model, cross_entropy, records((2, 2, 2), 4))
    first = engine.clipped_sum(batch, 1.0, 5)
    assert engine.notes == [] and not torch.equal(first, engine.clipped_sum(batch, 1.0, 6))
    seeded_torch = objective.seeded_torch
    monkeypatch.setattr(objective, "seeded_torch", lambda seed, device: seeded_torch(1, device))
    assert torch.equal(first, engine.clipped_sum(batch, 1.0, 5)) and engine.left_out == 0


@pytest.mark.parametrize(
    "forward",
    [
        lambda n, x: n.f(x * torch.randint(1, 3, x.shape)),
        lambda n, x: n.f(x) * (random.random() < 2),
        lambda n, x: n.f(x.tanh() if torch.rand(()) < 0.1 else x),
        lambda n, x: F.linear(x, F.dropout(n.f.weight), n.f.bias),
        lambda n, x: n.f(torch.cat([n.attend(row, row, row)[0] for row in x.split(1)])),
    ],
    ids=["integers", "python's generator", "layer drop", "weight drop", "unbatched attention"],
)
def test_draws_that_are_shared_or_not_from_the_cipher_train_one_at_a_time(forward):
    model = Net(forward, f=head(4), attend=nn.MultiheadAttention(4, 2, 0.1))
    engine = Engine(model, cross_entropy, records((4,), 4))
    assert engine.path == "one record at a time" and "draws random numbers" in engine.notes[0]
    assert engine.clipped_sum(records((4,), 9), 1.0).any() and engine.left_out == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(4, 4).tril(-1).bool()},
        {"attn_mask": torch.arange(16.0).view(4, 4).cos()},
        {"enable_gqa": True},
    ],
)
def test_attention_is_torchs_when_nothing_is_dropped(options):
    query = torch.randn(2, 4, 4, 8, requires_grad=True)
    key, value = torch.randn(2, 2, 2 if "enable_gqa" in options else 4, 4, 8)
    expected = F.scaled_dot_product_attention(query, key, value, **options)
    with SecretDraws(Randomness.seeded(0)):
        found = F.scaled_dot_product_attention(query, key, value, dropout_p=1e-9, **options)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), query) for y in (found, expected)))


@pytest.mark.parametrize("kind", ["tuned", "opacus"])
def test_a_transformers_masks_follow_the_whole_seed_and_not_torch(monkeypatch, kind):
    torch.manual_seed(0)
    model, batch = then_head(nn.Dropout(0.2), encoder(dropout=0.2)), records((5, 8), 9)
    model(batch.inputs)
    engine = Engine(model, cross_entropy, records((5, 8), 4), kind)
    assert engine.notes == []
    first = engine.clipped_sum(batch, 1.0, 5)
    assert not torch.equal(first, engine.clipped_sum(batch, 1.0, 5 + 2**200))
    seeded_torch = objective.seeded_torch
    monkeypatch.setattr(objective, "seeded_torch", lambda seed, device: seeded_torch(1, device))
    assert torch.equal(first, engine.clipped_sum(batch, 1.0, 5)) and engine.left_out == 0
