"""Time the same private federated job in veilfed and in Flower with Opacus and SecAgg+.

python benchmarks/whole_job.py DATA FLOWER_PYTHON [--tasks mnist heart] [--seeds 3]

Each side is a fresh process, timed from start to exit: imports, reading the same files, calibrating
the noise, every round and the final test. veilfed also writes its signed ledgers.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tomli_w

import veilfed
from dp.randomness import Randomness
from secure_agg.threshold import least_threshold
from veilfed.simulation.partitions import split_sites
from veilfed.simulation.simulation import declared_size

HERE = Path(__file__).parent
PRIVACY = {"epsilon": 3.0, "delta": 1e-5, "clip": 1.0}
JOBS = {
    "mnist": {
        "model": "cnn",
        "classes": 10,
        "rounds": 20,
        "local_steps": 10,
        "batch_size": 256,
        "learning_rate": 1.0,
    },
    "heart": {
        "model": "linear",
        "classes": 2,
        "rounds": 40,
        "local_steps": 5,
        "batch_size": 64,
        "learning_rate": 0.2,
    },
}


def source_plan(task: str, data: Path) -> veilfed.Plan:
    if task == "heart":
        files = sorted(map(str, (data / "heart-disease").glob("processed.*.data")))
        return veilfed.load_plan(HERE.parent / "examples/heart.toml", {"simulation.data": files})
    files = {
        key: str(data / f"mnist/{name}.npz") for key, name in (("data", "train"), ("test", "test"))
    }
    simulation = files | {"sites": 10, "partition": {"kind": "dirichlet", "alpha": 0.5}}
    return veilfed.load_plan({"task": {"classes": 10}, "simulation": simulation})


def lay_out(task: str, data: Path, seed: int, folder: Path) -> None:
    """One encoded file for each site, and the job in both sides' words."""
    split = split_sites(source_plan(task, data), Randomness.seeded(seed))
    for name, records in (split.sites | {"test": split.test}).items():
        np.savez(folder / f"{name}.npz", x=records.inputs, y=records.targets)
    job, sizes = JOBS[task], {name: declared_size(len(site)) for name, site in split.sites.items()}
    shared = {"sizes": sizes, "min_sites": least_threshold(len(sizes), 1)}
    (folder / "job.json").write_text(json.dumps(job | PRIVACY | shared))
    training = {key: job[key] for key in ("local_steps", "batch_size", "learning_rate")}
    plain_sgd = {"optimizer": "sgd", "momentum": 0, "schedule": "constant", "averaging": 0}
    plan = {
        "rounds": job["rounds"],
        "task": {"classes": job["classes"]},
        "model": {"factory": f"job_models:{job['model']}"},
        "training": training
        | plain_sgd
        | {"evaluate_every": job["rounds"], "calibration_rounds": 0},
        # Flower neither calibrates, holds out nor keeps a margin for failed rounds. Nor do we.
        "privacy": PRIVACY | {"validation_share": 0, "max_releases": job["rounds"]},
        "aggregation": {"strategy": "fedavg"},
        "simulation": {"data": [f"{name}.npz" for name in sizes], "test": "test.npz"},
    }
    (folder / "plan.toml").write_text(tomli_w.dumps(plan))
    for module in ("job_models.py", "step_models.py"):
        shutil.copy(HERE / module, folder)


def timed(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout.strip()


def compare(task: str, data: Path, flower_python: Path, seeds: int) -> None:
    rows, mode = [], ""
    for seed in range(1, seeds + 1):
        with tempfile.TemporaryDirectory() as scratch:
            folder, flower = Path(scratch), (flower_python, HERE / "flower_job.py", scratch)
            lay_out(task, data.absolute(), seed, folder)
            mode = mode or timed(*flower)[1]
            simulate = ("simulate", folder / "plan.toml", "--out", folder / "run", "--seed", seed)
            ours, _ = timed(sys.executable, "-m", "veilfed", *simulate)
            summary = json.loads((folder / "run/summary.json").read_text())
            theirs, accuracy = timed(*flower, mode, seed)
        rows.append((ours, theirs, 100 * summary["test"]["accuracy"], 100 * float(accuracy)))
    columns = list(zip(*rows, strict=True))
    cells = [
        f"{statistics.fmean(column):.1f}"
        + (f" ± {statistics.stdev(column):.1f}" if seeds > 1 else "")
        for column in columns
    ]
    ratio = sum(columns[1]) / sum(columns[0])
    print(f"| {task} | {mode} | {cells[0]} | {cells[1]} | {ratio:.1f}x | {cells[2]} | {cells[3]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mnist/ and heart-disease/")
    parser.add_argument("flower_python", type=Path, help="a Python with flwr, torch and opacus")
    parser.add_argument("--tasks", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Task | Opacus mode | veilfed, s | Flower, s | Ratio | veilfed, % | Flower, % |")
    print("|---" * 7 + "|")
    for task in arguments.tasks:
        compare(task, arguments.data, arguments.flower_python, arguments.seeds)


if __name__ == "__main__":
    main()
