"""Run real processes on loopback, inject faults at random points, and check what must hold.

    python benchmarks/faults.py --seed 1 --faults 200

Exits 0 only if every run finishes or stops for a stated and correct reason, every ledger covers
all that left its site, a restored ledger stops its site, no budget is passed, and every sum holds
each survivor's update exactly once. The seed draws the faults' kinds, targets and points; the
timing of processes still varies, so two runs with one seed can differ.
"""

import argparse
import json
import math
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
from fault_checks import problems, witnessed

from dp.ledger import read_lines
from veilfed.agreement.files import write_atomically
from veilfed.deployment import demo
from veilfed.deployment.account import change_account
from veilfed.deployment.loopback import COORDINATOR, Loopback

SHARES = {
    "kill site": 22,
    "kill coordinator": 12,
    "freeze site": 11,
    "freeze coordinator": 5,
    "cut upload": 24,
    "duplicate upload": 22,
    "restore ledger": 4,
}
# How many points a party passes in one round, and at the end of a run. See faulty_party.py.
POINTS = {"site": 10, COORDINATOR: 26}
POINTS_AT_THE_END = 6
PROTECTIONS = ["masks", "masks+he", "none"]
FAULTS_A_RUN = 50
DEADLINE_SECONDS = 1.5
STUCK_SECONDS = 300


class Broken(Exception):
    """Something that must hold did not."""


class Run:
    """One run, and the service manager that restarts its parties with the same commands."""

    def __init__(self, parties: Loopback, chance: random.Random, hasty: bool = True) -> None:
        self.parties, self.chance, self.hasty = parties, chance, hasty
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.processes, self.handled = {}, Counter()
        self.thaw_at: dict[str, float] = {}
        self.restored: str | None = None
        self.faults: list[tuple[str, str]] = []
        self.rounds_over = False

    def inject(self, count: int) -> None:
        # Some runs meet their first fault while the parties start.
        if count > 2 and self.chance.random() < 0.5:
            self.order(self.chance.choice([COORDINATOR, *self.parties.sizes]), "kill", 2)
        for party in self.chance.sample([COORDINATOR, *self.parties.sizes], 5):
            self.start(party)
        while self.wait_for_orders() and len(self.faults) < count - 1:
            (kind,) = self.chance.choices(list(SHARES), list(SHARES.values()))
            action, target = kind.split()
            party = COORDINATOR if target == COORDINATOR else self.some_site()
            if action == "restore":
                self.restore(party)
            elif action in ("cut", "duplicate"):
                self.order(party, action, 1)
            else:
                self.order(party, action, POINTS[target])
                # Two at once take a round below its threshold.
                second, both = self.some_site(), self.chance.random() < 0.15
                if both and second != party and len(self.faults) < count - 2:
                    self.order(second, action, POINTS["site"])
        if len(self.faults) < count and not self.rounds_over:
            party = self.chance.choice([COORDINATOR, self.some_site()])
            self.order(party, "kill", POINTS_AT_THE_END, at_the_end=True)
        self.let_finish()

    def let_finish(self) -> None:
        (self.parties.folder / "no-more-faults").touch()
        self.until(lambda: all(p.returncode is not None for p in self.processes.values()))

    def some_site(self) -> str:
        return self.chance.choice(list(self.parties.sizes))

    def order_file(self, party: str) -> Path:
        return self.parties.folder / f"{party}.order"

    def order(self, party: str, kind: str, points: int, at_the_end: bool = False) -> None:
        order = {"kind": kind, "skip": self.chance.randrange(points), "at_the_end": at_the_end}
        write_atomically(self.order_file(party), json.dumps(order))

    def wait_for_orders(self) -> bool:
        """Return whether the run can take more faults."""
        self.until(lambda: self.rounds_over or not any(self.parties.folder.glob("*.order")))
        self.supervise()
        return not self.rounds_over

    def restore(self, site: str) -> None:
        """Put back an older ledger, see the site stop with nothing sent, and undo that."""
        home, ledger = self.parties.home(site), self.parties.run(site).ledger(site)
        copy = self.parties.run(COORDINATOR).ledger(site)
        known = list(read_lines(copy)) if copy.exists() else []
        spends = [index for index, line in enumerate(known) if b'"kind":"spend"' in line]
        hub = self.parties.run(COORDINATOR)
        # Near the end, the coordinator could be gone before it has shown the site its copy.
        if (
            not spends
            or hub.log.read_bytes().count(b'"begin"') + 3 > hub.read_agreement().plan.rounds
        ):
            return
        self.restored = site
        self.thaw_at.pop(site, None)
        self.processes[site].kill()
        self.processes[site].wait()
        newest, replies = ledger.read_bytes(), witnessed(self.parties, site, "reply")
        ledger.write_bytes(b"".join(line + b"\n" for line in known[: self.chance.choice(spends)]))
        whole = self.chance.random() < 0.5
        if whole:  # then only the coordinator's copy can show it
            home.last_spend_file(self.parties.digest).unlink(missing_ok=True)
        printed = len(self.parties.output(site))
        self.order(site, "let a round start", 1)
        self.start(site)
        self.until(lambda: self.processes[site].returncode is not None)
        said = self.parties.output(site)[printed:]
        if self.processes[site].returncode != 1 or "restored from an older copy" not in said:
            raise Broken(f"{site} did not stop for its restored ledger. It said: {said}")
        if witnessed(self.parties, site, "reply") != replies:
            raise Broken(f"{site} answered a request with a restored ledger.")
        self.faults.append(("restore ledger", "whole home" if whole else "ledger alone"))
        self.order_file(site).unlink()
        ledger.write_bytes(newest)
        self.restored = None
        self.start(site)

    def start(self, party: str) -> None:
        program = [
            sys.executable,
            str(Path(__file__).absolute().with_name("faulty_party.py")),
            party,
        ]
        options = ["--wait", STUCK_SECONDS]
        if party == COORDINATOR and self.hasty:
            options += ["--deadline", DEADLINE_SECONDS, "--gather", STUCK_SECONDS / 5]
        self.processes[party] = self.parties.start(party, self.address, *options, program=program)

    def until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + STUCK_SECONDS
        while self.supervise() or not condition():
            if time.monotonic() > deadline:
                raise Broken(f"Nothing happened for {STUCK_SECONDS} seconds.")
            time.sleep(0.05)

    def supervise(self) -> None:
        for party, process in list(self.processes.items()):
            code = process.poll()
            for fault in witnessed(self.parties, party, "fault")[self.handled[party] :]:
                self.handled[party] += 1
                self.follow_up(party, fault["kind"], fault["stage"])
            if (
                code not in (None, 0, 3)
                and process is self.processes[party]
                and party != self.restored
            ):
                raise Broken(f"{party} stopped by itself: {self.parties.output(party)[-1500:]}")
            if time.monotonic() > self.thaw_at.get(party, math.inf):
                frozen = psutil.Process(process.pid)
                if frozen.status() == psutil.STATUS_STOPPED:
                    frozen.resume()
                    del self.thaw_at[party]
        log = self.parties.run(COORDINATOR).log
        self.rounds_over = log.exists() and b'"kind":"end"' in log.read_bytes()

    def follow_up(self, party: str, kind: str, stage: str) -> None:
        role = "upload" if kind in ("cut", "duplicate") else "site"
        self.faults.append((f"{kind} {COORDINATOR if party == COORDINATOR else role}", stage))
        if kind == "kill":
            self.processes[party].wait()
            self.start(party)
        elif kind == "freeze":
            self.thaw_at[party] = time.monotonic() + random.uniform(0, 2 * DEADLINE_SECONDS)


def plan_for(aggregation: dict, faults: int, chance: random.Random) -> dict:
    rounds = 2 * faults + 2
    may_share = aggregation["protection"] != "none" and not aggregation["asynchronous"]
    return demo.PLAN | {
        "rounds": rounds,
        "model": {"name": "mlp", "hidden": [256, 256]},  # large enough for an upload in chunks
        # Importing Opacus would double the time that a killed site takes to come back.
        "training": {"local_steps": 1, "batch_size": 8, "engine": "tuned"},
        "privacy": {
            "epsilon": 3.0,
            "noise": chance.choice(["local", "shared"]) if may_share else "local",
            # With no spare releases, failed attempts make sites retire before the end.
            "max_releases": rounds + chance.choice([0, faults]),
        },
        "aggregation": aggregation,
    }


def approve_all(parties: Loopback) -> None:
    for site in parties.sizes:
        home = parties.home(site).path
        change_account(policy={"protection": "none"}, reason="A benchmark", by="faults", home=home)
    parties.approve_all()


def one_run(folder: Path, aggregation: dict, faults: int, chance: random.Random) -> list:
    plan = plan_for(aggregation, faults, chance)
    with Loopback(folder, demo.SIZES, plan) as parties:
        demo.write_data(parties)
        approve_all(parties)
        run = Run(parties, chance)
        run.inject(faults)
        codes = {party: process.returncode for party, process in run.processes.items()}
        if found := list(problems(parties, codes)):
            raise Broken("\n".join(found))
        summary = parties.run(COORDINATOR).read_summary()
    print(
        f"{aggregation['protection']}, {plan['privacy']['noise']} noise: {len(run.faults)} faults, "
        f"{summary['rounds']} rounds, {summary['failed_attempts']} failed attempts; "
        f"{summary['reason']}",
        flush=True,
    )
    return run.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--protection", choices=PROTECTIONS, help="default: each in turn")
    parser.add_argument("--asynchronous", action="store_true")
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error("--faults must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # which ends the parties too
    protections = [arguments.protection] if arguments.protection else PROTECTIONS
    size = min(FAULTS_A_RUN, math.ceil(arguments.faults / len(protections)))
    faults, runs, start = [], 0, time.monotonic()
    while (left := arguments.faults - len(faults)) > 0:
        folder = Path(tempfile.mkdtemp(prefix="veilfed-faults-"))
        chance = random.Random(f"{arguments.seed} {runs}")
        protection = protections[runs % len(protections)]
        aggregation = {"protection": protection, "asynchronous": arguments.asynchronous}
        try:
            faults += one_run(folder, aggregation, min(size, left), chance)
        except Broken as error:
            sys.exit(f"FAILED: {error}\nThe run's files are in {folder}")
        shutil.rmtree(folder)
        runs += 1
    for kind in SHARES:
        stages = Counter(stage for each, stage in faults if each == kind)
        where = ", ".join(f"{stage} {count}" for stage, count in stages.most_common())
        print(f"{stages.total():4} {kind}: {where}")
    print(f"All checks held for {len(faults)} faults in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
