"""How long `veilfed study` takes as a whole command, for each built-in study.

    python benchmarks/study_commands.py [--rows 20000] [--repeats 5]

The table has ten inputs, and is split over four sites with masks.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from veilfed.deployment.loopback import VEILFED

NUMBERS = [f"x{number}" for number in range(9)]
INPUTS = " + ".join([*NUMBERS, "arm"])
STUDIES = {
    "describe": {"by": "arm"},
    "crosstab": {"row": "arm", "column": "died"},
    "glm": {"formula": f"died ~ {INPUTS}", "family": "binomial"},
    "kaplan_meier": {"time": "days", "event": "died", "by": "arm"},
    "cox": {"formula": INPUTS, "time": "days", "event": "died"},
}
COLUMNS = {name: {"range": [-10, 10]} for name in NUMBERS} | {
    "arm": {"categories": ["a", "b"]},
    "days": {"range": [0, 3000]},
    "died": {"categories": [0, 1]},
}


def made_up_table(rows):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, len(NUMBERS))).round(3), columns=NUMBERS)
    lifetime = random.exponential(1500 * np.exp(0.3 * table.x0))
    censored = random.uniform(0, 2500, rows)
    days, died = np.ceil(np.minimum(lifetime, censored)), (lifetime < censored).astype(int)
    return table.assign(arm=random.choice(["a", "b"], rows), days=days, died=died)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=5)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        made_up_table(asked.rows).to_csv(folder / "table.csv", index=False)
        for name, keys in STUDIES.items():
            plan = {"task": {"columns": COLUMNS}, "study": {"name": name, **keys}}
            plan |= {"privacy": {"epsilon": 1}, "simulation": {"data": "table.csv"}}
            (folder / "plan.toml").write_text(tomli_w.dumps(plan))
            seconds, before = [], sum(os.times()[2:4])
            for repeat in range(asked.repeats):
                command = [
                    *VEILFED,
                    "study",
                    folder / "plan.toml",
                    "--out",
                    folder / f"{name}-{repeat}",
                ]
                start = time.perf_counter()
                subprocess.run(command, check=True, capture_output=True)
                seconds.append(time.perf_counter() - start)
            cpu = (sum(os.times()[2:4]) - before) / asked.repeats
            print(f"{name}: median {statistics.median(seconds):.2f} s, {cpu:.2f} CPU seconds")


if __name__ == "__main__":
    main()
