"""What the preflight refuses, what it sends down a slower path, and what it leaves untouched."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from dp.errors import DpError
from dp.sgd import rules
from dp.sgd.engine import Engine
from dp.sgd.repair import make_trainable
from tests.support.sgd import (
    CLASSES,
    WORDS,
    Net,
    assert_same_sum,
    cross_entropy,
    head,
    learned,
    records,
    reference_sum,
)

EXAMPLE = records((5,), 4)


def assert_exact(engine, model, shape=(5,)):
    batch = records(shape, 7, seed=1)
    assert_same_sum(engine.clipped_sum(batch, 0.1), reference_sum(model, cross_entropy, batch, 0.1))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x / x.abs().max(),
        lambda x: x / len(x),
        lambda x: x + x.roll(1, 0),
        lambda x: x + 1e-9 * x.sum(),
        lambda x: x / 1000 if x.abs().max() > 1000 else x,
    ],
)
def test_a_model_that_mixes_records_trains_one_at_a_time(mix):
    model = Net(lambda n, x: n.f(mix(x)), f=head(5))
    engine = Engine(model, cross_entropy, EXAMPLE)
    (note,) = engine.notes
    assert note.startswith("Training one record at a time, because the model lets records meet")
    assert_exact(engine, model)


@pytest.mark.parametrize("chosen", [lambda draws: draws < 0.01, lambda draws: draws > 0.99])
def test_mixing_that_a_rare_draw_switches_on_is_found(chosen):
    def mixup(net, inputs):
        return net.f(torch.where(chosen(torch.rand(len(inputs), 1)), inputs.roll(1, 0), inputs))

    assert "lets records meet" in Engine(Net(mixup, f=head(5)), cross_entropy, EXAMPLE).notes[0]


def test_packed_sequences_train_one_at_a_time():
    def forward(net, ids):
        packed = pack_padded_sequence(net.words(ids), (ids != 0).sum(1), True, False)
        return net.head(net.gru(packed)[1][-1])

    model = Net(forward, words=nn.Embedding(WORDS, 4), gru=nn.GRU(4, 5), head=head(5))
    model, _ = make_trainable(model, records(6, 4))
    engine = Engine(model, cross_entropy, records(6, 4))
    assert engine.path == "one record at a time"
    assert_exact(engine, model, 6)


def test_a_layer_without_a_rule_goes_to_opacus_with_one_line():
    custom = Net(lambda n, x: torch.einsum("bi,io->bo", x, n.w), w=learned(5, CLASSES))
    model = nn.Sequential(nn.Linear(5, 5), custom)
    engine = Engine(model, cross_entropy, EXAMPLE)
    assert engine.path == "Opacus's per-sample gradients"
    assert len(engine.notes) == 1 and "1 passes a parameter to einsum" in engine.notes[0]
    assert_exact(engine, model)


def test_dropout_that_opacus_cannot_replay_is_found_before_training():
    model = Net(lambda n, x: torch.einsum("bi,io->bo", F.dropout(x), n.w), w=learned(5, CLASSES))
    assert Engine(model, cross_entropy, EXAMPLE).path == "one record at a time"


def test_rows_reordered_between_layers_are_noticed():
    model = Net(lambda n, x: n.head(n.f(x.flip(0)).flip(0)), f=nn.Linear(5, 5), head=head(5))
    engine = Engine(model, cross_entropy, EXAMPLE)
    assert engine.path == "one record at a time"
    assert_exact(engine, model)


def test_a_wrong_rule_is_caught_behind_a_layer_that_starts_at_zero(monkeypatch):
    def doubled(call, input, *args, **kwargs):
        output = rules.layer_norm(call, input, *args, **kwargs)
        return 2 * output - output.detach()

    monkeypatch.setitem(rules.RULES, F.layer_norm, doubled)
    model = nn.Sequential(nn.LayerNorm(5), head(5))
    nn.init.zeros_(model[1].weight)
    assert "its gradient of 0." in Engine(model, cross_entropy, EXAMPLE).notes[0]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (F.cross_entropy, "one loss for each record"),
        (lambda o, t: o.square(), "one loss for each record"),
        (lambda o, t: cross_entropy(o, t) / len(t), "couples records"),
        (lambda o, t: cross_entropy(o, t) / t.bincount()[t], "couples records"),
        (lambda o, t: cross_entropy(o, t) + o.mean(), "couples records"),
        (lambda o, t: (o @ o.T).logsumexp(1), "couples records"),
        (lambda o, t: cross_entropy(o, t).detach(), "no trainable parameter"),
        (lambda o, t: cross_entropy(o, t) / 0, "not finite"),
    ],
)
def test_losses_that_cannot_be_clipped_are_refused(loss, message):
    with pytest.raises(DpError, match=message):
        Engine(head(5), loss, EXAMPLE)


def running_mean(net, inputs):
    net.mean.lerp_(inputs.detach().mean(0), 0.1)
    return inputs


def row_count(net, inputs):
    net.seen = net.seen + len(inputs)
    return inputs


def written_norm(net, inputs):
    if not net.training:
        return inputs - net.mean
    net.mean.data.lerp_(inputs.detach().mean(0), 0.1)
    return inputs


def with_plain_attribute(net):
    net.mean = torch.zeros(5)
    return net


def carried_state(net, inputs):
    outputs, net.last = inputs + net.last, inputs.detach().mean().item()
    return outputs


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(5).requires_grad_(False), "0.running_mean changes with the records"),
        (nn.BatchNorm1d(5, affine=False), "0.running_mean changes with the records"),
        (Net(running_mean, mean=torch.zeros(5)), "0.mean changes with the records"),
        (Net(row_count, seen=torch.tensor(0)), "0.seen changes with the records"),
        (Net(carried_state, last=0.0), "Layer 0 gives another output"),
        (Net(written_norm, mean=learned(5)), "0.mean changes with the records"),
        (Net(written_norm, mean=learned(5).requires_grad_(False)), "0.mean changes with the"),
        (with_plain_attribute(Net(written_norm)), "Layer 0 gives another output"),
    ],
)
def test_a_layer_that_remembers_records_is_refused_by_name(layer, message):
    with pytest.raises(DpError, match=message):
        Engine(nn.Sequential(layer, head(5)), cross_entropy, EXAMPLE)


def test_weights_that_a_lookup_changes_are_refused():
    model = nn.Sequential(nn.EmbeddingBag(WORDS, 5, max_norm=0.1), head(5))
    with pytest.raises(DpError, match=r"0\.weight changes with the records"):
        Engine(model, cross_entropy, records(6, 4))


def test_a_layer_that_limits_its_own_weights_is_accepted():
    def limited(net, inputs):
        net.f.weight.data = net.f.weight.data.renorm(2, 0, 0.25)
        return net.f(inputs)

    assert Engine(Net(limited, f=head(5)), cross_entropy, EXAMPLE).notes == []


def test_a_call_counter_is_held():
    def counted(net, inputs):
        net.calls += 1
        return net.f(inputs)

    model = Net(counted, calls=torch.tensor(3), f=head(5))
    engine = Engine(model, cross_entropy, EXAMPLE)
    assert engine.clipped_sum(records((5,), 9), 1.0).any()
    assert model.calls == 3 and "calls changes on every call" in engine.notes[0]


def test_the_preflight_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)), head(5))
    before = {name: (value.clone(), value.data_ptr()) for name, value in model.state_dict().items()}
    Engine(model, cross_entropy, EXAMPLE)
    for name, value in model.state_dict().items():
        assert torch.equal(value, before[name][0]) and value.data_ptr() == before[name][1]


@pytest.mark.parametrize(
    ("model", "message"),
    [(head(6), "fails on made-up records"), (head(5).requires_grad_(False), "no trainable")],
)
def test_a_model_that_cannot_train_is_refused(model, message):
    with pytest.raises(DpError, match=message):
        Engine(model, cross_entropy, EXAMPLE)
