"""Every strategy and compressor on skewed MNIST, as Markdown tables.

python benchmarks/strategies.py DATA [--tables private claims traffic] [--seeds 3] [--validation]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import veilfed
from veilfed.workloads.training.terms import STRATEGIES

PUBLIC_IMAGES = 1000
Settings = dict[str, Any]

PLAN = {
    "rounds": 20,
    "task": {"classes": 10},
    "model": {"name": "mlp", "hidden": [32], "norm": True},
    "training": {
        "local_steps": 10,
        "batch_size": 256,
        "optimizer": "sgd",
        "learning_rate": 1.0,
        "momentum": 0,
        "schedule": "constant",
        "averaging": 0,
        "evaluate_every": 1000,
        "calibration_rounds": 0,
    },
    "privacy": {"epsilon": 3, "clip": 1},
    "aggregation": {"strategy": "fedavg"},
    "simulation": {"sites": 10, "partition": {"kind": "dirichlet", "alpha": 0.3}},
}
NO_PRIVACY = {"privacy.enabled": False, "training.batch_size": 64, "training.learning_rate": 0.1}

# Each claim: its setting, the strategy that should beat FedAvg there, and what is compared.
CLAIMS: dict[str, tuple[Settings, str, str]] = {
    "Strong label skew": (
        NO_PRIVACY | {"simulation.partition.alpha": 0.05, "training.local_steps": 30},
        "scaffold",
        "accuracy",
    ),
    "Unequal local steps": (
        NO_PRIVACY
        | {
            "rounds": 80,
            "training.local_epochs": 0.04,
            "simulation.partition.alpha": 0.1,
            "simulation.partition.shares": [30, 30, 5, 5, 5, 5, 5, 5, 5, 5],
        },
        "fednova",
        "accuracy",
    ),
    "Half of the sites with inverted images": (
        NO_PRIVACY
        | {
            "model.name": "cnn",
            "training.optimizer": "adam",
            "training.learning_rate": 0.01,
            "simulation.partition": "iid",
            "simulation.altered": {"kind": "inverted", "sites": 5},
        },
        "fedbn",
        "own",
    ),
}
TRAFFIC_PLAN = {"rounds": 40, "training.local_steps": 5, "model.hidden": [64]}
COMPRESSIONS: dict[str, Settings] = {
    "None": {},
    "16 bits": {"bits": 16},
    "8 bits": {"bits": 8},
    "Sign votes": {"compression": "sign"},
    "Random-k, a quarter, 8 bits": {"compression": "random-k", "keep": 0.25, "bits": 8},
    "Top-k, a quarter, 8 bits": {"compression": "top-k", "keep": 0.25, "bits": 8},
    "Rank 12, 8 bits": {"compression": "low-rank", "rank": 12, "bits": 8},
}


@dataclass(frozen=True)
class Figures:
    accuracy: float  # the global model, on the common test set
    own: float  # the model that a site would use, on records like its own: mean over sites
    worst: float
    spread: float
    epsilon: float
    kilobytes: float  # that one site sends in one round, every message included
    seconds: float


class Bench:
    def __init__(self, folder: Path, scratch: Path, seeds: int, validation: bool) -> None:
        self._scratch, self._seeds, self._validation = scratch, seeds, validation
        self._sets = {}
        for name in ("train", "test"):
            with np.load(folder / "mnist" / f"{name}.npz") as file:
                self._sets[name] = file["x"], file["y"]

    def measure(self, settings: Settings, small_images: bool = True) -> list[Figures]:
        shrink = _halved if small_images else lambda x: x
        (x, y), (test_x, test_y) = self._sets["train"], self._sets["test"]
        data, test = (shrink(x[PUBLIC_IMAGES:]), y[PUBLIC_IMAGES:]), (shrink(test_x), test_y)
        if settings.get("aggregation.strategy") == "distillation":
            np.savez(self._scratch / "public.npz", x=shrink(x[:PUBLIC_IMAGES]))
            settings = settings | {"aggregation.public_data": str(self._scratch / "public.npz")}
        if self._validation:
            settings = settings | {"simulation.validation": 0.15}
        return [self._run(settings, seed, data, test) for seed in range(1, self._seeds + 1)]

    def _run(self, settings: Settings, seed: int, data: Any, test: Any) -> Figures:
        attempts, start = [], time.perf_counter()
        with tempfile.TemporaryDirectory(dir=self._scratch) as out:
            summary = veilfed.simulate(
                PLAN,
                out,
                seed=seed,
                overrides=settings,
                data=data,
                test=test,
                on_attempt=attempts.append,
            )
        own = summary["personal_tests"] or summary["site_tests"]
        return Figures(
            100 * summary["test"]["accuracy"],
            100 * own["mean"],
            100 * own["worst"],
            100 * own["spread"],
            max(site["epsilon"] or 0 for site in summary["sites"].values()),
            statistics.fmean(a["bytes_up"] / len(a["chances"]) for a in attempts) / 1000,
            time.perf_counter() - start,
        )


def private_table(bench: Bench) -> Iterator[list[str]]:
    yield [
        "Strategy",
        "Global model",
        "Own data",
        "Worst site",
        "Spread",
        "Epsilon",
        "kB up",
        "Seconds",
    ]
    for name in STRATEGIES:
        runs = bench.measure({"aggregation.strategy": name})
        spreads = [_with_spread(runs, key) for key in ("accuracy", "own", "worst")]
        means = [f"{_mean(runs, 'spread'):.1f}", f"{_mean(runs, 'epsilon'):.2f}"]
        yield [
            f"`{name}`",
            *spreads,
            *means,
            *(f"{_mean(runs, k):.1f}" for k in ("kilobytes", "seconds")),
        ]


def claims_table(bench: Bench) -> Iterator[list[str]]:
    yield ["Setting, no privacy", "FedAvg", "Strategy", "Its accuracy"]
    for title, (settings, name, key) in CLAIMS.items():
        ours = bench.measure(settings | {"aggregation.strategy": name})
        yield [
            title,
            _with_spread(bench.measure(settings), key),
            f"`{name}`",
            _with_spread(ours, key),
        ]


def traffic_table(bench: Bench) -> Iterator[list[str]]:
    yield ["Compression", "Accuracy", "kB up", "Times less"]
    whole = None
    for title, options in COMPRESSIONS.items():
        settings = TRAFFIC_PLAN | {f"aggregation.{key}": value for key, value in options.items()}
        runs = bench.measure(settings, small_images=False)
        sent = _mean(runs, "kilobytes")
        whole = whole or sent
        yield [title, _with_spread(runs, "accuracy"), f"{sent:.1f}", f"{whole / sent:.1f}"]


TABLES: dict[str, Callable[[Bench], Iterator[list[str]]]] = {
    "private": private_table,
    "claims": claims_table,
    "traffic": traffic_table,
}


def _halved(images: np.ndarray) -> np.ndarray:
    rows = images[..., ::2, :].astype(np.uint16) + images[..., 1::2, :]
    return ((rows[..., ::2] + rows[..., 1::2]) // 4).astype(np.uint8)


def _mean(runs: list[Figures], key: str) -> float:
    return statistics.fmean(getattr(run, key) for run in runs)


def _with_spread(runs: list[Figures], key: str) -> str:
    values = [getattr(run, key) for run in runs]
    return f"{_mean(runs, key):.1f}" + (f" ± {statistics.stdev(values):.1f}" if runs[1:] else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mnist/train.npz and mnist/test.npz")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true", help="for tuning: read no test data")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.data, Path(scratch), arguments.seeds, arguments.validation)
        for table in arguments.tables:
            for number, row in enumerate(TABLES[table](bench)):
                print(f"| {' | '.join(row)} |", flush=True)
                if not number:
                    print("|---" * len(row) + "|")
            print()


if __name__ == "__main__":
    main()
