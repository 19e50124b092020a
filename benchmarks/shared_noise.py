"""Time a federated run with shared noise against pooled Opacus DP-SGD with no federation at all.

    python benchmarks/shared_noise.py DATA [--threads N] [--turns N]

DATA holds mnist/train.npz and mnist/test.npz. The federation is examples/mnist-shared.toml, with
its masks, signatures, ledgers and run folder. Both sides load the files, compute the same fixed
features once, train the same head for the same steps at the same sampling rate, and score the test
set. Imports are not timed.

Opacus gets every advantage: its fastest mode, found in an untimed trial; its noise multiplier for
free; and batches gathered in one indexing step, which is much faster than its own data loader.
"""

import argparse
import copy
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from dp.accountant import calibrate
from dp.sgd.batch import Batch
from veilfed.models.builtin import build_builtin
from veilfed.models.forward import FixedFeatures
from veilfed.plan.loading import load_plan
from veilfed.plan.plan import Plan
from veilfed.simulation.simulation import simulate

PLAN = Path(__file__).parents[1] / "examples" / "mnist-shared.toml"
SHAPE = (1, 28, 28)
MODES = ("hooks", "ghost", "ew")
TRIAL_RECORDS = 20_000


def opacus_step(
    plan: Plan, head: nn.Module, x: Tensor, y: Tensor, rate: float, noise: float, mode: str
) -> Callable[[], None]:
    training, loss = plan.training, nn.CrossEntropyLoss()
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=head,
        optimizer=torch.optim.SGD(head.parameters(), training.learning_rate, training.momentum),
        criterion=loss,
        data_loader=DataLoader(TensorDataset(x, y), batch_size=round(rate * len(y))),
        noise_multiplier=noise,
        max_grad_norm=plan.privacy.clip,
        grad_sample_mode=mode,
    )
    loss = rest[0] if mode == "ghost" else loss

    def step() -> None:
        drawn = (torch.rand(len(y)) < rate).nonzero()[:, 0]
        optimizer.zero_grad(set_to_none=True)
        loss(model(x.index_select(0, drawn)), y[drawn]).backward()
        optimizer.step()

    return step


def fastest_mode(plan: Plan, rate: float) -> str:
    model = build_builtin(plan)
    x = torch.randn(TRIAL_RECORDS, model.features.width)
    y, seconds = torch.randint(10, (TRIAL_RECORDS,)), {}
    for mode in MODES:
        step = opacus_step(plan, copy.deepcopy(model.head), x, y, rate, 1.0, mode)
        seconds[mode] = min(timed(step)[0] for _ in range(3))
    return min(MODES, key=seconds.__getitem__)


def pooled(plan: Plan, rate: float, noise: float, mode: str) -> float:
    model = build_builtin(plan)

    def load(path: str) -> tuple[Tensor, Tensor]:
        with np.load(path) as arrays:
            example = Batch(torch.zeros(1, *SHAPE), torch.zeros(1))
            features = FixedFeatures(model.features, example).apply(arrays["x"])
            return torch.from_numpy(features), torch.from_numpy(arrays["y"])

    average = copy.deepcopy(model.head).requires_grad_(False)
    step = opacus_step(plan, model.head, *load(plan.simulation.data), rate, noise, mode)
    for _ in range(plan.rounds):
        step()
        for mean, weight in zip(average.parameters(), model.head.parameters(), strict=True):
            mean.lerp_(weight.detach(), 1 - plan.training.averaging)
    x, y = load(plan.simulation.test)
    return (average(x).argmax(1) == y).float().mean().item()


def federated(plan: Plan, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return simulate(plan, folder, seed=seed)["test"]["accuracy"]


def timed(function: Callable, *arguments: object) -> tuple[float, float]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    logging.getLogger("veilfed").setLevel(logging.ERROR)  # the same advice for every run
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)

    folder = options.data.absolute() / "mnist"
    files = {"simulation.data": folder / "train.npz", "simulation.test": folder / "test.npz"}
    plan = load_plan(PLAN, {**files, "task.shape": SHAPE, "training.calibration_rounds": 0})
    with np.load(plan.simulation.data) as arrays:
        rate = plan.training.sampling_rate(len(arrays["y"]) / plan.simulation.site_count)
    noise = calibrate(plan.privacy.epsilon, plan.privacy.delta, rate, plan.rounds)
    mode = fastest_mode(plan, rate)
    print(f"{plan.rounds} steps at rate {rate:.3g}, {options.threads} threads, Opacus mode {mode}")

    ours, theirs = [], []
    for turn in range(options.turns):
        torch.manual_seed(turn)
        ours.append(timed(federated, plan, turn))
        theirs.append(timed(pooled, plan, rate, noise, mode))
        for name, (seconds, accuracy) in (("veilfed", ours[-1]), ("Opacus", theirs[-1])):
            print(f"{name:8} {seconds:6.1f} s   accuracy {accuracy:.2%}", flush=True)
    print(f"veilfed takes {min(ours)[0] / min(theirs)[0]:.2f} times as long, best against best")


if __name__ == "__main__":
    main()
