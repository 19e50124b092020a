"""A trace finds every way in which records can meet, also those that made-up ones never take."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dp.sgd.draws import SAME_DRAWS, SecretDraws
from dp.sgd.engine import Engine
from dp.sgd.tracing import trace
from tests.support.sgd import (
    APART,
    MEETING,
    Net,
    assert_same_sum,
    cross_entropy,
    head,
    records,
    reference_sum,
    through,
)

EXAMPLE = replace(records((6,), 4), inputs=torch.rand(4, 6))


def objection(step, rows=5):
    model = through(step)
    return trace(model, lambda batch: model(batch.inputs), records((6,), rows)).objection


@pytest.mark.parametrize("name", APART)
def test_what_stays_within_a_row_passes(name):
    assert objection(APART[name]) is None


@pytest.mark.parametrize("name", MEETING)
def test_what_lets_rows_meet_does_not(name):
    assert objection(MEETING[name])


def moved_by_one(engine, batch, row):
    """How far adding that row moves the sum, in clips."""
    others = batch.rows([at for at in range(len(batch)) if at != row])
    return (engine.clipped_sum(batch, 0.01) - engine.clipped_sum(others, 0.01)).norm() / 0.01


@pytest.mark.parametrize("kind", ["tuned", "opacus"])
@pytest.mark.parametrize(("name", "value"), [("sign check", -0.5), ("byte check", 200)])
def test_a_look_at_the_whole_batch_moves_the_sum_by_one_clip(name, value, kind):
    torch.manual_seed(0)
    engine = Engine(through(MEETING[name]), cross_entropy, EXAMPLE, kind)
    batch = replace(records((6,), 100), inputs=torch.rand(100, 6))
    batch.inputs[40, 0] = value
    assert moved_by_one(engine, batch, 40) == pytest.approx(1, abs=1e-3)
    assert engine.kind == {"tuned": "autograd", "opacus": "opacus"}[kind]
    assert "(sgd.py, line " in engine.notes[0]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    apart=st.lists(st.sampled_from(list(APART)), max_size=3),
    meeting=st.lists(st.sampled_from(list(MEETING)), max_size=2),
    kind=st.sampled_from(["tuned", "opacus"]),
    odd=st.sampled_from([-0.5, 200, 1e6, torch.nan]),
    rows=st.integers(2, 40),
    random=st.randoms(use_true_random=False),
)
def test_random_models_with_batch_wide_reductions_and_branches(
    apart, meeting, kind, odd, rows, random
):
    torch.manual_seed(rows)
    steps = [APART[name] for name in apart] + [MEETING[name] for name in meeting]
    random.shuffle(steps)
    engine = Engine(through(*steps), cross_entropy, EXAMPLE, kind, usual_rows=16)
    assert (engine.path == "one record at a time") == bool(meeting)
    batch, row = replace(records((6,), rows), inputs=torch.rand(rows, 6)), random.randrange(rows)
    batch.inputs[row, random.randrange(6)] = odd
    assert moved_by_one(engine, batch, row) <= 1.001


def test_weights_that_steer_the_code_are_not_trusted():
    def gated(net, inputs):
        return net.f(inputs - inputs.mean(0) if net.f.bias.sum() > 100 else inputs)

    model = Net(gated, f=head(6))
    engine = Engine(model, cross_entropy, EXAMPLE)
    model.f.bias.data += 100
    batch = records((6,), 30)
    batch.inputs[3] = 1e3
    assert moved_by_one(engine, batch, 3) <= 1.001


def test_a_size_of_batch_at_which_records_meet_is_not_used():
    def large_only(inputs):
        return inputs / 255 if len(inputs) > 70 and (inputs > 100).any() else inputs

    engine, batch = Engine(through(large_only), cross_entropy, EXAMPLE), records((6,), 100)
    batch.inputs[3] = 200
    assert moved_by_one(engine, batch, 3) <= 1.001 and engine.path == "the tuned path"


def test_a_loss_that_looks_at_the_whole_batch_runs_one_record_at_a_time():
    def loss(outputs, targets):
        return cross_entropy(-outputs if (outputs > 1e4).any() else outputs, targets)

    assert Engine(head(6), loss, EXAMPLE).path == "one record at a time"


@pytest.mark.parametrize("kind", ["tuned", "opacus"])
@pytest.mark.parametrize("place", ["attribute", "buffer", "list"])
def test_what_an_odd_record_leaves_on_the_model_reaches_no_other(place, kind):
    def sticky(net, inputs):
        if inputs.max() > 100:
            match place:
                case "attribute":
                    net.scale = -1.0
                case "buffer":
                    net.sign.data.fill_(-1)
                case "list":
                    net.seen.append(1)
        return net.f(inputs * net.scale * net.sign * (-1) ** len(net.seen))

    model = Net(sticky, f=head(6), scale=1.0, sign=torch.ones(()), seen=[])
    engine, batch = Engine(model, cross_entropy, EXAMPLE, kind), records((6,), 30)
    batch.inputs[3] = 200
    assert moved_by_one(engine, batch, 3) <= 1.001
    assert (model.scale, model.sign, model.seen) == (1, 1, [])


def test_a_count_of_calls_cannot_switch_mixing_on_later():
    def warming_up(net, inputs):
        net.calls += 1
        return net.f(inputs - inputs.mean(0) if net.calls > 200 else inputs)

    engine = Engine(Net(warming_up, f=head(6), calls=0), cross_entropy, EXAMPLE)
    batch = records((6,), 30)
    batch.inputs[3] = 1e3
    assert max(moved_by_one(engine, batch, 3) for _ in range(101)) <= 1.001


def test_the_last_batch_cannot_steer_the_next():
    def remembering(net, inputs):
        sign, net.last = -1 if (net.last > 100).any() else 1, inputs.detach()
        return net.f(sign * inputs)

    model = Net(remembering, f=head(6))
    model.last = torch.zeros(1)
    engine = Engine(model, cross_entropy, EXAMPLE)
    batch = records((6,), 30)
    batch.inputs[3] = 200
    assert moved_by_one(engine, batch, 3) <= 1.001


class Centring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0) if gradient.abs().max() > 1e3 else gradient


def with_hook(values):
    values.register_hook(lambda gradient: gradient / gradient.abs().max())
    return values


@pytest.mark.parametrize("step", [Centring.apply, with_hook])
def test_a_backward_pass_in_python_is_not_trusted(step):
    model = Net(lambda n, x: n.head(step(n.f(x))), f=nn.Linear(6, 6), head=head(6))
    assert "backward pass" in Engine(model, cross_entropy, EXAMPLE).notes[0]


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: F.cross_entropy(o, t, torch.ones(3), reduction="none", label_smoothing=0.1),
        lambda o, t: F.mse_loss(o, F.one_hot(t, 3).float(), reduction="none").sum(1),
        lambda o, t: F.binary_cross_entropy_with_logits(o[:, 0], t / 2, reduction="none"),
        lambda o, t: F.binary_cross_entropy(o[:, 0].sigmoid(), t / 2, reduction="none"),
        lambda o, t: F.smooth_l1_loss(o[:, 0], t / 2, reduction="none"),
        lambda o, t: -o.log_softmax(1)[torch.arange(len(t)), t] * torch.tensor([1.0, 2, 3])[t],
    ],
)
def test_usual_losses_keep_the_batch(loss):
    assert Engine(head(6), loss, EXAMPLE).notes == []


class Scaler:
    def __init__(self):
        self.tops = [torch.ones(())]

    def scale(self, inputs):
        self.tops[0].fill_(max(self.tops[0].item(), inputs.abs().max().item()))
        return inputs / self.tops[0].item()


@pytest.mark.parametrize("kind", ["tuned", "opacus"])
def test_what_a_helper_object_learns_of_a_record_is_forgotten(kind):
    scaler = Scaler()
    engine = Engine(
        Net(lambda n, x: n.f(n.scale(x)), f=head(6), scale=scaler.scale),
        cross_entropy,
        EXAMPLE,
        kind,
    )
    batch = records((6,), 30)
    batch.inputs[0] = 255
    without = engine.clipped_sum(batch.rows(slice(1, None)), 1.0)
    assert (engine.clipped_sum(batch, 1.0) - without).norm() <= 1.001
    assert scaler.tops[0] == 1


def shared_call(net, inputs):
    return torch.where(inputs[:, :1] < 0, net.f(net.typical), net.f(inputs))


def stacked_call(net, inputs):
    first, second = net.g(torch.cat([inputs, inputs.flip(1)])).chunk(2)
    return torch.where(inputs[:, :1] < 0, first + second, net.f(inputs))


@pytest.mark.parametrize("kind", ["tuned", "opacus"])
@pytest.mark.parametrize("forward", [shared_call, stacked_call])
def test_a_branch_that_made_up_records_never_take_gives_each_its_own_gradient(forward, kind):
    model = Net(forward, f=head(6), g=head(6), typical=torch.ones(1, 6))
    batch = records((6,), 64)
    found = Engine(model, cross_entropy, EXAMPLE, kind).clipped_sum(batch, 0.1)
    assert_same_sum(found, reference_sum(model, cross_entropy, batch, 0.1))


@pytest.mark.parametrize(
    "kept",
    [
        lambda x: torch.empty_like(x).bernoulli_(0.9),
        lambda x: torch.rand_like(x) > 0.1,
        lambda x: (0.9 + torch.rand_like(x)).floor(),
        lambda x: F.dropout(x, 0.9) > 0,
    ],
)
def test_the_checks_drop_no_branch(kept):
    with SecretDraws(SAME_DRAWS):
        assert kept(torch.ones(5)).all()
