"""Many runs in a row in a standing federation, while each party is killed at random.

Each run must end once, with a result or a named cause. Every audit must verify, and each site's
charge must be what `dp_accounting` makes of its ledgers. With --kills 0, it shows the memory.
"""

import argparse
import contextlib
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import dp_accounting
import psutil
import tomli_w
from standing import COLUMNS, DATA, Running

import veilfed
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.loopback import ANALYST, COORDINATOR, VEILFED

PATIENCE = 180
INPUTS = {name: COLUMNS[name] for name in ("age", "sex", "arm")}
TASK = {"label": "died", "classes": [0, 1], "columns": INPUTS}
STUDIES = [
    {"name": "glm", "formula": "died ~ age + arm", "family": "binomial"},
    {"name": "describe", "columns": ["age", "sex"], "by": "arm"},
    {"name": "crosstab", "row": "arm", "column": "died"},
    {"name": "kaplan_meier", "time": "days", "event": "died", "by": "arm"},
]
PLANS = [
    *({"task": {"columns": COLUMNS}, "study": study} for study in STUDIES),
    {"rounds": 8, "task": TASK, "model": {"name": "additive"}},
]
NEURAL = {"rounds": 10, "task": TASK, "model": {"name": "linear"}}


def one_run(parties, number, plan, victim, rng, tally):
    """Returns when the run has ended. A killed analyst looks in the queue before asking again."""
    purpose, analyst = f"Run {number}", parties.analyst
    plan = plan | {"privacy": {"epsilon": 1}}
    if victim == ANALYST:
        Path("plan.toml").write_text(tomli_w.dumps(plan))
        options = ["--purpose", purpose, "--out", f"killed-{number}"]
        command = [*VEILFED, "submit", "plan.toml", *options, "--home", parties.home(ANALYST).path]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as cli:
            time.sleep(rng.uniform(0.4, 1.6))
            cli.kill()
        time.sleep(0.3)
    view = next((run for run in analyst.runs() if run.purpose == purpose), None) if victim else None
    if view is None:
        fields = {"purpose": purpose, "ask": False, "gather": None}
        view = analyst.submit(*analyst.request(veilfed.load_plan(plan), DATA, **fields))
    if victim in parties.processes:
        is_late = rng.random() < 0.5
        # Either on the way to round 1, or soon after it.
        while is_late and (now := analyst.run(view.id)).is_open and not now.round:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.1 if is_late else 0.35))
        tally["kills while the run was open"] += analyst.run(view.id).is_open
        parties.processes[victim].kill()
        parties.processes[victim].wait()
        parties.processes[victim] = parties.start(victim, parties.address)
    deadline = time.monotonic() + PATIENCE

    def check_alive(view):
        if stopped := [name for name, each in parties.processes.items() if each.poll() is not None]:
            sys.exit(f"FAILED: {stopped} stopped: {parties.output(stopped[0])[-1500:]}")
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: run {view.id} does not end: {view}")

    view = analyst.wait(view, check_alive)
    if view.round:
        analyst.fetch(view, RunFolder(Path(f"result-{number}")))
        if view.kind == "study" and (why := veilfed.read_study(f"result-{number}").declined):
            tally[f"studies without figures: {why}"] += 1
    return view


def faults_of(parties, runs):
    deadline = time.monotonic() + PATIENCE
    while any(parties.home(site).decisions().open_requests() for site in parties.sizes):
        if time.monotonic() > deadline:
            yield "A site keeps a run open."
            break
        time.sleep(0.5)
    time.sleep(2)
    states = [json.loads(path.read_text()) for path in parties.out.glob("queue/*/state.json")]
    if sorted(state["purpose"] for state in states) != sorted(run.purpose for run in runs):
        yield "The queue does not hold each run once."
    for run in runs:
        if run.is_open or (run.state != "finished" and not run.reason):
            yield f"Run {run.id} is {run.state}, with no cause."
    for folder in [*parties.out.glob("runs/*"), *Path().glob("result-*")]:
        if not (audit := veilfed.audit_folder(folder)).ok:
            yield f"{folder}: {audit.headline} {audit.problems}"
        done = [attempt.round for attempt in audit.attempts if attempt.outcome == "done"]
        if len(done) != len(set(done)):
            yield f"{folder} has a round twice."
    for site in parties.sizes:
        yield from site_faults(parties, site)


def site_faults(parties, site):
    home = parties.home(site)
    if not (audit := veilfed.audit_folder(home.path)).ok:
        faulty = [run.problems or run.headline for run in audit.runs if not run.ok]
        yield f"{site}: {audit.problems} {faulty}"
    stock = dp_accounting.rdp.RdpAccountant([audit.account.order])
    for run in audit.runs:
        for release in run.sites[site].releases:
            step = dp_accounting.GaussianDpEvent(release.noise_multiplier)
            sampled = dp_accounting.PoissonSampledDpEvent(release.sampling_rate, step)
            stock.compose(sampled, release.steps)
        hub = parties.out / "runs" / run.agreement.digest[:16]
        own = home.run(run.agreement.digest).path
        if hub.exists() and (problems := veilfed.audit_folder(own, coordinator=hub).problems):
            yield f"{site} and the coordinator differ: {problems}"
    charged = sum(run.divergence for run in audit.account.runs.values() if run.counts)
    if not math.isclose(charged, stock.rdp[0], rel_tol=1e-6):
        yield f"{site} was charged a divergence of {charged}, and its ledgers hold {stock.rdp[0]}."
    if left := [*home.path.glob("requests/*"), *home.path.glob("private/*/snapshot*")]:
        yield f"{site} has not deleted {left[0]}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--kills", type=float, default=0.6, help="the share of runs with a kill")
    parser.add_argument("--neural", type=int, default=20, help="every so many runs use torch")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, runs, kills = random.Random(options.seed), [], Counter()
    tally = Counter()
    scratch = Path(tempfile.mkdtemp(prefix="veilfed-federation-"))
    with contextlib.chdir(scratch), Running(scratch, 4, 8000, 100) as parties:
        for number in range(1, options.runs + 1):
            victim = rng.choice([ANALYST, COORDINATOR, *parties.processes])
            victim = victim if rng.random() < options.kills else None
            kills[victim] += 1
            plan = NEURAL if number % options.neural == 2 else rng.choice(PLANS)
            runs.append(one_run(parties, number, plan, victim, rng, tally))
            if not options.kills and number % (options.runs // 5) == 0:
                sizes = (
                    psutil.Process(p.pid).memory_info().rss for p in parties.processes.values()
                )
                print(f"After run {number}, MiB:", *(size >> 20 for size in sizes), flush=True)
        faults = list(faults_of(parties, runs))
    print("Kills:", {party: count for party, count in kills.items() if party})
    for (state, reason), count in Counter((run.state, run.reason) for run in runs).most_common():
        print(f"{count:4} {state} {reason}")
    for what, count in tally.items():
        print(f"{count:4} {what}")
    if faults:
        sys.exit("FAILED: " + "\n".join([*faults[:10], f"The files are in {scratch}"]))
    shutil.rmtree(scratch)
    print("All checks held.")


if __name__ == "__main__":
    main()
