"""A finished run's model, and its predictions on new records."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from dp.sgd.objective import seeded_torch
from dp.sgd.preflight import WithoutChance
from veilfed.agreement.files import write_atomically
from veilfed.agreement.pinned_files import check_backbone
from veilfed.agreement.run_folder import RunFolder
from veilfed.data.dense_tasks import next_tokens
from veilfed.data.image_folders import mask_files, suffix_of
from veilfed.data.loading import load_named_inputs
from veilfed.data.records import Inputs, shape_of
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.models.assembly import assemble
from veilfed.models.evaluator import Evaluator
from veilfed.models.forward import as_tensors, call, row_count, rows_of, scores, task_loss
from veilfed.plan.loading import PlanSource, load_plan
from veilfed.plan.plan import Plan
from veilfed.plan.task import TaskPlan

LARGE_WEIGHTS, FEW_ROWS = 1_000_000, 64


def load_model(
    run: Path | str, plan: PlanSource | None = None, *, model: nn.Module | None = None
) -> nn.Module:
    """The trained model on the CPU, in evaluation mode, with any replaced layers rebuilt.

    `run` is a run folder, or a model file in one, such as a site's personal model. A factory's or
    a LoRA model needs the `plan`, and a module that was passed to `simulate` needs it as `model`:
    nothing is loaded because a run folder names it.
    """
    trained, file = trained_plan(Path(run), plan, model is not None)
    return assemble(trained, 0, model, file).model.eval()


def predict(
    run: Path | str,
    data: Any,
    plan: PlanSource | None = None,
    *,
    model: nn.Module | None = None,
    threshold: float | None = None,
) -> dict[str, np.ndarray]:
    """Named columns with one row for each record of `data`, encoded as the run's plan says.

    `threshold` is the chance from which the answer is yes, in place of the run's own. For a folder
    of images, the column `file` names each, and `slice` counts through a volume.
    """
    trained, file = trained_plan(Path(run), plan, model is not None)
    task = with_threshold(trained.task, threshold)
    inputs, origins = load_named_inputs(data, task, trained.folder)
    return origins | task_for(task).predictions(Predictor(trained, file, model).outputs(inputs))


def save_masks(run: Path, data: Path, out: Path | None, columns: Mapping[str, np.ndarray]) -> None:
    """What `predict` gave for a folder or a file of images, as a new folder of masks."""
    task = trained_plan(run, None, has_module=True)[0].task
    if out is None or out.suffix or not (data.is_dir() or suffix_of(data)):
        raise VeilfedError(
            "Masks go in a new folder, as in --out masks, if the records are image files; or in "
            "one file, as in --out masks.npz."
        )
    for name, content in mask_files(data, task, columns):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out / name, content)


class Predictor:
    """A trained model, built and checked once."""

    def __init__(self, plan: Plan, weights: Path, module: nn.Module | None = None) -> None:
        self.plan, self._built = plan, assemble(plan, 0, module, weights)
        self._task = task_for(plan.task).for_prediction()

    def __repr__(self) -> str:
        return f"<a trained {self.plan.task.kind} model>"

    @cached_property
    def _evaluator(self) -> Evaluator:
        task, built = self._task, self._built
        return Evaluator(built.model, partial(task_loss, task), built.example, task)

    def outputs(self, inputs: Inputs) -> np.ndarray:
        outputs = self._one_by_one(inputs)
        if outputs is None:
            outputs = self._evaluator.outputs(inputs, next_tokens(self.plan.task, inputs))
        failed = np.flatnonzero(~np.isfinite(outputs).all(axis=1))
        if len(failed):
            raise VeilfedError(
                f"The model gives no finite output for {len(failed):,} of the records, first for "
                f"record {failed[0] + 1}. Check that record's values."
            )
        return outputs

    def _one_by_one(self, inputs: Inputs) -> np.ndarray | None:
        """For a large model, a few rows take less than the checks that let them share a batch."""
        model, like, count = self._built.model, self._built.example.inputs, row_count(inputs)
        is_large = sum(parameter.numel() for parameter in model.parameters()) >= LARGE_WEIGHTS
        fits = shape_of(inputs) == shape_of(cast(Inputs, like))
        if not (is_large and fits and 0 < count <= FEW_ROWS) or self.plan.task.is_dense:
            return None
        rows = (as_tensors(rows_of(inputs, np.array([row])), like) for row in range(count))
        task = self._task
        # The evaluator names what is wrong with a model that fails here.
        with suppress(Exception), torch.no_grad(), seeded_torch(0), WithoutChance():
            return torch.cat([scores(call(model.eval(), row), 1, task) for row in rows]).numpy()
        return None


def with_threshold(task: TaskPlan, threshold: float | None) -> TaskPlan:
    if threshold is None:
        return task
    if not task.has_yes_or_no:
        raise VeilfedError(
            "A threshold needs a model of two classes or a multi-label one. Leave it out."
        )
    if not (isinstance(threshold, Real) and 0 < threshold < 1):
        raise VeilfedError(f"The threshold is {threshold!r:.40}. Give a chance between 0 and 1.")
    rule = {"decision_threshold": float(threshold), "decision_weights": None}
    return task.model_copy(update=rule)


def trained_plan(path: Path, source: PlanSource | None, has_module: bool) -> tuple[Plan, Path]:
    """The run's own plan, with any code taken from the user's plan instead; and the weights."""
    if path.is_file() and path.suffix != ".safetensors":
        raise VeilfedError(
            f"{path} is not a run folder or a model. The run comes first, then the records."
        )
    place = path.parent if path.is_file() else path
    file = path if path.is_file() else RunFolder(path).find_result()
    # A simulated site's models lie in sites/NAME under the run folder.
    simulated = place.absolute().parent.name == "sites" and not RunFolder(place).holds_run
    agreement = RunFolder(place.absolute().parents[1] if simulated else place).read_agreement()
    if agreement.plan.study_table:
        raise VeilfedError(f"{path} holds a study, not a model. Give the folder of a training run.")
    personal = simulated and path.is_file() and path != RunFolder(place).model
    stored = agreement.plan.for_site(place.name) if personal else agreement.plan
    if file is None:
        raise VeilfedError(
            f"There is no model in {path}. The run has not finished, or it used encryption, "
            "which leaves the model only in the sites' own folders."
        )
    if has_module:
        stored = stored.with_values("model", factory=None, lora=None, backbone=None)
    named = _named_sources(stored)
    if not named:
        return stored, file
    if source is None:
        raise VeilfedError(
            f"This run uses {named[0]!r}, and veilfed loads nothing because a run folder names "
            "it. Give the plan too: --plan PLAN."
        )
    given = load_plan(source)
    confirmed = _named_sources(given.for_site(place.name) if personal else given)
    if others := [name for name in named if name not in confirmed]:
        raise VeilfedError(
            f"This run uses {others[0]!r}, which the plan does not name. Give the run's own plan, "
            "with any --set that the run had."
        )
    stored = stored.model_copy(update={"folder": given.folder})
    check_backbone(stored, stored, agreement.files)
    return stored, file


def _named_sources(plan: Plan) -> list[str]:
    """The code and the downloads that rebuilding the model and its inputs would load."""
    model, text = plan.model, plan.task.text_column
    names = (model.factory, model.pretrained, text.tokenizer if text else None)
    return [name for name in names if name]
