"""A private step of a model with 20 million parameters, beside its gradients and its keystream.

python benchmarks/large_step.py

A step is timed inside a simulation, from one call of a strategy's gradient to the next. Its floor
is the clipped sum of a batch, plus eight bytes of keystream for each parameter.
"""

import logging
import statistics
import tempfile
import time
from itertools import pairwise
from unittest.mock import patch

import numpy as np

import veilfed
from dp.randomness import _BLOCK, Randomness
from dp.sgd.engine import Engine
from veilfed.models.learner import TorchLearner

INPUTS, WIDTH, STEPS = 1000, 4000, 12


def keystream_seconds(values):
    words, start = Randomness.system()._words(values), time.perf_counter()
    for _ in range(values // _BLOCK):
        words(_BLOCK)
    return time.perf_counter() - start


def timed(function, spans):
    def call(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        spans.append((start, time.perf_counter()))
        return result

    return call


def measure(batch):
    rng, steps, sums = np.random.default_rng(0), [], []
    records = rng.random((4000, INPUTS), np.float32), rng.integers(10, size=4000)
    plan = {
        "rounds": 1,
        "task": {"classes": 10},
        "model": {"name": "mlp", "hidden": [WIDTH, WIDTH]},
        "training": {"local_steps": STEPS, "batch_size": batch, "learning_rate": 0.01},
        "aggregation": {"strategy": "fedavg", "protection": "none"},
        "simulation": {"sites": 2},
    }
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(TorchLearner, "gradient_sum", timed(TorchLearner.gradient_sum, steps)),
        patch.object(Engine, "clipped_sum", timed(Engine.clipped_sum, sums)),
    ):
        veilfed.simulate(plan, out, seed=0, data=records)
    step = statistics.median(b[0] - a[0] for a, b in pairwise(steps))
    gradients = statistics.median(end - start for start, end in sums)
    keystream = min(keystream_seconds((INPUTS + WIDTH) * WIDTH) for _ in range(3))
    print(
        f"batch {batch}: step {1e3 * step:.0f} ms, gradients {1e3 * gradients:.0f} ms, keystream "
        f"{1e3 * keystream:.0f} ms: {step / (gradients + keystream):.2f} times the floor"
    )


if __name__ == "__main__":
    import torch

    torch.set_num_threads(1)  # so that the sites take turns
    logging.disable(logging.WARNING)
    for batch in (64, 256):
        measure(batch)
