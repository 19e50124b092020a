"""Segmentation of made-up NIfTI scans, the same under a cap on memory, and what augmentation gains.

    python benchmarks/imaging.py unet | memory | augmentation DATA

DATA holds the folders cifar10 and mnist.
"""

import argparse
import json
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import tomli_w
from scipy import ndimage
from torch import manual_seed, nn

import veilfed
from veilfed.deployment.loopback import VEILFED

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.scans import WINDOW, save_phantoms

SIDE, CAP = 128, 1 << 30
SEGMENTATION = {
    "task": {"kind": "segmentation", "classes": 2, "id": "patient", "window": WINDOW},
    "training": {"augment": ["flip", "flip_vertical", "shift"], "evaluate_every": 40},
    "privacy": {"max_rows": 2},
    "simulation": {"sites": 3},
}
CNN = {
    "rounds": 150,
    "task": {"classes": 10},
    "training": {
        "learning_rate": 0.3,
        "momentum": 0.9,
        "batch_size": 130,
        "local_steps": 1,
        "averaging": 0.9,
        "evaluate_every": 150,
    },
    "privacy": {"noise": "shared", "epsilon": 8.0, "validation_share": 0},
    "aggregation": {"strategy": "fedavg"},
    "simulation": {"sites": 4},
}
CNN_IMAGES = 4000


def spread(values):
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"


def tested(plan, scratch, seeds, metric, **arguments):
    runs = (veilfed.simulate(plan, scratch / "run", seed=s, **arguments) for s in range(seeds))
    return [run["test"][metric] for run in runs]


def unet(scratch, options):
    """The seed is not that of the scans on which the defaults were tried."""
    scans = save_phantoms(scratch / "scans", 1000, seed=1, side=SIDE, slices=4)
    estimate = veilfed.budget(SEGMENTATION, data=scans, timed=True).duration.simulation
    start = time.perf_counter()
    found = tested(SEGMENTATION, scratch, options.seeds, "dice", data=scans)
    each = (time.perf_counter() - start) / options.seeds
    print(f"Dice {spread(found)}, in {each:.0f} s a run; `budget` expects {estimate:.0f} s")


def memory(scratch, _):
    """The cap is on all the memory that the process can write to, torch's own included."""
    slices, encoded = 32, 5 * SIDE * SIDE  # a float and a byte for each pixel
    patients = -(-4 * CAP // (slices * encoded))
    save_phantoms(scratch / "scans", patients, suffix=".nii", side=SIDE, slices=slices)
    plan = SEGMENTATION | {"simulation": {"sites": 3, "data": "scans"}}
    (scratch / "plan.toml").write_text(tomli_w.dumps(plan))
    start = time.perf_counter()
    subprocess.run(
        [*VEILFED, "simulate", scratch / "plan.toml", "--out", scratch / "run"],
        check=True,
        env=os.environ | {"VEILFED_CACHE": str(scratch / "cache")},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
    )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    dice = json.loads((scratch / "run/summary.json").read_text())["test"]["dice"]
    print(
        f"{patients * slices * encoded / 2**30:.2f} GiB of records under a cap of {CAP >> 20} MiB: "
        f"peak {peak:.0f} MiB, Dice {dice:.3f}, {time.perf_counter() - start:.0f} s"
    )


def cnn():
    manual_seed(0)
    layers = []
    for inputs, outputs in pairwise((3, 16, 32, 64, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs)]
        layers += [nn.ReLU(), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))


def read(path, last, turned):
    with np.load(path) as arrays:
        images, labels = arrays["x"][-last:], arrays["y"][-last:]
    if turned:  # so that they have no upright, as a slide under a microscope has none
        angles = np.random.default_rng(last).uniform(0, 360, last)
        turn = partial(ndimage.rotate, axes=(1, 2), reshape=False, order=1)
        images = np.stack(list(map(turn, images, angles)))
    return images, labels


def augmentation(scratch, options):
    """Settings were chosen on other images. A seed gives both runs the same sites and noise."""
    digits = CNN | {"model": {"name": "cnn"}}
    digits["training"] = CNN["training"] | {"calibration_rounds": 0}
    for name, plan, model, kind, views in (
        ("mnist", digits, None, "rotate", 4),
        ("cifar10", CNN, cnn(), "flip", 2),
    ):
        data, test = (
            read(options.data / name / f"{part}.npz", count, turned=kind == "rotate")
            for part, count in (("train", CNN_IMAGES), ("test", 10_000))
        )
        given = {"data": data, "test": test, "model": model}
        plain, augmented = (
            np.array(tested(plan, scratch, options.seeds, "accuracy", overrides=more, **given))
            for more in ({}, {"training.augment": [kind], "training.views": views})
        )
        gain = spread(augmented - plain)
        print(f"{name}: plain {spread(plain)}, {kind} {spread(augmented)}, gain {gain}", flush=True)


def main():
    parts = {part.__name__: part for part in (unet, memory, augmentation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](Path(scratch), options)


if __name__ == "__main__":
    main()
