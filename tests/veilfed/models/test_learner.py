import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from dp.errors import DpError
from tests.support.models import learner_for, nearby, plan_for, random_records, write_code
from tests.support.sgd import MEETING, Net
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.models.learner import TorchLearner


def small_net(*middle):
    return nn.Sequential(nn.Linear(5, 4), *middle, nn.Tanh(), nn.Linear(4, 3))


class Calling(nn.Module):
    """A linear layer, used as the test says."""

    def __init__(self, forward, outputs=3):
        super().__init__()
        self.layer, self.run = nn.Linear(5, outputs), forward

    def forward(self, x):
        return self.run(self, x)


def at_weights(module, vector):
    module = copy.deepcopy(module)
    nn.utils.vector_to_parameters(torch.tensor(vector), module.parameters())
    return module


def flat_gradient(module, value):
    return torch.cat([g.flatten() for g in torch.autograd.grad(value, module.parameters())]).numpy()


@pytest.mark.parametrize("clip", [None, 0.3])
@pytest.mark.parametrize("persons", [None, np.array([4, 4, 7, 9, 9, 9])])
def test_the_gradient_sum_matches_plain_autograd(clip, persons):
    net, weights = small_net(), np.array([0.5, 1.0, 0.25])
    learner = learner_for(net, task={"class_weights": list(weights)})
    at, rows = nearby(learner), random_records()
    records, plain, expected = Records(rows.inputs, rows.targets, persons), at_weights(net, at), 0
    for unit in range(records.units):
        own = records.select_units(np.array([unit]))
        loss = F.cross_entropy(plain(torch.tensor(own.inputs)), torch.tensor(own.targets))
        gradient = flat_gradient(plain, loss)
        scale = min(1, clip / np.linalg.norm(gradient)) if clip else 1
        expected = expected + gradient * scale * weights[own.targets].mean()
    np.testing.assert_allclose(learner.gradient_sum(at, records, clip, 0), expected, atol=1e-5)


def test_outputs_losses_and_backpropagation_match_plain_torch():
    net = small_net(nn.Dropout(0.5))
    learner, records = learner_for(net), random_records(count=5000)
    at = nearby(learner)
    plain = at_weights(net, at).eval()
    outputs = plain(torch.tensor(records.inputs))
    losses = F.cross_entropy(outputs, torch.tensor(records.targets), reduction="none")
    np.testing.assert_allclose(learner.outputs(at, records), outputs.detach(), atol=1e-5)
    np.testing.assert_allclose(learner.losses(at, records), losses.detach(), atol=1e-5)
    given = np.random.default_rng(0).normal(size=outputs.shape) / len(records)
    expected = flat_gradient(plain, (outputs * torch.tensor(given)).sum())
    np.testing.assert_allclose(learner.backpropagate(at, records, given), expected, atol=1e-5)
    assert learner.outputs(at, records.select_rows(slice(0))).shape == (0, 3)


def test_the_seed_alone_decides_the_start():
    starts = []
    for torch_seed, seed in [(1, 5), (2, 5), (1, 6)]:
        torch.manual_seed(torch_seed)
        starts.append(learner_for(seed=seed).start().tobytes())
    assert starts[0] == starts[1] != starts[2]


def test_the_callers_module_and_generator_are_left_alone():
    net = small_net(nn.BatchNorm1d(4), nn.Dropout(0.5))
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    learner, records = learner_for(net, freeze=["0"]), random_records()
    records = learner.prepare(records)
    for clip in (None, 1.0):
        learner.gradient_sum(nearby(learner), records, clip, 3)
    learner.outputs(nearby(learner), records)
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    assert type(net[1]) is nn.BatchNorm1d
    assert net[0].weight.requires_grad


def test_dropout_follows_the_seed_also_after_an_evaluation():
    learner, records = learner_for(small_net(nn.Dropout(0.5))), random_records()
    first = learner.gradient_sum(learner.start(), records, 1.0, 1)
    learner.outputs(learner.start(), records)
    again, other = (learner.gradient_sum(learner.start(), records, 1.0, s) for s in (1, 2))
    assert first.tobytes() == again.tobytes() != other.tobytes()
    assert learner.is_random
    assert not learner_for(small_net()).is_random


def test_a_copy_has_its_own_weights_and_gives_the_same_bits():
    learner, records = learner_for(small_net(), freeze=["0"]), random_records()
    twin, at = learner.copy(), nearby(learner)
    assert twin._parameters[0].data_ptr() != learner._parameters[0].data_ptr()
    sums = [one.gradient_sum(at, one.prepare(records), 1.0, 0).tobytes() for one in (learner, twin)]
    assert sums[0] == sums[1]


def test_the_layout_covers_the_trainable_tensors():
    layout = learner_for(small_net(nn.LayerNorm(4)), freeze=["0.weight", "3.b*"]).layout
    assert [(s.name, s.start, s.stop, s.is_norm) for s in layout] == [
        ("0.bias", 0, 4, False),
        ("1.weight", 4, 8, True),
        ("1.bias", 8, 12, True),
        ("3.weight", 12, 24, False),
    ]


def test_bytes_are_scaled_and_the_records_stay_as_they_were():
    learner = learner_for(small_net())
    x, y = np.arange(0, 250, 25, dtype=np.uint8).reshape(2, 5), np.array([0, 1])
    x.flags.writeable = False
    found, expected = (learner.outputs(learner.start(), Records(v, y)) for v in (x, x / 255))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.layer(x - x.mean(0) / 2),
        lambda self, x: self.layer(F.dropout(x)),
        lambda self, x: self.layer(x + torch.empty_like(x).exponential_()),
    ],
    ids=["mixing", "dropout", "other draws"],
)
def test_a_record_cannot_change_anothers_output(forward):
    learner, records = learner_for(Calling(forward)), random_records()
    outputs = learner.outputs(learner.start(), records)
    fewer = learner.outputs(learner.start(), records.select_rows(slice(1, None)))
    np.testing.assert_array_equal(outputs[1:], fewer)


@pytest.mark.parametrize(
    ("shape", "name"),
    [((13,), "linear"), ((21,), "mlp"), ((784,), "mlp"), ((9, 9), "cnn"), ((3, 13, 13), None)],
)
def test_an_outputs_bits_depend_on_neither_the_number_of_rows_nor_its_place(shape, name):
    learner, records = learner_for(shape=shape, name=name), random_records(shape, count=150)
    at = nearby(learner)
    together = learner.outputs(at, learner.prepare(records))
    for rows in (slice(0, 1), slice(7, 9), slice(3, 8), slice(1, 150)):
        part = learner.outputs(at, learner.prepare(records.select_rows(rows)))
        np.testing.assert_array_equal(part, together[rows])


def test_a_record_that_raises_gets_nan_and_harms_no_other():
    def picky(self, x):
        if (x == 77).any():
            raise ValueError("a secret")
        return self.layer(x).squeeze()

    learner, records = learner_for(Calling(picky)), random_records()
    expected = learner.outputs(learner.start(), records)
    records.inputs[2, 0], expected[2] = 77, np.nan
    np.testing.assert_allclose(learner.outputs(learner.start(), records), expected, atol=1e-6)


def test_a_buffer_that_learns_only_in_evaluation_is_refused():
    def remembering(self, x):
        if not self.training:
            self.seen = x.mean(0)
        return self.layer(x)

    net = Calling(remembering)
    net.register_buffer("seen", torch.zeros(5))
    with pytest.raises(DpError, match="seen changes with the records"):
        learner_for(net)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9, 3), nn.Linear(2, 3)

    def forward(self, ids, values):
        return {"logits": self.table(ids).mean(1) + self.layer(values)}


def test_named_inputs_get_the_types_that_the_model_takes():
    net, rng = TwoInputs(), np.random.default_rng(0)
    learner = learner_for(net, {"ids": (4,), "values": (2,)})
    ids, values = rng.integers(9, size=(6, 4), dtype=np.int32), rng.normal(size=(6, 2))
    records = Records({"ids": ids, "values": values}, rng.integers(3, size=6))
    logits = net(torch.tensor(ids), torch.tensor(values).float())["logits"]
    loss = F.cross_entropy(logits, torch.tensor(records.targets), reduction="sum")
    found = learner.gradient_sum(learner.start(), records, 1e6, 0)
    np.testing.assert_allclose(found, flat_gradient(net, loss), atol=1e-5)


def test_one_logit_serves_two_classes():
    net = Calling(lambda self, x: self.layer(x).squeeze(-1), outputs=1)
    learner, records = learner_for(net, task={"classes": 2}), random_records(classes=2)
    logits, targets = net(torch.tensor(records.inputs)), torch.tensor(records.targets).float()
    expected = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").detach()
    np.testing.assert_allclose(learner.losses(learner.start(), records), expected, atol=1e-6)


def test_a_model_that_gives_probabilities_is_noticed():
    assert "softmax" in learner_for(small_net().append(nn.Softmax(1))).notes[0]
    with pytest.raises(VeilfedError, match="Remove the sigmoid"):
        net = Calling(lambda self, x: self.layer(x).sigmoid().squeeze(1), outputs=1)
        learner_for(net, task={"classes": 2})


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused():
    with pytest.raises(VeilfedError, match="TorchScript"):
        learner_for(torch.jit.script(small_net()))


def test_records_that_add_nothing_are_counted_and_reported_once(caplog):
    learner, records = learner_for(small_net()), random_records()
    records.inputs[:2] = np.nan
    for _ in range(2):
        learner.gradient_sum(learner.start(), records, 1.0, 0)
    assert learner.left_out == 2
    assert caplog.text.count("not finite on 2 ") == 1


def test_the_plans_own_loss_is_used(tmp_path):
    source = "def loss(outputs, targets):\n    return 3 * outputs[:, 0]"
    write_code(tmp_path / "mine.py", source)
    learner = TorchLearner(plan_for(folder=tmp_path, name="linear", loss="mine:loss"), 0)
    bias = learner.gradient_sum(learner.start(), random_records(), None, 0)[-3:]
    assert bias.tolist() == [18, 0, 0]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.CrossEntropyLoss(), "reduction='none'"),
        (lambda outputs, targets: outputs.softmax(0)[:, 0], "couples records"),
    ],
)
def test_a_loss_that_is_not_per_record_is_refused(loss, message):
    with pytest.raises(DpError, match=message):
        learner_for(small_net(), loss=loss)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(5, 7), r"gives shape \(4, 7\).*3 outputs"),
        (nn.Linear(6, 3), r"fails on made-up records of shape \(5,\)"),
        (nn.Linear(5, 3).requires_grad_(False), "no trainable parameter"),
        (nn.Linear, "Give a torch.nn.Module"),
    ],
)
def test_a_model_that_does_not_fit_gets_one_clear_error(module, message):
    with pytest.raises(VeilfedError, match=message):
        learner_for(module)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_a_missing_gpu_is_an_error():
    with pytest.raises(VeilfedError, match="no CUDA device"):
        TorchLearner(plan_for().with_values("training", device="cuda"), 0)


def test_the_saved_file_loads_in_plain_torch_and_repeats_bit_for_bit(tmp_path):
    def tied():
        net = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 3))
        net[2].weight = net[0].weight
        return net

    learner, records = learner_for(tied()), random_records()
    at, contents = nearby(learner), set()
    for _ in range(8):
        learner.save(at, tmp_path / "model.safetensors", {"privacy": "private"})
        contents.add((tmp_path / "model.safetensors").read_bytes())
    assert len(contents) == 1
    plain = tied().eval()
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    expected = plain(torch.tensor(records.inputs)).detach()
    np.testing.assert_allclose(learner.outputs(at, records), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_outputs_of_another_precision_are_scored(dtype):
    net, records = Calling(lambda self, x: self.layer(x).to(dtype)), random_records()
    learner, expected = learner_for(net), net.layer(torch.tensor(records.inputs)).detach()
    np.testing.assert_allclose(learner.outputs(learner.start(), records), expected, atol=0.02)
    assert np.isfinite(learner.losses(learner.start(), records)).all()


def test_scoring_that_fails_for_every_record_is_an_error_before_any_is_seen():
    net = Calling(lambda self, x: self.layer(x) / self.training)
    with pytest.raises(VeilfedError, match="made-up records in evaluation mode"):
        learner_for(net)


@pytest.mark.parametrize("name", MEETING)
def test_a_look_at_the_whole_batch_in_evaluation_changes_no_other_score(name):
    net = Net(lambda n, x: n.f(x if n.training else MEETING[name](x)), f=nn.Linear(6, 3))
    learner, records = learner_for(net, (6,)), random_records((6,), 40)
    records.inputs[:] = np.abs(records.inputs) / 10
    records.inputs[0, :2] = 200, -1
    others = learner.outputs(learner.start(), records.select_rows(slice(1, None)))
    np.testing.assert_array_equal(learner.outputs(learner.start(), records)[1:], others)


@pytest.mark.parametrize(
    ("engine", "rows_a_round", "module", "expected", "note"),
    [
        ("auto", None, small_net(), "tuned", None),
        ("auto", 5000, small_net(), "opacus", None),
        ("auto", 10**8, small_net(), "tuned", "Its sum on made-up records is Opacus's"),
        ("auto", 5000, small_net(nn.BatchNorm1d(4)), "tuned", "Opacus does not fit"),
        ("opacus", 10**8, small_net(), "opacus", None),
        ("opacus", None, small_net(nn.BatchNorm1d(4)), "tuned", "Opacus does not fit"),
        ("tuned", 5000, small_net(), "tuned", None),
    ],
)
def test_which_engine_trains_and_that_a_detour_is_announced(
    engine, rows_a_round, module, expected, note
):
    plan = plan_for().with_values("training", engine=engine)
    learner = TorchLearner(plan, 0, module, rows_a_round=rows_a_round)
    assert learner.engine == expected
    assert note in learner.notes[-1] if note else learner.notes == []


@pytest.mark.parametrize("width", [9, 13, 21])
@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_rounding_that_our_weights_hide_cannot_be_magnified_by_crafted_ones(width, scale):
    def forward(net, x):
        return net.head(1 + net.scale * (x @ net.matrix).tanh())

    records, half = random_records((width,), 300), width // 2
    records.inputs[:, -half:] = records.inputs[:, :half]
    for seed in range(4):
        torch.manual_seed(seed)
        matrix, scales = nn.Parameter(torch.randn(width, 5)), nn.Parameter(torch.full((5,), scale))
        net = Net(forward, matrix=matrix, scale=scales, head=nn.Linear(5, 3))
        learner = learner_for(net, (width,))
        at = learner.start()
        crafted, at[5 * width : 5 * width + 5] = at[: 5 * width].reshape(width, 5), 1
        crafted[:half] *= 1e7
        crafted[-half:] = -crafted[:half]
        others = learner.outputs(at, records.select_rows(slice(1, None)))
        np.testing.assert_array_equal(learner.outputs(at, records)[1:], others)


def test_padded_sequences_are_scored_in_batches_and_a_detour_is_announced():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 1)
    padded = Net(
        lambda n, x: n.f(n.layers(x, src_key_padding_mask=x[..., 0] > 9)[:, 0]),
        layers=layers,
        f=nn.Linear(8, 3),
    )
    centred = Net(lambda n, x: n.f(x if n.training else x - x.mean(0)), f=nn.Linear(5, 3))
    assert not any("Scoring one" in note for note in learner_for(padded, (4, 8)).notes)
    assert "Scoring one record at a time" in learner_for(centred).notes[-1]


def test_a_heavy_model_scores_a_few_records_in_a_small_chunk():
    learner = learner_for(nn.Sequential(nn.Linear(5, 400_001), nn.Tanh(), nn.Linear(400_001, 3)))
    records, rows = random_records(count=3), []
    hook = nn.modules.module.register_module_forward_hook(lambda _, x, y: rows.append(len(y)))
    with hook:
        learner.outputs(learner.start(), records)
    assert set(rows) == {8}
