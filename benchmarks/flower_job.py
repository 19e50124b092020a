"""One private federated job in Flower, with Opacus and SecAgg+. whole_job.py starts this.

It is written to favour Flower: one process, one model that is wrapped once, batches indexed from
tensors with no DataLoader, and no evaluation before the end.
"""

import flower_grid  # isort: skip  # it turns Flower's telemetry off, so it comes first

import json
import sys
import time
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from job_models import MODELS
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

MODES = ("hooks", "ghost", "ew")


def read(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(path) as file:
        x, y = torch.from_numpy(file["x"]), torch.from_numpy(file["y"])
    return (x / 255 if x.dtype == torch.uint8 else x), y


class Trainer:
    def __init__(self, job: dict, mode: str, shape: tuple[int, ...]) -> None:
        self.job, self.model = job, MODELS[job["model"]](shape, job["classes"])
        self.wrapped, self.optimizer, *rest = PrivacyEngine().make_private(
            module=self.model,
            optimizer=torch.optim.SGD(self.model.parameters(), job["learning_rate"]),
            criterion=nn.CrossEntropyLoss(),
            data_loader=DataLoader(TensorDataset(torch.zeros(1))),
            noise_multiplier=1.0,
            max_grad_norm=job["clip"],
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        self.loss = rest[0] if mode == "ghost" else nn.CrossEntropyLoss()

    def arrays(self) -> list[np.ndarray]:
        return [parameter.detach().numpy().copy() for parameter in self.model.parameters()]

    def load(self, arrays: list[np.ndarray]) -> None:
        for parameter, array in zip(self.model.parameters(), arrays, strict=True):
            parameter.data.copy_(torch.from_numpy(array))

    def train(self, x: torch.Tensor, y: torch.Tensor, rate: float, noise: float) -> None:
        self.optimizer.noise_multiplier = noise
        self.optimizer.expected_batch_size = rate * len(y)
        for _ in range(self.job["local_steps"]):
            drawn = torch.rand(len(y)) < rate
            self.optimizer.zero_grad()
            self.loss(self.wrapped(x[drawn]), y[drawn]).backward()
            self.optimizer.step()


@cache
def calibrated(epsilon: float, delta: float, rate: float, steps: int) -> float:
    return get_noise_multiplier(
        target_epsilon=epsilon, target_delta=delta, sample_rate=rate, steps=steps, accountant="prv"
    )


class Hospital(NumPyClient):
    def __init__(self, trainer: Trainer, path: Path, declared_size: int) -> None:
        job, self.trainer, (self.x, self.y) = trainer.job, trainer, read(path)
        self.rate = min(1.0, job["batch_size"] / declared_size)
        steps = job["rounds"] * job["local_steps"]
        self.noise = calibrated(job["epsilon"], job["delta"], self.rate, steps)

    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        self.trainer.load(parameters)
        self.trainer.train(self.x, self.y, self.rate, self.noise)
        return self.trainer.arrays(), len(self.y), {}


def fastest_mode(folder: Path, job: dict) -> str:
    """All three are exact on these models, as dp_step.py checks."""
    (x, y), seconds = read(folder / f"{next(iter(job['sizes']))}.npz"), {}
    for mode in MODES:
        trainer, times = Trainer(job, mode, x.shape[1:]), []
        for _ in range(3):
            start = time.perf_counter()
            trainer.train(x, y, min(1.0, job["batch_size"] / len(y)), 1.0)
            times.append(time.perf_counter() - start)
        seconds[mode] = min(times)
    return min(seconds, key=seconds.__getitem__)


def accuracy_of_job(folder: Path, job: dict, mode: str, seed: int) -> float:
    torch.manual_seed(seed)
    x, y = read(folder / "test.npz")
    trainer = Trainer(job, mode, x.shape[1:])
    sites = [Hospital(trainer, folder / f"{name}.npz", n) for name, n in job["sizes"].items()]
    largest = max(len(site.y) for site in sites)
    outcome = flower_grid.run_flower(
        sites,
        FedAvg(fraction_evaluate=0, initial_parameters=ndarrays_to_parameters(trainer.arrays())),
        job["rounds"],
        [secaggplus_mod],
        SecAggPlusWorkflow(len(sites), job["min_sites"], max_weight=largest),
    )
    trainer.load(outcome.arrays)
    with torch.no_grad():
        outputs = torch.cat([trainer.model.eval()(part) for part in x.split(256)])
    return float((outputs.argmax(1) == y).float().mean())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    if len(sys.argv) == 2:
        print(fastest_mode(folder, job))
    else:
        print(accuracy_of_job(folder, job, sys.argv[2], int(sys.argv[3])))
