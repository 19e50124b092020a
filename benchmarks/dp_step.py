"""Time one DP-SGD step against the fastest correct mode of Opacus, and a step without privacy.

    python benchmarks/dp_step.py [--quick] [--threads N] [--models NAME ...]

Each step includes the noise and the SGD update. All contenders run in one process and take turns,
and each one's best time counts. Memory is the peak of what torch allocates during a step.
"""

import argparse
import copy
import itertools
import os
import statistics
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from step_models import CASES, CLASSES, Case
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset

from dp.mechanism import Mechanism
from dp.randomness import Randomness
from dp.sgd.batch import Batch
from dp.sgd.engine import Engine

CLIP, NOISE, LEARNING_RATE = 1.0, 1.0, 1e-3
BATCHES = (64, 1024)
OPACUS_MODES = ("hooks", "ghost", "ew")
# A mode this many times slower than Opacus's best at one batch size sits out the larger ones.
PLAINLY_SLOWER = 2.0
LEAST_TURNS = 3
TURN_SECONDS = 0.1

Step = Callable[[], None]


def our_step(model: nn.Module, batch: Batch, noise: float = NOISE) -> Step:
    flat = parameters_to_vector(model.parameters()).detach()
    vector_to_parameters(flat, model.parameters())
    weights = flat.numpy()
    engine = Engine(model, nn.CrossEntropyLoss(reduction="none"), batch.rows(slice(4)))
    mechanism, randomness = Mechanism("train", 1.0, noise, CLIP), Randomness.system()

    def bounded_sum(drawn: np.ndarray) -> np.ndarray:
        # At rate 1 the draw is the whole batch, which Opacus too is handed ready-made.
        return engine.clipped_sum(batch, CLIP).numpy()

    def step() -> None:
        total = mechanism.run(
            len(batch), bounded_sum, len(weights), randomness, randomness, in_place=True
        )
        total *= LEARNING_RATE / len(batch)
        np.subtract(weights, total, out=weights)

    return step


def torch_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable[..., Tensor], batch: Batch
) -> Step:
    def step() -> None:
        loss(model(batch.inputs), batch.targets).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    return step


def plain_step(model: nn.Module, batch: Batch) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    return torch_step(model, optimizer, F.cross_entropy, batch)


def opacus_step(model: nn.Module, batch: Batch, mode: str, noise: float = NOISE) -> Step:
    wrapped, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), LEARNING_RATE),
        criterion=nn.CrossEntropyLoss(),
        data_loader=DataLoader(TensorDataset(batch.targets), len(batch)),
        noise_multiplier=noise,
        max_grad_norm=CLIP,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    return torch_step(wrapped, optimizer, rest[0] if mode == "ghost" else F.cross_entropy, batch)


def made_up(case: Case, rows: int) -> Batch:
    return Batch(case.inputs(rows), torch.randint(CLASSES, (rows,)))


def correct_modes(case: Case, model: nn.Module) -> list[str]:
    """The modes whose noiseless step is that of one record at a time. Ours must be, too."""
    batch, clipped = made_up(case, 6), []
    for row in range(len(batch)):
        one = batch.rows([row])
        loss = F.cross_entropy(model(one.inputs), one.targets)
        gradient = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
        clipped.append(gradient * CLIP / max(gradient.norm(), CLIP))
    start = parameters_to_vector(model.parameters()).detach()
    expected = torch.stack(clipped).mean(0) * LEARNING_RATE

    def is_correct(build: Callable[[nn.Module], Step]) -> bool:
        trained = copy.deepcopy(model)
        build(trained)()
        moved = start - parameters_to_vector(trained.parameters())
        return bool((moved - expected).norm() < 0.02 * expected.norm())

    if not is_correct(lambda trained: our_step(trained, batch, noise=0)):
        raise SystemExit("The engine's step differs from the reference.")
    modes = []
    for mode in OPACUS_MODES:
        try:
            if is_correct(lambda trained, mode=mode: opacus_step(trained, batch, mode, noise=0)):
                modes.append(mode)
            else:
                print(f"  Opacus's {mode} mode gives a wrong step for the next model")
        except (RuntimeError, NotImplementedError, ValueError) as error:
            print(f"  Opacus's {mode} mode fails on the next model: {str(error)[:70]}")
    return modes


def best_times(steps: dict[str, Step], seconds: float) -> dict[str, float]:
    """Milliseconds. The best of at least three turns, since the first pays for warming up."""
    best, end = dict.fromkeys(steps, float("inf")), time.perf_counter() + seconds
    for turn in itertools.count():
        if turn >= LEAST_TURNS and time.perf_counter() > end:
            break
        for name, step in steps.items():
            # A short step repeats, so that it finds the caches as its own last step left them.
            turn_end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < turn_end:
                step()
                best[name] = min(best[name], 1e3 * (time.perf_counter() - start))
    return best


def peak_mebibytes(step: Step) -> float:
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 2**20


def measure(name: str, batches: tuple[int, ...], seconds: float) -> list[float]:
    torch.manual_seed(0)
    case, speedups = CASES[name], []
    model = case.build()
    modes = correct_modes(case, model)
    for rows in batches:
        batch = made_up(case, rows)
        steps = {
            "ours": our_step(copy.deepcopy(model), batch),
            "plain": plain_step(copy.deepcopy(model), batch),
            **{mode: opacus_step(copy.deepcopy(model), batch, mode) for mode in modes},
        }
        times = best_times(steps, seconds)
        best = min(modes, key=times.__getitem__)
        speedups.append(times[best] / times["ours"])
        opacus = "".join(f"{times[m]:8.1f}" if m in times else f"{'-':>8}" for m in OPACUS_MODES)
        print(
            f"{name:12}{rows:6}{times['ours']:8.1f}{opacus}{times['plain']:8.1f}"
            f"{speedups[-1]:8.2f}x{times['ours'] / times['plain']:9.2f}x"
            f"{peak_mebibytes(steps['ours']):10.0f}{peak_mebibytes(steps[best]):12.0f}",
            flush=True,
        )
        modes = [mode for mode in modes if times[mode] < PLAINLY_SLOWER * times[best]]
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="batch 64 only, and fewer turns")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore", UserWarning)
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or the memory profiler logs every start and stop
    print(f"Milliseconds a step, {options.threads} thread(s), torch {torch.__version__}")
    print(
        f"{'model':12}{'batch':>6}{'ours':>8}{'hooks':>8}{'ghost':>8}{'ew':>8}{'plain':>8}"
        f"{'speed-up':>9}{'vs plain':>10}{'our MiB':>10}{'Opacus MiB':>12}"
    )
    batches, seconds = (BATCHES[:1], 0.5) if options.quick else (BATCHES, 1.5)
    speedups = [value for name in options.models for value in measure(name, batches, seconds)]
    print(f"Geometric mean {statistics.geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x")


if __name__ == "__main__":
    main()
