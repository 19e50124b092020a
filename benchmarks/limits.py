"""Input past each stated limit is refused quickly, under a cap on memory.

python benchmarks/limits.py

Exits 1 if a command ends in any other way than with its one error. Needs Linux, for the cap.
"""

import gzip
import json
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

MEMORY_CAP = 2 * 2**30
HUGE = 100 * 2**30
TABLE = '[task]\nlabel = "y"\nclasses = 2\ncolumns.a.range = [0, 9]\n'
ARRAYS = "[task]\nclasses = 2\n"


def veilfed(folder: Path, command: str) -> subprocess.CompletedProcess[str]:
    limit = ["prlimit", f"--data={MEMORY_CAP}", sys.executable, "-m", "veilfed"]
    return subprocess.run([*limit, *command.split()], cwd=folder, capture_output=True, text=True)


def grow(path: Path) -> None:
    """With a hole, which takes no room on the disk."""
    with path.open("ab") as file:
        file.truncate(HUGE)


def cases(folder: Path) -> Iterator[tuple[str, str]]:
    """Lays out each bad input, and gives its name and the command that reads it."""
    plan, simulate = folder / "bad.toml", "simulate bad.toml --out out"
    grow(plan)
    yield "A plan of 100 GiB", simulate
    plan.write_text("a = " + "[" * 1_000_000)
    yield "A plan nested a million deep", simulate
    plan.write_text("a." * 1_000_000 + "a = 1")
    yield "A plan with a key of a million parts", simulate
    plan.write_text("[task]\nclasses = 1_000_000_000")
    yield "A billion classes", simulate

    plan.write_text(TABLE + '[simulation]\ndata = "table.csv"')
    (folder / "table.csv").write_text("a,y\n" + "1,0\n8,1\n" * 100)
    veilfed(folder, "simulate bad.toml --out good --set rounds=2").check_returncode()
    yield "A million sites", simulate + " --set simulation.sites=1000000"
    yield "A billion weights", simulate + " --set model.hidden=[16000,16000,16000,16000,16000]"
    grow(folder / "table.csv")
    yield "A table line of 100 GiB", simulate
    (folder / "bomb.csv.gz").write_bytes(gzip.compress(b"a" * 2**27) * 64)
    yield (
        "A gzip file that unpacks to one line of 8 GiB",
        simulate + " --set simulation.data=bomb.csv.gz",
    )
    plan.write_text(ARRAYS + '[simulation]\ndata = "arrays.npz"')
    with zipfile.ZipFile(folder / "arrays.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
                np.lib.format.write_array_header_1_0(member, header)
    yield "Arrays that claim 4 TB", simulate

    roster, budget = folder / "roster.json", "budget bad.toml --roster roster.json"
    grow(roster)
    yield "A roster of 100 GiB", budget
    roster.write_text("[" * 10_000_000)
    yield "A roster nested ten million deep", budget
    crowd = json.loads((folder / "good/roster.json").read_text())
    roster.write_text(json.dumps(crowd | {"sites": crowd["sites"] * 5000}))
    yield "A roster of 20,000 sites", budget

    for name in ("ledgers/site-1.jsonl", "coordinator.jsonl", "summary.json"):
        shutil.rmtree(folder / "run", ignore_errors=True)
        shutil.copytree(folder / "good", folder / "run")
        grow(folder / "run" / name)
        yield f"`{name}` of 100 GiB", "audit run"


def main() -> None:
    print("| Input | Seconds | Refused |\n|---|---|---|")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for title, command in cases(Path(scratch)):
            start = time.perf_counter()
            done = veilfed(Path(scratch), command)
            seconds, printed = time.perf_counter() - start, done.stdout + done.stderr
            clean = done.returncode == 1 and "Traceback" not in printed and "memory" not in printed
            print(f"| {title} | {seconds:.1f} | {'yes' if clean else 'NO'} |", flush=True)
            print("   ", done.stderr.strip()[-300:] or done.stdout.strip()[-300:], file=sys.stderr)
            failed |= not clean
    sys.exit(failed)


if __name__ == "__main__":
    main()
