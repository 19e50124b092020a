"""The clipped sum against a slow reference, on every kind of model and by every path."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from dp.errors import DpError
from dp.sgd.batch import Batch
from dp.sgd.engine import Engine, plain_sum
from dp.sgd.repair import make_trainable
from tests.support.sgd import (
    ORDINARY_MODELS,
    WORDS,
    Net,
    assert_same_sum,
    cross_entropy,
    head,
    records,
    reference_sum,
    then_head,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:There is a perf")

TUNED, OPACUS = "the tuned path", "Opacus's per-sample gradients"
OWNERS = torch.tensor([0, 0, 0, 1, 2, 2, 3, 4, 4])


def prepared(name, kind="tuned"):
    torch.manual_seed(0)
    build, shape = ORDINARY_MODELS[name]
    model, _ = make_trainable(build(), records(shape, 4))
    return model, Engine(model, cross_entropy, records(shape, 4), kind), shape


@pytest.mark.parametrize("name", ORDINARY_MODELS)
def test_ordinary_models_take_the_tuned_path_and_match_the_reference(name):
    model, engine, shape = prepared(name)
    assert (engine.path, engine.notes) == (TUNED, [])
    assert engine._path.rearranges, "it fell back to the slower layout"
    batch = records(shape, 9, seed=1)
    people = replace(batch, owners=OWNERS, weights=torch.linspace(0.2, 1, 9))
    for case, clip in ((batch, 0.05), (batch, 1e3), (people, 0.5), (batch.rows([3]), 0.5)):
        expected = reference_sum(model, cross_entropy, case, clip)
        assert_same_sum(engine.clipped_sum(case, clip), expected)


@pytest.mark.parametrize("name", ORDINARY_MODELS)
def test_the_opacus_engine_is_exact_or_says_that_it_fell_back(name):
    model, engine, shape = prepared(name, "opacus")
    assert len(engine.notes) == (engine.kind != "opacus")
    batch = replace(records(shape, 9, seed=1), owners=OWNERS)
    assert_same_sum(engine.clipped_sum(batch, 0.5), reference_sum(model, cross_entropy, batch, 0.5))


@pytest.mark.parametrize("name", ["cnn", "in-place residual", "tied", "lstm", "cross attention"])
def test_opacus_follows_the_weights_and_leaves_nothing_on_the_model(name):
    model, engine, shape = prepared(name, "opacus")
    assert engine.path == OPACUS
    vector_to_parameters(
        parameters_to_vector(model.parameters()).detach() * 1.5, model.parameters()
    )
    batch = records(shape, 5, seed=1)
    found = engine.clipped_sum(batch, 0.5)
    assert not any(layer._forward_hooks or layer._backward_hooks for layer in model.modules())
    assert not any(vars(value) or value.grad is not None for value in model.parameters())
    assert_same_sum(found, reference_sum(model, cross_entropy, batch, 0.5))


@pytest.mark.parametrize(
    ("build", "shape", "rows"),
    [
        (lambda: then_head(nn.Linear(300, 400), nn.Tanh(), nn.Linear(400, 200)), (300,), 600),
        (
            lambda: then_head(nn.Linear(64, 200).requires_grad_(False), nn.Linear(200, 96)),
            (5, 64),
            70,
        ),
        (
            lambda: then_head(nn.Conv2d(1, 16, 3), nn.Tanh(), nn.Conv2d(16, 64, 5, 7)),
            (1, 28, 28),
            120,
        ),
        # Patches in short runs and in dilated ones, and then a grouped convolution.
        (
            lambda: then_head(
                nn.Conv2d(3, 8, (4, 5), padding="same"),
                nn.Conv2d(8, 24, (2, 2), 2, dilation=2),
                nn.Conv2d(24, 4, 3),
            ),
            (3, 26, 26),
            40,
        ),
        (
            lambda: then_head(nn.Conv1d(3, 24, 5, 2), nn.Tanh(), nn.Conv1d(24, 64, 7, padding=3)),
            (3, 400),
            40,
        ),
        # A ghost norm's sum over more positions than there are outputs.
        (lambda: then_head(nn.Linear(64, 256), nn.Linear(256, 8)), (12, 64), 100),
    ],
)
def test_sizes_that_reach_the_fast_kernels_and_several_chunks(build, shape, rows):
    torch.manual_seed(0)
    model, _ = make_trainable(build(), records(shape, 4))
    engine = Engine(model, cross_entropy, records(shape, 4))
    batch = records(shape, rows, seed=1)
    batch.inputs[7] = torch.nan
    assert engine.path == "the tuned path" or not torch.backends.mkl.is_available()
    for each in (batch, replace(batch, owners=torch.arange(rows) // 2)):
        expected = reference_sum(model, cross_entropy, each, 1.0)
        assert_same_sum(engine.clipped_sum(each, 1.0), expected)


def test_a_person_larger_than_a_chunk_is_clipped_once():
    model, engine, shape = prepared("mlp")
    batch = replace(records(shape, 601), owners=torch.tensor([0] * 600 + [1]))
    expected = reference_sum(model, cross_entropy, batch, 0.01)
    assert_same_sum(engine.clipped_sum(batch, 0.01), expected)


def test_weights_apply_after_clipping_and_never_above_one():
    _, engine, shape = prepared("mlp")
    for weight, norm in ((0.25, 0.0025), (7.0, 0.01), (torch.nan, 0)):
        batch = replace(records(shape, 1), weights=torch.tensor([weight]))
        assert engine.clipped_sum(batch, 0.01).norm() == pytest.approx(norm, rel=1e-4)


def test_one_output_with_a_loss_of_shape_rows_by_one():
    model, loss = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 1)), nn.MSELoss(reduction="none")
    batch = Batch(torch.randn(32, 5), torch.randn(32, 1))
    engine = Engine(model, loss, batch.rows(slice(4)))
    assert_same_sum(engine.clipped_sum(batch, 0.1), reference_sum(model, loss, batch, 0.1))


def test_a_bare_squeeze_does_not_lose_a_single_record():
    layer, loss = nn.Linear(5, 1), nn.BCEWithLogitsLoss(reduction="none")
    batch = Batch(torch.randn(4, 5), torch.tensor([0.0, 1, 1, 0]))
    engine = Engine(Net(lambda n, x: n.f(x).squeeze(), f=layer), loss, batch)
    careful = Net(lambda n, x: n.f(x).squeeze(1), f=layer)
    expected = reference_sum(careful, loss, batch.rows([1]), 0.1)
    assert_same_sum(engine.clipped_sum(batch.rows([1]), 0.1), expected)


@pytest.mark.parametrize("kind", ["tuned", "opacus"])
def test_a_record_that_raises_adds_zero_and_says_nothing(kind):
    model = nn.Sequential(nn.Embedding(WORDS, 4), nn.Flatten(), head(24))
    engine, batch = Engine(model, cross_entropy, records(6, 4), kind), records(6, 5, seed=1)
    expected = reference_sum(model, cross_entropy, batch.rows([0, 2, 4]), 0.5)
    batch.inputs[1, 0], batch.targets[3] = 123456, 77
    assert_same_sum(engine.clipped_sum(batch, 0.5), expected)
    assert engine.left_out == 2
    assert_same_sum(engine.clipped_sum(batch.rows([0, 2, 4]), 0.5), expected)
    assert (engine.notes, engine.left_out) == ([], 0)


def test_a_layer_that_sees_only_some_rows_is_still_exact():
    def routed(net, inputs):
        usual = inputs[:, 0] < 50
        outputs = net.common(inputs)
        return outputs.index_add(0, usual.nonzero()[:, 0], net.expert(inputs[usual]))

    model, batch = Net(routed, common=head(5), expert=head(5)), records((5,), 6)
    engine = Engine(model, cross_entropy, records((5,), 4))
    batch.inputs[::2, 0] = 60
    assert_same_sum(engine.clipped_sum(batch, 0.1), reference_sum(model, cross_entropy, batch, 0.1))


def test_running_out_of_memory_stops_the_step():
    def greedy(net, inputs):
        torch.empty(2**60 if len(inputs) == 20 else 1, dtype=torch.uint8)
        return net.f(inputs)

    engine = Engine(Net(greedy, f=head(5)), cross_entropy, records((5,), 4))
    with pytest.raises(DpError, match="out of memory"):
        engine.clipped_sum(records((5,), 20), 1.0)


def test_an_empty_batch_sums_to_zero():
    _, engine, shape = prepared("text transformer")
    assert not engine.clipped_sum(records(shape, 0), 1.0).any()


@pytest.mark.parametrize(
    ("batch", "clip", "message"),
    [
        (records((5,), 3), 0.0, "positive"),
        (records((5,), 3), float("nan"), "positive"),
        (records((6,), 3), 1.0, "was checked on"),
        (replace(records((5,), 3), owners=torch.tensor([0, 1, 0])), 1.0, "not sorted"),
    ],
)
def test_bad_arguments_are_refused(batch, clip, message):
    with pytest.raises(DpError, match=message):
        prepared("mlp")[1].clipped_sum(batch, clip)


def test_dropout_follows_the_seed_alone_also_in_two_threads():
    model = nn.Sequential(nn.Linear(5, 32), nn.Dropout(0.5), head(32))
    batch, state = records((5,), 40), torch.get_rng_state()
    engines = [Engine(copy.deepcopy(model), cross_entropy, records((5,), 4)) for _ in range(2)]
    assert engines[0].path == TUNED

    def sums(engine):
        return torch.stack([engine.clipped_sum(batch, 1.0, seed) for seed in range(50)])

    expected = sums(engines[0])
    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(found, expected) for found in pool.map(sums, engines))
    assert len(expected.unique(dim=0)) == 50
    assert not torch.equal(engines[0].clipped_sum(batch, 1.0), engines[0].clipped_sum(batch, 1.0))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_plain_sum_is_the_unclipped_sum():
    model, _, shape = prepared("cnn")
    batch = replace(records(shape, 9), owners=OWNERS, weights=torch.linspace(0.2, 1, 9))
    expected = reference_sum(model, cross_entropy, batch, 1e9)
    assert_same_sum(plain_sum(model, cross_entropy, batch), expected)


def test_the_plain_sum_leaves_nothing_in_the_buffers():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)), head(5))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    before = copy.deepcopy(model.state_dict())
    assert plain_sum(model, cross_entropy, records((5,), 9)).any()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [True, False])
def test_distilbert_takes_the_tuned_path(lora):
    from peft import LoraConfig, get_peft_model
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}
    model = DistilBertForSequenceClassification(
        DistilBertConfig(vocab_size=WORDS, max_position_embeddings=12, num_labels=3, **sizes)
    )
    if lora:
        adapters = LoraConfig(r=2, target_modules=["q_lin", "v_lin"], init_lora_weights=False)
        model = get_peft_model(model, replace(adapters, task_type="SEQ_CLS"))

    def texts(length, rows):
        ids = records(length, rows)
        return Batch(
            {"input_ids": ids.inputs, "attention_mask": (ids.inputs != 0).long()}, ids.targets
        )

    def loss(outputs, targets):
        return F.cross_entropy(outputs.logits, targets, reduction="none")

    # As many tokens as rows: the position embedding must not be mistaken for a batch.
    model, _ = make_trainable(model, texts(8, 4))
    engine = Engine(model, loss, texts(8, 4))
    assert (engine.path, engine.notes) == (TUNED, [])
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    batch = texts(8, 8)
    assert_same_sum(engine.clipped_sum(batch, 0.1), reference_sum(model, loss, batch, 0.1))


def test_common_models_import_neither_opacus_nor_the_compiler():
    script = (
        "import sys, torch; from dp.sgd.engine import Batch, Engine; import dp.sgd.repair\n"
        "nn = torch.nn; batch = Batch(torch.rand(4, 1, 5, 5), torch.arange(4))\n"
        "model = nn.Sequential(nn.Conv2d(1, 4, 5), nn.GroupNorm(1, 4), nn.Flatten())\n"
        "Engine(model, nn.CrossEntropyLoss(reduction='none'), batch).clipped_sum(batch, 1)\n"
        "print(sorted({'opacus', 'sympy', 'torch._dynamo'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_opacus_engine_clips_with_opacus_whatever_the_records_are(monkeypatch):
    model, engine, shape = prepared("mlp", "opacus")
    batch = replace(records(shape, 604), owners=torch.tensor([0] * 600 + [1, 2, 2, 3]))
    batch.inputs[600] = torch.nan
    expected = reference_sum(model, cross_entropy, batch, 0.01)
    assert_same_sum(engine.clipped_sum(batch, 0.01), expected)
    honest = DPOptimizer.clip_and_accumulate

    def halved(optimizer):
        optimizer.max_grad_norm /= 2
        honest(optimizer)

    monkeypatch.setattr(DPOptimizer, "clip_and_accumulate", halved)
    assert_same_sum(engine.clipped_sum(batch, 0.01), expected / 2)


def test_opacus_clips_a_very_long_gradient_to_the_bound():
    model = nn.Linear(4_000_000, 3, bias=False)
    batch = Batch(torch.full((1, 4_000_000), 1e-3), torch.zeros(1, dtype=torch.long))
    total = Engine(model, cross_entropy, batch, "opacus").clipped_sum(batch, 1.0)
    assert total.double().norm() == pytest.approx(1, abs=1e-4)
