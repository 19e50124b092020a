"""The sum of clipped per-unit gradients, by Opacus or by a faster path that is as exact."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from dp.errors import DpError, Unsupported
from dp.randomness import Randomness
from dp.sgd import preflight
from dp.sgd.alignment import row_multiple
from dp.sgd.batch import Batch, Chunk, by_rows_per_unit, even_slices
from dp.sgd.chunk_sizes import MADE_UP_ROWS, ChunkSizes
from dp.sgd.draws import SAME_DRAWS
from dp.sgd.label_rules import MEET
from dp.sgd.objective import (
    FlatGradient,
    Loss,
    Objective,
    kept_buffers,
    seeded_torch,
    stop_if_out_of_memory,
    trainable,
)
from dp.sgd.reference import ReferencePath
from dp.sgd.tracing import trace
from dp.sgd.tuned import TunedPath

# A ReLU or a maximum that rounds the other way moves a gradient by less than this.
GRADIENT_TOLERANCE = 1e-2
PLAIN_CHUNK_ROWS = 256
REUSED_BYTES = 31 * 2**20
# What Opacus takes beyond the tuned path for one row, on one core: for each trainable value, and
# for each value that the model computes.
EXTRA_SECONDS_A_PARAMETER, EXTRA_SECONDS_A_VALUE = 1e-9, 2e-9
WORTHWHILE_SECONDS = 1.0

Kind = Literal["tuned", "opacus", "auto"]


class Path(Protocol):
    kind: str
    name: str
    most_rows: int

    def add(self, chunk: Chunk, clip: float, total: FlatGradient) -> int:
        """Add the clipped gradients, or raise first. Returns how many units were not finite."""

    def checksums(self, chunk: Chunk) -> Tensor:
        """For each unit, numbers that change with any bit of its gradient."""


class Engine:
    """Runs the preflight on records made up from `example`, and chooses a path.

    `loss(outputs, targets)` gives one loss for each row. `usual_rows` is the expected batch. With
    "auto", Opacus is used unless the tuned path saves a second over `rows_a_round`. `notes` tell
    what was chosen and why; neither they nor any error depend on real records. One engine serves
    one thread at a time.
    """

    sizes: ChunkSizes
    size_of_row: int  # the values in one row's gradient, and those that the model computes for it
    _path: Path

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        example: Batch,
        kind: Kind = "tuned",
        *,
        usual_rows: int = 64,
        rows_a_round: float = 0,
    ) -> None:
        self._parameters = trainable(model)
        if not self._parameters:
            raise DpError("The model has no trainable parameter. Unfreeze at least one layer.")
        self._device = self._parameters[0].device
        # Once it has freed a block this large, glibc keeps smaller ones for reuse. Otherwise each
        # chunk takes its memory from the system again, page by page.
        torch.empty(REUSED_BYTES, dtype=torch.uint8)
        self._objective = Objective(model.train(), loss)
        self._reference = ReferencePath(self._objective)
        self._signature, self._usual_rows = _signature(example), usual_rows
        self._draws = False
        # How many units the last sum left out. This depends on records, and must stay at the site.
        self.left_out = 0
        self.notes: list[str] = []
        with seeded_torch(0, self._device):
            self._trial_weights = preflight.shaken(model)
            self._made_up = preflight.make_probe(example.to(self._device), MADE_UP_ROWS)
        self._probe = self._made_up.rows(slice(preflight.PROBE_ROWS))
        try:
            with self._on_trial():
                self._choose(kind, rows_a_round)
        except DpError:
            raise
        except Exception as error:
            stop_if_out_of_memory(error)
            raise DpError(
                f"The model or its loss fails on made-up records: {_summary(error)}. "
                "Check that it takes inputs of the plan's shape and gives the task's outputs."
            ) from error

    @property
    def kind(self) -> str:
        """Whose gradients and clipping make the sums: "opacus", "tuned" or "autograd"."""
        return self._path.kind

    @property
    def path(self) -> str:
        return self._path.name if self.sizes.usual() > 1 else "one record at a time"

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
            for units in by_rows_per_unit(batch):
                for start, stop, size in self.sizes.split(units.units, units.rows_per_unit):
                    self._add(units, start, stop, size, clip, total)
        return total.vector

    def _add(
        self, units: Chunk, start: int, stop: int, size: int, clip: float, total: FlatGradient
    ) -> None:
        """An error would tell of the record that caused it, so that unit alone is left out."""
        too_large = self.kind == "tuned" and units.rows_per_unit > self._path.most_rows
        path = self._reference if too_large else self._path
        try:
            self.left_out += path.add(units.part(start, stop, size), clip, total)
        except Exception as error:
            stop_if_out_of_memory(error)
            if stop - start == 1:
                self.left_out += 1
                return
            self._add(units, start, (start + stop) // 2, size, clip, total)
            self._add(units, (start + stop) // 2, stop, size, clip, total)

    @contextmanager
    def _on_trial(self) -> Iterator[None]:
        """On our own weights: a coordinator could craft some on which every check passes."""
        with (
            preflight.trying(self._objective.model, self._trial_weights, self._device),
            torch.enable_grad(),
        ):
            yield

    def _choose(self, kind: Kind, rows_a_round: float) -> None:
        objection, values_per_row = self._examine()
        if objection:
            self.notes.append(f"Training one record at a time, because the model {objection}.")
        weights = sum(parameter.numel() for parameter in self._parameters)
        self.size_of_row = weights + values_per_row
        extra = EXTRA_SECONDS_A_PARAMETER * weights + EXTRA_SECONDS_A_VALUE * values_per_row
        saving = 0 if objection else rows_a_round * extra
        prefers_opacus = kind == "opacus" or (kind == "auto" and saving <= WORTHWHILE_SECONDS)

        def opacus() -> Path:
            # Opacus takes seconds to import, and a simulation seldom gets here.
            from dp.sgd.stock import OpacusPath

            return OpacusPath(self._objective, self.size_of_row)

        candidates: list[tuple[str, Callable[[], Path]]] = [
            (TunedPath.name, partial(TunedPath, self._objective, self._probe, rearranges))
            for rearranges in dict.fromkeys((self._device.type == "cpu", False))
            if not objection
        ]
        if prefers_opacus or not objection:
            candidates.insert(0 if prefers_opacus else len(candidates), ("Opacus", opacus))
        self._take_first_that_fits(candidates, alone=bool(objection))
        if kind == "auto" and self.kind == "tuned" and not prefers_opacus:
            self._ask_opacus(opacus, saving)

    def _examine(self) -> tuple[str | None, int]:
        """Why the model's records cannot share a batch, and how many values it computes a row."""
        objective, probe = self._objective, self._probe
        with preflight.WithoutChance() as calls:
            self.notes += preflight.check_model(objective, probe)
            preflight.check_loss(objective, probe)
            in_company = preflight.depends_on_company(objective, probe)
        states = preflight.generator_states(self._device)
        traced = trace(objective.model, objective.losses, probe)
        self._draws = calls.fixed_a_draw or states != preflight.generator_states(self._device)
        objection = traced.objection or (MEET if in_company else None)
        if self._draws and not preflight.draws_apart(objective, probe):
            # Alone, each unit gets a seed of its own, and so draws that owe nothing to the others.
            objection = "draws random numbers for a whole batch, or not from the cipher"
        # Code that records steer may leave something behind that made-up ones never showed.
        objective.forgets |= objection is not None
        return objection, traced.values_per_row

    def _take_first_that_fits(
        self, candidates: list[tuple[str, Callable[[], Path]]], alone: bool
    ) -> None:
        self._take(self._reference, alone=True)
        expected, failures = self._trial_sum(), {}
        for name, build in candidates:
            try:
                with preflight.WithoutChance():
                    path = build()
                self._take(path, alone)
                self._compare(self._trial_sum(1 if alone else len(self._probe)), expected)
                if not alone:
                    if self.sizes.usual() == 1:
                        raise Unsupported(
                            "here a record's result changes with its place in a batch"
                        )
                    self._compare(self._trial_sum(self.sizes.usual()), expected)
            except Exception as error:
                stop_if_out_of_memory(error)
                failures[name] = f"{name} does not fit ({_summary(error)})"
            else:
                failures.pop(name, None)
                break
        else:
            self._take(self._reference, alone=True)
        if failures:
            self.notes.append(f"Training with {self._path.name}: {'; '.join(failures.values())}.")

    def _ask_opacus(self, opacus: Callable[[], Path], saving: float) -> None:
        """Hold the tuned sum to Opacus's too, if Opacus's is that of plain autograd."""
        tuned, found = (self._path, self.sizes), self._trial_sum(self.sizes.usual())
        try:
            self._take(self._reference, alone=True)
            expected = self._trial_sum()
            self._take(opacus(), alone=True)
            second = self._trial_sum()
            self._compare(second, expected)
        except Exception as error:
            stop_if_out_of_memory(error)
            verdict = f"Opacus does not fit ({_summary(error)})"
        else:
            self._compare(found, second, 2 * GRADIENT_TOLERANCE)
            verdict = "Its sum on made-up records is Opacus's"
        self._path, self.sizes = tuned
        self.notes.append(
            f"Training with the tuned path, which saves about {saving:.0f} s a round. {verdict}."
        )

    def _take(self, path: Path, alone: bool) -> None:
        def checksums(chunk: Chunk, traced: bool) -> Tensor | None:
            objective = self._objective
            with self._on_trial():
                with self._drawing(None):
                    if traced and trace(objective.model, objective.losses, chunk.records).objection:
                        return None
                with self._drawing(SAME_DRAWS):
                    return path.checksums(chunk)

        multiple = 1 if alone else row_multiple(self._objective, self._probe)
        most_rows = 1 if alone else path.most_rows
        self._path = path
        self.sizes = ChunkSizes(checksums, self._made_up, most_rows, self._usual_rows, multiple)

    @contextmanager
    def _drawing(self, randomness: Randomness | None) -> Iterator[None]:
        own = self._objective.randomness
        self._objective.randomness = randomness if self._draws else None
        try:
            yield
        finally:
            self._objective.randomness = own

    def _trial_sum(self, size: int = 1) -> FlatGradient:
        """In training an error leaves units out unseen, so one that is certain must show here."""
        # With a tiny clip each record's own norm matters, and with unequal weights its own place.
        weights = torch.linspace(0.25, 1, len(self._probe), device=self._device)
        units = Chunk(self._probe, len(weights), weights)
        total = FlatGradient(self._parameters)
        with self._drawing(SAME_DRAWS):
            for start in range(0, units.units, size):
                self._path.add(units.part(start, min(start + size, units.units), size), 1e-6, total)
        return total

    def _compare(
        self, found: FlatGradient, expected: FlatGradient, tolerance: float = GRADIENT_TOLERANCE
    ) -> None:
        names = [name for name, p in self._objective.model.named_parameters() if p.requires_grad]
        floor = 1e-3 * expected.vector.norm()
        errors = torch.stack(
            [
                (mine - true).norm() / (true.norm() + floor + 1e-30)
                for mine, true in zip(found.views, expected.views, strict=True)
            ]
        ).nan_to_num(math.inf)
        if errors.max() > tolerance:
            raise Unsupported(f"its gradient of {names[errors.argmax()]} is wrong")


def plain_sum(model: nn.Module, loss: Loss, batch: Batch, seed: int | None = None) -> Tensor:
    """The flat sum over units of their gradients, unclipped: a baseline without privacy."""
    parameters = trainable(model)
    objective = Objective(model if model.training else model.train(), loss)
    total, randomness = FlatGradient(parameters), _randomness(seed)
    # A buffer that moved here would follow records without noise, and be saved with the model.
    with torch.enable_grad(), kept_buffers(model):
        for chunk in _plain_chunks(batch.to(parameters[0].device)):
            with seeded_torch(int.from_bytes(randomness.bytes(7)), parameters[0].device):
                losses = objective.losses(chunk.records).view(chunk.units, -1).mean(1)
            weighted = losses if chunk.weights is None else losses * chunk.weights
            total.add_gradient(weighted.sum(), parameters)
    return total.vector


def _plain_chunks(batch: Batch) -> Iterator[Chunk]:
    for units in by_rows_per_unit(batch):
        for part in even_slices(units.units, max(1, PLAIN_CHUNK_ROWS // units.rows_per_unit)):
            yield units.part(part.start, part.stop)


def _randomness(seed: int | None) -> Randomness:
    return Randomness.system() if seed is None else Randomness.seeded(seed)


def _signature(batch: Batch) -> str:
    """Types and shapes, which are public."""
    inputs = batch.inputs if isinstance(batch.inputs, dict) else {"inputs": batch.inputs}
    return ", ".join(
        f"{name} {values.dtype} {tuple(values.shape[1:])}"
        for name, values in [*sorted(inputs.items()), ("targets", batch.targets)]
    )


def _summary(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return text if isinstance(error, Unsupported) else f"{type(error).__name__}: {text}"
