"""A real federation on one machine: a coordinator here, and four site processes on loopback."""

import itertools
import queue
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dp.ledger import Entry
from protocol.addresses import Address
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.loopback import ANALYST, COORDINATOR, Loopback, LoopbackFederation
from veilfed.deployment.standing.analyst import Analyst
from veilfed.deployment.standing.coordinator_service import serve_federation
from veilfed.deployment.standing.messages import RunView
from veilfed.errors import VeilfedError
from veilfed.plan.loading import load_plan
from veilfed.reports.study_result import StudyResult, read_study
from veilfed.reports.summary import Summary

SIZES = {"north": 150, "east": 120, "south": 100, "west": 80}
ROUNDS = 20
EPSILON = 3.0
# Usual values of some of the breast cancer data's measurements.
TYPICAL: dict[str, list[float]] = {
    "mean radius": [8, 22],
    "mean concave points": [0, 0.12],
    "radius error": [0, 1],
    "worst radius": [8, 25],
    "worst texture": [15, 38],
    "worst smoothness": [0.08, 0.18],
    "worst concavity": [0, 0.6],
    "worst concave points": [0, 0.25],
}
PLAN = {
    "rounds": ROUNDS,
    "task": {
        "label": "diagnosis",
        "classes": ["benign", "malignant"],
        "columns": {
            name: {"typical": usual, "range": [0, 3 * usual[1]]} for name, usual in TYPICAL.items()
        },
    },
    "model": {"name": "linear"},
    "privacy": {"epsilon": EPSILON},
}
DATA, BUDGET = "tumours", 10.0
QUESTION: dict[str, Any] = {
    "task": {
        "columns": {
            "worst radius": {"range": [5, 40]},
            "diagnosis": {"categories": ["benign", "malignant"]},
        }
    },
    "study": {"name": "describe", "columns": ["worst radius"], "by": "diagnosis"},
    "privacy": {"epsilon": EPSILON},
}
WAIT_SECONDS = 120


def fresh_folder() -> Path:
    names = (f"veilfed-demo-{number}" for number in itertools.count(1))
    return next(path for path in map(Path, names) if not path.exists())


def run_demo(
    out: Path | str, on_attempt: Callable[[Entry], None] = lambda entry: None
) -> dict[str, Any]:
    """Write the run folder `out`, and return its summary. Keys and accounts are thrown away."""
    RunFolder(Path(out)).check_unused()
    with demo_federation(on_attempt) as demo:
        return demo.train(Path(out))


@dataclass(frozen=True)
class Demo:
    parties: LoopbackFederation
    address: str
    analyst: Analyst
    sites: dict[str, "subprocess.Popen[bytes]"]

    def train(self, out: Path) -> dict[str, Any]:
        self._collect(self.submit(PLAN, "Train a classifier of tumours."), out)
        return dict(Summary.read(out))

    def answer(self, out: Path) -> StudyResult:
        self._collect(self.submit(QUESTION, "Are malignant tumours larger?"), out)
        return read_study(out)

    def submit(self, plan: Mapping[str, Any], purpose: str) -> RunView:
        request = self.analyst.request(
            load_plan(plan), DATA, purpose=purpose, ask=True, gather=None
        )
        return self.analyst.submit(*request)

    def check_sites(self, _: object = None) -> None:
        for name in (name for name, site in self.sites.items() if site.poll() is not None):
            output = self.parties.output(name)[-1000:]
            raise VeilfedError(f"The demo's site {name} failed. Its last output:\n{output}")

    def _collect(self, view: RunView, out: Path) -> None:
        self.analyst.fetch(self.analyst.wait(view, self.check_sites), RunFolder(out))


@contextmanager
def demo_federation(on_attempt: Callable[[Entry], None]) -> Iterator[Demo]:
    """Each site has a rule for the analyst's runs, up to the demo's epsilon."""
    stop, listening = threading.Event(), queue.Queue[Address | None]()
    with (
        tempfile.TemporaryDirectory(prefix="veilfed-demo-") as scratch,
        LoopbackFederation(Path(scratch), SIZES, BUDGET) as parties,
        ThreadPoolExecutor(1) as thread,
    ):
        write_data(parties)
        for site in SIZES:
            parties.offer(site, DATA)
            parties.allow(site, DATA, EPSILON, 10 * EPSILON)
        serving = thread.submit(
            serve_federation,
            parties.roster,
            out=parties.out,
            listen="127.0.0.1:0",
            test=parties.data("test"),
            home=parties.home(COORDINATOR).path,
            stop=stop,
            on_listening=listening.put,
            on_attempt=on_attempt,
        )
        serving.add_done_callback(lambda _: listening.put(None))
        try:
            address = str(listening.get() or serving.result())
            # A site that outlives a killed demo gives up.
            sites = {name: parties.start(name, address, "--wait", WAIT_SECONDS) for name in SIZES}
            with Analyst(address, parties.roster, home=parties.home(ANALYST).path) as analyst:
                demo = Demo(parties, address, analyst, sites)
                while not all(view.offers for view in analyst.sites().values()):
                    demo.check_sites()
                    time.sleep(0.1)
                yield demo
        finally:
            stop.set()


def write_data(parties: Loopback | LoopbackFederation) -> None:
    """Deal the records out to the sites. The rest is the coordinator's public test file."""
    from sklearn.datasets import load_breast_cancer

    bundled = load_breast_cancer(as_frame=True)
    table = bundled.data[list(TYPICAL)].assign(diagnosis=bundled.target_names[bundled.target])
    order = np.random.default_rng(0).permutation(len(table))
    parts = np.split(order, np.cumsum(list(parties.sizes.values())))
    for name, rows in zip([*parties.sizes, "test"], parts, strict=True):
        table.iloc[rows].to_csv(parties.data(name), index=False)
