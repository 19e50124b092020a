"""A model's fixed first part: finding it, and applying it to each record once."""

import copy
import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dp.sgd import preflight
from dp.sgd.batch import Batch, Chunk, map_inputs
from dp.sgd.batch import Inputs as Tensors
from dp.sgd.chunk_sizes import MADE_UP_ROWS, ChunkSizes
from dp.sgd.gradients import checksums
from dp.sgd.kernels import AlignedLinear
from dp.sgd.objective import Objective, seeded_torch, stop_if_out_of_memory
from dp.sgd.tracing import trace
from veilfed.data.records import Inputs
from veilfed.data.stored_rows import empty_rows
from veilfed.display import progress_bar
from veilfed.models.builtin import WithFeatures
from veilfed.models.feature_cache import FeatureCache, record_keys
from veilfed.models.forward import (
    DTYPES,
    FEWEST_ROWS,
    LEAST_ROWS,
    as_tensors,
    call,
    chunk_rows,
    row_count,
    rows_of,
)

# Features are kept for a whole run, so a first part must not make a record much larger.
MOST_GROWTH, ANY_RECORD_VALUES = 4, 4096
# With fewer weights, computing a record's features is about as quick as looking them up.
LEAST_CACHED_WEIGHTS = 100_000
ROWS_A_SAVE = 512


def split(model: nn.Module, example: Batch) -> tuple[nn.Module, nn.Module] | None:
    """The fixed part, and the rest. The rest shares its parameters with the model."""
    if isinstance(model, WithFeatures):
        return model.features, model.head
    if all(parameter.requires_grad for parameter in model.parameters()):
        return None
    with seeded_torch(0, device := example.targets.device):
        probe, weights, found = preflight.make_probe(example), preflight.shaken(model), None
    with preflight.trying(model, weights, device), torch.no_grad():
        if isinstance(probe.inputs, Tensor):
            with suppress(Exception):  # whatever the user's code makes of it; then it stays whole
                for found in _cuts(model, probe):  # noqa: B007
                    pass
    return found


def _cuts(model: nn.Module, probe: Batch) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Ever later ones. A frozen layer that is given the input itself can be moved out in front."""
    assert isinstance(probe.inputs, Tensor)
    first, rest, inputs = nn.Sequential(), model, probe.inputs
    expected, most = (
        model.eval()(inputs),
        max(MOST_GROWTH * inputs.numel(), ANY_RECORD_VALUES * len(probe)),
    )
    while name := _frozen_reader(rest, inputs):
        layer = rest.get_submodule(name)
        outputs, rest = layer.eval()(inputs.clone()), _without(rest, name)
        if not (isinstance(outputs, Tensor) and _is_pure(layer, Batch(inputs, probe.targets))):
            return
        if not preflight.same_outputs(rest.eval()(outputs.clone()), expected):
            return
        first, inputs = nn.Sequential(*first, layer), outputs
        if (
            outputs.dtype == torch.float32
            and outputs.numel() <= most
            and any(True for _ in first.parameters())
        ):
            yield first, rest


def _frozen_reader(model: nn.Module, inputs: Tensor) -> str | None:
    """The outermost layer without a trained weight that alone reads `inputs`, in either mode."""
    in_training, in_evaluation = (_sole_reader(model.train(m), inputs) for m in (True, False))
    return in_evaluation if in_training == in_evaluation else None


def _sole_reader(model: nn.Module, inputs: Tensor) -> str | None:
    uses = _Uses(inputs.clone())
    # For each call of a layer: how often the inputs had been used before it, and after it.
    calls: dict[str, list[int | None]] = {}

    def note(name: str, _: nn.Module, given: tuple[object, ...], *outputs: object) -> None:
        is_given = len(given) == 1 and given[0] is uses.tensor
        calls.setdefault(name, []).append(uses.count if is_given else None)

    with ExitStack() as hooks, uses:
        for name, layer in model.named_modules():
            is_frozen = not any(parameter.requires_grad for parameter in layer.parameters())
            if name and is_frozen and type(layer) is not nn.Identity and not _is_moved_out(layer):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        model(uses.tensor)
    return next((name for name, counts in calls.items() if counts == [0, uses.count]), None)


class _Uses(TorchFunctionMode):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor, self.count = tensor, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += any(leaf is self.tensor for leaf in tree_leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))


def _is_moved_out(layer: nn.Module) -> bool:
    return type(layer) is nn.Sequential and all(type(each) is nn.Identity for each in layer)


def _without(model: nn.Module, name: str) -> nn.Module:
    own, _, deeper = name.partition(".")
    twin = copy.copy(model)
    inner = _without(model.get_submodule(own), deeper) if deeper else nn.Identity()
    twin._modules = {**model._modules, own: inner}
    return twin


def _is_pure(layer: nn.Module, probe: Batch) -> bool:
    """Whether it is one function of each record alone, in training as in evaluation."""
    objective, device = (
        Objective(layer, lambda outputs, _: outputs.flatten(1).sum(1)),
        probe.targets.device,
    )

    def run(records: Batch) -> Tensor:
        return objective.losses(Batch(map_inputs(torch.clone, records.inputs), records.targets))

    states, in_evaluation = preflight.generator_states(device), run(probe)
    try:
        layer.train()
        if not torch.equal(run(probe), in_evaluation) or states != preflight.generator_states(
            device
        ):
            return False
    finally:
        layer.eval()
    preflight.check_model(objective, Batch(map_inputs(torch.clone, probe.inputs), probe.targets))
    sound = not objective.forgets and objective.least_rows == 1
    return sound and not trace(layer, run, probe).objection


class FixedFeatures:
    """Applies a fixed first part. Crafted weights after it could magnify one bit."""

    def __init__(self, features: nn.Module, example: Batch, is_loaded: bool) -> None:
        """`is_loaded` says that it is pretrained or the user's, and so may be costly or fail."""
        self._features, self._example, self._device = (
            features.eval(),
            example,
            example.targets.device,
        )
        self._like, self._is_loaded = example.inputs, is_loaded
        weights = sum(parameter.numel() for parameter in features.parameters())
        self.is_costly = is_loaded and weights >= LEAST_CACHED_WEIGHTS
        self.example = self._run(example.inputs)

    @cached_property
    def key(self) -> str:
        """Of the weights, and of the rest by what it makes of one fixed record."""
        state = hashlib.sha256(f"{torch.__version__} {self._device.type} {self._features}".encode())
        ramp = map_inputs(
            lambda like: (torch.arange(like[0].numel()) % 7 / 6).to(like).view(1, *like.shape[1:]),
            self._like,
        )
        tensors = [*self._features.parameters(), *self._features.buffers()]
        for tensor in (*tensors, *self._run(ramp).values()):
            state.update(tensor.numpy(force=True).tobytes())
        return state.hexdigest()[:32]

    def apply(self, inputs: Inputs, threads: int = 1, cache: FeatureCache | None = None) -> Inputs:
        count = row_count(inputs)
        result = {
            name: empty_rows((count, *values.shape[1:]), DTYPES[values.dtype])
            for name, values in self.example.items()
        }
        keys = record_keys(inputs) if cache else []
        missing = cache.fill(keys, result) if cache else np.arange(count)
        failed = np.zeros(count, bool)  # perhaps by the machine's fault, so none is kept

        def fill(rows: np.ndarray, size: int) -> None:
            batch = Batch(as_tensors(rows_of(inputs, rows), self._like), torch.zeros(len(rows)))
            chunk = Chunk(batch.to(self._device), len(rows), None).part(0, len(rows), size)
            try:
                found = self._run(chunk.records.inputs)
            except Exception as error:  # it would tell of a record, which is left out instead
                stop_if_out_of_memory(error)
                for half in np.array_split(rows, 2) if len(rows) > 1 else ():
                    fill(half, size)
                for array in result.values() if len(rows) == 1 else ():
                    array[rows], failed[rows] = np.nan if array.dtype.kind == "f" else 0, True
                return
            for name, values in found.items():
                result[name][rows] = values[: len(rows)].numpy(force=True)

        with ThreadPoolExecutor(threads) as pool, progress_bar("Features", len(missing)) as advance:
            for start in range(0, len(missing), ROWS_A_SAVE):
                part = missing[start : start + ROWS_A_SAVE]
                chunks = [
                    (part[first:last], size) for first, last, size in self._sizes.split(len(part))
                ]
                # A new thread would first have to start torch's own threads.
                done = (pool.map if threads > 1 else map)(lambda chunk: fill(*chunk), chunks)
                for (rows, _), _ in zip(chunks, done, strict=True):
                    advance(len(rows))
                if cache:
                    cache.add(keys, result, part[~failed[part]])
        return result.get("", result)

    @cached_property
    def _sizes(self) -> ChunkSizes:
        with seeded_torch(0, self._device):
            made_up = preflight.make_probe(self._example, MADE_UP_ROWS)
        rows, multiple = chunk_rows(self._like), LEAST_ROWS
        if self.is_costly:
            rows = multiple = FEWEST_ROWS
        if self._is_loaded:
            with torch.no_grad():
                traced = trace(self._features, self._first_output, made_up.rows(slice(2)))
            rows = 1 if traced.objection else rows
        return ChunkSizes(self._checksums, made_up, rows, rows, multiple, usual_only=True)

    def _first_output(self, records: Batch) -> Tensor:
        return next(iter(self._run(records.inputs).values())).flatten(1).sum(1)

    @torch.no_grad()
    def _run(self, inputs: Tensors) -> dict[str, Tensor]:
        with AlignedLinear() if self.is_costly else nullcontext():
            found = call(self._features, map_inputs(torch.clone, inputs))
        return found if isinstance(found, dict) else {"": found}

    def _checksums(self, chunk: Chunk, traced: bool) -> Tensor:
        found = self._run(chunk.records.inputs).values()
        return torch.stack([checksums(values.float()) for values in found], 1)
