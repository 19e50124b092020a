"""Made-up records that a model accepts. Checks run on these, so they reveal nothing."""

from collections.abc import Iterator
from itertools import islice, product

import torch
from torch import Tensor, nn

from dp.sgd.batch import Batch, Inputs
from veilfed.data.tasks import Task
from veilfed.errors import VeilfedError
from veilfed.models.forward import call, scores
from veilfed.plan.user_code import describe_failure

ROWS = 4
MOST_TRIALS = 256
# A plan gives the inputs' shapes and not their types, so each is tried in this order.
KINDS = ("real", "whole", "id", "flag")


def made_up_example(model: nn.Module, task: Task) -> Batch:
    """The first kind of input that the model runs on, with the model left in evaluation mode."""
    first_error = None
    for inputs in _trials(model, task):
        try:
            with torch.no_grad():
                outputs = call(model.eval(), inputs)
        except Exception as error:
            first_error = first_error or error
        else:
            _check_outputs(outputs, task)
            return Batch(inputs, torch.from_numpy(task.made_up_targets(ROWS)))
    assert first_error is not None
    raise VeilfedError(
        f"The model fails on made-up records of shape {task.input_shape}: "
        f"{describe_failure(first_error)}. Check that it takes inputs of that shape."
    ) from first_error


def output_notes(model: nn.Module, example: Batch, task: Task) -> list[str]:
    """Tasks take logits. A model that gives probabilities would train and predict badly, unseen."""
    with torch.enable_grad():
        outputs = call(model, example.inputs)
    if task.plan.kind == "regression" or not isinstance(outputs, Tensor):
        return []
    step = outputs.grad_fn
    while step is not None and step.name().startswith(("View", "Squeeze", "Unsqueeze")):
        step = step.next_functions[0][0]
    last = step.name().partition("Backward")[0] if step else ""
    if last == "Sigmoid" and (task.plan.kind == "multilabel" or outputs.shape[1:2] in ((), (1,))):
        raise VeilfedError(
            "The model ends in a sigmoid, but veilfed reads its outputs as logits, so every answer "
            "would be yes. Remove the sigmoid; a loss of your own must then take logits too."
        )
    if last in ("Sigmoid", "Softmax"):
        return [f"The model ends in a {last.lower()}, but its outputs count as logits: remove it."]
    return []


def _trials(model: nn.Module, task: Task) -> Iterator[Inputs]:
    shape, text = task.input_shape, task.plan.text_column
    shapes = shape if isinstance(shape, dict) else {"": shape}
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    vocabularies = sorted({table.num_embeddings for table in tables}, reverse=True) or [2]
    choices: list[tuple[str, ...]] = [KINDS] * len(shapes)
    if text is not None:
        choices = [("real",) if name == "features" else ("id",) for name in shapes]
        # A table with fewer rows than buckets must fail here: in training it would do so unseen.
        vocabularies = vocabularies if text.tokenizer else [text.buckets]
    for kinds, ids in product(islice(product(*choices), MOST_TRIALS), vocabularies):
        inputs = {
            name: _values(kind, (ROWS, *own), 2 if name.endswith("mask") else ids)
            for kind, (name, own) in zip(kinds, shapes.items(), strict=True)
        }
        yield inputs if isinstance(shape, dict) else inputs[""]


def _values(kind: str, shape: tuple[int, ...], ids: int) -> Tensor:
    if kind == "real":
        return torch.randn(shape)
    if kind == "flag":
        return torch.rand(shape) < 0.5
    values = torch.randint(min(1, ids - 1), ids, shape)
    values[0] = ids - 1
    # A float column may hold a category's number, which the model itself turns into an index.
    return values if kind == "id" else values.float()


def _check_outputs(outputs: object, task: Task) -> None:
    try:
        scores(outputs, ROWS, task)
    except ValueError as error:
        shape = ", ".join(str(side or "the vocabulary") for side in (ROWS, *task.output_shape))
        raise VeilfedError(
            f"For {ROWS} records the model gives {error}, and the task needs a tensor of shape "
            f"({shape}). Give the model's last layer {task.outputs or 'as many'} outputs."
        ) from None
