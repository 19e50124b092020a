"""A model with its loss: the one place where either is called."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from logging import Logger, NullHandler, getLogger
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp.errors import DpError
from dp.randomness import Randomness
from dp.sgd.batch import Batch
from dp.sgd.cuda import make_exact, without_assertions
from dp.sgd.draws import SecretDraws

Loss = Callable[[Any, Tensor], Tensor]

# A longer vector is fresh memory each time. Numpy asks for that in huge pages, and torch does not.
LARGE = 1 << 22
_GENERATOR_LOCK = threading.RLock()
_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers"}
_NO_HELPERS = nn.Module | Tensor | type | Enum | Logger | ModuleType | FunctionType | MethodType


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
def root_logger_kept() -> Iterator[None]:
    """Importing Opacus gives the root logger a handler, unless it has one."""
    getLogger().addHandler(placeholder := NullHandler())
    try:
        yield
    finally:
        getLogger().removeHandler(placeholder)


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
    copies: dict[int, Any] = {}
    try:
        for attributes, own in saved:
            attributes.update({key: _copied(own[key], copies) for key in own.keys() - _TORCHS_OWN})
        yield
    finally:
        for attributes, own in saved:
            attributes.clear()
            attributes.update(own)


def attributes_of(model: nn.Module) -> list[dict[str, Any]]:
    """A copy of all that `forgetting` puts back: the layers' attributes, and their helpers'."""
    copies: dict[int, Any] = {}
    layers = [
        {
            key: _copied(value, copies)
            for key, value in vars(layer).items()
            if key not in _TORCHS_OWN
        }
        for layer in model.modules()
    ]
    return layers + [vars(helper) for helper in copies.values() if is_helper(helper)]


def is_helper(value: Any) -> bool:
    """Whether this is an object of the model's own, such as a scaler or a configuration."""
    return hasattr(value, "__dict__") and not isinstance(value, _NO_HELPERS)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """`copy.deepcopy` would copy layers too, and refuses a tensor that autograd has made."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is tuple:
        return tuple(_copied(item, copies) for item in value)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copied(value.__self__, copies))
    if type(value) is Tensor:
        return copies.setdefault(id(value), value.clone())
    if not (is_helper(value) or isinstance(value, list | dict | set | deque | np.ndarray)):
        return value
    twin = copies[id(value)] = copy.copy(value)
    if isinstance(twin, list):
        twin[:] = [_copied(item, copies) for item in twin]
    for items in (twin, getattr(twin, "__dict__", None)):
        if isinstance(items, dict):
            items.update({key: _copied(item, copies) for key, item in items.items()})
    return twin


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

    def __post_init__(self) -> None:
        if (first := next(self.model.parameters(), None)) is not None and first.is_cuda:
            make_exact(first.device)
            self.loss = without_assertions(self.loss)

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
        if parameters[0].is_cpu and parameters[0].dtype == torch.float32 and sum(sizes) > LARGE:
            self.vector = torch.from_numpy(np.zeros(sum(sizes), np.float32))
        else:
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
