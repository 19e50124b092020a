"""From a plan to a model that can train privately: build, load, freeze, repair."""

import copy
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn
from torch.jit import ScriptModule

from dp.sgd.batch import Batch
from dp.sgd.objective import seeded_torch
from dp.sgd.repair import make_trainable
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.models import weights
from veilfed.models.backbone import build_backbone
from veilfed.models.builtin import as_in_weights, build_builtin
from veilfed.models.example import made_up_example, output_notes
from veilfed.models.lora import build_lora, load_adapter
from veilfed.models.output_line import apply_stored_line
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import describe_failure, load_reference
from veilfed.text import listed


@dataclass(frozen=True)
class Assembled:
    model: nn.Module
    example: Batch
    notes: list[str]


def assemble(
    plan: Plan, seed: int, module: nn.Module | None = None, trained: Path | None = None
) -> Assembled:
    """Every starting value follows from the seed. `module` is copied, never changed.

    `trained` is a finished run's file, which takes the place of the plan's starting weights.
    """
    task = task_for(plan.task)
    path = trained or (plan.folder / plan.model.weights if plan.model.weights else None)
    tensors = weights.read_tensors(path) if path else {}
    plan = as_in_weights(plan, tensors)
    with seeded_torch(seed % 2**63):
        model = _build(plan, module).cpu().float()
        for layer in model.modules():
            if isinstance(layer, nn.TransformerEncoder):
                layer.use_nested_tensor = False  # it would choose by the whole batch's padding
        example = made_up_example(model, task)  # also gives lazy layers their shape
        notes = output_notes(model, example, task)
    _freeze(model, plan.model.freeze)
    if path is not None and plan.model.lora is None:
        fresh = None if trained else plan.model.fresh
        model, changes = _from_weights(model, example, tensors, path, fresh)
    else:
        if path is not None:
            load_adapter(model, tensors, path)
        model, changes = make_trainable(model, example)
    if path is not None and (trained or plan.evaluation):
        apply_stored_line(model, path, task.outputs)
    return Assembled(model, example, notes + changes)


def _from_weights(
    model: nn.Module,
    example: Batch,
    tensors: dict[str, Tensor],
    path: Path,
    fresh_layers: tuple[str, ...] | None,
) -> tuple[nn.Module, list[str]]:
    """`fresh_layers` is None for a finished run's file, which must fill the whole model."""
    names = model.state_dict().keys()
    fresh = weights.matching(fresh_layers or (), names, "model.fresh")
    # Loading comes first, since a BatchNorm with statistics keeps them. Checking comes last,
    # since a run's own file lacks the statistics of the layers that were replaced.
    model.load_state_dict(weights.fitting(model, tensors, fresh), strict=False)
    model, notes = make_trainable(model, example)
    if reason := weights.misfit(model, tensors, fresh):
        remedy = "Name the layers that start anew in model.fresh, or give another file"
        if fresh_layers is None:
            remedy = "Give the model that the run trained"
        raise VeilfedError(f"{path} does not fit the model: {reason}. {remedy}.")
    if unused := sorted(tensors.keys() - names):
        notes.append(f"The model has no place for these weights: {listed(unused)}.")
    return model, notes


def _build(plan: Plan, module: nn.Module | None) -> nn.Module:
    if module is not None:
        return _copied(module)
    if plan.model.name == "module":
        raise VeilfedError(
            "This model is an nn.Module that was given in Python. Pass it again, as model=..."
        )
    if plan.model.lora is not None:
        return build_lora(plan)
    if plan.model.backbone is not None:
        return build_backbone(plan)
    if plan.model.factory is None:
        return build_builtin(plan)
    factory, task = load_reference(plan.folder, plan.model.factory), task_for(plan.task)
    shape = task.input_shape
    try:
        model = factory(shape, task.outputs)
    except Exception as error:
        raise VeilfedError(
            f"model.factory: {plan.model.factory}({shape}, {task.outputs}) failed: "
            f"{describe_failure(error)}."
        ) from error
    if not isinstance(model, nn.Module):
        raise VeilfedError(
            f"model.factory: {plan.model.factory} returned a {type(model).__name__}. "
            "It must return a torch.nn.Module."
        )
    # A factory may hand out one module again and again.
    return _copied(model)


def _copied(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise VeilfedError(f"The model is a {type(module).__name__}. Give a torch.nn.Module.")
    if any(isinstance(layer, ScriptModule) for layer in module.modules()):
        raise VeilfedError(
            "The model is compiled with TorchScript, which hides its layers from the privacy "
            "checks. Give the plain module."
        )
    try:
        return copy.deepcopy(module)
    except Exception as error:
        raise VeilfedError(
            f"The model cannot be copied: {describe_failure(error)}. Keep open files, locks and "
            "tensors that were computed from parameters out of its attributes."
        ) from error


def _freeze(model: nn.Module, patterns: tuple[str, ...]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in weights.matching(patterns, parameters, "model.freeze"):
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise VeilfedError("The model has no trainable parameter. Leave a layer unfrozen.")
