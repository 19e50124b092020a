"""Random models: the sum is the reference's, and no single unit moves it by more than the clip."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dp.sgd.batch import Batch
from dp.sgd.engine import Engine
from dp.sgd.gradients import MOST_ERROR, Outer, squared_norms
from dp.sgd.repair import make_trainable
from tests.support.sgd import (
    ORDINARY_MODELS,
    WORDS,
    assert_same_sum,
    cross_entropy,
    encoder,
    records,
    reference_sum,
    then_head,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

EXTREMES = [torch.nan, torch.inf, -torch.inf, 3e38, 1e30, 1e19, 1e15, -1e9, 1e4, 1e-30, 0.0]
# Rounding in float32, of the clip and of the sum of the others.
SLACK = 1e-4

activations = st.sampled_from([nn.Tanh, nn.GELU, nn.Sigmoid, lambda: nn.LeakyReLU(inplace=True)])


@st.composite
def image_models(draw):
    axes = draw(st.sampled_from([1, 2]))
    channels, layers = draw(st.sampled_from([1, 2, 4])), []
    shape = (channels, *(draw(st.integers(5, 40 if axes == 1 else 12)) for _ in range(axes)))
    for _ in range(draw(st.integers(1, 3))):
        outputs, kernel = draw(st.sampled_from([2, 4, 16])), draw(st.integers(1, 4))
        stride, dilation = draw(st.integers(1, 2)), draw(st.integers(1, 2))
        padding = "same" if stride == 1 else dilation * kernel // 2
        groups = draw(st.sampled_from([1, min(channels, outputs)]))
        convolution = (nn.Conv1d, nn.Conv2d)[axes - 1]
        bias = draw(st.booleans())
        layers.append(
            convolution(channels, outputs, kernel, stride, padding, dilation, groups, bias)
        )
        if outputs == 16 and draw(st.booleans()):
            layers.append(nn.GroupNorm(2, outputs))
        layers.append(draw(activations)())
        channels = outputs
    return layers, shape


@st.composite
def vector_models(draw):
    start = draw(st.sampled_from(["flat", "sequence", "tokens", "bag"]))
    padding, length = draw(st.sampled_from([None, 0])), draw(st.integers(1, 9))
    layers, shape = [], (8,) if start == "flat" else (length, 8)
    if start == "tokens":
        layers, shape = [nn.Embedding(WORDS, 8, padding)], length
    if start == "bag":
        mode = draw(st.sampled_from(["sum", "mean"]))
        layers, shape = [nn.EmbeddingBag(WORDS, 8, mode=mode, padding_idx=padding)], length
    if start in ("sequence", "tokens") and draw(st.booleans()):
        layers.append(encoder())
    repeated = nn.Linear(8, 8)
    for _ in range(draw(st.integers(0, 3))):
        width = draw(st.sampled_from([3, 48]))
        wide = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8, bias=False))
        layers += [draw(st.sampled_from([repeated, wide, nn.LayerNorm(8)])), draw(activations)()]
    return layers, shape


def assert_bounded(engine, batch, owner, clip):
    """Compare the sums with and without one owner's rows. Returns how far the sum moved."""
    others = (batch.owners != owner).nonzero().flatten()
    without = replace(batch.rows(others), owners=batch.owners[others])
    moved = (engine.clipped_sum(batch, clip) - engine.clipped_sum(without, clip)).norm()
    assert moved <= clip * (1 + SLACK)
    return moved


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    model=image_models() | vector_models(),
    frozen=st.sets(st.integers(0, 9), max_size=2),
    rows=st.lists(st.integers(1, 3), min_size=1, max_size=6),
    clip=st.sampled_from([0.01, 1.0, 30.0]),
    extreme=st.sampled_from(EXTREMES),
    whole_row=st.booleans(),
    seed=st.integers(0, 999),
)
def test_random_models(model, frozen, rows, clip, extreme, whole_row, seed):
    layers, shape = model
    model = then_head(*layers)
    torch.manual_seed(seed)
    for index, parameter in enumerate(list(model.parameters())[:-2]):
        nn.init.normal_(parameter, std=0.4).requires_grad_(index not in frozen)
    model, _ = make_trainable(model, records(shape, 4))
    engine = Engine(model, cross_entropy, records(shape, 4))
    # Other builds of torch may round by a row's place, and must then take another path.
    assert engine.path == "the tuned path" or not torch.backends.mkl.is_available()
    owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(rows))
    batch = replace(records(shape, sum(rows), seed), owners=owners)
    expected = reference_sum(model, cross_entropy, batch, clip)
    # A ghost norm's square is raised by its worst rounding error, and the unit clipped that much.
    assert_same_sum(engine.clipped_sum(batch, clip), expected, MOST_ERROR / 2 + SLACK)

    row = seed % len(batch)
    assert_bounded(engine, batch, owners[row], clip)
    if batch.inputs.is_floating_point():
        batch.inputs[row].view(-1)[: None if whole_row else 1] = extreme
    else:
        batch.inputs[row] = WORDS - 1 if whole_row else WORDS
    assert_bounded(engine, batch, owners[row], clip)


@pytest.mark.parametrize(
    "name", [name for name, (_, shape) in ORDINARY_MODELS.items() if isinstance(shape, tuple)]
)
def test_extreme_records_on_awkward_models(name):
    torch.manual_seed(0)
    build, shape = ORDINARY_MODELS[name]
    model, _ = make_trainable(build(), records(shape, 4))
    engine = Engine(model, cross_entropy, records(shape, 4))
    for extreme in EXTREMES:
        batch = replace(records(shape, 5), owners=torch.arange(5))
        batch.inputs[2] *= extreme
        assert_bounded(engine, batch, 2, 0.1)


@pytest.mark.parametrize("kind", ["tuned", "opacus"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "in-place residual", "folded batch"])
def test_a_nan_record_adds_exactly_zero(name, kind):
    build, shape = ORDINARY_MODELS[name]
    model, _ = make_trainable(build(), records(shape, 4))
    engine, batch = Engine(model, cross_entropy, records(shape, 4), kind), records(shape, 5)
    silenced = engine.clipped_sum(replace(batch, weights=torch.tensor([1.0, 1, 0, 1, 1])), 0.1)
    batch.inputs[2] = torch.nan
    assert silenced.any()
    assert torch.equal(engine.clipped_sum(batch, 0.1), silenced) and engine.left_out == 1


def test_tokens_that_nearly_cancel_cannot_slip_past_the_clip():
    torch.manual_seed(0)
    gradients = torch.randn(200, 1, 30) * torch.tensor([[1.0], [-1.0]])
    inputs = torch.randn(200, 1, 30) * 1e4 + torch.randn(200, 2, 30)
    exact = (gradients.double().mT @ inputs.double()).square().sum((1, 2))
    assert (Outer(gradients, inputs).squares() >= exact).all()


def test_a_tiny_factor_of_a_huge_one_is_not_lost():
    gradients, inputs = torch.full((1, 1, 4), 1e-24), torch.full((1, 1, 4), 1e18)
    assert Outer(gradients, inputs).squares() >= 16e-12


def test_long_norms_keep_their_precision():
    values = torch.full((1, 10_000_001), 0.1)
    assert squared_norms(values).item() == pytest.approx(100_000.01, rel=SLACK)


def test_a_huge_target_is_clipped():
    model, loss = nn.Linear(3, 1), nn.MSELoss(reduction="none")
    batch = Batch(torch.randn(32, 3), torch.randn(32, 1), torch.arange(32))
    engine = Engine(model, loss, batch.rows(slice(4)))
    batch.targets[5] = 1e12
    assert assert_bounded(engine, batch, 5, 1.0) == pytest.approx(1.0, rel=SLACK)
