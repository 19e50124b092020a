"""The tuned path: one forward pass, one backward pass, and no gradient computed twice.

It watches torch functions and not modules, so it sees every use of a parameter: tied, repeated
or passed to `F.linear` by hand. The backward pass stops at the outputs of those calls, which
skips autograd's own weight gradients; the rules supply each unit's instead.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from dp.errors import Unsupported
from dp.sgd.attention import multi_head_attention
from dp.sgd.batch import Batch, Chunk
from dp.sgd.calls import Found
from dp.sgd.gradients import Dense, UnitGradients, add_clipped, combine
from dp.sgd.kernels import linear_without_weight_gradient, tanh
from dp.sgd.objective import FlatGradient, Objective, trainable
from dp.sgd.rules import RULES
from dp.sgd.tracing import trace

# A chunk's watched outputs should fit the processor's caches, and each call should have enough
# work to hide Python's share. A GPU wants far more at once.
CHUNK_VALUES = 1_000_000
CALL_VALUES = 250_000
GPU_FACTOR = 32
MOST_CHUNK_ROWS = 512

Function = Callable[..., Any]
# A call is known by its function, its first parameter and the number of axes of its input.
CallKey = tuple[Function, int, int]


@dataclass(frozen=True)
class RowAxis:
    """Where the rows lie in a call's output, and whether each row is folded into several."""

    axis: int
    folded: bool


class _Interceptor(TorchFunctionMode):
    """Sends each call that involves a trainable parameter to `with_parameter`."""

    rearranges = False
    rows = 0

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        # Parameters, and tensors made from parameters alone, by id: the indices of those.
        self.roots: dict[int, tuple[int, ...]] = {
            id(parameter): (index,) for index, parameter in enumerate(parameters)
        }
        self._alive: list[Tensor] = []

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.run(func, *args, **(kwargs or {}))

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if function is F.multi_head_attention_forward:
            return multi_head_attention(self.run, *args, **kwargs)
        roots: tuple[int, ...] = ()
        for value in itertools.chain(args, kwargs.values()) if kwargs else args:
            roots += self.roots.get(id(value), ())
        if not roots or not torch.is_grad_enabled():
            if self.rearranges and not kwargs:
                function = _substitute(function, args, self.rows)
            return function(*args, **kwargs)
        axes = args[0].dim() if args and isinstance(args[0], Tensor) else 0
        return self.with_parameter((function, roots[0], axes), roots, args, kwargs)

    def with_parameter(self, key: CallKey, roots: tuple[int, ...], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def share(self, result: Any, roots: tuple[int, ...]) -> Any:
        """Note that the result of a call is the same for all rows."""
        for value in _differentiable(result):
            if id(value) not in self.roots:
                self.roots[id(value)] = tuple(dict.fromkeys(roots))
                self._alive.append(value)
        return result


def _substitute(function: Function, args: tuple[Any, ...], rows: int) -> Function:
    if function is Tensor.view and not isinstance(args[-1], torch.dtype):
        # A channels-last tensor cannot always be viewed as the model's author expected.
        return Tensor.reshape
    if function is F.linear and not _differentiable(args[1:]):
        return partial(linear_without_weight_gradient, rows)
    return partial(tanh, rows) if function is torch.tanh or function is Tensor.tanh else function


def _differentiable(result: Any) -> list[Tensor]:
    values = result if isinstance(result, tuple | list) else [result]
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


class _Sizes(_Interceptor):
    """Collects every size that occurs in the forward pass of the fewest rows."""

    def __init__(self) -> None:
        super().__init__([])
        self.seen: set[int] = set()

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = super().run(function, *args, **kwargs)
        for value in _differentiable(result):
            self.seen.update(value.shape)
        return result


class _RowAxes(_Interceptor):
    """Finds each call's layout, from a number of rows that divides no other size."""

    def __init__(self, parameters: list[nn.Parameter], rows: int) -> None:
        super().__init__(parameters)
        self.rows = rows
        self.layouts: dict[CallKey, RowAxis | None] = {}
        self.watched: list[Tensor] = []
        self.largest = 0

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = super().run(function, *args, **kwargs)
        # The outputs of a frozen backbone take memory too, though only briefly.
        if isinstance(result, Tensor) and result.dim() and len(result) % self.rows == 0:
            self.largest = max(self.largest, result.numel())
        return result

    def with_parameter(self, key: CallKey, roots: tuple[int, ...], args: Any, kwargs: Any) -> Any:
        result = key[0](*args, **kwargs)
        outputs = _differentiable(result)
        sizes = outputs[0].shape if outputs else ()
        axes = [axis for axis, size in enumerate(sizes) if size % self.rows == 0]
        layout = RowAxis(axes[0], sizes[axes[0]] != self.rows) if axes else None
        if len(axes) > 1 or self.layouts.setdefault(key, layout) != layout:
            raise Unsupported("a layer has no single batch axis")
        if layout is None:
            return self.share(result, roots)
        self.watched.append(outputs[0].detach().movedim(layout.axis, 0))
        return result


class _Call:
    """What a rule may ask about the call that it runs."""

    def __init__(self, tape: "_Tape", layout: RowAxis) -> None:
        self._tape, self._layout = tape, layout
        self.units, self.rows, self.rearranges = tape.units, tape.rows, tape.rearranges

    def trains(self, value: Any) -> bool:
        return id(value) in self._tape.roots

    def by_unit(self, values: Tensor) -> Tensor:
        return values.movedim(self._layout.axis, 0) if self._layout.axis else values

    def watch(self, output: Tensor, then: Callable[[Tensor], Found]) -> Tensor:
        # The edge, unlike the tensor, is not moved by a later in-place operation.
        self._tape.watched.append((GradientEdge(output.grad_fn, output.output_nr), then))  # type: ignore[arg-type]
        return output


class _Tape(_Interceptor):
    """One forward pass over a chunk, with the rules in place of the functions."""

    def __init__(self, path: "TunedPath", chunk: Chunk) -> None:
        super().__init__(path.parameters)
        self.path, self.units, self.rearranges = path, chunk.units, path.rearranges
        self.rows = max(len(chunk.records), path.objective.least_rows)
        self.watched: list[tuple[GradientEdge, Callable[[Tensor], Found]]] = []

    def with_parameter(self, key: CallKey, roots: tuple[int, ...], args: Any, kwargs: Any) -> Any:
        if key not in self.path.layouts:
            raise Unsupported("the model's calls change from batch to batch")
        layout = self.path.layouts[key]
        if layout is None:
            return self.share(key[0](*args, **kwargs), roots)
        output = self.path.rules[key](_Call(self, layout), *args, **kwargs)
        size = output.shape[layout.axis]
        if size % self.rows if layout.folded else size != self.rows:
            raise Unsupported("a layer does not see every row")
        return output


class TunedPath:
    """With `rearranges`, images go channels-last and some functions get faster stand-ins."""

    kind, name = "tuned", "the tuned path"

    def __init__(self, objective: Objective, probe: Batch, rearranges: bool) -> None:
        self.objective, self.rearranges = objective, rearranges
        self.parameters = trainable(objective.model)
        with _Sizes() as sizes:
            objective.losses(probe.rows([0]))
        rows = next(
            rows
            for rows in itertools.count(3)
            if all(rows % factor for factor in range(2, rows))
            and all(size % rows for size in sizes.seen - {0})
        )
        records = probe.rows([row % len(probe) for row in range(rows)])
        survey = _RowAxes(self.parameters, rows)
        traced = trace(objective.model, partial(objective.losses, mode=survey), records)
        # A branch that made-up records never take has no gradient to compare with autograd's.
        if not all(map(traced.in_order, survey.watched)):
            raise Unsupported("a layer sees the rows in another order")
        self.layouts = survey.layouts
        self.rules = {key: self._rule(key) for key, layout in self.layouts.items() if layout}
        self.most_rows = _chunk_rows(self.parameters, survey)

    def _rule(self, key: CallKey) -> Callable[..., Tensor]:
        function, index, _ = key
        if function in RULES:
            return RULES[function]
        # Opacus takes seconds to import, and most models never get here.
        from dp.sgd.stock import layer_rule

        return layer_rule(self.objective.model, self.parameters[index], function)

    def add(self, chunk: Chunk, clip: float, total: FlatGradient) -> int:
        parts = [(part, total.views[index]) for index, part in self._gradients(chunk)]
        with torch.no_grad():
            return add_clipped(parts, clip, chunk.weights)

    def checksums(self, chunk: Chunk) -> Tensor:
        return torch.stack([part.checksums() for _, part in self._gradients(chunk)], 1)

    def _gradients(self, chunk: Chunk) -> list[tuple[int, UnitGradients]]:
        tape = _Tape(self, chunk)
        try:
            losses = self.objective.losses(chunk.records, tape)
            gradients = torch.autograd.grad(
                losses.sum() / chunk.rows_per_unit,
                [edge for edge, _ in tape.watched],
                allow_unused=True,
            )
            with torch.no_grad():
                return self._by_parameter(tape, gradients)
        finally:
            # The rules refer back to the tape: a cycle would keep the chunk's tensors alive.
            tape.watched.clear()

    def _by_parameter(
        self, tape: _Tape, gradients: tuple[Tensor | None, ...]
    ) -> list[tuple[int, UnitGradients]]:
        uses: dict[int, list[UnitGradients]] = defaultdict(list)
        for (_, then), gradient in zip(tape.watched, gradients, strict=True):
            if gradient is None:
                continue
            for tensor, found in then(gradient):
                roots = tape.roots[id(tensor)]
                if tensor is self.parameters[roots[0]]:
                    uses[roots[0]].append(found)
                    continue
                # A slice of a table, a normalised weight: carry on from there to the parameters.
                sources = torch.autograd.grad(
                    tensor,
                    [self.parameters[root] for root in roots],
                    found.dense(tensor.shape).view(-1, *tensor.shape),
                    retain_graph=True,
                    allow_unused=True,
                    is_grads_batched=True,
                )
                for root, source in zip(roots, sources, strict=True):
                    if source is not None:
                        uses[root].append(Dense(source.reshape(tape.units, -1)))
        return [(i, combine(found, self.parameters[i].shape)) for i, found in uses.items()]


def _chunk_rows(parameters: list[nn.Parameter], survey: _RowAxes) -> int:
    """From shapes alone, never from a timing, so that results repeat."""
    # Every chunk streams all the weights, so a large model wants more rows to share that.
    weights = sum(parameter.numel() for parameter in parameters)
    budget = CHUNK_VALUES + CALL_VALUES * len(survey.watched) + weights
    budget *= 1 if parameters[0].is_cpu else GPU_FACTOR
    values = max(sum(map(Tensor.numel, survey.watched)), survey.largest, 1)
    return min(max(budget * survey.rows // values, 2), MOST_CHUNK_ROWS)
