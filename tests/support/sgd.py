"""A slow, plain reference for clipped sums, and small models that are awkward for DP-SGD."""

import torch
import torch.nn.functional as F
from torch import nn

from dp.sgd.batch import Batch

CLASSES = 3
WORDS = 11


def cross_entropy(outputs, targets):
    return F.cross_entropy(outputs, targets, reduction="none")


def records(shape, rows, seed=0):
    """Float inputs of a shape; a bare number gives padded token ids of that length."""
    generator = torch.Generator().manual_seed(seed)
    if isinstance(shape, int):
        inputs = torch.randint(1, WORDS, (rows, shape), generator=generator)
        lengths = torch.randint(1, shape + 1, (rows, 1), generator=generator)
        inputs *= torch.arange(shape) < lengths
    else:
        inputs = torch.randn(rows, *shape, generator=generator)
    return Batch(inputs, torch.randint(CLASSES, (rows,), generator=generator))


def reference_sum(model, loss, batch, clip):
    """One row at a time with `backward`, clipped and summed in float64."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    total = torch.zeros(sum(parameter.numel() for parameter in parameters), dtype=torch.float64)
    owners = torch.arange(len(batch)) if batch.owners is None else batch.owners
    for owner in owners.unique():
        rows = (owners == owner).nonzero().flatten().tolist()
        model.zero_grad()
        for row in rows:
            one = batch.rows([row])
            outputs = model(**one.inputs) if isinstance(one.inputs, dict) else model(one.inputs)
            (loss(outputs, one.targets).sum() / len(rows)).backward()
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        gradient = torch.cat([part.flatten() for part in parts]).double()
        weight = 1 if batch.weights is None else batch.weights[rows].mean()
        if gradient.isfinite().all():
            total += gradient * weight * clip / max(gradient.norm(), clip)
    model.zero_grad()
    return total.float()


def assert_same_sum(found, expected, tolerance=2e-4):
    assert expected.norm() > 0
    assert (found - expected).norm() <= tolerance * expected.norm()


class Net(nn.Module):
    """A model from a function `forward(net, inputs)` and its named parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.compute = forward
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, inputs):
        return self.compute(self, inputs)


def learned(*shape):
    return nn.Parameter(torch.randn(shape) * 0.5)


def head(width):
    return nn.Linear(width, CLASSES)


def then_head(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(CLASSES))


def residual(net, images):
    hidden = net.act(net.first(images))
    output = net.norm(net.second(hidden))
    output += hidden
    return net.head(net.act(output).view(len(images), -1))


def vision_transformer(net, images):
    tokens = net.patch(images).flatten(2).transpose(1, 2)
    tokens = torch.cat([net.token.expand(len(tokens), -1, -1), tokens], 1)
    tokens = tokens + net.position[:, : tokens.shape[1]]
    return net.head(net.encoder(tokens)[:, 0] * net.scale)


def text_transformer(net, ids):
    tokens = net.words(ids) + net.places(torch.arange(ids.shape[1]))
    return net.head(net.encoder(tokens, src_key_padding_mask=ids == 0).mean(1))


def encoder(batch_first=True, dropout=0.0):
    return nn.TransformerEncoderLayer(8, 2, 12, dropout, batch_first=batch_first)


def recurrent(kind, **options):
    layer = kind(4, 6, batch_first=True, **options)
    width = 12 if options.get("bidirectional") else 6
    return Net(lambda n, x: n.head(n.layer(x)[0][:, -1]), layer=layer, head=head(width))


def tied():
    first, second = nn.Linear(5, 5), nn.Linear(5, 5)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), head(5))


def partly_frozen():
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6), nn.LayerNorm(6), head(6))
    for parameter in (*model[0].parameters(), model[2].weight, model[3].bias):
        parameter.requires_grad = False
    return model


def flat_bag(net, ids):
    offsets, weights = torch.arange(0, ids.numel(), ids.shape[1]), (ids != 0).float()
    return net.head(net.bag(ids.flatten(), offsets, weights.flatten()))


# name: (how to build it, the shape of a record)
ORDINARY_MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(5, 8), nn.ReLU(inplace=True), head(8)), (5,)),
    "sequence": (lambda: then_head(nn.Linear(4, 30), nn.ReLU(True), nn.Linear(30, 40)), (3, 4)),
    "cnn": (
        lambda: then_head(
            nn.Conv2d(1, 4, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 6, 3, stride=2),
            nn.Tanh(),
            nn.MaxPool2d(2, 1),
        ),
        (1, 14, 14),
    ),
    "a large kernel on one channel": (
        lambda: then_head(nn.Conv2d(1, 3, (8, 5), stride=(2, 3), padding=(3, 1), dilation=(1, 2))),
        (1, 29, 30),
    ),
    "uneven same padding": (
        lambda: then_head(nn.Conv2d(2, 3, (2, 4), padding="same", dilation=(3, 1))),
        (2, 6, 7),
    ),
    "grouped convolution": (
        lambda: then_head(nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect")),
        (4, 5, 5),
    ),
    "conv1d": (lambda: then_head(nn.Conv1d(2, 4, 3, 2, 1), nn.BatchNorm1d(4)), (2, 9)),
    "long conv1d": (
        lambda: then_head(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 4, padding="same")),
            nn.ReLU(inplace=True),
            nn.Conv1d(3, 8, 3, padding="valid", dilation=2),
        ),
        (2, 80),
    ),
    "conv3d": (lambda: then_head(nn.Conv3d(2, 3, 2)), (2, 3, 4, 3)),
    "in-place residual": (
        lambda: Net(
            residual,
            first=nn.Conv2d(3, 8, 3, padding=1),
            second=nn.Conv2d(8, 8, 3, padding=1, bias=False),
            norm=nn.BatchNorm2d(8),
            act=nn.ReLU(inplace=True),
            head=head(8 * 16),
        ),
        (3, 4, 4),
    ),
    "flat batch norm": (lambda: then_head(nn.Linear(5, 16), nn.BatchNorm1d(16)), (5,)),
    "unused layer": (lambda: Net(lambda n, x: n.used(x), idle=head(2), used=head(5)), (5,)),
    "partly frozen": (partly_frozen, (5,)),
    "tied": (tied, (5,)),
    "called twice": (
        lambda: Net(lambda n, x: n.head(n.f(n.f(x).tanh())), f=nn.Linear(5, 5), head=head(5)),
        (5,),
    ),
    "reused through F.linear": (
        lambda: Net(
            lambda n, x: n.head(F.linear(n.f(x).tanh(), n.f.weight.t())),
            f=nn.Linear(5, 7),
            head=head(5),
        ),
        (5,),
    ),
    "folded batch": (
        lambda: Net(
            lambda n, x: n.head(n.f(x.reshape(-1, 4)).tanh().view(len(x), -1)),
            f=nn.Linear(4, 2),
            head=head(12),
        ),
        (6, 4),
    ),
    "weight norm": (
        lambda: then_head(nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 3, 2))),
        (2, 4, 4),
    ),
    "hand-written layer": (
        lambda: Net(lambda n, x: x @ n.w + n.b, w=learned(5, CLASSES), b=learned(CLASSES)),
        (5,),
    ),
    "integer buffer": (
        lambda: Net(lambda n, x: n.f(x[:, n.order]), f=head(2), order=torch.tensor([3, 1])),
        (5,),
    ),
    "half precision": (lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), head(4)).half(), (5,)),
    "layers left to Opacus": (
        lambda: then_head(
            nn.ConvTranspose2d(2, 3, 2),
            nn.PReLU(3),
            nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
        ),
        (2, 3, 3),
    ),
    "rnn": (lambda: recurrent(nn.RNN, nonlinearity="relu"), (5, 4)),
    "gru": (lambda: recurrent(nn.GRU, num_layers=2), (5, 4)),
    "lstm": (lambda: recurrent(nn.LSTM, bidirectional=True), (5, 4)),
    "embedding": (lambda: then_head(nn.Embedding(WORDS, 4, padding_idx=0, max_norm=1.0)), 6),
    "mean of a bag": (lambda: then_head(nn.EmbeddingBag(WORDS, 4, padding_idx=0)), 9),
    "sum of a bag": (lambda: then_head(nn.EmbeddingBag(WORDS, 4, mode="sum", sparse=True)), 9),
    "bag with offsets": (
        lambda: Net(flat_bag, bag=nn.EmbeddingBag(WORDS, 4, mode="sum"), head=head(4)),
        9,
    ),
    "tied decoder": (
        lambda: Net(
            lambda n, x: F.linear(n.words(x).mean(1).tanh(), n.words.weight)[:, :CLASSES],
            words=nn.Embedding(WORDS, 4),
        ),
        6,
    ),
    "vision transformer": (
        lambda: Net(
            vision_transformer,
            patch=nn.Conv2d(1, 8, 2, 2),
            token=learned(1, 1, 8),
            position=learned(1, 9, 8),
            encoder=encoder(),
            scale=learned(8),
            head=head(8),
        ),
        (1, 4, 4),
    ),
    "text transformer": (
        lambda: Net(
            text_transformer,
            words=nn.Embedding(WORDS, 8, padding_idx=0),
            places=nn.Embedding(10, 8),
            encoder=encoder(),
            head=head(8),
        ),
        7,
    ),
    "positions first": (
        lambda: Net(
            lambda n, x: n.head(n.encoder(x.transpose(0, 1)).mean(0)),
            encoder=encoder(batch_first=False),
            head=head(8),
        ),
        (7, 8),
    ),
    "cross attention": (
        lambda: Net(
            lambda n, x: n.head(n.attend(x[:, :2], x, x.tanh())[0].mean(1)),
            attend=nn.MultiheadAttention(8, 2, batch_first=True),
            head=head(8),
        ),
        (5, 8),
    ),
}


def through(*steps):
    """A model that passes its six inputs through these functions."""
    return nn.Sequential(*(Net(lambda _, x, step=step: step(x)) for step in steps), head(6))


def _written_through_a_view(x, source):
    x = x.clone()
    x.view(-1, 2, 3)[:, 0].copy_(source(x))
    return x


def _zeroed_under_a_mask(x):
    x = x.clone()
    x[x > 0.9] = 0
    return x


def _swallowing(x):
    try:
        return -x if float(x[0, 0]) > 100 else x
    except Exception:
        return x


def _as_image(layer):
    return lambda x: layer(x.reshape(-1, 1, 2, 3)).flatten(1)[:, :6]


_SQUARE = torch.linspace(-1, 1, 36).view(6, 6).cos()
_FROZEN_LSTM = nn.LSTM(3, 3, batch_first=True).requires_grad_(False)

# Functions from rows of six values to rows of six values.
APART = {
    "pointwise": lambda x: torch.where(x > 0.5, F.gelu(x), x.clamp(-1, 1).square_()),
    "row's norm": lambda x: F.normalize(x) + x.amax(1, keepdim=True) - x.std(-1)[:, None],
    "row's order": lambda x: x.sort(1).values.cumsum(1).softmax(1) + x.topk(1).values,
    "row's own index": lambda x: x.gather(1, x.argsort(1)) + _SQUARE[x.argmax(1)],
    "constant index": lambda x: x[:, [5, 4, 3, 2, 1, 0]].roll(1, 1).flip(1),
    "rows last": lambda x: (_SQUARE @ x.T).softmax(0).T,
    "folded": lambda x: F.layer_norm(x.reshape(-1, 3), (3,)).view(-1, 6),
    "stacked": lambda x: torch.stack([x, -x]).transpose(0, 1).reshape(-1, 12)[:, ::2],
    "einsum": lambda x: torch.einsum("bi,bj,jk->bk", x, x, _SQUARE),
    "attention": _as_image(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "pooling": _as_image(lambda x: F.interpolate(F.max_pool2d(F.pad(x, [1] * 4), 2), (2, 3))),
    "instance norm": _as_image(F.instance_norm),
    "frozen lstm": lambda x: _FROZEN_LSTM(x.reshape(-1, 2, 3))[0].flatten(1),
    "written through a view": lambda x: _written_through_a_view(x, lambda y: y[:, 3:] * 2),
    "masked write": _zeroed_under_a_mask,
    "one hot": lambda x: x + F.one_hot(x.argmax(1), 6),
    "constant branch": lambda x: x if _SQUARE.sum() > 0 else -x,
}
MEETING = {
    "sign check": lambda x: 2 * x - 1 if x.min() >= 0 else x,
    "byte check": lambda x: x / 255 if (x > 1).any() else x,
    "where on the batch": lambda x: torch.where(x.max() > 100, -x, x),
    "rare clamp": lambda x: x / x.abs().amax(0).clamp(min=100),
    "first row": lambda x: x * (x[:1] < 100),
    "first value": lambda x: -x if x[0, 0] > 100 else x,
    "tolist": lambda x: -x if max(x.flatten().tolist()) > 100 else x,
    "numpy": lambda x: -x if x.detach().numpy().max() > 100 else x,
    "data": lambda x: x * torch.from_numpy(x.data.numpy() < 100).all(),
    "a list of values": lambda x: x * (torch.tensor([row[0] for row in x.detach()]).max() < 100),
    "text": lambda x: -x if "nan" in f"{x}" else x,
    "equal": lambda x: x if torch.equal(x, x.nan_to_num()) else -x.nan_to_num(),
    "count under a mask": lambda x: x * (1 + len(x[x > 100])),
    "nonzero": lambda x: x + len((x > 100).nonzero()),
    "caught": _swallowing,
    "written through a view": lambda x: _written_through_a_view(
        x, lambda y: y[:, :3] + (y[:1, :3] > 100)
    ),
    "product over rows": lambda x: x + ((x > 100).float() @ (x > 100).float().T) @ x,
    "row chosen by value": lambda x: x[torch.arange(len(x)) * (x[:, 0] < 100)],
    "cumulative over rows": lambda x: x + (x > 100).cumsum(0),
    "misread view": lambda x: x + (x > 100).T.reshape(-1, 6),
    "pooled over rows": lambda x: x + F.max_pool1d((x.T > 100).float(), 3, 1, 1).T,
    "bits": lambda x: x * (x.detach().contiguous().view(torch.uint8).flip(0)[:, :6] < 256),
    "unknown operator": lambda x: x * (torch.cdist(x, x).diagonal() < 1e9)[:, None],
}
