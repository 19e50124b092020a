"""Gradient inversion (Zhu et al., 2019): search for the image whose gradient is the update.

The victims are as exposed as a site can be: each holds one image and sends one step on it, the
attacker knows its label and the typical image, and the private one spends its whole budget on
that single release.
"""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dp.randomness import Randomness
from dp.sgd.objective import Loss, trainable
from veilfed.agreement.files import write_atomically
from veilfed.attacks.choices import Attack, Unfit
from veilfed.attacks.observed import ObservedSimulation, Watcher
from veilfed.data.records import Records, join_records
from veilfed.data.tasks import task_for
from veilfed.models.assembly import assemble
from veilfed.models.forward import as_tensor, task_loss
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import describe_failure, load_reference
from veilfed.simulation.partitions import SimulatedData
from veilfed.simulation.simulation import Simulation

VICTIMS = 4
# A victim is identified if its image is, of this many, the most like the attacker's.
LINE_UP, LEAST_LINE_UP = 1000, 20
SEARCH_STEPS = 200
SEARCH_RATE = 0.05
START_NOISE = 0.02
MOST_PIXELS = 3 * 64 * 64


@dataclass(frozen=True)
class Recovery:
    """Pixels run from 0 to 1."""

    squared_error: float
    identified: int
    images: np.ndarray = field(repr=False)


@dataclass(frozen=True)
class InversionAttack:
    victims: int
    line_up: int
    blind_error: float  # of guessing the mean image
    updates: dict[str, Recovery]  # "plain", "masked" and "private"
    images: np.ndarray = field(repr=False)


def _objection(original: Simulation) -> str | None:
    inputs = original.data.test.inputs
    if isinstance(inputs, dict) or inputs.ndim not in (3, 4) or original.plan.task.columns:
        return "the records are not images"
    if math.prod(inputs.shape[1:]) > MOST_PIXELS:
        return f"the images have more than {MOST_PIXELS:,} values each"
    if sum(len(records) for records in original.data.sites.values()) < LEAST_LINE_UP:
        return f"the sites hold fewer than {LEAST_LINE_UP} images"
    return None


def invert_updates(
    original: Simulation, seed: int, model: nn.Module | None = None, loss: Loss | None = None
) -> InversionAttack:
    if reason := _objection(original):
        raise Unfit(Attack.INVERSION, reason)
    plan, randomness = original.plan, Randomness.seeded(seed).derive("inversion")
    everyone = join_records(list(original.data.sites.values()))
    line_up = everyone.select_rows(np.argsort(randomness.uniform(len(everyone)))[:LINE_UP])
    line_up = Records(line_up.inputs, line_up.targets)
    sites = {f"site-{row}": line_up.select_rows(slice(row, row + 1)) for row in range(VICTIMS)}
    data = SimulatedData(sites, sites["site-0"], {}, plan.task)
    updates: dict[str, dict[str, np.ndarray]] = {"plain": {}, "masked": {}, "private": {}}

    def keep(kind: str) -> Watcher:
        return lambda site, round_number, values: updates[kind].update({site: values})

    simulation = partial(ObservedSimulation, seed=seed, model=model, loss=loss, data=data)
    exposed, private = simulation(_one_step(plan, False)), simulation(_one_step(plan, True))
    exposed.on_release, exposed.on_upload = keep("plain"), keep("masked")
    private.on_release = keep("private")
    exposed.play()
    private.play()

    assert isinstance(line_up.inputs, np.ndarray)
    raw = as_tensor(line_up.inputs, torch.float32)
    low, span = raw.min(), (raw.max() - raw.min()).clamp(min=1e-30)
    pixels = ((raw - low) / span).numpy()
    typical = pixels[VICTIMS:].mean(0)
    network = assemble(plan, seed, model).model.eval()
    if loss is None and plan.model.loss is not None:
        loss = load_reference(plan.folder, plan.model.loss)
    loss = loss or partial(task_loss, task_for(plan.task))

    def recover(update: np.ndarray, row: int) -> np.ndarray:
        target = torch.tensor(line_up.targets[row : row + 1])
        # A little noise, since some functions have no slope on a flat background.
        jitter = START_NOISE * randomness.derive("start", row).uniform(typical.size)
        return _search(
            lambda image: loss(network(low + span * image[None]), target).sum(),
            trainable(network),
            torch.from_numpy(-update).float(),
            torch.from_numpy(typical + jitter.reshape(typical.shape)).float(),
        )

    try:
        recovered = {
            kind: np.stack([recover(seen[site], row) for row, site in enumerate(sites)])
            for kind, seen in updates.items()
        }
    except RuntimeError as error:
        reason = f"the model has no second derivative in its input ({describe_failure(error)})"
        raise Unfit(Attack.INVERSION, reason) from error
    recoveries = {kind: _judged(images, pixels) for kind, images in recovered.items()}
    blind = float(np.mean((pixels[:VICTIMS] - typical) ** 2))
    return InversionAttack(VICTIMS, len(pixels), blind, recoveries, pixels[:VICTIMS])


def _one_step(plan: Plan, private: bool) -> Plan:
    budget = plan.privacy.model_dump(include={"epsilon", "delta", "clip"})
    tables = plan.model_dump(include={"task", "model"}, exclude_unset=True) | {
        "rounds": 1,
        "training": {"local_steps": 1, "batch_size": 1, "learning_rate": 1.0},
        "privacy": budget | {"enabled": private, "max_releases": 1, "validation_share": 0},
        "aggregation": {"strategy": "fedavg"},
    }
    return Plan.model_validate(tables | {"folder": plan.folder})


def _search(
    loss_of: Callable[[Tensor], Tensor],
    parameters: list[nn.Parameter],
    gradient: Tensor,
    start: Tensor,
) -> np.ndarray:
    """Match the direction alone (Geiping et al., 2020), which clipping does not change."""
    image, direction = start.requires_grad_(), gradient / gradient.norm().clamp(min=1e-30)
    optimizer = torch.optim.Adam([image], SEARCH_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, SEARCH_STEPS)
    # The fused attention kernels have no second derivative.
    with torch.enable_grad(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        for _ in range(SEARCH_STEPS):
            parts = torch.autograd.grad(
                loss_of(image), parameters, create_graph=True, materialize_grads=True
            )
            own = torch.cat([part.flatten() for part in parts])
            (slope,) = torch.autograd.grad(-(own @ direction) / own.norm(), image)
            image.grad = slope.nan_to_num_(0, 0, 0)
            optimizer.step()
            schedule.step()
            image.data.clamp_(0, 1)
    return image.detach().numpy()


def _judged(recovered: np.ndarray, line_up: np.ndarray) -> Recovery:
    def patterns(images: np.ndarray) -> np.ndarray:
        flat = images.reshape(len(images), -1)
        flat = flat - flat.mean(1, keepdims=True)
        return flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-30)

    likest = (patterns(recovered) @ patterns(line_up).T).argmax(1)
    error = float(np.mean((recovered - line_up[: len(recovered)]) ** 2))
    return Recovery(error, int(np.sum(likest == np.arange(len(recovered)))), recovered)


def draw_picture(attack: InversionAttack, path: Path) -> None:
    """A PNG: each victim's image beside what was recovered from each kind of update."""
    from matplotlib.figure import Figure

    columns = {"The site's\nimage": attack.images}
    for kind, recovery in attack.updates.items():
        columns[f"From the {kind}\nupdate (MSE {recovery.squared_error:.3f})"] = recovery.images
    figure = Figure(figsize=(1.5 * len(columns), 1.4 * attack.victims + 0.5), layout="constrained")
    grid = figure.subplots(attack.victims, len(columns))
    for column, (title, images) in zip(grid.T, columns.items(), strict=True):
        column[0].set_title(title, fontsize=9)
        for axes, image in zip(column, images, strict=True):
            planes = image.reshape(-1, *image.shape[-2:])
            shown = planes.transpose(1, 2, 0) if len(planes) == 3 else planes.mean(0)
            axes.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set_axis_off()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90)
    write_atomically(path, picture.getvalue())
