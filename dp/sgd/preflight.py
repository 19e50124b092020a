"""Checks of a model and its loss on made-up records, before any real one is seen."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import starmap
from types import MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dp.errors import DpError
from dp.randomness import Randomness
from dp.sgd.batch import Batch, map_inputs
from dp.sgd.draws import SecretDraws
from dp.sgd.gradients import checksums
from dp.sgd.objective import (
    Objective,
    attributes_of,
    is_helper,
    kept_buffers,
    seeded_torch,
    trainable,
)

PROBE_ROWS = 4
# Another order of summation moves an output by less than this, relative to the largest.
OUTPUT_TOLERANCE = 1e-4

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout}
_FIXED_DRAWS = {
    **dict.fromkeys((torch.rand, torch.rand_like, Tensor.uniform_), 0.75),
    **dict.fromkeys((torch.randn, torch.randn_like, Tensor.normal_), 0.25),
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_), 1.0),
}


class WithoutChance(TorchFunctionMode):
    """Turns dropout off and fixes other draws, so that two ways of running a record can agree."""

    fixed_a_draw = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func is F.multi_head_attention_forward:
            kwargs = {**kwargs, "training": False}
        elif func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        elif func in _FIXED_DRAWS:
            self.fixed_a_draw = True
            return func(*args, **kwargs).fill_(_FIXED_DRAWS[func])
        return func(*args, **kwargs)


def _made_up(rows: int, example: Tensor) -> Tensor:
    """Rows that all differ, with values that are valid wherever the example's are."""
    shape = (rows, *example.shape[1:])
    shares = torch.rand(shape, device=example.device)
    if example.is_floating_point():
        low, high = example.min(), example.max()
        return low + shares * (high - low) if high > low else shares
    values = (shares * example.amax(0)).ceil().to(example.dtype)
    if values.dim() == 2:
        # Sequences of several lengths, padded with zeros.
        for row in range(1, rows):
            values[row, 1 + values.shape[1] * row // (rows + 1) :] = 0
    return values


def make_probe(example: Batch, rows: int = PROBE_ROWS) -> Batch:
    """Records shaped like the example. Targets are the example's own: only the task knows them."""
    targets = example.targets[[row % len(example) for row in range(rows)]]
    return Batch(map_inputs(partial(_made_up, rows), example.inputs), targets)


def shaken(model: nn.Module) -> list[Tensor]:
    """Trainable weights near the model's own.

    A layer that starts at zero, as in LoRA, would hide whatever is wrong before it.
    """
    return [
        values + torch.randn_like(values) * (0.1 * (values.square().mean().sqrt().item() or 0.1))
        for values in (parameter.data for parameter in trainable(model))
    ]


@contextmanager
def trying(model: nn.Module, weights: list[Tensor], device: torch.device) -> Iterator[None]:
    """Try the model on other weights, with repeatable draws, then put its own state back."""
    own = [(parameter, parameter.data) for parameter in trainable(model)]
    try:
        for (parameter, _), values in zip(own, weights, strict=True):
            parameter.data = values
        with seeded_torch(0, device), kept_buffers(model):
            yield
    finally:
        for parameter, values in own:
            parameter.data = values


def same_outputs(first: Any, second: Any) -> bool:
    for left, right in zip(tree_leaves(first), tree_leaves(second), strict=True):
        if not isinstance(left, Tensor):
            continue
        if left.numel() != right.numel():
            return False
        left, right = left.detach().flatten().double(), right.detach().flatten().double()
        scale = left.nan_to_num(0, 0, 0).abs().max().item() if len(left) else 0
        if not torch.allclose(left, right, 0, OUTPUT_TOLERANCE * scale, equal_nan=True):
            return False
    return True


def _rows_of(outputs: Any, rows: list[int]) -> Any:
    return tree_map_only(
        Tensor, lambda part: part[rows] if part.shape[:1] == (PROBE_ROWS,) else part, outputs
    )


def check_loss(objective: Objective, probe: Batch) -> None:
    """Refuse a loss that is not one number for each record, from that record alone."""
    outputs = objective.outputs(probe)
    losses = objective.loss(outputs, probe.targets)
    if not isinstance(losses, Tensor) or losses.shape not in {(PROBE_ROWS,), (PROBE_ROWS, 1)}:
        shape = tuple(getattr(losses, "shape", ()))
        raise DpError(
            f"The loss gives shape {shape} for {PROBE_ROWS} records, but clipping needs one loss "
            "for each record. Use reduction='none', and sum over every axis but the first."
        )
    if not losses.requires_grad:
        raise DpError("The loss depends on no trainable parameter. Unfreeze a layer that is used.")
    if not losses.isfinite().all():
        raise DpError(
            "The loss is not finite on made-up records. Check the starting weights, and any "
            "logarithm or division in the model and the loss."
        )
    # Three copies, and not one, since a bare `squeeze()` may trip over a single row.
    alone = [
        objective.loss(_rows_of(outputs, [row] * 3), probe.targets[[row] * 3])[0]
        for row in range(PROBE_ROWS)
    ]
    if not same_outputs(losses, torch.stack(alone)):
        raise DpError(
            "The loss couples records: one record's loss changes with the others in its batch, "
            "so clipping cannot bound a record's influence. Compute each loss from that "
            "record's own output and target."
        )


def _least_rows(objective: Objective, probe: Batch) -> int:
    try:
        objective.losses(probe.rows([0]))
    except Exception:  # whatever the user's code makes of a lost batch axis
        return 2
    return 1


def check_model(objective: Objective, probe: Batch) -> list[str]:
    """Refuse a model that remembers records, and fit the objective to any other. Returns notes."""
    notes = _check_state(objective, probe)
    objective.forgets = bool(notes)
    _check_memory(objective, probe)
    objective.forgets = objective.forgets or _changes_itself(objective, probe)
    objective.least_rows = _least_rows(objective, probe)
    return notes


def _check_state(objective: Objective, probe: Batch) -> list[str]:
    """Refuse a model that keeps anything of its records; hold whatever changes regardless."""
    model = objective.model
    versions = {name: value._version for name, value in model.named_parameters()}
    before = {name: value.clone() for name, value in model.named_buffers()}

    def run(records: Batch) -> dict[str, Tensor]:
        weights = [(parameter, parameter.data.clone()) for parameter in trainable(model)]
        objective.outputs(records)
        # A write through `.data` passes the version counter. Frozen weights are too large to copy.
        after = {name: checksums(value.detach()[None]) for name, value in model.named_parameters()}
        after |= dict(model.named_buffers())
        for parameter, values in weights:
            parameter.data = values
        for name, value in before.items():
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, value.clone())
        return after

    run(probe.rows([1, 2]))  # a layer that sets itself up once does so on made-up records
    one, other = run(probe.rows([0, 1])), run(probe.rows([2, 3, 3]))
    changed = [name for name, value in model.named_parameters() if value._version != versions[name]]
    changed += [name for name, value in one.items() if not torch.equal(value, other[name])]
    if changed:
        raise DpError(
            f"{changed[0]} changes with the records that pass through the model, and would leave "
            "the site without noise. Make it a constant or a trainable parameter."
        )
    held = [name for name, value in before.items() if not torch.equal(value, one[name])]
    return [f"{name} changes on every call, and is held at its starting value." for name in held]


def _changes_itself(objective: Objective, probe: Batch) -> bool:
    """Whether a call leaves anything on the model, such as a count or its last inputs."""
    before = attributes_of(objective.model)
    objective.outputs(probe.rows([3, 0, 2]))
    after = attributes_of(objective.model)
    try:
        pairs = zip(tree_leaves(before), tree_leaves(after), strict=True)
        return not all(starmap(_identical, pairs))
    except ValueError:
        return True


def _identical(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    if is_helper(first) or isinstance(first, MethodType):  # its attributes are compared apart
        return type(first) is type(second)
    return first is second or bool(np.all(first == second))


def _check_memory(objective: Objective, probe: Batch) -> None:
    """Refuse a model that carries something from one call to the next outside its buffers.

    What it keeps in training may show only in evaluation, as with a hand-written batch norm.
    """
    model, training = objective.model, objective.model.training
    try:
        _check_recall(objective, probe, training, training)
        _check_recall(objective, probe, training, not training)
    finally:
        model.train(training)


def _check_recall(objective: Objective, probe: Batch, first_mode: bool, then_mode: bool) -> None:
    results = []
    for earlier in ([0, 1], [2, 3]):
        with kept_buffers(objective.model):
            objective.model.train(first_mode)
            objective.outputs(probe.rows(earlier))
            objective.model.train(then_mode)
            with seeded_torch(0, probe.targets.device):
                results.append(_layer_outputs(objective, probe.rows([1, 2])))
    for (name, first), (_, second) in zip(*results, strict=False):
        if not same_outputs(first, second):
            raise DpError(
                f"{name} gives another output for the same records after it has seen others, so "
                "one record would affect the gradients of many. Keep no state between calls, "
                "and draw random numbers from torch alone."
            )


def _layer_outputs(objective: Objective, records: Batch) -> list[tuple[str, Any]]:
    """Each layer's output, innermost first."""
    seen: list[tuple[str, Any]] = []

    def keep(name: str) -> Any:
        return lambda layer, inputs, output: seen.append(
            (name, tree_map_only(Tensor, lambda part: part.detach().clone(), output))
        )

    hooks = [
        layer.register_forward_hook(keep(f"Layer {name}" if name else "The model"))
        for name, layer in objective.model.named_modules()
        if not isinstance(layer, torch.jit.ScriptModule)
    ]
    try:
        objective.outputs(records)
    finally:
        for hook in hooks:
            hook.remove()
    return seen


def depends_on_company(objective: Objective, probe: Batch) -> bool:
    """Whether a record's loss changes in a batch. A trace cannot see a use of the batch's size."""
    alone = torch.cat([objective.losses(probe.rows([row])) for row in range(PROBE_ROWS)])
    return not same_outputs(objective.losses(probe), alone)


def generator_states(device: torch.device) -> tuple[Any, ...]:
    """Of the global generators: equal before and after a model that uses none."""
    legacy = np.random.get_state(legacy=False)["state"]
    return random.getstate(), legacy["key"].tobytes(), legacy["pos"], *torch_states(device)


def torch_states(device: torch.device) -> list[bytes]:
    """A model on a CUDA device can draw on the CPU too."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return [state.numpy().tobytes() for state in states]


def draws_apart(objective: Objective, probe: Batch) -> bool:
    """Whether each record gets draws of its own, all from the cipher.

    A draw for a whole chunk, as in layer drop, ties its records together. One more record changes
    the chunks, and with them which of the others share their luck.
    """
    before, sizes = generator_states(probe.targets.device), []
    for rows in (2, 3):
        with SecretDraws(Randomness.seeded(0)) as draws:
            objective.losses(probe.rows([0] * rows))
        sizes.append([size / rows for size in draws.sizes])
    return sizes[0] == sizes[1] and before == generator_states(probe.targets.device)
