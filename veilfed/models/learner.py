"""A PyTorch model behind a flat numpy vector: all that the round logic knows of a model."""

import copy
import hashlib
import logging
import math
import re
from collections.abc import Mapping
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from dp.randomness import Randomness
from dp.sgd.batch import Batch, even_slices
from dp.sgd.cuda import make_exact
from dp.sgd.engine import Engine, plain_sum
from dp.sgd.objective import FlatGradient, Loss, seeded_torch, trainable
from veilfed.agreement.pinned_files import code_digests
from veilfed.data.augmentation import check_augmentable, views_of
from veilfed.data.records import Records, map_inputs
from veilfed.data.scratch import cache_folder
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.models import forward, lora
from veilfed.models.assembly import assemble
from veilfed.models.builtin import WithFeatures
from veilfed.models.evaluator import Evaluator
from veilfed.models.feature_cache import FEATURES_FOLDER, FeatureCache
from veilfed.models.features import FixedFeatures, split
from veilfed.models.layout import Layout, TensorSlot
from veilfed.models.output_line import LastLayer, OutputLine, find_last_layer
from veilfed.models.weights import write_tensors
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import load_reference

log = logging.getLogger(__name__)

SKETCH_SIZE = 31
# A step with more input values, over all its views, reads and augments them in parts.
MOST_DRAWN_VALUES = 1 << 24
# A smaller step is nearly all Python. Padding it costs less than checking another size of chunk,
# and threads would only fight for the interpreter's lock.
LIGHT_STEP_VALUES = 500_000
_NORM = re.compile(r"Norm(\dd)?$")


class TorchLearner:
    """One learner serves any number of sites, since every call says where it is: `at`.

    It serves one thread at a time; see `copy`. `model` and `loss` take the place of the plan's.
    Neither the caller's module nor torch's global generator is ever changed. Only a deployed site
    gives its expected `rows_a_round`: it then prefers Opacus, and keeps to one size of chunk.
    """

    def __init__(
        self,
        plan: Plan,
        seed: int,
        model: nn.Module | None = None,
        loss: Loss | None = None,
        rows_a_round: float | None = None,
    ) -> None:
        self._plan, self._task, self._rows_a_round = plan, task_for(plan.task), rows_a_round
        self._device = choose_device(plan.training.device)
        make_exact(self._device)
        self._cores = torch.get_num_threads()
        self._loss = loss or _plans_loss(plan) or partial(forward.task_loss, self._task)
        self._is_from_python = model is not None
        self._is_lora = model is None and plan.model.lora is not None
        if plan.training.augment:
            check_augmentable(self._task.input_shape, plan.training.augment)
        built = assemble(plan, seed, model)
        self._raw_example = built.example
        self.left_out = 0  # units that added nothing to the last clipped sum
        self._warned = False
        self._features: FixedFeatures | None = None
        self._adopt(built.model.to(self._device))
        self.layout = _layout(self._model)
        self.notes = built.notes + (self._engine.notes if plan.privacy.enabled else [])
        if self._evaluator.sizes.usual() == 1 < self._engine.sizes.usual():
            self.notes.append("Scoring one record at a time, as a batch could change a score.")
        self._start = torch.cat([p.detach().flatten() for p in self._parameters]).cpu().numpy()

    def copy(self) -> Self:
        """A learner for another thread. The two share frozen weights, which nothing writes."""
        frozen = {id(p): p for p in self._model.parameters() if not p.requires_grad}
        twin = copy.copy(self)
        twin._adopt(copy.deepcopy(self._model, frozen))
        return twin

    def start(self) -> np.ndarray:
        return self._start.copy()

    def example(self) -> Records:
        inputs = self._raw_example.inputs
        arrays = (
            {name: values.numpy() for name, values in inputs.items()}
            if isinstance(inputs, dict)
            else inputs.numpy()
        )
        return Records(arrays, self._raw_example.targets.numpy())

    def sketch(self) -> list[float]:
        """Of a gradient on made-up records and weights, which owe nothing to torch's generator."""
        stream = Randomness.seeded(0)
        at, records = self._made_up(stream)
        pulls = stream.normal(len(records) * self._task.width).reshape(len(records), -1)
        gradient = np.nan_to_num(self.backpropagate(at, records, pulls), posinf=0, neginf=0)
        signed = gradient * np.where(np.frombuffer(stream.bytes(at.size), np.int8) < 0, -1, 1)
        return [float(signed[start::SKETCH_SIZE].sum()) for start in range(SKETCH_SIZE)]

    def prepare(self, records: Records, cache: FeatureCache | None = None) -> Records:
        """Apply the model's fixed features, if it has any. Other methods take the result."""
        if self._features is None:
            return records
        # A simulation holds torch to one thread, and chunks can still use the other cores.
        threads = max(1, self._cores // torch.get_num_threads())
        inputs = self._features.apply(records.inputs, threads, cache)
        return Records(inputs, records.targets, records.persons)

    def cache(self, folder: Path | None = None, scope: str = "") -> FeatureCache | None:
        """In a site's own `folder`, for one `scope` of its records; or else for any simulation."""
        # Nothing pins the code of a module from Python, which may have changed since.
        if self._features is None or not self._features.is_costly or self._is_from_python:
            return None
        code = sorted(code_digests(self._plan).items())
        library = version("transformers") if self._plan.model.backbone else ""
        name = hashlib.sha256(repr((self._features.key, code, library, scope)).encode()).hexdigest()
        place = folder or cache_folder() / FEATURES_FOLDER
        return FeatureCache(place, name[:32], is_sole=folder is not None)

    def gradient_sum(
        self, at: np.ndarray, records: Records, clip: float | None, seed: int
    ) -> np.ndarray:
        """The sum of the units' gradients, each clipped unless `clip` is None.

        `seed` drives dropout and augmentation. With privacy it must be as secret as the noise.
        """
        self._move_to(at)
        values = forward.values_a_row(records.inputs) * self._plan.training.views
        most = max(1, MOST_DRAWN_VALUES // (values * (self._plan.most_rows or 1)))
        parts = [records]
        if records.units > most:
            parts = [
                records.select_units(np.arange(s.start, s.stop))
                for s in even_slices(records.units, most)
            ]
        self.left_out = 0
        total = self._sum_of(parts[0], clip, seed)
        for number, part in enumerate(parts[1:]):
            own = Randomness.seeded(seed).derive("part", number).bytes(32)
            total += self._sum_of(part, clip, int.from_bytes(own))
        return total.cpu().numpy()

    def _sum_of(self, records: Records, clip: float | None, seed: int) -> torch.Tensor:
        if (training := self._plan.training).augment:
            stream = Randomness.seeded(seed).derive("views")
            records = views_of(records, training.augment, training.views, stream)
        batch = self._batch(records, self._task.weights(records.targets))
        if clip is None:
            return plain_sum(self._trained, self._loss, batch, seed)
        total = self._engine.clipped_sum(batch, clip, seed)
        self._count_left_out()
        return total

    def outputs(self, at: np.ndarray, records: Records) -> np.ndarray:
        """Raw outputs, or a dense task's summaries of them, each from its own row alone."""
        self._move_to(at)
        return self._evaluator.outputs(records.inputs, records.targets)

    def own_metric(
        self, at: np.ndarray, records: Records, line: OutputLine | None = None
    ) -> np.ndarray:
        """The plan's `model.metric` of each row: from 0 to 1, whatever that function gives."""
        assert self._measurer
        self._move_to(self._with_line(at, line))
        return np.nan_to_num(self._measurer.losses(records.inputs, records.targets)).clip(0, 1)

    def losses(self, at: np.ndarray, records: Records) -> np.ndarray:
        self._move_to(at)
        return self._evaluator.losses(records.inputs, records.targets)

    def backpropagate(
        self, at: np.ndarray, records: Records, output_gradients: np.ndarray
    ) -> np.ndarray:
        """The gradient of sum(outputs * output_gradients). Unclipped: for public records only."""
        self._move_to(at)
        total, given = FlatGradient(self._parameters), torch.tensor(output_gradients)
        self._trained.eval()
        with torch.enable_grad(), seeded_torch(0, self._device):
            for rows in even_slices(len(records), forward.chunk_rows(records.inputs)):
                batch = self._batch(records.select_rows(rows)).to(self._device)
                outputs = forward.call(self._trained, batch.inputs)
                found = forward.summary(self._task, outputs, batch.targets)
                weighted = found * given[rows].to(self._device)
                total.add_gradient(weighted.sum(), self._parameters)
        return total.vector.cpu().numpy()

    def save(
        self,
        at: np.ndarray,
        path: Path,
        metadata: Mapping[str, str] | None = None,
        line: OutputLine | None = None,
    ) -> None:
        """The whole model under its own key names. With LoRA: adapters and head, also for peft."""
        self._move_to(self._with_line(at, line))
        if self._is_lora:
            lora.save_adapter(self._model, path.with_name(f"{path.stem}-adapter"))
        header = line.header() if line and not self.last_layer else {}
        write_tensors(path, self._saved_tensors(), {**(metadata or {}), **header})

    def trained_tensors(
        self, at: np.ndarray, line: OutputLine | None = None
    ) -> dict[str, np.ndarray]:
        """The vector's parts, as `save` writes and names them."""
        at = self._with_line(at, line)
        slots = {p.data_ptr(): slot for p, slot in zip(self._parameters, self.layout, strict=True)}
        saved = {name: slots.get(t.data_ptr()) for name, t in self._saved_tensors().items()}
        return {name: at[s.start : s.stop].reshape(s.shape) for name, s in saved.items() if s}

    @cached_property
    def last_layer(self) -> LastLayer | None:
        at, records = self._made_up(Randomness.seeded(0))
        exclusive = self._plan.task.kind == "classification"
        with np.errstate(all="ignore"):
            return find_last_layer(self.layout, at, lambda x: self.outputs(x, records), exclusive)

    def _batch(self, records: Records, weights: np.ndarray | None = None) -> Batch:
        return Batch(
            forward.as_tensors(records.inputs, self._example.inputs),
            forward.as_tensor(records.targets, self._example.targets.dtype),
            None if records.owners is None else torch.from_numpy(records.owners),
            None if weights is None else torch.from_numpy(weights),
        )

    def _with_line(self, at: np.ndarray, line: OutputLine | None) -> np.ndarray:
        return self.last_layer.with_line(at, line) if line and self.last_layer else at

    def _made_up(self, stream: Randomness) -> tuple[np.ndarray, Records]:
        example = self.example()

        def values(like: np.ndarray) -> np.ndarray:
            shares = stream.uniform(like.size).reshape(like.shape)
            return shares if like.dtype.kind == "f" else np.ceil(shares * like.max()).astype(int)

        at = stream.normal(len(self._start)).astype(np.float32)
        for slot in self.layout:
            part, inputs = at[slot.start : slot.stop], math.prod(slot.shape[1:])
            part[:] = part / math.sqrt(inputs) if inputs > 1 else 0.5 + 0.1 * part
        return at, self.prepare(Records(map_inputs(values, example.inputs), example.targets))

    def _saved_tensors(self) -> dict[str, torch.Tensor]:
        return lora.adapter_tensors(self._model) if self._is_lora else self._model.state_dict()

    def _adopt(self, model: nn.Module) -> None:
        self._model = model
        self._trained, self._example = model, self._raw_example
        example = self._example.to(self._device)
        # A view of a record is new at each step, and so are its features.
        if parts := None if self._plan.training.augment else split(model, example):
            # Copies for other threads share it, as nothing writes to it.
            is_loaded = self._plan.model.is_loaded or not isinstance(model, WithFeatures)
            self._features = self._features or FixedFeatures(parts[0], example, is_loaded)
            inputs = self._features.example.get("", self._features.example)
            self._trained, self._example = parts[1], Batch(inputs, self._example.targets)
        self._parameters = trainable(self._trained)
        self._sizes = [parameter.numel() for parameter in self._parameters]
        training, deployed = self._plan.training, self._rows_a_round is not None
        clips_units = self._plan.clips_units
        self._engine = Engine(
            self._trained,
            self._loss,
            self._example,
            training.engine if training.engine != "auto" or (deployed and clips_units) else "tuned",
            # Large enough that a step seldom needs a chunk more, where this is the only size.
            usual_rows=training.views * (training.batch_size + 3 * math.isqrt(training.batch_size)),
            rows_a_round=training.views * (self._rows_a_round or 0),
        )
        self._evaluator = Evaluator(self._trained, self._loss, self._example, self._task)
        step_rows = training.views * training.batch_size * (self._plan.most_rows or 1)
        self.is_light = step_rows * self._engine.size_of_row < LIGHT_STEP_VALUES
        self._engine.sizes.usual_only = deployed or self.is_light
        self._evaluator.sizes.usual_only = deployed
        self._measurer = None
        if name := self._plan.model.metric:
            self._measurer = self._evaluator.measuring(
                load_reference(self._plan.folder, name), name
            )
        self.engine = self._engine.kind if clips_units else None
        self.has_features = self._features is not None
        # Such a model borrows torch's one generator, so its copies take turns.
        self.is_random = self._evaluator.draws

    def _count_left_out(self) -> None:
        self.left_out += self._engine.left_out
        if self.left_out and not self._warned:
            self._warned = True
            log.warning(
                "The model or its loss failed or was not finite on %d of a step's records or "
                "people, which added nothing. This count stays at this site, and is shown once.",
                self.left_out,
            )

    def _move_to(self, at: np.ndarray) -> None:
        parts = forward.as_tensor(at, torch.float32).split_with_sizes(self._sizes)
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.data.copy_(part.view(parameter.shape))


def choose_device(name: str) -> torch.device:
    available = name != "cpu" and torch.cuda.is_available()
    if name == "cuda" and not available:
        raise VeilfedError(
            'training.device is "cuda", but PyTorch finds no CUDA device here. Use "auto" or "cpu".'
        )
    return torch.device("cuda", torch.cuda.current_device()) if available else torch.device("cpu")


def _plans_loss(plan: Plan) -> Loss | None:
    return None if plan.model.loss is None else load_reference(plan.folder, plan.model.loss)


def _layout(model: nn.Module) -> Layout:
    slots, start = [], 0
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # By class name, so that a library's own RMSNorm or LayerNorm2d counts too.
            kinds = type(model.get_submodule(name.rpartition(".")[0])).__mro__
            is_norm = any(_NORM.search(kind.__name__) for kind in kinds)
            stop = start + parameter.numel()
            slots.append(TensorSlot(name, tuple(parameter.shape), start, stop, is_norm))
            start = stop
    return tuple(slots)
