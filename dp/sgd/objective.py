"""A model with its loss: the one place where either is called."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp.randomness import Randomness
from dp.sgd.batch import Batch
from dp.sgd.draws import SecretDraws

Loss = Callable[[Any, Tensor], Tensor]

_GENERATOR_LOCK = threading.RLock()


@contextmanager
def seeded_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Lend torch's global generator, seeded, to one thread, and put its state back afterwards.

    Layer constructors and random layers take no generator of their own.
    """
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    with _GENERATOR_LOCK:
        states = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


@contextmanager
def kept_buffers(model: nn.Module) -> Iterator[None]:
    """Let the model change copies of its buffers, and then put its own back."""
    buffers = [
        (module, name, value)
        for module in model.modules()
        for name, value in module._buffers.items()
        if value is not None
    ]
    try:
        for module, name, value in buffers:
            setattr(module, name, value.clone())
        yield
    finally:
        for module, name, value in buffers:
            setattr(module, name, value)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@dataclass
class Objective:
    """The preflight fills in what this model needs beyond a plain call."""

    model: nn.Module
    loss: Loss
    # A bare `squeeze()` drops the batch axis of a single row, so such a row runs twice over.
    least_rows: int = 1
    # Buffers that count calls would tell how many records were drawn: (module, name, value).
    held_buffers: list[tuple[nn.Module, str, Tensor]] = field(default_factory=list)
    # Set during a step of a model that draws random numbers.
    randomness: Randomness | None = None

    def outputs(self, records: Batch) -> Any:
        inputs = records.inputs
        try:
            return self.model(**inputs) if isinstance(inputs, dict) else self.model(inputs)
        finally:
            for module, name, value in self.held_buffers:
                setattr(module, name, value.clone())

    def losses(self, records: Batch, mode: TorchFunctionMode | None = None) -> Tensor:
        """One loss for each row. `mode` sees the model's calls before anything else does."""
        rows = len(records)
        if rows < self.least_rows:
            return self.losses(records.rows([0] * self.least_rows), mode)[:1]
        with ExitStack() as stack:
            if self.randomness is not None:
                seed = int.from_bytes(self.randomness.bytes(7))
                stack.enter_context(seeded_torch(seed, records.targets.device))
                stack.enter_context(SecretDraws(self.randomness))
            if mode is not None:
                stack.enter_context(mode)
            return self.loss(self.outputs(records), records.targets).reshape(rows)


class FlatGradient:
    """One zeroed vector, and a view into it for each parameter."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.vector = parameters[0].new_zeros(sum(sizes))
        self.views = [
            part.view(parameter.shape)
            for part, parameter in zip(self.vector.split(sizes), parameters, strict=True)
        ]

    def add_gradient(self, value: Tensor, parameters: list[nn.Parameter]) -> None:
        """Add plain autograd's gradient of a scalar."""
        gradients = torch.autograd.grad(value, parameters, allow_unused=True)
        for view, gradient in zip(self.views, gradients, strict=True):
            if gradient is not None:
                view.add_(gradient)
