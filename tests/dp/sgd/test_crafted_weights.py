"""A coordinator chooses the weights, and may choose them so that rounding matters."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from dp.sgd.batch import Batch
from dp.sgd.engine import Engine
from dp.sgd.gradients import Outer
from tests.support.sgd import WORDS, Net, cross_entropy, head, records


def test_lookups_that_cancel_within_a_person_leave_the_others_alone():
    model = nn.Sequential(nn.EmbeddingBag(WORDS, 4, mode="sum"), nn.Linear(4, 2, bias=False))
    engine = Engine(model, cross_entropy, replace(records(1, 4), targets=torch.arange(4) % 2))
    model[0].weight.data.zero_()
    model[1].weight.data = torch.tensor([[1e9] * 4, [-1e9] * 4])
    owners, targets = torch.arange(102).clamp(max=100), (torch.arange(102) == 101).long()
    batch = Batch(torch.full((102, 1), 5), targets, owners)
    others = engine.clipped_sum(batch.rows(slice(100)), 1.0)
    assert others.norm() == pytest.approx(100, rel=1e-4)
    assert (engine.clipped_sum(batch, 1.0) - others).norm() <= 1.0001


@pytest.mark.parametrize("width", [30, 4096, 50_000])
def test_a_ghost_norm_is_never_too_small_however_wide_the_layer(width):
    torch.manual_seed(0)
    gaps = torch.logspace(-4, 0, 60)
    first = (0.5 + 1.5 * torch.rand(60, 1)).expand(60, width)
    inputs = torch.stack([first, first * (1 + gaps[:, None])], 1)
    gradients = torch.tensor([[1.0], [-1.0]]).expand(60, 2, 32)
    exact = 32 * (inputs[:, 0].double() - inputs[:, 1]).square().sum(1)
    ratios = Outer(gradients, inputs).squares() / exact
    assert ratios.min() >= 1 and ratios[gaps > 0.1].max() < 1.002


def test_the_number_of_records_does_not_change_how_the_others_round():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 512), nn.Tanh(), nn.Linear(512, 128), nn.Tanh(), head(128))
    engine = Engine(model, cross_entropy, records((20,), 4))
    # The second layer adds up large terms that cancel, so its output is all rounding error.
    model[0].bias.data.fill_(50)
    terms = torch.randn(128, 256) * 1e6
    model[2].weight.data = torch.cat([terms, -terms], 1)[:, torch.randperm(512)].contiguous()
    batch = records((20,), 110)
    sums = [engine.clipped_sum(batch.rows(slice(count)), 1.0) for count in range(111)]
    assert torch.stack(sums).diff(dim=0).norm(dim=1).max() <= 1.001


def test_a_record_that_shifts_the_others_does_not_change_how_they_round():
    torch.manual_seed(0)
    model, inputs = nn.Linear(13, 2), torch.rand(300, 13)
    inputs[:, [12, 7, 9]] = inputs[:, :3]
    batch = Batch(inputs, torch.zeros(300, dtype=torch.long))
    engine = Engine(model, cross_entropy, batch.rows(slice(4)))
    # Equal columns with opposite weights: the output is all rounding error.
    terms = torch.randn(2, 3) * 1e9
    model.weight.data[:, :3], model.weight.data[:, [12, 7, 9]] = terms, -terms
    sums = [engine.clipped_sum(batch.rows(torch.arange(first, 300)), 1.0) for first in range(8)]
    assert torch.stack(sums).diff(dim=0).norm(dim=1).max() <= 1.001


def narrow(activation):
    return nn.Sequential(nn.Linear(4, 12), activation, head(12)), (4,)


PLACED_MODELS = {
    "sigmoid": lambda: narrow(nn.Sigmoid()),
    "silu": lambda: narrow(nn.SiLU()),
    "softplus": lambda: narrow(nn.Softplus()),
    "one output": lambda: (nn.Sequential(nn.Linear(32, 1), head(1)), (32,)),
    "odd widths": lambda: (nn.Sequential(nn.Linear(9, 5), nn.Linear(5, 32), head(32)), (9,)),
}


@pytest.mark.parametrize(
    ("name", "rows_per_unit"), [*((name, 1) for name in PLACED_MODELS), ("sigmoid", 3)]
)
def test_a_units_gradient_has_the_same_bits_as_the_last_of_any_number(name, rows_per_unit):
    torch.manual_seed(0)
    model, shape = PLACED_MODELS[name]()
    engine, batch = Engine(model, cross_entropy, records(shape, 4)), records(shape, 60)

    def last_alone(first, stop):
        rows = torch.arange(first * rows_per_unit, stop * rows_per_unit)
        owners = rows // rows_per_unit
        part = replace(batch.rows(rows), owners=owners, weights=(owners == stop - 1).float())
        return engine.clipped_sum(part, 1e9)

    for stop in range(12, 21):
        assert len(torch.stack([last_alone(first, stop) for first in range(12)]).unique(dim=0)) == 1


def cancelling(width, engine_for):
    """Equal inputs with opposite weights: the output is all rounding error."""
    model, inputs = nn.Sequential(nn.Linear(width, 5), nn.Tanh(), head(5)), torch.rand(300, width)
    half = width // 2
    inputs[:, -half:] = inputs[:, :half].flip(1)
    engine = engine_for(model, Batch(inputs[:4], torch.zeros(4, dtype=torch.long)))
    terms = torch.randn(5, half) * 1e7
    model[0].weight.data[:, :half], model[0].weight.data[:, -half:] = terms, -terms.flip(1)
    return engine, Batch(inputs, torch.zeros(300, dtype=torch.long))


@pytest.mark.parametrize("kind", ["tuned", "opacus"])
@pytest.mark.parametrize("width", [13, 64, 300])
def test_no_size_of_batch_lets_rounding_move_the_sum(width, kind):
    torch.manual_seed(0)
    engine, batch = cancelling(width, lambda m, example: Engine(m, cross_entropy, example, kind))
    sums = [engine.clipped_sum(batch.rows(slice(first, 300)), 1.0) for first in range(301)]
    assert torch.stack(sums).diff(dim=0).norm(dim=1).max() <= 1.001


@pytest.mark.parametrize(
    ("rounds_otherwise", "path"),
    [
        (lambda rows: torch.full((rows,), rows > 64), "the tuned path"),
        (lambda rows: torch.arange(rows) >= rows - rows % 24, "the tuned path"),
        (lambda rows: torch.arange(rows) % 2 == 1, "one record at a time"),
    ],
    ids=["in large batches", "in a last block", "in every second row"],
)
def test_a_kernel_that_rounds_by_place_is_found_on_this_machine(rounds_otherwise, path):
    def kernel(net, inputs):
        return net.f(torch.where(rounds_otherwise(len(inputs))[:, None], inputs / 3 * 3, inputs))

    torch.manual_seed(0)
    engine, batch = cancelling(
        64, lambda model, example: Engine(Net(kernel, f=model), cross_entropy, example)
    )
    assert engine.path == path
    sums = [engine.clipped_sum(batch.rows(slice(first, 100)), 1.0) for first in range(101)]
    assert torch.stack(sums).diff(dim=0).norm(dim=1).max() <= 1.001
