"""A real federation on one machine: a coordinator here, and four site processes on loopback."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dp.ledger import Entry
from protocol.addresses import Address
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.coordinator_process import run_coordinator
from veilfed.deployment.loopback import COORDINATOR, Loopback
from veilfed.errors import VeilfedError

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
# A site that outlives a killed demo gives up after this long.
WAIT_SECONDS = 120


def fresh_folder() -> Path:
    names = (f"veilfed-demo-{number}" for number in itertools.count(1))
    return next(path for path in map(Path, names) if not path.exists())


def run_demo(
    out: Path | str, on_attempt: Callable[[Entry], None] = lambda entry: None
) -> dict[str, Any]:
    """Write the run folder `out`, and return its summary. Keys and accounts are thrown away."""
    RunFolder(Path(out)).check_unused()
    with (
        tempfile.TemporaryDirectory(prefix="veilfed-demo-") as scratch,
        Loopback(Path(scratch), SIZES, PLAN) as parties,
    ):
        sites = {}

        def start_sites(address: Address) -> None:
            for name in SIZES:
                sites[name] = parties.start(name, address, "--wait", WAIT_SECONDS)

        write_data(parties)
        parties.approve_all()
        try:
            summary = run_coordinator(
                parties.plan,
                parties.roster,
                out=out,
                listen="127.0.0.1:0",
                test=parties.data("test"),
                deadline=WAIT_SECONDS,
                gather=WAIT_SECONDS,
                wait=WAIT_SECONDS,
                home=parties.home(COORDINATOR).path,
                on_listening=start_sites,
                on_attempt=on_attempt,
            )
        except VeilfedError:
            _raise_site_failure(parties, [name for name, site in sites.items() if site.poll()])
            raise
        _raise_site_failure(parties, [name for name, site in sites.items() if site.wait()])
    return summary


def write_data(parties: Loopback) -> None:
    """Deal the records out to the sites. The rest is the coordinator's public test file."""
    from sklearn.datasets import load_breast_cancer

    bundled = load_breast_cancer(as_frame=True)
    table = bundled.data[list(TYPICAL)].assign(diagnosis=bundled.target_names[bundled.target])
    order = np.random.default_rng(0).permutation(len(table))
    parts = np.split(order, np.cumsum(list(parties.sizes.values())))
    for name, rows in zip([*parties.sizes, "test"], parts, strict=True):
        table.iloc[rows].to_csv(parties.data(name), index=False)


def _raise_site_failure(parties: Loopback, failed: list[str]) -> None:
    for name in failed:
        output = parties.output(name)[-1000:]
        raise VeilfedError(f"The demo's site {name} failed. Its last output:\n{output}")
