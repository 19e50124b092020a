"""A whole deployment in one folder of one machine, for the demo, for tests and for benchmarks."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tomli_w

from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.approval import approve
from veilfed.deployment.home import Home, Place
from veilfed.deployment.identity import keygen
from veilfed.deployment.rosters import make_roster

COORDINATOR = "coordinator"
VEILFED = (sys.executable, "-m", "veilfed")


class Loopback(ExitStack):
    """Does what people do with `keygen`, `roster` and `approve`. Its processes end with it.

    Each site's records are expected in `data(site)`.
    """

    def __init__(self, folder: Path, sizes: Mapping[str, int], plan: Mapping[str, Any]) -> None:
        super().__init__()
        self.folder, self.sizes = folder.absolute(), sizes
        self.plan, self.roster = self.folder / "plan.toml", self.folder / "roster.json"
        self.plan.write_text(tomli_w.dumps(plan), encoding="utf-8")
        budget = plan["privacy"]["epsilon"]
        hub = keygen(COORDINATOR, budget=None, by="loopback", home=self.home(COORDINATOR).path)
        cards: dict[Place, int] = {
            keygen(site, budget=budget, by="loopback", home=self.home(site).path): size
            for site, size in sizes.items()
        }
        self.digest = make_roster(self.plan, coordinator=hub, sites=cards, out=self.roster)

    def approve_all(self) -> None:
        for site in self.sizes:
            approve(
                self.plan,
                self.roster,
                digest=self.digest,
                purpose="A trial on one machine.",
                by="loopback",
                home=self.home(site).path,
            )

    def home(self, party: str) -> Home:
        return Home(self.folder / party)

    def data(self, site: str) -> Path:
        return self.folder / f"{site}.csv"

    def run(self, party: str) -> RunFolder:
        if party == COORDINATOR:
            return RunFolder(self.folder / "run")
        return self.home(party).run(self.digest)

    def output(self, party: str) -> str:
        """All that the party's processes have printed."""
        return (self.folder / f"{party}.log").read_text(encoding="utf-8", errors="replace")

    def start(
        self, party: str, address: object, *options: object, program: Sequence[str] = VEILFED
    ) -> "subprocess.Popen[bytes]":
        arguments: list[object]
        if party == COORDINATOR:
            arguments = ["coordinator", "--listen", address, "--out", self.run(party).path]
        else:
            arguments = ["site", "--connect", address, "--data", self.data(party)]
        arguments += [self.plan, self.roster, "--home", self.home(party).path, *options]
        # The processes share this machine's cores, and no proxy stands between them.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "VEILFED_PROXY": ""}
        with (self.folder / f"{party}.log").open("ab") as log:
            process = subprocess.Popen(
                [*program, *map(str, arguments)],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.enter_context(process)
        self.callback(process.kill)
        return process
