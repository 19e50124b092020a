"""The time from a question to its result in a standing federation, with a rule in place."""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import tomli_w
from standing import COLUMNS, Running

from veilfed.deployment.loopback import ANALYST, VEILFED
from veilfed.deployment.status import status

FORMULA = "died ~ age + sex + arm"
TRAINING = {"task": {"label": "died"}, "model": {"name": "linear"}}


def timed(name, ask, repeats):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        ask()
        seconds.append(time.perf_counter() - start)
    median, most = statistics.median(seconds), max(seconds)
    print(f"{name:36} first {seconds[0]:5.2f} s  median {median:5.2f} s  most {most:5.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--persons", action="store_true", help="with an id, one row each")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="veilfed-questions-") as scratch,
        contextlib.chdir(scratch),
        Running(Path(scratch), options.sites, options.rows, 1000, options.persons) as parties,
    ):
        fed, repeats = parties.fed, options.repeats

        def glm():
            assert len(fed.glm(FORMULA, family="binomial", epsilon=1).table) == 4

        timed("glm", glm, repeats)
        timed("describe", lambda: fed.describe(["age", "sex"], by="arm", epsilon=1), repeats)
        timed("crosstab", lambda: fed.crosstab("arm", "died", epsilon=1), repeats)
        timed("kaplan_meier", lambda: fed.kaplan_meier("days", "died", "arm", epsilon=1), repeats)
        timed("cox", lambda: fed.cox("age + arm", "days", "died", epsilon=1), repeats)
        study = {"name": "glm", "formula": FORMULA, "family": "binomial"}
        plan = {"task": {"columns": COLUMNS}, "study": study, "privacy": {"epsilon": 1}}
        Path("glm.toml").write_text(tomli_w.dumps(plan))
        command = [*VEILFED, "submit", "glm.toml", "--home", parties.home(ANALYST).path, "--out"]
        folders = (f"submitted-{number}" for number in range(repeats))

        def submit():
            subprocess.run([*command, next(folders)], check=True, capture_output=True)

        timed("glm by `veilfed submit --out`", submit, repeats)
        trained = []
        timed("train, 40 rounds", lambda: trained.append(fed.train(TRAINING)), 3)
        timed("evaluate", lambda: fed.evaluate(trained[0], epsilon=1), 3)
        long = threading.Thread(target=fed.train, args=[TRAINING | {"rounds": 100_000}])
        long.start()
        while not any(run.is_open and run.round for run in parties.analyst.runs()):
            time.sleep(0.1)
        timed("glm beside a long training", glm, repeats)
        fed.cancel(next(run.id for run in parties.analyst.runs() if run.is_open))
        long.join()
        overruns = sum(
            run["overruns"]
            for site in parties.sizes
            for run in status(parties.home(site).path)["runs"]
        )
        print(f"Answers that came late, at all sites together: {overruns}")


if __name__ == "__main__":
    main()
