"""The models that dp_step.py times, each with made-up records of its usual shape."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES = 10
WORDS = 10_000


def large_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, CLASSES)),
    )


def small_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 32), nn.Tanh(), nn.Linear(32, CLASSES)),
    )


def mlp() -> nn.Module:
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, CLASSES)),
    )


def _normed_conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _normed_conv(inputs, outputs, 3, stride)
        self.second = _normed_conv(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if stride == 1 else _normed_conv(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(images))) + self.skip(images))


def resnet() -> nn.Module:
    """The CIFAR ResNet with one block in each stage (ResNet-8), and GroupNorm."""
    return nn.Sequential(
        *(_normed_conv(3, 16, 3, 1), nn.ReLU()),
        *(Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)),
    )


class MeanOfWords(nn.Module):
    """Embedding and not EmbeddingBag, for which Opacus has no exact gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, 32)
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, CLASSES))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.words(ids).mean(1))


class Block(nn.Module):
    """Attention from plain linear layers, so that every mode of Opacus can run it unchanged."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.project(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*parts.unbind())
        tokens = tokens + self.merge(mixed.transpose(1, 2).flatten(2))
        return tokens + self.feed(tokens)


class Transformer(nn.Module):
    def __init__(self, width: int = 64, length: int = 32) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(Block(width, 4), Block(width, 4))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1]).repeat(len(ids), 1)
        return self.head(self.blocks(self.words(ids) + self.places(places)).mean(1))


class Patches(nn.Module):
    """A vision transformer on patches of 4 x 4 pixels."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(3, width, 4, 4), nn.Embedding(64, width)
        self.blocks = nn.Sequential(Block(width, 3), Block(width, 3))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        places = torch.arange(64).repeat(len(images), 1)
        return self.head(self.blocks(tokens + self.places(places)).mean(1))


def signal_cnn() -> nn.Module:
    """For twelve leads of an electrocardiogram."""
    return nn.Sequential(
        *(nn.Conv1d(12, 32, 7, 2, padding=3), nn.ReLU()),
        *(nn.Conv1d(32, 64, 5, 2, padding=2), nn.ReLU()),
        *(nn.Conv1d(64, 64, 5, 2, padding=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, CLASSES)),
    )


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[int], Tensor]


CASES = {
    "cnn-422k": Case(large_cnn, lambda rows: torch.rand(rows, 1, 28, 28)),
    "cnn-26k": Case(small_cnn, lambda rows: torch.rand(rows, 1, 28, 28)),
    "mlp-269k": Case(mlp, lambda rows: torch.rand(rows, 1, 28, 28)),
    "resnet-8": Case(resnet, lambda rows: torch.rand(rows, 3, 32, 32)),
    "embedding": Case(MeanOfWords, lambda rows: torch.randint(WORDS, (rows, 128))),
    "transformer": Case(Transformer, lambda rows: torch.randint(WORDS, (rows, 32))),
    "vit": Case(Patches, lambda rows: torch.rand(rows, 3, 32, 32)),
    "signal-cnn": Case(signal_cnn, lambda rows: torch.randn(rows, 12, 1000)),
}
