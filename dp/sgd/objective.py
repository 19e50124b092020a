"""A model with its loss: the one place where either is called."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp.errors import DpError
from dp.randomness import Randomness
from dp.sgd.batch import Batch
from dp.sgd.draws import SecretDraws

Loss = Callable[[Any, Tensor], Tensor]

_GENERATOR_LOCK = threading.RLock()
_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers"}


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


@contextmanager
def forgetting(model: nn.Module) -> Iterator[None]:
    """Let the model change copies of its buffers and attributes, and then put its own back."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for attributes, own in saved:
            attributes.update({name: _copied(own[name]) for name in own.keys() - _TORCHS_OWN})
        yield
    finally:
        for attributes, own in saved:
            attributes.clear()
            attributes.update(own)


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is Tensor:
        return value.clone()
    return copy.copy(value) if isinstance(value, list | dict | set | deque | np.ndarray) else value


def attributes_of(model: nn.Module) -> dict[str, Any]:
    """All that `forgetting` puts back, by name."""
    return {
        f"{prefix}.{name}": _copied(value)
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _TORCHS_OWN
    }


def stop_if_out_of_memory(error: Exception) -> None:
    """That is the machine's fault and not a record's, and may have left a sum half done."""
    # Torch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error):
        raise DpError(
            "Training ran out of memory. Free some, or choose a smaller model or smaller inputs."
        ) from None


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@dataclass
class Objective:
    """The preflight fills in what this model needs beyond a plain call."""

    model: nn.Module
    loss: Loss
    # A bare `squeeze()` drops the batch axis of a single row, so such a row runs twice over.
    least_rows: int = 1
    # Whether each call starts from the same state. What one left would tell of its records.
    forgets: bool = False
    # Set during a step of a model that draws random numbers.
    randomness: Randomness | None = None

    def outputs(self, records: Batch) -> Any:
        inputs = records.inputs
        with forgetting(self.model) if self.forgets else nullcontext():
            return self.model(**inputs) if isinstance(inputs, dict) else self.model(inputs)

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
