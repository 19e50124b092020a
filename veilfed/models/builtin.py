"""The built-in models. They are small and use tanh, whose bounded outputs suit clipping."""

import math
from collections.abc import Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dp.sgd.batch import Inputs
from veilfed.data.tasks import SPAN, task_for
from veilfed.errors import VeilfedError
from veilfed.models.additive import AdditiveLayout, axes_of
from veilfed.models.forward import call
from veilfed.models.scattering import Scattering
from veilfed.models.unet import WIDTHS as UNET_WIDTHS
from veilfed.models.unet import UNet
from veilfed.plan.model import MAX_PIECES, builtin_for
from veilfed.plan.plan import Plan
from veilfed.plan.task import TaskPlan

MAX_PARAMETERS = 500_000_000
MLP_HIDDEN, CURVED_REGRESSION_HIDDEN = (32,), (16,)
CURVE_SCALE = 1.5
KNOTS_KEY = "features.knots"
CNN_HIDDEN = (32,)
CNN_CHANNELS = (16, 32)
CNN_LAST_SIDE = 4
NORM_GROUPS = 4
SEQUENCE_CHANNELS, SEQUENCE_KERNEL = 16, 5
# The norm of a text's word vector. With a clip of 1, only well-fitted records go unclipped.
WORDS_NORM = 4.0


class WithFeatures(nn.Module):
    """Fixed features, which a site computes once for a run, and the head that is trained."""

    def __init__(self, features: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.features = features
        self.head = head

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        return call(self.head, self.features(*inputs, **named))


class Curves(nn.Module):
    """A table's features, and each number's nearness to evenly spaced knots across its range."""

    knots: Tensor
    usual: Tensor

    def __init__(self, task: TaskPlan, pieces: int) -> None:
        super().__init__()
        numbers = [axis for axis in axes_of(task) if axis.column.range]
        if not numbers:
            raise VeilfedError("model.pieces needs a table with a column of numbers. Remove it.")
        self._columns = [axis.start for axis in numbers]
        # In the model's file, where it tells a reader how many pieces there are.
        self.register_buffer(
            "knots", torch.stack([torch.linspace(*a.ends, pieces + 1) for a in numbers])
        )
        typical = torch.linspace(-1, 1, 5)[:, None].clamp(self.knots[:, 0], self.knots[:, -1])
        self.register_buffer("usual", self._nearness(typical).mean(0), persistent=False)
        self.added = self.knots.numel()
        # One value far out would take up a record's whole clip, and the knots show it anyway.
        self._squashes = task.kind != "regression"

    def forward(self, features: Tensor) -> Tensor:
        curves = CURVE_SCALE * (self._nearness(features[:, self._columns]) - self.usual)
        plain = SPAN * torch.tanh(features / SPAN) if self._squashes else features
        return torch.cat([plain, curves], 1)

    def _nearness(self, numbers: Tensor) -> Tensor:
        gaps = (self.knots[:, 1:2] - self.knots[:, :1]).clamp(min=1e-6)
        return (1 - (numbers[:, :, None] - self.knots).abs() / gaps).clamp(min=0).flatten(1)


class AdditiveModel(nn.Module):
    """The trained curves as a module. `AdditiveLayout` does the work."""

    def __init__(self, layout: AdditiveLayout) -> None:
        super().__init__()
        self._layout = layout
        self.intercept = nn.Parameter(torch.zeros(layout.logits))
        self.values = nn.Parameter(torch.zeros(layout.nodes, layout.logits))
        self.register_buffer("counts", torch.zeros(layout.nodes))
        self.register_buffer("evidence", torch.zeros(len(layout.terms)))

    def forward(self, features: Tensor) -> Tensor:
        places = self._layout.places(features, torch)
        return self._layout.outputs_at(self.values, self.intercept, places, torch)


class DistinctWords(nn.Module):
    """Each token id once, then padding: a word's presence says more than its count."""

    def forward(self, tokens: Tensor, features: Tensor | None = None) -> Inputs:
        ordered = tokens.sort(descending=True).values
        repeats = F.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0))
        distinct = ordered.masked_fill(repeats, 0).sort(descending=True).values
        return distinct if features is None else {"tokens": distinct, "features": features}


class BagOfWords(nn.Module):
    """One row of weights for each hashed word, and a linear term for a table's other columns."""

    def __init__(
        self, buckets: int, columns: int, hidden: tuple[int, ...], outputs: int, norm: bool
    ) -> None:
        super().__init__()
        width = hidden[0] if hidden else outputs
        self.words = nn.EmbeddingBag(buckets, width, mode="sum", padding_idx=0)
        nn.init.zeros_(self.words.weight)
        self.columns = nn.Linear(columns, width, bias=False) if columns else None
        self.bias = nn.Parameter(torch.zeros(width))
        self.rest = nn.Sequential()
        if hidden:
            # The table of words stands for the first layer.
            self.rest.extend(dense_layers(1, hidden, outputs, norm)[1:])

    def forward(self, tokens: Tensor, features: Tensor | None = None) -> Tensor:
        counts = tokens.count_nonzero(1).clamp(min=1)
        total = self.words(tokens) * (WORDS_NORM * counts.rsqrt())[:, None] + self.bias
        if self.columns is not None:
            total = total + self.columns(features)
        return self.rest(total)


class SequenceModel(nn.Module):
    """A convolution along the steps, whose mean, maximum and last value go to dense layers."""

    def __init__(self, width: int, hidden: tuple[int, ...], outputs: int, norm: bool) -> None:
        super().__init__()
        # It also reads the mask, which tells it where a sequence starts and ends.
        self.steps = nn.Conv1d(width + 1, SEQUENCE_CHANNELS, SEQUENCE_KERNEL, padding="same")
        self.rest = nn.Sequential(*dense_layers(3 * SEQUENCE_CHANNELS, hidden, outputs, norm))

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        there = (mask > 0).float()[:, None]
        steps = values.reshape(*mask.shape, -1).transpose(1, 2) * there
        found = self.steps(torch.cat([steps, there], 1)).tanh()
        last = there - F.pad(there[..., 1:], (0, 1))
        mean = (found * there).sum(2) / there.sum(2).clamp(min=1)
        most = ((found + 1) * there).amax(2) - 1
        return self.rest(torch.cat([mean, most, (found * last).sum(2)], 1))


def build_builtin(plan: Plan) -> nn.Module:
    task, model = task_for(plan.task), plan.model
    name, shape = model.name or builtin_for(plan.task), task.input_shape
    if name == "additive":
        return AdditiveModel(AdditiveLayout(plan))
    text = plan.task.text_column
    if text is not None and text.tokenizer:
        raise VeilfedError(
            "A text column with a tokenizer needs the model that goes with it: add [model.lora] "
            "or model.factory. For the built-in text model, remove the tokenizer."
        )
    for own, is_due, need in (
        ("unet", plan.task.kind == "segmentation", 'task.kind = "segmentation"'),
        ("sequence", plan.task.max_length is not None, "task.max_length"),
        ("text", text is not None, "a column with text = true"),
    ):
        if (name == own) != is_due:
            raise VeilfedError(
                f'model.name is "{name}", but {need} and model.name = "{own}" go '
                "together. Remove model.name to get the model that fits the task."
            )
    if name == "sequence" and isinstance(shape, dict) and shape.keys() == {"values", "mask"}:
        width = math.prod(shape["values"][1:])
        return SequenceModel(width, model.hidden or (), task.outputs, model.norm)
    if text is not None:
        columns = sum(column.width for column in plan.task.columns.values())
        hidden = model.hidden or ()
        _check_size(text.buckets, hidden, task.outputs)
        bag = BagOfWords(text.buckets, columns, hidden, task.outputs, model.norm)
        return WithFeatures(DistinctWords(), bag)
    if isinstance(shape, dict):
        raise VeilfedError(
            f"The records have several inputs ({', '.join(shape)}), and a built-in model takes "
            "one. Give your own model, in model.factory or as a module."
        )
    if name in ("linear", "mlp"):
        narrow = model.pieces and plan.task.kind == "regression"
        usual = CURVED_REGRESSION_HIDDEN if narrow else MLP_HIDDEN
        hidden = () if name == "linear" else _or(model.hidden, usual)
        if model.pieces:
            curves = Curves(plan.task, model.pieces)
            head = dense_layers(shape[0] + curves.added, hidden, task.outputs, model.norm)
            return WithFeatures(curves, nn.Sequential(*head))
        return nn.Sequential(
            nn.Flatten(), *dense_layers(math.prod(shape), hidden, task.outputs, model.norm)
        )
    image = _image_shape(name, shape)
    if name == "unet":
        _check_size(9 * image[0], tuple(5 * width for width in model.hidden or ()), task.outputs)
        return UNet(image[0], model.hidden or UNET_WIDTHS, task.outputs)
    if name == "cnn":
        layers = _cnn(image, _or(model.hidden, CNN_HIDDEN), task.outputs, model.norm)
        return nn.Sequential(*([nn.Unflatten(1, image[:2])] if len(shape) == 2 else []), *layers)
    features = Scattering(*image)
    head = dense_layers(features.width, model.hidden or (), task.outputs, model.norm)
    return WithFeatures(features, nn.Sequential(*head))


def count_parameters(plan: Plan) -> int:
    """Without setting memory aside for them."""
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build_builtin(plan).parameters())


def as_in_weights(plan: Plan, tensors: Mapping[str, Tensor]) -> Plan:
    """By default the pieces follow from the sites' sizes, which a later run need not share."""
    knots = tensors.get(KNOTS_KEY)
    if knots is None or knots.dim() != 2 or plan.model.name not in ("linear", "mlp"):
        return plan
    return plan.with_values("model", pieces=min(max(knots.shape[1] - 1, 1), MAX_PIECES))


def _or(hidden: tuple[int, ...] | None, default: tuple[int, ...]) -> tuple[int, ...]:
    return default if hidden is None else hidden


def _image_shape(name: str, shape: tuple[int, ...]) -> tuple[int, int, int]:
    if len(shape) not in (2, 3):
        raise VeilfedError(
            f'model.name is "{name}", which takes images of shape (channels, height, width), but '
            f'a record has shape {shape}. Use "mlp" or "linear".'
        )
    channels, height, width = (1, *shape)[-3:]
    if width <= 4 < channels:
        raise VeilfedError(
            f"The images have shape {shape}, which puts the colour channels last. Save them as "
            "(channels, height, width): x.transpose(0, 3, 1, 2)."
        )
    return channels, height, width


def _check_size(inputs: int, hidden: tuple[int, ...], outputs: int) -> None:
    count = sum(before * after for before, after in pairwise((inputs, *hidden, outputs)))
    if count > MAX_PARAMETERS:
        raise VeilfedError(
            f"The model would have {count:,} parameters, over the limit of {MAX_PARAMETERS:,} for "
            "a built-in one. Use smaller inputs or model.hidden."
        )


def dense_layers(inputs: int, hidden: tuple[int, ...], outputs: int, norm: bool) -> list[nn.Module]:
    _check_size(inputs, hidden, outputs)
    widths = (inputs, *hidden)
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), *([nn.LayerNorm(after)] if norm else []), nn.Tanh()]
    last = nn.Linear(widths[-1], outputs)
    if not hidden:
        # A lone linear layer has no symmetry to break, so random weights would only be noise.
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
    return [*layers, last]


def _cnn(
    image: tuple[int, int, int], hidden: tuple[int, ...], outputs: int, norm: bool
) -> list[nn.Module]:
    """Strided convolutions halve the image until it is small; dense layers follow."""
    channels, height, width = image
    layers: list[nn.Module] = []
    while not layers or max(height, width) > CNN_LAST_SIDE:
        kernel, after = (3, CNN_CHANNELS[1]) if layers else (5, CNN_CHANNELS[0])
        convolution = nn.Conv2d(channels, after, kernel, stride=2, padding=kernel // 2)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="tanh")
        layers += [convolution, *([nn.GroupNorm(NORM_GROUPS, after)] if norm else []), nn.Tanh()]
        channels, height, width = after, math.ceil(height / 2), math.ceil(width / 2)
    return [*layers, nn.Flatten(), *dense_layers(channels * height * width, hidden, outputs, norm)]
