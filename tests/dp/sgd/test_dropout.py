"""Dropout from the cipher has torch's meaning, and owes nothing to torch's generator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dp.randomness import Randomness
from dp.sgd import objective
from dp.sgd.dropout import SecretDropout
from dp.sgd.engine import Engine
from tests.support.sgd import cross_entropy, encoder, records, then_head


def test_masks_drop_the_stated_share_and_keep_the_mean():
    with SecretDropout(Randomness.seeded(0)):
        first, second = (F.dropout(torch.ones(200_000), 0.3) for _ in range(2))
        assert F.dropout(torch.ones(9), 0.3, training=False).all()
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.09, abs=0.005)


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
    with SecretDropout(Randomness.seeded(0)):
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
