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
from veilfed.deployment.standing.data_sets import add_dataset
from veilfed.deployment.standing.membership import join, make_federation
from veilfed.deployment.standing.rules import allow

COORDINATOR, ANALYST, OFFICER = "coordinator", "ana", "officer"
VEILFED = (sys.executable, "-m", "veilfed")


class _Machine(ExitStack):
    """Its processes end with it. Each site's records are expected in `data(site)`."""

    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.folder, self.sizes = folder.absolute(), sizes
        self.roster = self.folder / "roster.json"

    def home(self, party: str) -> Home:
        return Home(self.folder / party)

    def data(self, site: str) -> Path:
        return self.folder / f"{site}.csv"

    def output(self, party: str) -> str:
        """All that the party's processes have printed."""
        return (self.folder / f"{party}.log").read_text(encoding="utf-8", errors="replace")

    def _start(
        self, party: str, program: Sequence[str], *arguments: object
    ) -> "subprocess.Popen[bytes]":
        # The processes share this machine's cores, and no proxy stands between them.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "VEILFED_PROXY": ""}
        with (self.folder / f"{party}.log").open("ab") as log:
            process = subprocess.Popen(
                [*program, *map(str, arguments), "--home", self.home(party).path],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.enter_context(process)
        self.callback(process.kill)
        return process


class Loopback(_Machine):
    """Does what people do with `keygen`, `roster` and `approve`, for one run."""

    def __init__(self, folder: Path, sizes: Mapping[str, int], plan: Mapping[str, Any]) -> None:
        super().__init__(folder, sizes)
        self.plan = self.folder / "plan.toml"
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

    def run(self, party: str) -> RunFolder:
        if party == COORDINATOR:
            return RunFolder(self.folder / "run")
        return self.home(party).run(self.digest)

    def start(
        self, party: str, address: object, *options: object, program: Sequence[str] = VEILFED
    ) -> "subprocess.Popen[bytes]":
        arguments: list[object]
        if party == COORDINATOR:
            arguments = ["coordinator", "--listen", address, "--out", self.run(party).path]
        else:
            arguments = ["site", "--connect", address, "--data", self.data(party)]
        return self._start(party, program, *arguments, self.plan, self.roster, *options)


class LoopbackFederation(_Machine):
    """Does what people do to set up a standing federation, with one analyst."""

    def __init__(self, folder: Path, sizes: Mapping[str, int], budget: float) -> None:
        super().__init__(folder, sizes)
        self.out = self.folder / "federation"
        for party in (COORDINATOR, ANALYST, *sizes):
            lifetime = budget if party in sizes else None
            keygen(party, budget=lifetime, by=OFFICER, home=self.home(party).path)
        digest = self.new_roster(list(sizes), [ANALYST])
        for site in sizes:
            join(self.roster, digest=digest, by=OFFICER, home=self.home(site).path)

    def new_roster(self, sites: Sequence[str], analysts: Sequence[str]) -> str:
        return make_federation(
            coordinator=self.home(COORDINATOR).card,
            sites=[self.home(site).card for site in sites],
            analysts=[self.home(analyst).card for analyst in analysts],
            out=self.roster,
            previous=self.roster if self.roster.exists() else None,
        )

    def offer(self, site: str, data: str, **options: Any) -> None:
        usual: dict[str, Any] = {
            "file": self.data(site),
            "size": self.sizes.get(site),
            "by": OFFICER,
        }
        add_dataset(data, home=self.home(site).path, **usual | options)

    def allow(self, site: str, data: str, epsilon: float, total: float, **limits: Any) -> int:
        about: dict[str, Any] = {"reason": "A trial.", "by": OFFICER, "home": self.home(site).path}
        return allow(ANALYST, data=data, epsilon=epsilon, total=total, **about | limits)

    def start(self, party: str, address: object, *options: object) -> "subprocess.Popen[bytes]":
        command = ["site", "--connect", address]
        if party == COORDINATOR:
            command = ["coordinator", "--listen", address, "--out", self.out]
        return self._start(party, VEILFED, *command, self.roster, *options)
