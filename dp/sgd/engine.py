"""The sum of clipped per-unit gradients, by the fastest path that is exact for the model."""

import math
from collections.abc import Callable
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from dp.errors import DpError
from dp.randomness import Randomness
from dp.sgd import preflight
from dp.sgd.alignment import row_multiple
from dp.sgd.batch import Batch, Chunk, chunks
from dp.sgd.calls import Unsupported
from dp.sgd.objective import FlatGradient, Loss, Objective, kept_buffers, seeded_torch, trainable
from dp.sgd.reference import ReferencePath
from dp.sgd.tuned import TunedPath

# A ReLU or a maximum that rounds the other way moves a gradient by less than this.
GRADIENT_TOLERANCE = 1e-2
# Fewer rows go to other kernels, whose other rounding crafted weights could magnify.
LEAST_ROWS = 8
PLAIN_CHUNK_ROWS = 256


class Path(Protocol):
    name: str
    most_rows: int

    def add(self, chunk: Chunk, clip: float, total: FlatGradient) -> int:
        """Add the clipped gradients, or raise first. Returns how many units were not finite."""


class Engine:
    """Runs the preflight on records made up from `example`, and chooses a path.

    `loss(outputs, targets)` gives one loss for each row. `notes` tell what was chosen and why;
    neither they nor any error depend on real records. One engine serves one thread at a time.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        example: Batch,
        kind: Literal["tuned", "opacus"] = "tuned",
    ) -> None:
        self._parameters = trainable(model)
        if not self._parameters:
            raise DpError("The model has no trainable parameter. Unfreeze at least one layer.")
        self._device = self._parameters[0].device
        self._objective = Objective(model.train(), loss)
        self._reference = ReferencePath(self._objective)
        self._signature = _signature(example)
        self._draws = False
        self._row_multiple = 1
        # How many units the last sum left out. This depends on records, and must stay at the site.
        self.left_out = 0
        self.notes: list[str] = []
        with (
            seeded_torch(0, self._device),
            torch.enable_grad(),
            preflight.full_precision(self._device),
            preflight.shaken(model),
        ):
            probe = preflight.make_probe(example.to(self._device))
            try:
                self._path = self._choose(probe, kind)
            except DpError:
                raise
            except Exception as error:
                _stop_if_out_of_memory(error)
                raise DpError(
                    f"The model or its loss fails on made-up records: {_summary(error)}. "
                    "Check that it takes inputs of the plan's shape and gives the task's outputs."
                ) from error

    @property
    def path(self) -> str:
        return self._path.name

    def clipped_sum(self, batch: Batch, clip: float, seed: int | None = None) -> Tensor:
        """The flat sum over units of gradients clipped to norm `clip`, without noise.

        A unit whose gradient is not finite, or on which the model raises, adds zero. `seed`
        drives dropout, and must be as secret as the noise; without it, the system's entropy does.
        """
        if not 0 < clip < math.inf:
            raise DpError(f"The clip is {clip}. Give a positive, finite number.")
        if _signature(batch) != self._signature:
            raise DpError(
                f"The records are {_signature(batch)}, but the model was checked on "
                f"{self._signature}. Give records of the agreed types and shape."
            )
        if batch.owners is not None and (batch.owners.diff() < 0).any():
            raise DpError("The batch's owners are not sorted. Put each person's rows side by side.")
        batch = batch.to(self._device)
        if batch.weights is not None:
            weights = batch.weights.float().nan_to_num(0).clamp_(0, 1)
            batch = Batch(batch.inputs, batch.targets, batch.owners, weights)
        if not self._objective.model.training:
            self._objective.model.train()
        self._objective.randomness = _randomness(seed) if self._draws else None
        self.left_out = 0
        total = FlatGradient(self._parameters)
        with torch.enable_grad():
            for chunk in chunks(batch, self._path.most_rows, self._row_multiple):
                self._add(chunk, clip, total)
        return total.vector

    def _add(self, chunk: Chunk, clip: float, total: FlatGradient) -> None:
        """An error would tell of the record that caused it, so that unit alone is left out."""
        path = self._path
        fits = path is not self._reference and len(chunk.records) <= path.most_rows
        least_rows = min(LEAST_ROWS, path.most_rows)
        if fits and self._adds(path, chunk.padded(least_rows, self._row_multiple), clip, total):
            return
        if chunk.units > 1:
            # By the same path where possible, so that the others' gradients round as before.
            for index in range(chunk.units):
                self._add(chunk.unit(index), clip, total)
        elif not self._adds(self._reference, chunk, clip, total):
            self.left_out += 1

    def _adds(self, path: Path, chunk: Chunk, clip: float, total: FlatGradient) -> bool:
        try:
            self.left_out += path.add(chunk, clip, total)
        except Exception as error:
            _stop_if_out_of_memory(error)
            return False
        return True

    def _choose(self, probe: Batch, kind: str) -> Path:
        objective = self._objective
        with preflight.WithoutChance() as calls:
            self.notes += preflight.check_state(objective, probe)
            preflight.check_loss(objective, probe)
            preflight.check_memory(objective, probe)
            objective.least_rows = preflight.least_rows(objective, probe)
            mixes = preflight.mixes_records(objective, probe)
        states = preflight.generator_states(self._device)
        objective.losses(probe)
        self._draws = calls.fixed_a_draw or states != preflight.generator_states(self._device)
        reason = None
        if calls.packs_sequences:
            reason = "packs sequences"
        elif self._draws and not preflight.draws_apart(objective, probe):
            # Alone, each unit gets a seed of its own, and so draws that owe nothing to the others.
            reason = "draws random numbers for a whole batch, or not from the cipher"
        elif mixes or (calls.fixed_a_draw and preflight.mixes_by_chance(objective, probe)):
            reason = "lets records meet in a batch"
        if reason:
            self._try_as_in_training(self._reference, probe)
            self.notes.append(f"Training one record at a time, because the model {reason}.")
            return self._reference

        def opacus() -> Path:
            # Opacus takes seconds to import, and most models never get here.
            from dp.sgd.stock import OpacusPath

            return OpacusPath(objective)

        candidates: list[tuple[str, Callable[[], Path]]] = [
            ("the tuned path", lambda: TunedPath(objective, probe, self._device.type == "cpu")),
            ("the tuned path", lambda: TunedPath(objective, probe, rearranges=False)),
            ("Opacus", opacus),
        ]
        failures: dict[str, str] = {}
        chosen: Path = self._reference
        with preflight.WithoutChance():
            expected = self._probe_sum(self._reference, probe)
        for name, build in candidates if kind == "tuned" else candidates[-1:]:
            try:
                with preflight.WithoutChance():
                    path = build()
                    self._compare(self._probe_sum(path, probe), expected)
                if self._draws:
                    # Opacus cannot replay a random layer, and only a pass with dropout shows it.
                    self._try_as_in_training(path, probe)
            except Exception as error:
                _stop_if_out_of_memory(error)
                failures[name] = f"{name} does not fit ({_summary(error)})"
            else:
                failures.pop(name, None)
                chosen = path
                break
        if chosen is self._reference:
            self._try_as_in_training(chosen, probe)
        else:
            # A large model's small chunks must not grow many times over.
            most = 1 << (chosen.most_rows.bit_length() - 1)
            self._row_multiple = min(row_multiple(objective, probe), most)
        if failures:
            self.notes.append(f"Training with {chosen.name}: {'; '.join(failures.values())}.")
        return chosen

    def _try_as_in_training(self, path: Path, probe: Batch) -> None:
        """In training an error leaves units out unseen, so one that is certain must show here."""
        self._objective.randomness = Randomness.seeded(0) if self._draws else None
        try:
            self._probe_sum(path, probe)
        finally:
            self._objective.randomness = None

    def _probe_sum(self, path: Path, probe: Batch) -> FlatGradient:
        # With a tiny clip each record's own norm matters, and with unequal weights its own place.
        weights = torch.linspace(0.25, 1, len(probe), device=self._device)
        total = FlatGradient(self._parameters)
        path.add(Chunk(probe, len(probe), weights), 1e-6, total)
        return total

    def _compare(self, found: FlatGradient, expected: FlatGradient) -> None:
        names = [name for name, p in self._objective.model.named_parameters() if p.requires_grad]
        floor = 1e-3 * expected.vector.norm()
        errors = torch.stack(
            [
                (mine - true).norm() / (true.norm() + floor + 1e-30)
                for mine, true in zip(found.views, expected.views, strict=True)
            ]
        ).nan_to_num(math.inf)
        if errors.max() > GRADIENT_TOLERANCE:
            raise Unsupported(f"its gradient of {names[errors.argmax()]} is wrong")


def plain_sum(model: nn.Module, loss: Loss, batch: Batch, seed: int | None = None) -> Tensor:
    """The flat sum over units of their gradients, unclipped: a baseline without privacy."""
    parameters = trainable(model)
    objective = Objective(model if model.training else model.train(), loss)
    total, randomness = FlatGradient(parameters), _randomness(seed)
    # A buffer that moved here would follow records without noise, and be saved with the model.
    with torch.enable_grad(), kept_buffers(model):
        for chunk in chunks(batch.to(parameters[0].device), PLAIN_CHUNK_ROWS):
            with seeded_torch(int.from_bytes(randomness.bytes(7)), parameters[0].device):
                losses = objective.losses(chunk.records).view(chunk.units, -1).mean(1)
            weighted = losses if chunk.weights is None else losses * chunk.weights
            total.add_gradient(weighted.sum(), parameters)
    return total.vector


def _stop_if_out_of_memory(error: Exception) -> None:
    """That is the machine's fault and not a record's, and may have left a sum half done."""
    # Torch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error):
        raise DpError(
            "Training ran out of memory. Free some, or choose a smaller model or smaller inputs."
        ) from None


def _randomness(seed: int | None) -> Randomness:
    return Randomness.system() if seed is None else Randomness.seeded(seed)


def _signature(batch: Batch) -> str:
    """Types and shapes, which are public. Sequences of token ids may have any length."""
    inputs = batch.inputs if isinstance(batch.inputs, dict) else {"inputs": batch.inputs}
    return ", ".join(
        f"{name} {values.dtype} {tuple(values.shape[1:])}"
        if values.is_floating_point()
        else f"{name} {values.dtype}"
        for name, values in [*sorted(inputs.items()), ("targets", batch.targets)]
    )


def _summary(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return text if isinstance(error, Unsupported) else f"{type(error).__name__}: {text}"
