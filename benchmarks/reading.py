"""Loading a table and drafting a plan, beside `pandas.read_csv` on the same file.

    python benchmarks/reading.py [--rows 1000000] [--sample 200000]

The made-up table has 20 columns: 8 of measurements, 6 of counts, 5 of words and a label, with some
gaps. Loading includes the encoding. The draft is timed as a whole command, imports included.
"""

import argparse
import csv
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import veilfed
from veilfed.data.loading import load_records

RUNS = 9
# For pandas to write each form, and to read it.
FORMS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "plain": ({}, {}),
    "quoted, as R writes": ({"quoting": csv.QUOTE_NONNUMERIC}, {}),
    "semicolons and decimal commas": ({"sep": ";", "decimal": ","},) * 2,
    "gzip": ({"compression": {"method": "gzip", "compresslevel": 1}}, {}),
}


def table(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    columns: dict[str, Any] = {
        f"m{at}": rng.normal(50, 20, rows).round(at % 4 + 2) for at in range(8)
    }
    columns |= {f"n{at}": rng.poisson(10 ** (at % 3 + 1), rows) for at in range(6)}
    words = np.array(["north", "south", "east", "far west", "unknown"])
    columns |= {f"w{at}": words[rng.integers(at % 4 + 2, size=rows)] for at in range(5)}
    frame = pd.DataFrame(columns | {"y": rng.integers(2, size=rows)})
    for name in ("m0", "m3", "w3"):
        frame.loc[rng.random(rows) < 0.1, name] = None
    return frame


def seconds(*works: Callable[[], object]) -> list[float]:
    """For each, the median of several runs, taken in turn."""
    found: list[list[float]] = [[] for _ in works]
    for _ in range(RUNS):
        for work, times in zip(works, found, strict=True):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--sample", type=int, default=200_000)
    options = parser.parse_args()
    logging.getLogger("veilfed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        frame, sample = table(options.rows), Path(scratch, "sample.csv")
        table(options.sample).to_csv(sample, index=False)
        command = [sys.executable, "-m", "veilfed", "init", "--from", str(sample), "--label", "y"]
        (drafting,) = seconds(partial(subprocess.run, command, check=True, capture_output=True))
        print(f"init on {options.sample:,} rows: {drafting:.2f} s")
        task = veilfed.load_plan(tomllib.loads(veilfed.draft_plan(sample, "y"))).task
        print("| File | pandas | veilfed | Ratio |\n|---|---|---|---|")

        def compare(name: str, path: Path, read: Callable[[Path], object]) -> None:
            theirs, ours = seconds(partial(read, path), partial(load_records, path, task))
            print(f"| {name} | {theirs:.2f} s | {ours:.2f} s | {ours / theirs:.1f} |", flush=True)

        for name, (writing, reading) in FORMS.items():
            path = Path(scratch, "table.csv" + ".gz" * (name == "gzip"))
            frame.to_csv(path, index=False, **writing)
            compare(name, path, partial(pd.read_csv, **reading))
        frame.to_csv(path := Path(scratch, "table.csv"), index=False)
        with path.open("a") as file:
            file.write("# a line that is no record\n")
        compare("with a comment line", path, pd.read_csv)
        frame.assign(w0=frame["w0"].mask(frame.index == 9, "a\nb")).to_csv(path, index=False)
        compare("with a cell that spans lines", path, pd.read_csv)
        frame.to_parquet(path := Path(scratch, "table.parquet"))
        compare("Parquet", path, pd.read_parquet)


if __name__ == "__main__":
    main()
